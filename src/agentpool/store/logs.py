"""A run's log in the store: its events and journal, written in batches with its messages and child sessions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, cast

from sqlalchemy import Boolean, Connection, Table, and_, bindparam, exists, select

from agentpool.events import Event, RunCancelled, RunCompleted, RunStarted, replay
from agentpool.interrupts import Interrupt
from agentpool.messages import Message
from agentpool.records import EventRecord, Session, epoch_start
from agentpool.requests import RunOptions
from agentpool.store import (
    interrupts,
    ledger,
    locks,
    model_requests,
    notes,
    runs,
    schema,
    sessions,
    steering,
    transcripts,
)
from agentpool.store.database import NEW_INTERRUPTS, Database, announce
from agentpool.store.event_batches import pack, unpack
from agentpool.store.journal import Journal, is_checkpoint
from agentpool.store.ledger import LedgerEntry
from agentpool.store.model_requests import RequestRows
from agentpool.store.schema import events, journal
from agentpool.store.statements import PreparedStatement, is_among

BATCHES_PER_READ = 64
RUNS_PER_PRUNE = 500

_ENDING_COLUMNS = ("status", "ended_at", "request", "reply", "position")
_INSERT = events.insert()
_IS_STEERED = exists().where(schema.steering.c.run_id == schema.runs.c.id, steering.IS_PENDING)
_INSERT_IF_OWNED = PreparedStatement(
    events.insert().from_select(
        ["run_id", "position", "batch"],
        select(schema.runs.c.id, *(bindparam(name, type_=events.c[name].type) for name in ("position", "batch"))).where(
            schema.runs.c.id == bindparam("run"),
            schema.runs.c.epoch == bindparam("epoch"),
            ~and_(bindparam("ends", type_=Boolean), _IS_STEERED),
        ),
    )
)
_DELETE_BATCHES = PreparedStatement(
    events.delete().where(
        events.c.run_id == bindparam("run"),
        events.c.position > bindparam("after"),
        events.c.position < bindparam("before"),
    )
)
_DELETE_ENTRY = PreparedStatement(
    journal.delete().where(journal.c.run_id == bindparam("run_id"), journal.c.key == bindparam("key"))
)
_INSERT_ENTRY = PreparedStatement(journal.insert())


# Calling `list[Event]` takes ten times as long, and every batch of every run makes a `RunChanges`.
_no_items = cast(Callable[[], list[Any]], list)
_no_keys = cast(Callable[[], dict[Any, Any]], dict)


@dataclass(slots=True)
class RunChanges:
    """One batch of a run's writes, from its owner in `epoch`. It is stored whole or not at all."""

    run_id: str
    session_id: str
    epoch: int
    position: int = 0
    """The position of the last of `events`."""
    events: list[Event] = field(default_factory=_no_items)
    replaces_batches: bool = False
    """Whether `events` begins with events that are already stored, whose rows this batch replaces."""
    children: list[Session] = field(default_factory=_no_items)
    messages: list[tuple[str, Message]] = field(default_factory=_no_items)
    revisions: dict[tuple[str, str], Message | None] = field(default_factory=_no_keys)
    """By session and message id; None removes the message."""
    replaced_ids: Sequence[str] = ()
    """The messages of its session that the run replaces."""
    journal: dict[str, Any] = field(default_factory=_no_keys)
    interrupts: tuple[Interrupt, ...] = ()
    notes: tuple[tuple[str, str, Any], ...] = ()
    """The kind, key and value of each session note."""
    steering_ids: list[str] = field(default_factory=_no_items)
    """The steering messages that the run has taken. They are among `messages`."""
    writes: list[Callable[[Connection], object]] = field(default_factory=_no_items)
    """Further writes for the same transaction, such as entries of the audit log."""
    model_requests: list[RequestRows] = field(default_factory=_no_items)
    ledger: list[LedgerEntry] = field(default_factory=_no_items)
    """Stored even if the run has moved to another process or was deleted, since the money is spent."""
    run: dict[str, Any] = field(default_factory=_no_keys)
    """New values for the run's row."""
    session: dict[str, Any] = field(default_factory=_no_keys)
    """New values for its session's row."""

    @property
    def ends_run(self) -> bool:
        return "ended_at" in self.run

    @property
    def has_other_rows(self) -> bool:
        rows = self.children or self.messages or self.revisions or self.journal or self.interrupts or self.notes
        return bool(rows or self.replaced_ids or self.writes or self.model_requests or self.run or self.session)


