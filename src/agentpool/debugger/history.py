"""A run's checkpoints, read from its journal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, cast

from sqlalchemy import Connection

from agentpool.errors import Failure, NotFound
from agentpool.nodes.checkpoints import EDIT, STORED_CHECKPOINT, CheckpointStatus, StepEdit, StoredCheckpoint, in_round
from agentpool.requests import Caller
from agentpool.runs.execution import DATA_KEY
from agentpool.store import logs, runs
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
