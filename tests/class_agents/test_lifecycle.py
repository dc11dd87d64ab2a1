import json
import pickle
from pathlib import Path

import pytest
from pydantic import BaseModel
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel

from agentpool import AgentPool, GraphAgent, GraphBuilder, InvalidRequest, ManifestError
from agentpool.evals import GridSearch, PromptFitter
from agentpool_server.cli.init import SCAFFOLDS
from tests.support.daemon import run_cli
from tests.test_docs import ROOT, blocks

CASES = [
    {"input": "one", "expected_output": "ONE", "split": "train"},
    {"input": "held out", "expected_output": "HELD OUT", "split": "test"},
]


async def obedient(messages, info):
    text = messages[-1].parts[-1].content
    yield text.upper() if "capitals" in info.instructions else text


class State(BaseModel):
    text: str
    output: str = ""


class Writer(GraphAgent[State]):
    params = {"prompt": "Repeat it."}  # noqa: RUF012

    def build_graph(self):
        return GraphBuilder(self.name).add_node("write", self.write)

    async def write(self, state, ctx):
        model = FunctionModel(stream_function=obedient)
        state.output = await ctx.complete(state.text, model=model, instructions=self.params["prompt"])


@pytest.mark.slow
def test_the_manuals_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(ROOT / "docs/guides/python-agents.md", "python")[1:]), {"__name__": __name__})
    assert capsys.readouterr().out.splitlines() == ["page", "0.0 1.0", "1.0"]


def test_a_prompt_is_fitted_without_the_test_split_and_survives_save_and_load(tmp_path):
    shown = []

    def rewrite(messages, _):
        shown.append(str(messages))
        return ModelResponse([TextPart("Repeat it in capitals.")])

    agent = Writer().compile(CASES, optimizer=PromptFitter(FunctionModel(rewrite)))
    result = agent.fit()
    assert (result.before.score, result.after.score, result.after.usage.requests) == (0, 1, 1)
    assert "ONE" in shown[0]
    assert "held out" not in str(shown).lower()
    agent.save(tmp_path / "writer.json")
    assert json.loads((tmp_path / "writer.json").read_text())["params"] == {"prompt": "Repeat it in capitals."}
    assert (Writer.load(tmp_path / "writer.json").transform("new"), Writer().transform("new")) == ("NEW", "new")


async def test_an_agent_in_a_running_pool_is_fitted_and_serves_the_result():
    pool = AgentPool(db="memory")
    agent = pool.register(Writer().compile(CASES, optimizer=GridSearch({"prompt": ["Whisper.", "In capitals."]})))
    async with pool:
        with pytest.raises(InvalidRequest, match="afit"):
            agent.fit()
        assert (await agent.aevaluate()).score == 0
        await agent.afit()
        assert (await (pool["writer"] | (lambda text: f"{text}!")).run("a")).content == "A!"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (pickle.dumps({"params": {}}), "not the JSON"),
        (b'{"format": 1, "class": "Other", "params": {}}', "not the JSON"),
        (b'{"format": 1, "class": "Writer", "params": {"promt": ""}}', "no param 'promt'"),
    ],
)
def test_a_file_that_save_did_not_write_is_refused(tmp_path, content, words):
    (tmp_path / "saved").write_bytes(content)
    with pytest.raises(InvalidRequest, match=words):
        Writer.load(tmp_path / "saved")


def test_params_that_are_not_json_leave_an_earlier_file_whole(tmp_path):
    Writer().save(path := tmp_path / "writer.json")
    with pytest.raises(InvalidRequest, match="JSON"):
        Writer().with_params({"prompt": Path()}).save(path)
    assert Writer.load(path).params == Writer.params


def test_a_grid_over_a_name_that_is_no_param_is_refused():
    with pytest.raises(InvalidRequest, match="no param 'promt'"):
        Writer().compile(CASES, optimizer=GridSearch({"promt": ["a"]})).fit()


async def test_a_class_is_found_in_agent_py_and_a_mistake_in_it_is_a_manifest_error(tmp_path):
    code = SCAFFOLDS["class"].files["assistant/agent.py"]
    for name, text in {
        "good/found": code,
        "good/named": code + "\nagent = Assistant().with_params({'limit': 1})\n",
        "bad/broken": code.replace("self.count)", "self.cuont)"),
    }.items():
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "agent.py").write_text(text)
    async with AgentPool.from_folder(tmp_path / "good", db="memory") as pool:
        assert [(await pool[name].run("a b")).content for name in pool] == ["2 word(s): a b", "2 word(s): a..."]
        assert pool["found"].description == "Counts words, and shortens long texts."
    with pytest.raises(ManifestError, match="cuont"):
        AgentPool.from_folder(tmp_path / "bad", db="memory")


@pytest.mark.slow
def test_the_scaffold_runs(tmp_path):
    assert run_cli("init", "--template", "class", cwd=tmp_path).returncode == 0
    assert run_cli("run", ".", "assistant", "Hello", cwd=tmp_path).stdout.strip() == "1 word(s): Hello"
