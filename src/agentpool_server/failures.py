"""The turns of a session that failed. A transcript does not say so: only their runs do."""

from __future__ import annotations

from agentpool.requests import Caller
from agentpool.runs import Runner
from agentpool.store import Run


async def failed_runs(runner: Runner, caller: Caller, session_id: str) -> dict[str, Run]:
    """By their ids, the oldest first."""
    runs: list[Run] = []
    after = None
    while True:
        page = await runner.recent(caller, session_id=session_id, status="failed", after=after)
        runs += page.items
        if (after := page.next) is None:
            return {run.id: run for run in reversed(runs)}
