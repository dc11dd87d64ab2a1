"""Datasets as people paste them or bring them from other tools, and stored agents as what is scored."""

import json

import httpx2
import pytest

from agentpool import AgentPool
from agentpool.errors import InvalidRequest
from agentpool.evals import Dataset, evaluate
from tests.scenarios.stage import unique
from tests.support.daemon import DEADLINE, run_cli
from tests.support.upstream import text_of

FILES = {
    "csv": "input,expected_output\na,1\nb,2",
    "jsonl": '{"input": "a", "expected_output": "1"}\n{"input": "b", "expected_output": "2"}',
    "json": '[\n{"input": "a", "expected_output": "1"},\n{"input": "b", "expected_output": "2"}\n]',
    "yml": '- {input: a, expected_output: "1"}\n- input: b\n  expected_output: "2"',
}


def load(folder, kind, text):
    (path := folder / f"cases.{kind}").write_text(text, encoding="utf-8")
    return Dataset.load(path)


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize(
    "pasted", ["```KIND\n%s\n```\n", "Here are the cases:\n\n~~~\n%s\n~~~\nEnjoy!", "%s\n```", "```KIND\n%s\n"]
)
def test_a_markdown_fence_is_ignored(tmp_path, kind, pasted):
    cases = load(tmp_path, kind, pasted.replace("KIND", kind) % FILES[kind])
    assert [(case.input, case.expected_output) for case in cases] == [("a", "1"), ("b", "2")]


@pytest.mark.parametrize("pasted", ["%s", "````csv\n%s\n````"])
def test_a_fence_inside_a_case_stays(tmp_path, pasted):
    code = "Fix this:\n```python\nx = 1\n```\nThanks"
    assert [case.input for case in load(tmp_path, "csv", pasted % f'input\n"{code}"')] == [code]


@pytest.mark.parametrize(
    ("kind", "text", "mistake"),
    [
        ("csv", "```\ninput\na\n```\nMore:\n```\nb\n```", ":4: this is a Markdown fence"),
        ("json", '```\n{"cases": [\n{"input": "a"},\n{"name": "b"}]}\n```', ":4: this case has no input"),
        ("jsonl", '{"input": [{"role": "assistant", "content": "a"}]}', ":1: the last message must be the user's"),
        ("jsonl", '{"input": [{"role": "user", "content": [{"image_url": "x"}]}]}', ":1: the content of message 1"),
    ],
)
def test_what_cannot_be_read_is_named_by_its_line(tmp_path, kind, text, mistake):
    with pytest.raises(InvalidRequest, match=mistake):
        load(tmp_path, kind, text)


async def test_chat_messages_are_sent_as_messages_and_scored_against_ideal(upstream):
    prompt = unique()
    said = [("system", "Be brief."), ("user", "I am Ada."), ("assistant", "Hello."), ("user", prompt)]
    chat = [{"role": role, "content": content} for role, content in said]
    right = f"desk says: {prompt}"
    cases = Dataset({"input": chat, "ideal": ideal} for ideal in (right, ["other", right], "other"))
    model = {"identifier": "openai:desk", "base_url": upstream.url}
    async with AgentPool({"agents": {"desk": {"model": model}}}, db="memory") as pool:
        report = await evaluate(pool["desk"], cases)
    assert [(case.score, case.error) for case in report.cases] == [(1, None), (1, None), (0, None)]
    assert [(m["role"], text_of(m)) for m in upstream.requests_for(prompt)[0].messages] == said


MANIFEST = """
model_variants:
  house: {identifier: "openai:house", base_url: "${UPSTREAM_URL}"}
server:
  auth: {api_keys: [{key: key-of-boss-0123456789, user: boss, workspace: shop, roles: [admin]}]}
agents:
  desk: {model: house}
"""


@pytest.mark.slow
def test_eval_finds_a_stored_agent_and_keeps_its_runs_out_of_the_database(start_daemon):
    daemon = start_daemon(MANIFEST)
    headers = {"authorization": "Bearer key-of-boss-0123456789"}
    with httpx2.Client(base_url=f"{daemon.url}/api/v1", headers=headers, timeout=DEADLINE) as http:
        created = http.post("agents", json={"name": "greeter", "system_prompt": "Greet."})
        assert created.is_success, created.text
        (cases := daemon.folder / "cases.csv").write_text("input,ideal\nhi,house says: hi")
        done = run_cli("eval", daemon.config, "greeter", cases, "--json")
        assert done.returncode == 0, done.stderr
        assert (json.loads(done.stdout)["score"], http.get("runs").json()["items"]) == (1, [])
    assert "has no prompt versions" in run_cli("optimize", daemon.config, "greeter", cases).stderr


@pytest.mark.slow
def test_run_finds_a_stored_agent_without_db(start_daemon):
    daemon = start_daemon(MANIFEST.replace("workspace: shop, ", ""))
    headers = {"authorization": "Bearer key-of-boss-0123456789"}
    definition = {"name": "greeter", "system_prompt": "Greet."}
    httpx2.post(f"{daemon.url}/api/v1/agents", json=definition, headers=headers, timeout=DEADLINE).raise_for_status()
    assert run_cli("run", daemon.config, "greeter", "hi").stdout.strip() == "house says: hi"
