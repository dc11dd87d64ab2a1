"""The runs table. `agentpool.runs.transitions` decides which changes of status are allowed."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from operator import itemgetter
from typing import Any, Literal

from sqlalchemy import (
    JSON,
    BigInteger,
    ColumnElement,
    Connection,
    Text,
    bindparam,
    case,
    exists,
    func,
    select,
    text,
    true,
    type_coerce,
)
from sqlalchemy.sql import Executable

from agentpool.errors import NotFound
from agentpool.messages import Message, Usage
from agentpool.records import Page, Run, Session
from agentpool.requests import Caller, RunOptions, RunRequest
from agentpool.store import interrupts, locks, search
from agentpool.store.database import NEW_RUNS, announce
from agentpool.store.schema import ACTIVE, UNFINISHED, messages, notes, runs, sessions
from agentpool.store.schema import interrupts as interrupt_rows
from agentpool.store.sessions import visible_to
from agentpool.store.statements import PreparedStatement, Row, RowMapper, fetch_page, filters_on, is_among

ActiveStatus = Literal["queued", "running"]

RUNS_PER_SEARCH = 2000
"""The most runs whose text is read for one page of a search."""

_IDS_PER_QUERY = 500
_NO_OPTIONS = RunOptions()
_RUNS = RowMapper(Run, runs)
_OWNER = select(sessions).where(sessions.c.id == bindparam("owned_like"))
_INSERT = PreparedStatement(
    runs.insert().values(
        {name: _OWNER.with_only_columns(sessions.c[name]).scalar_subquery() for name in ("workspace", "user")}
    )
)
_UPDATE = PreparedStatement(runs.update().where(runs.c.id == bindparam("run")))
_BY_ID = _RUNS.select.where(runs.c.id == bindparam("id"))
_UNFINISHED = _RUNS.select.where(text(UNFINISHED)).order_by(runs.c.session_id, runs.c.number)
_COUNT = select(func.count()).select_from(runs).where(text(ACTIVE), runs.c.status == bindparam("status"))
_UNFINISHED_IN_SESSION = PreparedStatement(_UNFINISHED.where(runs.c.session_id == bindparam("session")))
_ACTIVE = _RUNS.select.where(text(ACTIVE)).order_by(runs.c.created_at, runs.c.number)
_QUEUED_IN_PROCESS = PreparedStatement(
    _ACTIVE.where(text("status = 'queued'"), runs.c.process_id == bindparam("process"))
)
_OWNERS = PreparedStatement(select(runs.c.process_id).where(text(ACTIVE)).distinct())
_USAGES = PreparedStatement(select(runs.c.usage).where(runs.c.session_id == bindparam("session")))


@dataclass(frozen=True, slots=True)
class RunTotals:
    runs: int
    completed: int
    failed: int
    mean_duration: float | None
    last_run: datetime | None


def insert(connection: Connection, run: Run, request: RunRequest, key: str | None, fingerprint: str | None) -> None:
    row = _RUNS.to_row(run)
    row["owned_like"] = run.session_id
    row["options"] = None if request.options == _NO_OPTIONS else request.options
    _INSERT.execute(connection, [{**row, "request": request, "idempotency_key": key, "fingerprint": fingerprint}])
    locks.number_at_commit(connection, run.id)
    announce(connection, run.session_id, NEW_RUNS)


def update(connection: Connection, run_id: str, **values: Any) -> None:
    _UPDATE.execute(connection, [{"run": run_id, **values}])


def by_id(connection: Connection, run_id: str) -> Run | None:
    """Inside a write, this locks the run's session. So does `get`."""
    locks.lock_session_of(connection, runs, run_id)
    row = connection.execute(_BY_ID, {"id": run_id}).mappings().first()
    return _with_interrupts(connection, row) if row else None


def get(connection: Connection, caller: Caller, run_id: str) -> Run:
    locks.lock_session_of(connection, runs, run_id)
    query = _BY_ID.join(sessions).where(visible_to(caller))
    if run_id.isprintable() and (row := connection.execute(query, {"id": run_id}).mappings().first()):
        return _with_interrupts(connection, row)
    raise NotFound(f"There is no run {run_id!r}.")


def by_key(connection: Connection, key: str) -> tuple[Run, str] | None:
    """The run that holds an idempotency key, and the fingerprint of its request."""
    locks.lock(connection, "idempotency key", key)
    query = _RUNS.select.add_columns(runs.c.fingerprint).where(runs.c.idempotency_key == key)
    row = connection.execute(query).mappings().first()
    return (_with_interrupts(connection, row), row["fingerprint"]) if row else None


