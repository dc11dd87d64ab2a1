"""A run's checkpoints, and what a re-run reuses: the session up to the run, and the journal up to the step.

A re-run never copies answers or grants, so it asks for approvals again.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from typing import Any

from sqlalchemy import Connection

from agentpool.errors import Failure, NotFound, RunError
from agentpool.graphs.plan_run import render_input, with_changes
from agentpool.messages import Message, map_strings
from agentpool.records import Run, Session
from agentpool.requests import Caller
from agentpool.runs.sessions import create_fork
from agentpool.store import runs, sessions, transcripts
from agentpool.store.journal import CheckpointStatus, Journal, StepEdit, StoredCheckpoint

Redact = Callable[[str], str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkpoint:
    """A visit to a step or, with an empty `path`, the run itself. `state` is the graph's before the step.

    `visit` counts the rounds in which the step has run, from 1. The items of a map share theirs.
    `exception` is what the user's code raised, with its file and line. Only an admin is given it.
    """

    path: str
    step: str
    graph: str
    visit: int
    status: CheckpointStatus
    input: Any
    state: dict[str, Any]
    output: Any
    error: Failure | None
    exception: str | None
    started_at: datetime | None
    ended_at: datetime | None
    edited: bool
    reused: bool
    can_rerun: bool


class CheckpointHistory:
    """A run's checkpoints as one caller may see them. Raises `NotFound` if the caller may not see the run."""

    def __init__(self, connection: Connection, caller: Caller, run_id: str, redact: Redact) -> None:
        self.run = runs.get(connection, caller, run_id)
        self.journal = Journal.load(connection, self.run.id)
        checkpoints = filter(None, (turn.checkpoint for turn in self.journal.turns()))
        self.stored = {step.path: step for step in sorted(checkpoints, key=lambda step: (step.reached_at, step.path))}
        self._caller = caller
        self._redact = redact

    @property
    def paths(self) -> list[str]:
        """The path of each checkpoint in the order reached, starting with the run's own, which is empty."""
        return ["", *filter(None, self.stored)]

    @property
    def input(self) -> Any:
        """The run's input, with any edit applied."""
        data = self.journal.root.data
        return self.edit("").get("input", self.run.prompt if data is None else data)

    def edit(self, path: str) -> StepEdit:
        return self.journal.at(path).edit or {}

    def enclosing_steps(self, path: str) -> list[StoredCheckpoint] | None:
        """A step and the steps around it, innermost first. None if a delegation or subgraph lies in between."""
        if not path:
            return []
        outer = self.enclosing_steps(step.owner) if (step := self.stored.get(path)) else None
        return None if outer is None else [self.stored[path], *outer]

    def status(self, status: CheckpointStatus) -> CheckpointStatus:
        """The status to show. Whatever was still open when the run ended counts as cancelled."""
        return "cancelled" if self.run.ended_at and status in ("paused", "running", "waiting") else status

    def visible(self, value: Any, step: StoredCheckpoint | None = None) -> Any:
        """A value with secrets hidden, or None if middleware withheld the step and the caller is no admin."""
        if step and step.withheld and not self._caller.is_admin:
            return None
        return map_strings(value, self._redact)

    def exception(self, path: str) -> str | None:
        if (step := self.stored.get(path)) and step.inline and step.error:  # it raised in its owner's turn
            path = path if self.journal.at(path).exception else step.owner
        return self.journal.at(path).exception if self._caller.is_admin else None

    def checkpoint(self, path: str) -> Checkpoint:
        if not path:
            return self._root()
        if (step := self.stored.get(path)) is None:
            raise NotFound(f"The run has no checkpoint {path!r}.")
        edit = self.edit(path)
        changes = edit.get("state", {}) if step.started_at else self._round_changes(step)
        state = self.journal.at(step.owner).state_before(step.round) | changes
        if step.stateful and step.input is None:
            step_input = state
        else:
            step_input = edit["input"] if "input" in edit else self._input_after(changes, step, state)
        output = reply.content if (reply := self.journal.at(path).reply) else step.output
        return Checkpoint(
            path=path,
            step=step.step,
            graph=step.graph,
            visit=bisect_right(self._rounds[step.owner, step.step], step.round),
            status=self.status(step.status),
            input=self.visible(step_input, step),
            state=self.visible(state, step) or {},
            output=self.visible(output, step),
            error=step.error,
            exception=self.exception(path),
            started_at=step.started_at,
            ended_at=step.ended_at,
            edited=bool(edit),
            reused=step.reused,
            can_rerun=self.enclosing_steps(path) is not None,
        )

    def _round_changes(self, step: StoredCheckpoint) -> dict[str, Any]:
        """The steps of a round share their state, so an edit at one holds for all that have yet to begin."""
        edited = (it for it in self._edited if (it.owner, it.round) == (step.owner, step.round))
        return {key: value for it in edited for key, value in self.edit(it.path).get("state", {}).items()}

    @cached_property
    def _rounds(self) -> dict[tuple[str, str], list[int]]:
        """The rounds in which each step ran, in order, by its owner and its name."""
        rounds: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
        for step in self.stored.values():
            rounds[step.owner, step.step].add(step.round)
        return {step: sorted(numbers) for step, numbers in rounds.items()}

    @cached_property
    def _edited(self) -> list[StoredCheckpoint]:
        return [step for step in self.stored.values() if self.edit(step.path)]

    def _input_after(self, changes: Mapping[str, Any], step: StoredCheckpoint, state: Mapping[str, Any]) -> Any:
        """A step that has yet to begin will make its input from the changed state."""
        if step.started_at or not changes or not (prompt := self.journal.at(step.path).prompt):
            return step.input
        try:
            return render_input(with_changes(prompt, changes), state)
        except RunError:  # the step will fail with this error, unless it is given an input
            return None

    def _root(self) -> Checkpoint:
        run, step = self.run, self.stored.get("")
        status = "running" if run.status == "queued" else run.status
        return Checkpoint(
            path="",
            step=run.node,
            graph=run.node,
            visit=1,
            status="paused" if status == "waiting" and step and step.status == "paused" else status,
            input=self.visible(self.input),
            state={},
            output=self.visible(run.reply and run.reply.content),
            error=run.error,
            exception=self.exception(""),
            started_at=run.started_at,
            ended_at=run.ended_at,
            edited=bool(self.edit("")),
            reused=False,
            can_rerun=True,
        )


