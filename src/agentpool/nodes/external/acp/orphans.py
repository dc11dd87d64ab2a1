"""Approvals that a crashed server left open. The requests behind them ended with its programs."""

from __future__ import annotations

from sqlalchemy import Connection

from agentpool.errors import Failure
from agentpool.nodes.host import HostContext
from agentpool.store import Run, interrupts, logs, processes, runs

PROMPTED = "prompted"
"""What a turn remembers once the agent has its prompt."""


def lost_request(name: str) -> Failure:
    return Failure("interrupted", f"{name} was stopped with its server while it waited, so the call did not run.")


async def close_orphans(host: HostContext, name: str) -> None:
    for run in await host.storage.read(_orphans, name):
        await host.runner.abandon(run, lost_request(name))


def _orphans(connection: Connection, name: str) -> list[Run]:
    living = processes.living(connection)
    found: dict[str, Run] = {}
    for asked in interrupts.open_from(connection, name):
        if (run := runs.by_id(connection, asked.run_id)) and run.process_id not in living:
            path = asked.key.rpartition("#")[0]
            if f"{path}#{PROMPTED}" in logs.journal_of(connection, run.id):  # else another kind of node had the name
                found[run.id] = run
    return list(found.values())