def request_of(connection: Connection, run_id: str) -> RunRequest:
    return connection.execute(select(runs.c.request).where(runs.c.id == run_id)).scalar_one()


def options_of(connection: Connection, run_id: str) -> RunOptions | None:
    """The options of the run's request, or None if they have been pruned."""
    stored = connection.scalar(select(runs.c.options).where(runs.c.id == run_id))
    return None if stored == _NO_OPTIONS else stored or _NO_OPTIONS


def ids_by_output(connection: Connection, note_kind: str, ids: Sequence[str]) -> dict[str, str]:
    """Map ids to the runs that produced them, using the interrupts and the notes of one kind that hold a run's id."""
    run_ids: dict[str, str] = {}
    for start in range(0, len(ids), _IDS_PER_QUERY):
        some = ids[start : start + _IDS_PER_QUERY]
        from_notes = select(notes.c.key, notes.c.value).where(notes.c.kind == note_kind, notes.c.key.in_(some))
        from_interrupts = select(*interrupt_rows.c["id", "run_id"]).where(interrupt_rows.c.id.in_(some))
        for query in from_notes, from_interrupts:
            run_ids.update((row[0], row[1]) for row in connection.execute(query))
    return run_ids


def unfinished_in_session(connection: Connection, session_id: str) -> list[Run]:
    """A session's unfinished runs, in order, without their interrupts. At most one is running."""
    locks.lock_session(connection, session_id)
    return [_RUNS.from_row(row) for row in _UNFINISHED_IN_SESSION.fetch(connection, session=session_id)]


def next_to_start(connection: Connection, session_id: str) -> Run | None:
    """The queued run whose turn it is. It passes the waiting runs that its caller could not have answered."""
    unfinished = unfinished_in_session(connection, session_id)
    first = next((run for run in unfinished if run.status == "queued"), None)
    if first is None or any(run.status == "running" for run in unfinished):
        return None
    if (ahead := unfinished[: unfinished.index(first)]) and not first.started_at:
        caller = request_of(connection, first.id).caller
        waiting = (replace(run, interrupts=interrupts.open_in_run(connection, run.id)) for run in ahead)
        return first if all(run.waits_for_others(caller) for run in waiting) else None
    return first


def queued_in_process(connection: Connection, process_id: str) -> list[Run]:
    return [_RUNS.from_row(row) for row in _QUEUED_IN_PROCESS.fetch(connection, process=process_id)]


def owning_processes(connection: Connection) -> set[str | None]:
    """The processes that own queued and running runs. None stands for runs without an owner."""
    return {row["process_id"] for row in _OWNERS.fetch(connection)}


def orphans(connection: Connection, living: Collection[str]) -> list[Run]:
    """The queued and running runs that no live process owns."""
    unowned = runs.c.process_id.is_(None) | runs.c.process_id.not_in(living)
    return _fetch(connection, _ACTIVE.where(unowned))


def epochs(connection: Connection, run_ids: Collection[str]) -> dict[str, int]:
    query = select(runs.c.id, runs.c.epoch).where(is_among(connection, runs.c.id, run_ids))
    return {row.id: row.epoch for row in connection.execute(query)}


def epochs_and_cancellations(connection: Connection, run_ids: Collection[str]) -> dict[str, tuple[int, bool]]:
    """The epoch of each of these runs that is unfinished, and whether it is to be cancelled."""
    query = select(*runs.c["id", "epoch", "cancel_requested", "ended_at"])
    found = connection.execute(query.where(is_among(connection, runs.c.id, run_ids))) if run_ids else ()
    return {row.id: (row.epoch, row.cancel_requested) for row in found if row.ended_at is None}


def any_unfinished(connection: Connection, process_id: str, since: datetime, until: datetime) -> bool:
    """Whether a process owns an unfinished run that was created in this period."""
    accepted = runs.c.created_at >= since, runs.c.created_at < until
    query = select(runs.c.id).where(text(UNFINISHED), runs.c.process_id == process_id, *accepted)
    return connection.scalar(query.limit(1)) is not None


def usages(connection: Connection, session_id: str) -> list[Usage]:
    return [row["usage"] for row in _USAGES.fetch(connection, session=session_id)]


def follow_from(connection: Connection, session_id: str) -> int:
    """The run number just before the session's first unfinished run, or else that of its last run."""
    numbers = select(runs.c.number).where(runs.c.session_id == session_id).limit(1)
    if first := connection.scalar(numbers.where(text(UNFINISHED)).order_by(runs.c.number)):
        return first - 1
    return connection.scalar(numbers.order_by(runs.c.number.desc())) or 0


