"""A pool in this process with ACP programs as its agents, and the messages that those programs logged."""

import json
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil
import pytest

from agentpool import AgentPool, AnswerNeeded, RunError
from tests.support.daemon import write_manifest
from tests.support.runs import LOCAL
from tests.support.upstream import Say, script

DESK = Path(__file__).with_name("desk.py")


def desk(*flags, **keys):
    """The manifest's entry for `desk.py`."""
    return {"type": "acp", "command": sys.executable, "args": [str(DESK), *flags], **keys}


def doing(*calls):
    """A prompt that makes these calls and answers with the last result."""
    return script(*calls, Say("{result}"))


@asynccontextmanager
async def serving(folder, agents, **keys):
    """The pools of one folder share a database. Each also has the native agent `echo`."""
    manifest = {"agents": {**agents, "echo": {"model": "scripted"}}, "server": {"drain_timeout": 0}, **keys}
    async with AgentPool(write_manifest(folder, json.dumps(manifest))) as pool:
        yield pool


def received(folder, event):
    path = folder / "heard.jsonl"
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    return [note for note in map(json.loads, lines) if note["event"] == event]


async def asked(running):
    """The one approval at which a run stops."""
    with pytest.raises(AnswerNeeded) as waiting:
        await running
    [approval] = waiting.value.interrupts
    return approval


async def failure_of(running):
    with pytest.raises(RunError) as failed:
        await running
    return failed.value.failure


async def closed(pool, approval):
    """The approval as it is stored, or None while it is open."""
    stored = await pool.service.runs.interrupt(LOCAL, approval.id)
    return None if stored.status == "open" else stored


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False
