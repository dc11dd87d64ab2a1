"""What a process leaves behind: no child, and no success for a turn that it could not store."""

import sqlite3
import sys
from contextlib import closing

import psutil
import pytest

from agentpool import AgentPool
from tests.support.acp_client import start_editor
from tests.support.daemon import async_wait_until, run_cli, write_manifest
from tests.support.upstream import Call, Say, script

pytestmark = pytest.mark.slow

MANIFEST = """
agents:
  desk:
    model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: key}
"""
WRAPPED = "    mcp_servers: [{type: stdio, command: sh, args: [wrapper.sh]}]\n"
WRAPPER = f"sleep 600 &\n'{sys.executable}' mcp_server.py\n"


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("ending", ["end of input", pytest.param("signal", marks=pytest.mark.soak)])
@pytest.mark.soak
async def test_twenty_turns_use_one_wrapped_mcp_server_and_none_of_its_processes_is_left(tmp_path, ending):
    async with start_editor(write_manifest(tmp_path, MANIFEST + WRAPPED, {"wrapper.sh": WRAPPER})) as editor:
        served_by = set()
        for _ in range(20):
            session = await editor.new_session()
            await session.prompt(script(Call("pid"), Say("{result}")))
            served_by.add(int(session.said()))
        family = psutil.Process(editor.process.pid).children(recursive=True)
        assert (len(served_by), len(family)) == (1, 3)
        if ending == "signal":
            editor.process.terminate()
            await async_wait_until(lambda: editor.process.returncode is not None)
    await async_wait_until(lambda: not any(map(is_alive, family)))


async def test_a_command_whose_answer_cannot_be_stored_fails_and_says_why(tmp_path):
    config, refusal = write_manifest(tmp_path, MANIFEST), "SELECT RAISE(ABORT, 'the disk is full')"
    async with AgentPool(config):
        pass
    with closing(sqlite3.connect(tmp_path / ".agentpool/agents.db")) as database:
        database.execute(f"CREATE TRIGGER full BEFORE INSERT ON messages BEGIN {refusal}; END")
    done = run_cli("run", config, "desk", "hi")
    assert (done.returncode, "the disk is full" in done.stderr) == (1, True), done.stderr