def next_in_session(connection: Connection, session_id: str, number: int) -> tuple[int, str] | None:
    """The number and id of the session's next run."""
    query = select(runs.c.number, runs.c.id).where(runs.c.session_id == session_id, runs.c.number > number)
    row = connection.execute(query.order_by(runs.c.number).limit(1)).first()
    return (row.number, row.id) if row else None


def unfinished_for(connection: Connection, caller: Caller) -> list[Run]:
    """The unfinished runs that the caller may see, in order within each session."""
    return _fetch(connection, _UNFINISHED.join(sessions).where(visible_to(caller)))


def last_number(connection: Connection) -> int:
    """The highest run number. A read that is submitted after this one sees every run up to it."""
    newest = connection.scalar(select(func.max(runs.c.number))) or 0
    locks.wait_for_numbered_runs(connection)
    return newest


def numbered_up_to(connection: Connection, caller: Caller, last: int, after: int | None) -> list[Run]:
    """The caller's runs from above `after` up to `last`. For None, all those up to `last` that are unfinished."""
    query = _UNFINISHED if after is None else _RUNS.select.where(runs.c.number > after).order_by(runs.c.number)
    return _fetch(connection, query.join(sessions).where(visible_to(caller), runs.c.number <= last))


def recent(
    connection: Connection, caller: Caller, *, after: str | None, limit: int, phrase: str | None = None, **filters: Any
) -> Page[Run]:
    """The caller's runs that match, newest first. With a `phrase`, a short page need not be the last."""
    newest = partial(fetch_page, connection, number=runs.c.number, newest_first=True)
    conditions, to_run = _conditions(caller, **filters), partial(_with_interrupts, connection)
    if phrase is None:
        return newest(_RUNS.select.where(*conditions), item=to_run, after=after, limit=limit)
    candidates = select(runs.c.number).where(*conditions, _may_hold(connection, caller, phrase))
    numbers = newest(candidates, item=itemgetter("number"), after=after, limit=RUNS_PER_SEARCH)
    query = _RUNS.select.where(is_among(connection, runs.c.number, numbers.items), _holds(connection, phrase))
    found = newest(query, item=to_run, after=None, limit=limit)
    return Page(found.items, found.next or numbers.next)


def count(connection: Connection, caller: Caller, **filters: Any) -> int:
    query = select(func.count()).select_from(runs).where(*_conditions(caller, **filters))
    return connection.execute(query).scalar_one()


def count_in_process(connection: Connection, process_id: str, status: ActiveStatus) -> int:
    """Inside a write, this and the two counts below lock what they count, so that a limit holds."""
    locks.lock(connection, "runs of process", process_id)
    return connection.execute(_COUNT.where(runs.c.process_id == process_id), {"status": status}).scalar_one()


def count_queued_for(connection: Connection, process_id: str) -> int:
    """Count the runs queued in this process, and those that any process may take."""
    locks.lock(connection, "runs of process", process_id)
    ours = (runs.c.process_id == process_id) | runs.c.process_id.is_(None)
    return connection.execute(_COUNT.where(ours), {"status": "queued"}).scalar_one()


def count_of_owner(connection: Connection, session: Session, status: ActiveStatus) -> int:
    """Count the runs with this status in all sessions of this session's owner."""
    locks.lock(connection, "runs of user", session.workspace, session.user)
    owned = exists().where(
        sessions.c.id == runs.c.session_id, sessions.c.workspace == session.workspace, sessions.c.user == session.user
    )
    return connection.execute(_COUNT.where(owned), {"status": status}).scalar_one()


def totals(connection: Connection, caller: Caller, node: str) -> RunTotals:
    microseconds = type_coerce(runs.c.ended_at, BigInteger) - type_coerce(runs.c.started_at, BigInteger)
    query = select(
        func.count(),
        func.count(case((runs.c.status == "completed", 1))),
        func.count(case((runs.c.status == "failed", 1))),
        func.avg(case((runs.c.status != "cancelled", microseconds))),
        func.max(runs.c.created_at),
    )
    found = connection.execute(query.select_from(runs).where(*_conditions(caller, node=node)))
    count, completed, failed, mean, last = found.one()
    if mean is not None:
        mean = float(mean) - _microseconds_waited(connection, caller, node) / (completed + failed)
    return RunTotals(count, completed, failed, None if mean is None else max(mean, 0) / 1e6, last)


def _microseconds_waited(connection: Connection, caller: Caller, node: str) -> float:
    """How long a node's completed and failed runs waited for people, in all. A wait ends with its last answer."""
    began, ended = (type_coerce(interrupt_rows.c[name], BigInteger) for name in ("created_at", "answered_at"))
    waits = (
        select((func.max(ended) - func.min(began)).label("length"))
        .select_from(interrupt_rows.join(runs).join(sessions))
        .where(visible_to(caller), runs.c.node == node, runs.c.status.in_(("completed", "failed")))
        .group_by(interrupt_rows.c.run_id, interrupt_rows.c.wait_id)
    )
    return float(connection.scalar(select(func.sum(waits.subquery().c.length))) or 0)


