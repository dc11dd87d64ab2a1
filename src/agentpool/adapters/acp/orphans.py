"""Approvals that a crashed server left open. The requests behind them ended with its programs."""

from __future__ import annotations

from sqlalchemy import Connection

from agentpool.errors import Failure
from agentpool.nodes.node import HostContext
from agentpool.records import Run
from agentpool.store import interrupts, processes, runs
from agentpool.store.journal import Journal, JournalKey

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
            journal = Journal.load(connection, run.id).at(JournalKey.parse(asked.key).path)
            if journal.get(PROMPTED):  # else another kind of node had the name
                found[run.id] = run
    return list(found.values())
