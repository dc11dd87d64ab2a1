"""What a run writes while it works: its events and journal, and with them its messages and child sessions.

A run's log as a follower reads it from the store, also once it has been pruned.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, cast

from sqlalchemy import Connection, bindparam, exists, select

from agentpool.events import Event, RunCancelled, RunStarted, replay
from agentpool.interrupts import Interrupt
from agentpool.messages import Message
from agentpool.records import EventRecord, Session, epoch_start
from agentpool.requests import RunOptions
from agentpool.store import change_topics, interrupts, notes, runs, schema, sessions, transcripts
from agentpool.store.journal import is_checkpoint
from agentpool.store.schema import events, journal
from agentpool.store.statements import PreparedStatement

BATCHES_PER_READ = 64
RUNS_PER_PRUNE = 500

_INSERT = events.insert()
_INSERT_IF_OWNED = PreparedStatement(
    events.insert().from_select(
        ["run_id", "position", "batch"],
        select(schema.runs.c.id, *(bindparam(name, type_=events.c[name].type) for name in ("position", "batch"))).where(
            schema.runs.c.id == bindparam("run"), schema.runs.c.epoch == bindparam("epoch")
        ),
    )
)
_EPOCHS = select(schema.runs.c.id, schema.runs.c.epoch).where(schema.runs.c.id.in_(bindparam("ids", expanding=True)))
_FORGET = PreparedStatement(
    journal.delete().where(journal.c.run_id == bindparam("run_id"), journal.c.key == bindparam("key"))
)
_RECORD = PreparedStatement(journal.insert())


# Calling `list[Event]` takes ten times as long, and every batch of every run makes a `RunChanges`.
_no_items = cast(Callable[[], list[Any]], list)
_no_keys = cast(Callable[[], dict[Any, Any]], dict)


@dataclass(slots=True)
class RunChanges:
    """What the owner of a run, in `epoch`, has to store. It is stored whole or not at all."""

    run_id: str
    session_id: str
    epoch: int
    position: int = 0
    """That of the last of `events`."""
    events: list[Event] = field(default_factory=_no_items)
    children: list[Session] = field(default_factory=_no_items)
    messages: list[tuple[str, Message]] = field(default_factory=_no_items)
    revisions: dict[tuple[str, str], Message | None] = field(default_factory=_no_keys)
    """By session and message id; None removes the message."""
    journal: dict[str, Any] = field(default_factory=_no_keys)
    interrupts: tuple[Interrupt, ...] = ()
    notes: tuple[tuple[str, str, Any], ...] = ()
    """The kind, key and value of notes beside the session."""
    run: dict[str, Any] = field(default_factory=_no_keys)
    """New values for the run's row."""
    session: dict[str, Any] = field(default_factory=_no_keys)
    """New values for its session's row."""

    @property
    def besides_events(self) -> bool:
        rows = self.children or self.messages or self.revisions or self.journal or self.interrupts or self.notes
        return bool(rows or self.run or self.session)


def apply(connection: Connection, all_changes: Sequence[RunChanges]) -> set[str]:
    """Store the changes of many runs at once. Return the runs whose writer no longer owns them."""
    owned = all_changes
    batches = [
        {"run": c.run_id, "epoch": c.epoch, "position": c.position, "batch": c.events} for c in owned if c.events
    ]
    # Nearly always each run has events and still is its writer's, and then their count proves it.
    if not batches or _INSERT_IF_OWNED.execute(connection, batches) != len(owned):
        current = {(row.id, row.epoch) for row in connection.execute(_EPOCHS, {"ids": [c.run_id for c in owned]})}
        owned = [changes for changes in all_changes if (changes.run_id, changes.epoch) in current]
    _write_besides_events(connection, [changes for changes in owned if changes.besides_events])
    change_topics.announce(connection, *(changes.session_id for changes in owned))
    if any(changes.interrupts for changes in owned):
        change_topics.announce(connection, change_topics.WAITS)
    return {changes.run_id for changes in all_changes} - {changes.run_id for changes in owned}