def tool_call_counts(connection: Connection, run_ids: Collection[str]) -> dict[str, Counter[str]]:
    """How often each run called each tool, its members and subagents included."""
    used: dict[str, Counter[str]] = defaultdict(Counter)
    for run_id, message in messages_of(connection, run_ids):
        used[run_id].update(call.name for call in message.calls)
    return used


def messages_of(connection: Connection, run_ids: Collection[str]) -> Iterator[tuple[str, Message]]:
    """The messages of these runs and of their members and subagents, each with its run's id."""
    level = select(runs.c.session_id).where(runs.c.id.in_(run_ids))
    while connection.scalar(level.limit(1)):
        query = select(messages.c.run_id, messages.c.body).where(messages.c.session_id.in_(level))
        yield from connection.execute(query.where(messages.c.run_id.in_(run_ids)))
        children = sessions.alias()
        level = select(children.c.id).where(children.c.parent_id.in_(level))


def _conditions(
    caller: Caller,
    changed_since: datetime | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    **equal: str | None,
) -> list[ColumnElement[bool]]:
    """The conditions for the caller's runs. A filter that is None matches every run."""
    conditions = filters_on(runs, **equal)
    if since is not None:
        conditions.append(runs.c.created_at >= since)
    if until is not None:
        conditions.append(runs.c.created_at < until)
    if equal.get("session_id") is None:
        conditions.append(runs.c.workspace == caller.workspace)
        conditions += [] if caller.is_admin else [runs.c.user == caller.user]
    else:  # with a condition on the run's own workspace, SQLite would read that index instead of the session's
        conditions.append(exists().where(sessions.c.id == equal["session_id"], visible_to(caller)))
    if changed_since is not None:
        conditions.append(runs.c.ended_at.is_(None) | (runs.c.ended_at >= changed_since))  # decided in the index
        asked_at = select(func.max(interrupt_rows.c.created_at)).where(interrupt_rows.c.run_id == runs.c.id)
        changed_at = func.coalesce(runs.c.ended_at, asked_at.scalar_subquery(), runs.c.started_at, runs.c.created_at)
        conditions.append(changed_at >= changed_since)
    return conditions


def _may_hold(connection: Connection, caller: Caller, phrase: str) -> ColumnElement[bool]:
    """False for the runs that the index of sessions rules out."""
    if (session_ids := search.candidate_sessions(connection, caller, phrase)) is None:
        return true()
    numbers = select(runs.c.number).correlate(None)
    # Only a completed run's prompt and answer are sure to be in a transcript, and so in the index.
    unindexed = numbers.where(runs.c.workspace == caller.workspace, runs.c.status != "completed")
    indexed = numbers.where(is_among(connection, runs.c.session_id, session_ids))
    return runs.c.number.in_(indexed.union_all(unindexed))


def _holds(connection: Connection, phrase: str) -> ColumnElement[bool]:
    return _contains(runs.c.prompt, phrase) | _contains(_answer_text(connection), phrase)


def _answer_text(connection: Connection) -> ColumnElement[str]:
    """A run's answer, as JSON if it is structured."""
    if connection.dialect.name == "sqlite":
        return func.json_extract(runs.c.reply, "$.content").cast(Text)  # REGEXP fails on a number
    without_nul = func.replace(type_coerce(runs.c.reply, Text), r"\u0000", r"\u0020")  # PostgreSQL's JSON has no NUL
    return without_nul.cast(JSON)["content"].as_string()


def _contains(column: ColumnElement[str], text: str) -> ColumnElement[bool]:
    """A case-insensitive match. SQLite's LIKE ignores the case of ASCII letters only."""
    if all(letter.isascii() or letter.lower() == letter.upper() for letter in text):
        return column.icontains(text, autoescape=True)
    cases = (sorted({form for form in (letter, letter.lower(), letter.upper()) if len(form) == 1}) for letter in text)
    pattern = "".join(f"[{''.join(forms)}]" if len(forms) > 1 else re.escape(forms[0]) for forms in cases)
    return column.regexp_match(pattern)


def _fetch(connection: Connection, query: Executable) -> list[Run]:
    return [_with_interrupts(connection, row) for row in connection.execute(query).mappings()]


def _with_interrupts(connection: Connection, row: Row) -> Run:
    run = _RUNS.from_row(row)
    return replace(run, interrupts=interrupts.open_in_run(connection, run.id)) if run.status == "waiting" else run
