"""Users' ratings, comments and corrections, and their export as a dataset. Feedback is deleted with its run."""

from __future__ import annotations

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, RowMapping, func, select

from agentpool.errors import InvalidRequest, NotFound
from agentpool.ids import new_id
from agentpool.messages import now
from agentpool.records import Page
from agentpool.requests import Caller
from agentpool.store import audit
from agentpool.store import runs as run_rows
from agentpool.store.database import Database
from agentpool.store.schema import feedback, runs, sessions
from agentpool.store.sessions import visible_to
from agentpool.store.statements import fetch_page

EDITABLE_FIELDS = ("rating", "comment", "correction")
GOOD_RATING = 4
"""With at least this rating, an uncorrected answer is exported as the expected output."""

_ROWS = feedback.join(runs).join(sessions)
_SELECT = select(
    *(feedback.c[name] for name in ("id", "run_id", "user", *EDITABLE_FIELDS, "created_at")),
    runs.c.session_id,
    runs.c.node.label("agent"),
    runs.c.prompt_version,
    runs.c.prompt.label("input"),
    runs.c.reply,
).select_from(_ROWS)


@dataclass(frozen=True, slots=True, kw_only=True)
class Feedback:
    """One user's view of one run. `input` and `output` are the run's, and `correction` is the right answer."""

    id: str
    run_id: str
    session_id: str
    agent: str
    prompt_version: str | None
    user: str
    rating: int | None
    comment: str | None
    correction: Any
    input: str
    output: Any
    created_at: datetime


@dataclass(frozen=True, slots=True, kw_only=True)
class FeedbackTotals:
    """The totals of one version of one agent. `count` includes feedback without a rating."""

    agent: str
    prompt_version: str | None
    count: int
    ratings: int
    mean_rating: float | None
    corrections: int


@dataclass(frozen=True, slots=True, kw_only=True)
class FeedbackQuery:
    """Filters for feedback. A field that is None matches everything."""

    agent: str | None = None
    prompt_version: str | None = None
    run_id: str | None = None
    session_id: str | None = None
    min_rating: int | None = None
    max_rating: int | None = None
    corrected: bool | None = None


def save(connection: Connection, caller: Caller, run_id: str, given: dict[str, Any]) -> tuple[Feedback, bool]:
    """Store the caller's feedback on a run, or update the given fields of it. Also return whether it is new."""
    own = feedback.c.run_id == run_rows.get(connection, caller, run_id).id, feedback.c.user == caller.user
    earlier = connection.execute(select(*(feedback.c[name] for name in EDITABLE_FIELDS)).where(*own)).mappings().first()
    if not given or all(value is None for value in {**(earlier or {}), **given}.values()):
        raise InvalidRequest("Give a rating, a comment or a correction.")
    if earlier:
        connection.execute(feedback.update().where(*own).values(given))
    else:
        row = {"id": new_id("fbk"), "run_id": run_id, "user": caller.user, "created_at": now(), **given}
        connection.execute(feedback.insert().values(row))
    return _from_row(connection.execute(_SELECT.where(*own)).mappings().one()), not earlier


def get(connection: Connection, caller: Caller, feedback_id: str) -> Feedback:
    query = _SELECT.where(feedback.c.id == feedback_id, *_conditions(caller, FeedbackQuery()))
    if row := connection.execute(query).mappings().first():
        return _from_row(row)
    raise NotFound(f"There is no feedback {feedback_id!r}.")


def delete(connection: Connection, caller: Caller, feedback_id: str) -> None:
    given = get(connection, caller, feedback_id)
    if connection.execute(feedback.delete().where(feedback.c.id == given.id)).rowcount:
        audit.record(connection, "feedback.deleted", caller, given.id, user=given.user)


def recent(
    connection: Connection, caller: Caller, filters: FeedbackQuery, *, after: str | None, limit: int
) -> Page[Feedback]:
    query = _SELECT.where(*_conditions(caller, filters))
    return fetch_page(connection, query, feedback.c.number, _from_row, after=after, limit=limit, newest_first=True)