def apply(connection: Connection, all_changes: Sequence[RunChanges]) -> set[str]:
    """Store the changes of the runs that are still in their writer's epoch.

    Returns the ids of the runs that their writers have lost: the others, and those that a steering message requeued.
    """
    locks.lock_sessions(connection, {changes.session_id for changes in all_changes})
    owned, steered = all_changes, list[RunChanges]()
    batches = [
        {"run": c.run_id, "epoch": c.epoch, "position": c.position, "batch": pack(c.events), "ends": c.ends_run}
        for c in owned
        if c.events
    ]
    # Usually every run has events and is still owned. The row count then proves that, and saves a query.
    if not batches or _INSERT_IF_OWNED.execute(connection, batches) != len(owned):
        epochs = runs.epochs(connection, [changes.run_id for changes in all_changes])
        owned = [changes for changes in all_changes if epochs.get(changes.run_id) == changes.epoch]
        steered = [changes for changes in owned if changes.ends_run and steering.pending(connection, changes.run_id)]
    if merged := [changes for changes in owned if changes.replaces_batches]:
        spans = [{"run": c.run_id, "after": c.position - len(c.events), "before": c.position} for c in merged]
        _DELETE_BATCHES.execute(connection, spans)
    _write_other_rows(connection, [changes for changes in owned if changes.has_other_rows and changes not in steered])
    requeued = {changes.run_id for changes in steered if _end_or_requeue(connection, changes)}
    if entries := [entry for changes in all_changes for entry in changes.ledger]:
        ledger.append(connection, entries)
    announce(connection, *(changes.session_id for changes in owned))
    if any(changes.interrupts for changes in owned):
        announce(connection, NEW_INTERRUPTS)
    return {changes.run_id for changes in all_changes} - {changes.run_id for changes in owned} | requeued


def write(connection: Connection, *owned: RunChanges) -> None:
    """Store changes without checking the epoch, for a caller that has checked it in this transaction."""
    if batches := [{"run_id": c.run_id, "position": c.position, "batch": pack(c.events)} for c in owned if c.events]:
        connection.execute(_INSERT, batches)
    _write_other_rows(connection, owned)


def read(connection: Connection, run_id: str, after: int) -> list[tuple[int, Event]]:
    """The next events after a position, each with its own position."""
    query = select(events.c.position, events.c.batch).where(events.c.run_id == run_id, events.c.position > after)
    rows = connection.execute(query.order_by(events.c.position).limit(BATCHES_PER_READ))
    return [
        (position, event)
        for last, batch in ((row.position, unpack(row.batch)) for row in rows)
        for position, event in enumerate(batch, last - len(batch) + 1)
        if position > after
    ]


def records_after(connection: Connection, session_id: str, run_id: str, after: int) -> list[EventRecord] | None:
    """The next stored events, or None if there will never be more."""
    if found := read(connection, run_id, after):
        return [EventRecord(run_id, position, event) for position, event in found]
    if (run := runs.by_id(connection, run_id)) is None:  # deleted with its session
        return [EventRecord(run_id, after + 1, RunCancelled(session_id, run_id))]
    if (ending := run.ending) is None:
        return []
    if after == run.position:
        return None
    # The log was pruned. Rebuild the events from the transcript, in an epoch of their own.
    written = [message for message in transcripts.load(connection, session_id, run_id) if message.node]
    snapshot = enumerate([RunStarted(session_id, run_id, run.node), *replay(session_id, written), ending], 1)
    records = (EventRecord(run_id, epoch_start(run.epoch + 1) + number, event) for number, event in snapshot)
    return [record for record in records if record.position > after] or None


async def prune(database: Database, ended_before: datetime) -> int:
    """Delete the events of a batch of old runs, and their journals unless those hold checkpoints. Return the count."""
    if run_ids := await database.read(_old_runs_in, events, ended_before):
        await database.write(_drop_log, run_ids)
    return len(run_ids)


