"""A node's `event_handlers`, which log its work."""

import logging

import pytest

from agentpool import AgentPool
from tests.support.daemon import write_manifest
from tests.support.tool_calls import results_of
from tests.support.upstream import Call

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: very-secret-key}
agents:
  desk: {model: house, event_handlers: [detailed], tools: [{type: skills}]}
  lead: {model: house, event_handlers: [simple], tools: [{type: agent_management}]}
  echo: {model: scripted}
"""
FILES = {"skills/tea/SKILL.md": "---\ndescription: How to brew tea.\n---\nSteep it.\n"}


@pytest.fixture
def config(tmp_path):
    return write_manifest(tmp_path, MANIFEST, FILES)


async def test_event_handlers_log_the_work_of_their_own_node(config, caplog):
    caplog.set_level(logging.INFO, "agentpool.build.extensions")
    async with AgentPool(config) as pool:
        await results_of(pool, Call("skill", name="tea"), Call("skill", name="very-secret-key"))
        await results_of(pool, Call("list_agents"), node="lead")
        await pool["echo"].run("hi")
    lines = [record.getMessage() for record in caplog.records if record.name == "agentpool.build.extensions"]
    assert [line.partition(" in run_")[0] for line in lines] == [
        "desk called skill (success)",
        "desk called skill (failed)",
        "desk answered",
        "lead called list_agents (success)",
        "lead answered",
    ]
    assert ("-> 'Steep it.'" in lines[0], "[redacted]" in lines[1], "very-secret" in str(lines)) == (True, True, False)
    assert ":" not in lines[3]


@pytest.mark.parametrize("call", [Call("skill", name='pass"word\\å'), Call("x\x1b[2J\nforged")], ids=["secret", "name"])
async def test_a_model_can_put_neither_a_secret_nor_a_control_character_in_the_log(config, caplog, monkeypatch, call):
    monkeypatch.setenv("SHOP_PASSWORD", 'pass"word\\å')
    caplog.set_level(logging.INFO, "agentpool.build.extensions")
    async with AgentPool(config) as pool:
        await results_of(pool, call)
    line = next(record.getMessage() for record in caplog.records if record.name == "agentpool.build.extensions")
    arguments = line.partition(" -> ")[0]
    assert ("desk called" in arguments, "word" in arguments, line.isprintable()) == (True, False, True)
