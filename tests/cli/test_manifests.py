import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.manual.examples import assert_shows, examples
from tests.support.daemon import child_env, run_cli, write_manifest

DEMO = Path(__file__).parents[2] / "configs" / "demo.yml"


def test_help_loads_none_of_the_runtime():
    command = [sys.executable, "-X", "importtime", "-m", "agentpool_server.cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, env=child_env(), check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "approvals" in done.stdout
    assert "typer" in imported
    assert not imported & {"pydantic", "pydantic_ai", "rich", "sqlalchemy", "uvicorn"}


def test_version_is_the_installed_one():
    assert run_cli("--version").stdout == f"agentpool {version('agentpool')}\n"


def test_init_writes_a_manifest_that_runs_without_a_key(tmp_path):
    assert "agentpool run new/agents.yml assistant" in run_cli("init", "new", cwd=tmp_path).stdout
    done = run_cli("run", "new/agents.yml", "assistant", "add 2 and 3", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "That makes 5.0.\n")


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "tools.py").write_text("mine")
    done = run_cli("init", tmp_path)
    assert (done.returncode, "already exists" in done.stderr) == (1, True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("tools.py", "mine")]


def test_validate_needs_no_key_and_runs_no_code(tmp_path):
    manifest = """
    agents:
      desk:
        model: {identifier: "openai:gpt-6-luna", api_key: "${SHOP_KEY}"}
        tools: [trap.spring]
    """
    done = run_cli("validate", write_manifest(tmp_path, manifest, {"trap.py": "spring = exit(9)"}))
    assert (done.returncode, "is valid" in done.stdout) == (0, True)
    assert "warning" in done.stderr and "SHOP_KEY" in done.stderr
    assert not (tmp_path / ".agentpool").exists()


def test_a_broken_manifest_is_reported_at_its_line(tmp_path):
    config = write_manifest(tmp_path, "agents:\n  desk:\n    model: scripted\n    sytem_prompt: Hi\n")
    for command in (["validate", config], ["serve", config, "--port", 0], ["run", config, "desk", "hi"]):
        done = run_cli(*command)
        (line,) = done.stderr.splitlines()
        assert (done.returncode, line.startswith(f"{config}:4:5: error:"), "system_prompt" in line) == (2, True, True)


def test_schema_is_json():
    assert "agents" in json.loads(run_cli("schema").stdout)["properties"]


@pytest.mark.slow
def test_the_demo_works_without_a_key():
    lines = "hello\nWhere is order 7?\n/agent support\nRefund order 7\ny\n"
    done = run_cli("chat", DEMO, "--db", "memory", input=lines)
    assert done.returncode == 0, done.stderr
    assert "scripted model" in done.stdout and "is on its way" in done.stdout
    assert "Dear customer,\n\nRefunded $48 for order 7." in done.stdout
    assert "[desk] calls refund" in done.stderr
    assert_shows(examples("cli", "text")[0].replace("01a2", ""), done.stderr)


def test_the_demo_takes_a_real_model_from_the_environment():
    done = run_cli("run", DEMO, "desk", "hi", "--db", "memory", env={"AGENTPOOL_MODEL": "openai:gpt-6-luna"})
    assert (done.returncode, "OPENAI_API_KEY" in done.stderr, "Traceback" in done.stderr) == (2, True, False)


def test_graph_prints_mermaid():
    done = run_cli("graph", DEMO, "support")
    assert (done.returncode, "desk" in done.stdout, "writer" in done.stdout, "-->" in done.stdout) == (0, *[True] * 3)


@pytest.mark.soak
@pytest.mark.parametrize(("command", "result"), [("graph", "-->"), ("chat", "HI")])
def test_what_an_agents_code_prints_is_no_part_of_the_result(tmp_path, command, result):
    source = """
    from langgraph.graph import START, MessagesState, StateGraph
    print("noise")
    def shout(state): return {"messages": [("ai", state["messages"][-1].text.upper())]}
    agent = StateGraph(MessagesState).add_node(shout).add_edge(START, "shout").compile()
    """
    config = write_manifest(tmp_path, "agents: {loud: {type: python, import_path: loud.agent}}", {"loud.py": source})
    done = run_cli(command, config, "loud", input="hi\n")
    assert (result in done.stdout, "noise" in done.stdout, "noise" in done.stderr) == (True, False, True), done.stderr