async def prune_checkpoints(database: Database, ended_before: datetime) -> int:
    """Delete a batch of the journals that `prune` kept, and return how many."""
    if run_ids := await database.read(_old_runs_in, journal, ended_before):
        await database.write(_drop_rerun_data, run_ids)
    return len(run_ids)


def _old_runs_in(connection: Connection, table: Table, ended_before: datetime) -> Sequence[str]:
    """This may read the whole table, so it must not run on the writer's thread."""
    old = exists().where(schema.runs.c.id == table.c.run_id, schema.runs.c.ended_at < ended_before)
    return connection.scalars(select(table.c.run_id).where(old).distinct().limit(RUNS_PER_PRUNE)).all()


def _drop_log(connection: Connection, run_ids: Collection[str]) -> None:
    with_checkpoints = select(journal.c.run_id).where(is_among(connection, journal.c.run_id, run_ids), is_checkpoint())
    connection.execute(events.delete().where(is_among(connection, events.c.run_id, run_ids)))
    _drop_rerun_data(connection, {*run_ids} - {*connection.scalars(with_checkpoints)})


def _end_or_requeue(connection: Connection, changes: RunChanges) -> bool:
    """Store the last batch of a run that was steered. Returns True if the run was queued for another turn instead."""
    *earlier, ending = changes.events
    unread = {message.id for message in steering.pending(connection, changes.run_id)} - {*changes.steering_ids}
    if not (unread and isinstance(ending, RunCompleted) and not ending.reply.client_calls):
        write(connection, changes)
        steering.move_to_transcript(connection, changes.run_id, changes.session_id)
        return False
    entries = Journal(dict(changes.journal))
    entries.root.needs_follow_up = True
    kept = {name: value for name, value in changes.run.items() if name not in _ENDING_COLUMNS}
    values = {"events": earlier, "position": changes.position - 1, "journal": entries.rows}
    write(connection, replace(changes, **values, run={**kept, "status": "queued"}))
    return True


def _write_other_rows(connection: Connection, owned: Sequence[RunChanges]) -> None:
    if not owned:
        return
    if children := [child for changes in owned for child in changes.children]:
        sessions.insert(connection, *children)
    transcripts.append(connection, (addition for changes in owned for addition in changes.messages))
    if requests := [rows for changes in owned for rows in changes.model_requests]:
        model_requests.append(connection, requests)
    if entries := [{"run_id": c.run_id, "key": key, "value": value} for c in owned for key, value in c.journal.items()]:
        _DELETE_ENTRY.execute(connection, [{"run_id": entry["run_id"], "key": entry["key"]} for entry in entries])
        _INSERT_ENTRY.execute(connection, entries)
    for changes in owned:
        for (session_id, message_id), revised in changes.revisions.items():
            transcripts.revise(connection, session_id, message_id, revised)
        if changes.replaced_ids:
            transcripts.mark_replaced(connection, changes.session_id, changes.replaced_ids, changes.run_id)
        interrupts.insert(connection, changes.interrupts)
        if changes.steering_ids:
            steering.mark_taken(connection, changes.run_id, changes.steering_ids)
        for kind, key, value in changes.notes:
            notes.update(connection, changes.session_id, kind, key, lambda _, value=value: value)
        for write_more in changes.writes:
            write_more(connection)
        if changes.run:
            runs.update(connection, changes.run_id, **changes.run)
        if changes.session:
            sessions.update(connection, changes.session_id, **changes.session)


def _drop_rerun_data(connection: Connection, run_ids: Collection[str]) -> None:
    connection.execute(journal.delete().where(is_among(connection, journal.c.run_id, run_ids)))
    with_options = is_among(connection, schema.runs.c.id, run_ids), schema.runs.c.options.is_not(None)
    stored = connection.execute(select(schema.runs.c.id, schema.runs.c.options).where(*with_options))
    # A prompt version alone is small, and stays. Empty options mark the others as pruned.
    large = [row.id for row in stored if replace(row.options, prompt_version=None) != RunOptions()]
    connection.execute(schema.runs.update().where(schema.runs.c.id.in_(large)).values(options=RunOptions()))
