"""A run's log as a follower reads it from the store, also once it has been pruned."""

from __future__ import annotations

from typing import NamedTuple

from sqlalchemy import Connection

from agentpool.events import Event, RunCancelled, RunStarted, replay
from agentpool.store import logs, runs, transcripts
from agentpool.store.records import Cursor, epoch_start


class EventRecord(NamedTuple):
    """An event, and where in which run's log it stands."""

    run_id: str
    position: int
    event: Event

    @property
    def cursor(self) -> Cursor:
        return Cursor(self.run_id, self.position)


def records_after(connection: Connection, session_id: str, run_id: str, after: int) -> list[EventRecord] | None:
    """The next stored events, or None if there will never be more."""
    if found := logs.read(connection, run_id, after):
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