def totals(connection: Connection, caller: Caller, filters: FeedbackQuery) -> list[FeedbackTotals]:
    group, rating = (runs.c.node, runs.c.prompt_version), feedback.c.rating
    sums = func.count(), func.count(rating), func.sum(rating), func.count(feedback.c.correction)
    rows = connection.execute(
        select(*group, *sums).select_from(_ROWS).where(*_conditions(caller, filters)).group_by(*group)
    )
    found = [
        FeedbackTotals(
            agent=agent,
            prompt_version=version,
            count=count,
            ratings=ratings,
            mean_rating=int(points) / ratings if points else None,
            corrections=corrections,
        )
        for agent, version, count, ratings, points, corrections in rows
    ]
    return sorted(found, key=lambda total: (total.agent, total.prompt_version or ""))


def _conditions(caller: Caller, filters: FeedbackQuery) -> list[ColumnElement[bool]]:
    """An admin sees the workspace's feedback, and anyone else only what they gave."""
    conditions = [visible_to(caller)] + ([] if caller.is_admin else [feedback.c.user == caller.user])
    for column, value in (
        (runs.c.node + "", filters.agent),  # avoids the index of an agent's runs, most of which have no feedback
        (runs.c.prompt_version, filters.prompt_version),
        (runs.c.id, filters.run_id),
        (runs.c.session_id, filters.session_id),
    ):
        if value is not None:
            conditions.append(column == (value if value.isprintable() else ""))
    if filters.min_rating is not None:
        conditions.append(feedback.c.rating >= filters.min_rating)
    if filters.max_rating is not None:
        conditions.append(feedback.c.rating <= filters.max_rating)
    if filters.corrected is not None:
        conditions.append(feedback.c.correction.is_not(None) if filters.corrected else feedback.c.correction.is_(None))
    return conditions


def _from_row(row: RowMapping) -> Feedback:
    values = {str(name): value for name, value in row.items() if name not in ("reply", "number")}
    return Feedback(**values, output=row["reply"] and row["reply"].content)


class FeedbackService:
    """Stores, lists and exports feedback.

    An admin sees all feedback in the workspace. Anyone else sees only their own.
    """

    def __init__(self, database: Database) -> None:
        self._database = database

    async def give(self, caller: Caller, run_id: str, fields: dict[str, Any]) -> tuple[Feedback, bool]:
        """Create or update the caller's feedback on a run. Returns it, and whether it is new."""
        given = {name: value for name, value in fields.items() if name in EDITABLE_FIELDS}
        return await self._database.write(save, caller, run_id, given)

    async def get(self, caller: Caller, feedback_id: str) -> Feedback:
        given = await self._database.read(get, caller, feedback_id)
        await audit.record_reads(self._database, caller, given.session_id)
        return given

    async def delete(self, caller: Caller, feedback_id: str) -> None:
        await self._database.write(delete, caller, feedback_id)

    async def recent(self, caller: Caller, query: FeedbackQuery, *, after: str | None, limit: int) -> Page[Feedback]:
        page = await self._database.read(recent, caller, query, after=after, limit=limit)
        await audit.record_listing(self._database, caller, (item.session_id for item in page.items))
        return page

    async def totals(self, caller: Caller, query: FeedbackQuery) -> list[FeedbackTotals]:
        return await self._database.read(totals, caller, query)

    async def export(self, caller: Caller, query: FeedbackQuery) -> str:
        """JSONL with a case for each run whose expected output is known, oldest first. The latest correction wins."""
        chosen: dict[str, Feedback] = {}
        after = None
        while True:
            page = await self.recent(caller, query, after=after, limit=500)
            for item in filter(_has_expected_output, page.items):
                if chosen.setdefault(item.run_id, item).correction is None and item.correction is not None:
                    chosen[item.run_id] = item
            if (after := page.next) is None:
                return "".join(json.dumps(_as_case(item)) + "\n" for item in reversed(chosen.values()))


def _has_expected_output(item: Feedback) -> bool:
    confirmed = item.output is not None and (item.rating or 0) >= GOOD_RATING
    return bool(item.input.strip()) and (item.correction is not None or confirmed)


def _as_case(item: Feedback) -> dict[str, Any]:
    metadata = {
        "agent": item.agent,
        "prompt_version": item.prompt_version,
        "rating": item.rating,
        "comment": item.comment,
    }
    return {
        "name": item.run_id,
        "input": item.input,
        "expected_output": item.output if item.correction is None else item.correction,
        "metadata": {key: value for key, value in metadata.items() if value is not None},
    }
