import shlex

import pytest

from agentpool import AgentPool
from agentpool.manifest import load_manifest
from tests.support.daemon import run_cli


def scaffold(folder, template):
    """The config and the prompt of the command that `init` suggests."""
    printed = run_cli("init", folder, "--template", template).stdout
    _, _, config, _, prompt = shlex.split(next(line for line in printed.splitlines() if "agentpool run" in line))
    return config, prompt


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        ("yaml", "That makes 5.0."),
        ("python", "Message 1: Hello"),
        ("pydantic-ai", '{"add":0.0}'),
        ("langgraph", "You said: Hello"),
        ("folder", '{"greeting": "Welcome to agentpool, Ada."}'),
    ],
)
async def test_a_scaffold_runs_without_a_key(tmp_path, template, answer):
    config, prompt = scaffold(tmp_path, template)
    async with AgentPool(config) as pool:
        assert (await pool["assistant"].run(prompt)).text == answer


@pytest.mark.parametrize("template", ["acp", "a2a", "agui"])
def test_a_scaffold_that_needs_another_agent_is_valid(tmp_path, template):
    config, _ = scaffold(tmp_path, template)
    assert load_manifest(config, allow_unset=True).agents["assistant"].type == template


@pytest.mark.slow
def test_the_graph_command_draws_a_langgraph_agent(tmp_path):
    config, _ = scaffold(tmp_path, "langgraph")
    assert 'n1["reply"]' in run_cli("graph", config, "assistant").stdout


def test_an_unknown_template_lists_the_known_ones(tmp_path):
    done = run_cli("init", tmp_path, "--template", "rust")
    assert (done.returncode, "langgraph" in done.stderr, list(tmp_path.iterdir())) == (2, True, [])
