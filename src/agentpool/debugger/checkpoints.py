"""A run's checkpoints, read from its journal.

What a re-run takes over from the original: its session up to the run, and its journal up to the step.

Both go by lists of what may pass. Answers lie with a run's interrupts and grants with its session, so neither does.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import takewhile
from typing import Any, cast

from sqlalchemy import Connection

from agentpool.errors import Failure, NotFound
from agentpool.messages import Message
from agentpool.nodes.checkpoints import EDIT, STORED_CHECKPOINT, CheckpointStatus, StepEdit, StoredCheckpoint, in_round
from agentpool.records import Run, Session
from agentpool.requests import Caller
from agentpool.runs.execution import DATA_KEY
from agentpool.store import logs, runs, sessions, transcripts
from agentpool.store.logs import CHECKPOINT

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
        self.journal = logs.journal_of(connection, self.run.id)
        found = (
            STORED_CHECKPOINT.validate_python(value) for key, value in self.journal.items() if key.endswith(CHECKPOINT)
        )
        self.marks = {mark.path: mark for mark in sorted(found, key=lambda mark: (mark.reached_at, mark.path))}
        self._caller = caller
        self._redact = redact

    @property
    def paths(self) -> list[str]:
        return ["", *filter(None, self.marks)]

    @property
    def input(self) -> Any:
        """The run's own, as it was edited."""
        return self.edit("").get("input", self.journal.get(DATA_KEY, self.run.prompt))

    def edit(self, path: str) -> StepEdit:
        return self.journal.get(path + EDIT, {})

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
        state = self.journal.get(f"{mark.owner}#{in_round(mark.round, 'state')}", {}) | edit.get("state", {})
        given = state if mark.stateful and mark.input is None else edit.get("input", mark.input)
        output = self.journal.get(f"{path}#reply", {}).get("content", mark.output)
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


_ROUND = re.compile(r"round:(\d+):")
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


def journal_before(history: CheckpointHistory, lineage: Sequence[StoredCheckpoint]) -> dict[str, Any]:
    """The entries by which a new run replays up to the first of these steps, each of which lies inside the next."""
    rounds = {mark.owner: mark.round for mark in lineage}
    reached = [m for m in history.marks.values() if m.path and m.round <= rounds.get(m.owner, -1)]
    # A failure in an earlier round was one that its team went on after.
    done = {m.path for m in reached if m not in lineage and (m.status == "completed" or m.round < rounds[m.owner])}
    inside_done = tuple(f"{path}{separator}" for path in done for separator in "#/")
    edits = {mark.path + EDIT for mark in reached}
    seed: dict[str, Any] = {}
    for key, value in history.journal.items():
        path, _, name = key.partition("#")
        if key.startswith(inside_done):
            if name not in ("session", "usage"):
                seed[key] = {**value, "reused": True} if key.endswith(CHECKPOINT) else value
        elif key in edits or (path in rounds and _is_settled(name, rounds[path])):
            seed[key] = value
        elif key.startswith("#context:") and lineage:
            seed[key] = {teller: text for teller, text in value.items() if teller.startswith(inside_done)}
    return seed


def _is_settled(name: str, last_round: int) -> bool:
    if numbered := _ROUND.match(name):
        return int(numbered[1]) <= last_round
    return name == "definition" or bool(_REWRITTEN_INPUT.fullmatch(name))