def fork_before(connection: Connection, caller: Caller, run: Run) -> tuple[Session, list[Message]]:
    """Fork the run's session as it was before the run. Returns the fork, and the run's input messages."""
    source = sessions.get(connection, caller, run.session_id)
    messages = transcripts.load(connection, source.id)
    sent = [m for m in transcripts.visible(connection, source.id, run.id) if not m.node and m.status != "failed"]
    began = run.started_at or run.created_at
    earlier = list(takewhile(lambda m: m.run_id != run.id and m.created_at <= began, messages))
    return create_fork(connection, caller, source, earlier, node=run.node), sent


def journal_before(history: CheckpointHistory, steps: Sequence[StoredCheckpoint]) -> Journal:
    """The journal that lets a new run replay up to the first of these steps, each of which is inside the next."""
    rounds = {step.owner: step.round for step in steps}
    reached = [step for step in history.stored.values() if step.path and step.round <= rounds.get(step.owner, -1)]
    # A step that failed in an earlier round is reused too, since its team continued after the failure.
    finished = {
        step.path
        for step in reached
        if step not in steps and (step.status == "completed" or step.round < rounds[step.owner])
    }
    journal = history.journal.copy_for_rerun(finished, rounds)
    for step in reached:
        if edit := history.edit(step.path):
            journal.at(step.path).edit = edit
    return journal