def write(connection: Connection, *owned: RunChanges) -> None:
    if batches := [{"run_id": c.run_id, "position": c.position, "batch": c.events} for c in owned if c.events]:
        connection.execute(_INSERT, batches)
    _write_besides_events(connection, owned)


def _write_besides_events(connection: Connection, owned: Sequence[RunChanges]) -> None:
    if not owned:
        return
    if children := [child for changes in owned for child in changes.children]:
        sessions.insert(connection, *children)
    transcripts.append(connection, (addition for changes in owned for addition in changes.messages))
    if entries := [{"run_id": c.run_id, "key": key, "value": value} for c in owned for key, value in c.journal.items()]:
        _FORGET.execute(connection, [{"run_id": entry["run_id"], "key": entry["key"]} for entry in entries])
        _RECORD.execute(connection, entries)
    for changes in owned:
        for (session_id, message_id), revised in changes.revisions.items():
            transcripts.revise(connection, session_id, message_id, revised)
        interrupts.insert(connection, changes.interrupts)
        for kind, key, value in changes.notes:
            notes.update(connection, changes.session_id, kind, key, lambda _, value=value: value)
        if changes.run:
            runs.update(connection, changes.run_id, **changes.run)
        if changes.session:
            sessions.update(connection, changes.session_id, **changes.session)


def read(connection: Connection, run_id: str, after: int) -> list[tuple[int, Event]]:
    """Some of the events that follow a position, each with its own."""
    query = select(events.c.position, events.c.batch).where(events.c.run_id == run_id, events.c.position > after)
    return [
        (position, event)
        for last, batch in connection.execute(query.order_by(events.c.position).limit(BATCHES_PER_READ))
        for position, event in enumerate(batch, last - len(batch) + 1)
        if position > after
    ]


def prune(connection: Connection, ended_before: datetime) -> int:
    """Drop the events of some runs that ended long ago, with journals that hold no checkpoint, and say of how many."""
    old = exists().where(schema.runs.c.id == events.c.run_id, schema.runs.c.ended_at < ended_before)
    run_ids = connection.scalars(select(events.c.run_id).where(old).distinct().limit(RUNS_PER_PRUNE)).all()
    stepped = select(journal.c.run_id).where(journal.c.run_id.in_(run_ids), is_checkpoint())
    connection.execute(events.delete().where(events.c.run_id.in_(run_ids)))
    _forget(connection, {*run_ids} - {*connection.scalars(stepped)})
    return len(run_ids)


def prune_checkpoints(connection: Connection, ended_before: datetime) -> int:
    """Drop some of the journals that `prune` spared, and say how many."""
    kept = exists().where(journal.c.run_id == schema.runs.c.id)
    old = select(schema.runs.c.id).where(schema.runs.c.ended_at < ended_before, kept)
    run_ids = connection.scalars(old.limit(RUNS_PER_PRUNE)).all()
    _forget(connection, run_ids)
    return len(run_ids)


def _forget(connection: Connection, run_ids: Collection[str]) -> None:
    """Drop what is kept only for a re-run."""
    connection.execute(journal.delete().where(journal.c.run_id.in_(run_ids)))
    with_options = schema.runs.c.id.in_(run_ids), schema.runs.c.options.is_not(None)
    stored = connection.execute(select(schema.runs.c.id, schema.runs.c.options).where(*with_options))
    # A prompt version alone is small, and stays. Empty options mark the others as pruned.
    large = [row.id for row in stored if replace(row.options, prompt_version=None) != RunOptions()]
    connection.execute(schema.runs.update().where(schema.runs.c.id.in_(large)).values(options=RunOptions()))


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
    # The log was pruned. Tell the run again from its transcript, in an epoch of its own.
    said = [message for message in transcripts.load(connection, session_id, run_id) if message.node]
    snapshot = enumerate([RunStarted(session_id, run_id, run.node), *replay(session_id, said), ending], 1)
    records = (EventRecord(run_id, epoch_start(run.epoch + 1) + number, event) for number, event in snapshot)
    return [record for record in records if record.position > after] or None
