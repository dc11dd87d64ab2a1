"""A node's runs as an operator looks at them: what started each, what it used, and what came of it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import BigInteger, Connection, case, func, select, type_coerce

from agentpool.messages import ToolCall
from agentpool.requests import Caller
from agentpool.store.records import AlertCheck
from agentpool.store.schema import firings, messages, runs, sessions
from agentpool.store.sessions import visible_to


@dataclass(frozen=True, slots=True)
class ExecutionTotals:
    runs: int
    completed: int
    failed: int
    mean_duration: float | None
    last_run: datetime | None


def totals(connection: Connection, caller: Caller, node: str) -> ExecutionTotals:
    microseconds = type_coerce(runs.c.ended_at, BigInteger) - type_coerce(runs.c.started_at, BigInteger)
    query = select(
        func.count(),
        func.count(case((runs.c.status == "completed", 1))),
        func.count(case((runs.c.status == "failed", 1))),
        func.avg(case((runs.c.status != "cancelled", microseconds))),
        func.max(runs.c.created_at),
    )
    found = connection.execute(query.select_from(runs.join(sessions)).where(visible_to(caller), runs.c.node == node))
    count, completed, failed, mean, last = found.one()
    return ExecutionTotals(count, completed, failed, None if mean is None else float(mean) / 1e6, last)


def checks_of(connection: Connection, run_ids: Collection[str]) -> dict[str, tuple[str, tuple[AlertCheck, ...]]]:
    """The firing and the checks of each of these runs that has had them."""
    query = select(firings.c.run_id, firings.c.id, firings.c.checks).where(firings.c.run_id.in_(run_ids))
    return {run_id: (firing_id, checks) for run_id, firing_id, checks in connection.execute(query) if checks}


def tools_of(connection: Connection, run_ids: Collection[str]) -> dict[str, Counter[str]]:
    """How often each run called each tool, its members and subagents included."""
    used: dict[str, Counter[str]] = defaultdict(Counter)
    level = select(runs.c.session_id).where(runs.c.id.in_(run_ids))
    while connection.scalar(level.limit(1)):
        query = select(messages.c.run_id, messages.c.body).where(messages.c.session_id.in_(level))
        for run_id, message in connection.execute(query.where(messages.c.run_id.in_(run_ids))):
            used[run_id].update(part.name for part in message.parts if isinstance(part, ToolCall))
        children = sessions.alias()
        level = select(children.c.id).where(children.c.parent_id.in_(level))
    return used
