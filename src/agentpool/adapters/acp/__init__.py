"""The client for agents that speak the Agent Client Protocol.

This module and `settings` load at start-up, so they do not import the ACP SDK. This one cleans up after a crash: a
permission request lives only as long as its connection, so an approval that outlived the server can never be delivered.
"""

from __future__ import annotations

from sqlalchemy import Connection

from agentpool.errors import Failure
from agentpool.nodes.node import HostContext
from agentpool.records import Run
from agentpool.store import interrupts, processes, runs
from agentpool.store.journal import Journal, JournalKey

PROMPTED_KEY = "prompted"
"""Set in a turn's journal once the agent has been sent the prompt."""


def lost_request_failure(agent: str) -> Failure:
    return Failure("interrupted", f"{agent} was stopped with its server while it waited, so the call did not run.")


async def fail_orphaned_runs(host: HostContext, agent: str) -> None:
    """Fail the runs that wait for an approval which this agent requested through a process that has died."""
    for run in await host.storage.read(_orphaned_runs, agent):
        await host.runner.abandon(run, lost_request_failure(agent))


def _orphaned_runs(connection: Connection, agent: str) -> list[Run]:
    living = processes.live_ids(connection)
    found: dict[str, Run] = {}
    for interrupt in interrupts.open_by_node(connection, agent):
        if (run := runs.by_id(connection, interrupt.run_id)) and run.process_id not in living:
            journal = Journal.load(connection, run.id).at(JournalKey.parse(interrupt.key).path)
            if journal.get(PROMPTED_KEY):  # otherwise the name belonged to another kind of node
                found[run.id] = run
    return list(found.values())
