"""A run's checkpoints, and what a re-run reuses: the session up to the run, and the journal up to the step.

A re-run copies only what is listed here. It never copies answers or grants, so it asks for approvals again.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import accumulate, takewhile
from typing import Any, cast

from sqlalchemy import Connection

from agentpool.errors import Failure, NotFound
from agentpool.graphs.compiler import CONTEXT_PREFIX
from agentpool.messages import Message
from agentpool.records import Run, Session
from agentpool.requests import Caller
from agentpool.store import runs, sessions, transcripts
from agentpool.store.journal import CheckpointStatus, Journal, JournalKey, StepEdit, StoredCheckpoint

Redact = Callable[[str], str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    """A visit to a step or, with an empty `path`, the run itself. `state` is the graph's before the step."""

    path: str
    step: str
    graph: str
    status: CheckpointStatus
    input: Any
    state: dict[str, Any]
    output: Any
    error: Failure | None
    started_at: datetime | None
    ended_at: datetime | None
    edited: bool
    reused: bool
    can_rerun: bool


class CheckpointHistory:
    """What one caller may know of a run. Raises `NotFound` if that is nothing."""

    def __init__(self, connection: Connection, caller: Caller, run_id: str, redact: Redact) -> None:
        self.run = runs.get(connection, caller, run_id)
        self.journal = Journal.load(connection, self.run.id)
        found = filter(None, (turn.checkpoint for turn in self.journal.turns()))
        self.marks = {mark.path: mark for mark in sorted(found, key=lambda mark: (mark.reached_at, mark.path))}
        self._caller = caller
        self._redact = redact

    @property
    def paths(self) -> list[str]:
        return ["", *filter(None, self.marks)]

    @property
    def input(self) -> Any:
        """The run's own, as it was edited."""
        data = self.journal.root.data
        return self.edit("").get("input", self.run.prompt if data is None else data)

    def edit(self, path: str) -> StepEdit:
        return self.journal.at(path).edit or {}

    def lineage(self, path: str) -> list[StoredCheckpoint] | None:
        """A step and those around it, the innermost first. None if anything but steps leads to it."""
        if not path:
            return []
        above = self.lineage(mark.owner) if (mark := self.marks.get(path)) else None
        return None if above is None else [self.marks[path], *above]

    def status(self, status: CheckpointStatus) -> CheckpointStatus:
        """An ending closes whatever was still open."""
        return "cancelled" if self.run.ended_at and status in ("paused", "running", "waiting") else status

    def shown(self, value: Any, mark: StoredCheckpoint | None = None) -> Any:
        if mark and mark.withheld and not self._caller.is_admin:
            return None
        return _redacted(value, self._redact)

    def checkpoint(self, path: str) -> Checkpoint:
        if not path:
            return self._root()
        if (mark := self.marks.get(path)) is None:
            raise NotFound(f"The run has no checkpoint {path!r}.")
        edit = self.edit(path)
        state = self.journal.at(mark.owner).state_before(mark.round) | edit.get("state", {})
        given = state if mark.stateful and mark.input is None else edit.get("input", mark.input)
        output = reply.content if (reply := self.journal.at(path).reply) else mark.output
        return Checkpoint(
            path=path,
            step=mark.step,
            graph=mark.graph,
            status=self.status(mark.status),
            input=self.shown(given, mark),
            state=self.shown(state, mark) or {},
            output=self.shown(output, mark),
            error=mark.error,
            started_at=mark.started_at,
            ended_at=mark.ended_at,
            edited=bool(edit),
            reused=mark.reused,
            can_rerun=self.lineage(path) is not None,
        )

    def _root(self) -> Checkpoint:
        run, mark = self.run, self.marks.get("")
        status = "running" if run.status == "queued" else run.status
        return Checkpoint(
            path="",
            step=run.node,
            graph=run.node,
            status="paused" if status == "waiting" and mark and mark.status == "paused" else status,
            input=self.shown(self.input),
            state={},
            output=self.shown(run.reply and run.reply.content),
            error=run.error,
            started_at=run.started_at,
            ended_at=run.ended_at,
            edited=bool(self.edit("")),
            reused=False,
            can_rerun=True,
        )


def _redacted(value: Any, redact: Redact) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item, redact) for key, item in cast("dict[str, Any]", value).items()}
    if isinstance(value, list):
        return [_redacted(item, redact) for item in cast("list[Any]", value)]
    return redact(value) if isinstance(value, str) else value


_REWRITTEN_INPUT = re.compile(r"\w*middleware\.\d+\.before")


def session_before(connection: Connection, caller: Caller, run: Run) -> tuple[Session, list[Message]]:
    """A fork of the run's session without the run and what followed, and the messages that the run was sent."""
    source = sessions.get(connection, caller, run.session_id)
    messages = transcripts.load(connection, source.id)
    sent = [m for m in messages if m.run_id == run.id and not (m.node or m.summarizes)]
    began = run.started_at or run.created_at
    earlier = list(takewhile(lambda m: m.run_id != run.id and m.created_at <= began, messages))
    kept = {"node": run.node, "cwd": source.cwd, "state": source.state, "title": source.title}
    fork = sessions.create(
        connection, caller, forked_from=source.id, forked_at=earlier[-1].id if earlier else None, **kept
    )
    transcripts.append(connection, ((fork.id, replace(message, run_id=None)) for message in earlier))
    return fork, sent


def journal_before(history: CheckpointHistory, lineage: Sequence[StoredCheckpoint]) -> Journal:
    """The entries by which a new run replays up to the first of these steps, each of which lies inside the next."""
    rounds = {mark.owner: mark.round for mark in lineage}
    reached = [m for m in history.marks.values() if m.path and m.round <= rounds.get(m.owner, -1)]
    # A failure in an earlier round was one that its team went on after.
    done = {m.path for m in reached if m not in lineage and (m.status == "completed" or m.round < rounds[m.owner])}

    def is_done(key: JournalKey) -> bool:
        return not done.isdisjoint(accumulate(key.path.split("/"), lambda above, part: f"{above}/{part}"))

    old, new = history.journal, Journal()
    for key in old:
        if is_done(key):
            if key.name not in ("session", "usage"):
                new.put(key, old.get(key))
        elif key.path in rounds and _is_decided(key, rounds[key.path]):
            new.put(key, old.get(key))
        elif not key.path and key.name.startswith(CONTEXT_PREFIX) and lineage:
            new.put(key, {teller: text for teller, text in old.get(key).items() if is_done(JournalKey(teller, ""))})
    for turn in new.turns():
        if turn.checkpoint:
            turn.checkpoint = replace(turn.checkpoint, reused=True)
    for mark in reached:
        if edit := history.edit(mark.path):
            new.at(mark.path).edit = edit
    return new


def _is_decided(key: JournalKey, last_round: int) -> bool:
    if key.round is not None:
        return key.round <= last_round
    return key.name == "definition" or bool(_REWRITTEN_INPUT.fullmatch(key.name))
