"""A run's journal: what its turns record so that a replay takes the same course.

It is stored as one row for each key, `{path of the turn}#{name}`. Paused runs depend on these keys, so keep them.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import accumulate
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

from pydantic import TypeAdapter
from sqlalchemy import ColumnElement, Connection, select
from typing_extensions import TypedDict  # the only one that pydantic takes on Python 3.11

from agentpool.errors import Failure
from agentpool.events import Progress
from agentpool.messages import Reply, Usage, now
from agentpool.store import schema
from agentpool.store.statements import is_among

T = TypeVar("T")

CheckpointStatus = Literal["paused", "running", Progress]

_ROUND = re.compile(r"round:(\d+):")
_REWRITTEN_INPUT = re.compile(r"\w*middleware\.\d+\.before")
_CONTEXT = "context:"


class JournalKey(NamedTuple):
    """Names an entry of the journal, or a question that a turn has asked."""

    path: str
    """The turn's place in the run: empty for the root, and `{parent's path}/{key of the call}` below it."""
    name: str

    def __str__(self) -> str:
        return f"{self.path}#{self.name}"

    @classmethod
    def parse(cls, key: str) -> Self:
        path, _, name = key.partition("#")
        return cls(path, name)

    def is_within(self, path: str) -> bool:
        """Whether it belongs to the turn at this path, or to a turn below it."""
        return self.path == path or self.path.startswith(f"{path}/")

    @property
    def round(self) -> int | None:
        """The number that `in_round` gave the name, if it did."""
        return int(found[1]) if (found := _ROUND.match(self.name)) else None


def in_round(number: int, name: str) -> str:
    """The name for a value that was decided before this round of steps ran. A re-run from that round reuses it."""
    return f"round:{number}:{name}"


class StepEdit(TypedDict, total=False):
    """The changes that a user has made at a checkpoint."""

    input: Any
    state: dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredCheckpoint:
    """One execution of a step. The state before it is stored with its round, and its output is its call's reply."""

    path: str
    step: str
    graph: str
    owner: str
    """The path of the turn that took the step."""
    session_id: str
    round: int
    inline: bool = False
    """The step writes in its owner's session."""
    stateful: bool = False
    """The step is given the state, unless it has an `input`."""
    withheld: bool = False
    """The step is part of an answer that middleware had not yet seen."""
    status: CheckpointStatus = "running"
    input: Any = None
    output: Any = None
    error: Failure | None = None
    reused: bool = False
    reached_at: datetime = field(default_factory=now)
    started_at: datetime | None = None
    ended_at: datetime | None = None


@dataclass(frozen=True, slots=True)
class Handoff:
    """The node that answers in place of a turn's own. There is no `reason` if an earlier turn handed over to it."""

    node: str
    reason: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class StepPrompt:
    """What a step's input is made from, besides the graph's state."""

    output: Any
    """What the edge carried."""
    source: str | None
    """The step whose latest output that is."""
    joined: tuple[str, ...]
    """After a join, the steps whose latest outputs it holds."""
    graph_input: Any
    template: str | None
    shared_prompt: str | None
    contexts: tuple[str, ...]


class _Entry(Generic[T]):
    """A typed attribute of `TurnJournal`. It reads as None until it is set."""

    def __init__(self, name: str, kind: Any) -> None:
        self.name = name
        self._adapter: TypeAdapter[T] = TypeAdapter(kind)

    def __get__(self, journal: TurnJournal, _: type) -> T | None:
        stored = journal.get(self.name)
        return None if stored is None else self._adapter.validate_python(stored)

    def __set__(self, journal: TurnJournal, value: T) -> None:
        journal.put(self.name, self._adapter.dump_python(value, mode="json"))


class TurnJournal:
    """The entries of one turn."""

    reply = _Entry[Reply]("reply", Reply)
    failure = _Entry[Failure]("failure", Failure)
    exception = _Entry[str]("exception", str)
    """What the user's code raised, and where."""
    usage = _Entry[Usage]("usage", Usage)
    session_id = _Entry[str]("session", str)
    """The child session that the turn writes in."""
    definition = _Entry[str]("definition", str)
    """The fingerprint of the node's plans and connections when the turn began."""
    checkpoint = _Entry[StoredCheckpoint]("checkpoint", StoredCheckpoint)
    prompt = _Entry[StepPrompt]("step_prompt", StepPrompt)
    """Kept for a paused step, to show its input after an edit of the state."""
    edit = _Entry[StepEdit]("edit", StepEdit)
    handoff = _Entry[Handoff]("handoff", Handoff)
    handed_over = _Entry[bool]("handed_over", bool)
    """The node's own work has ended, and that of the handoff's target has begun."""
    replaced_calls = _Entry[list[dict[str, Any]]]("replaced_calls", list[dict[str, Any]])
    """Root turn only: the tool calls of the turns that the run has replaced."""
    data = _Entry[Any]("data", Any)
    """Root turn only: an input that is not text, kept for a re-run."""
    outline = _Entry[Any]("outline", Any)
    """Root turn only: the node's graph when the run began."""
    breakpoints = _Entry[tuple[str, ...]]("breakpoints", tuple[str, ...])
    """Root turn only: the breakpoints, if they were replaced. The process that executes the run looks for them."""
    traceparent = _Entry[str]("traceparent", str)
    """Root turn only: keeps a run in one trace through its waits and crashes."""
    needs_follow_up = _Entry[bool]("needs_follow_up", bool)
    """Root turn only: the run has its answer, and was queued again for a steering message."""
    follow_ups = _Entry[tuple[str, ...]]("follow_ups", tuple[str, ...])
    """Root turn only: the id of the steering message that each follow-up turn answers."""
    has_passed = _Entry[bool]("has_passed", bool)
    """Root turn only: the run began while an earlier run of its session was paused."""

    def __init__(self, journal: Journal, path: str) -> None:
        self._journal = journal
        self.path = path

    def get(self, name: str) -> Any:
        """The JSON stored under a name, or None."""
        return self._journal.get(JournalKey(self.path, name))

    def put(self, name: str, value: Any) -> None:
        self._journal.put(JournalKey(self.path, name), value)

    def child(self, key: str) -> TurnJournal:
        """The entries of the turn that this one calls with this key."""
        return TurnJournal(self._journal, f"{self.path}/{key}")

    @property
    def is_finished(self) -> bool:
        return self.get("reply") is not None or self.get("failure") is not None

    def state_before(self, round: int) -> dict[str, Any]:
        return self.get(in_round(round, "state")) or {}

    def record_state_before(self, round: int, state: Any) -> None:
        if self.get(in_round(round, "state")) != state:
            self.put(in_round(round, "state"), state)

    @property
    def initial_state(self) -> dict[str, Any] | None:
        """A class agent's state before its first step."""
        return self.get(in_round(0, "state"))

    def record_initial_state(self, state: dict[str, Any]) -> None:
        self.put(in_round(0, "state"), state)

    def has_started(self, call_id: str) -> bool:
        """Whether a tool began to run for this call."""
        return bool(self.get(f"{call_id}.started"))

    def record_start(self, call_id: str, started: bool = True) -> None:
        self.put(f"{call_id}.started", started)


class Journal:
    """All entries of one run. `on_write` is given each new key and value, to store them."""

    def __init__(
        self, rows: dict[str, Any] | None = None, on_write: Callable[[str, Any], None] = lambda key, value: None
    ) -> None:
        self.rows = {} if rows is None else rows
        """The entries as they are stored."""
        self._on_write = on_write

    @classmethod
    def load(cls, connection: Connection, run_id: str) -> Self:
        rows = connection.execute(select(schema.journal).where(schema.journal.c.run_id == run_id))
        return cls({row.key: row.value for row in rows})

    def __iter__(self) -> Iterator[JournalKey]:
        return map(JournalKey.parse, self.rows)

    def get(self, key: JournalKey) -> Any:
        return self.rows.get(str(key))

    def put(self, key: JournalKey, value: Any) -> None:
        self.rows[str(key)] = value
        self._on_write(str(key), value)

    def at(self, path: str) -> TurnJournal:
        return TurnJournal(self, path)

    @property
    def root(self) -> TurnJournal:
        return self.at("")

    def turns(self) -> list[TurnJournal]:
        """Every turn that has recorded something."""
        return [self.at(path) for path in dict.fromkeys(key.rpartition("#")[0] for key in self.rows)]

    def context_for(self, node: str) -> dict[str, str]:
        """The texts that `context` connections have sent to a node, by the path of the sending step."""
        return self.root.get(f"{_CONTEXT}{node}") or {}

    def add_context(self, node: str, sender_path: str, text: str) -> None:
        self.root.put(f"{_CONTEXT}{node}", {**self.context_for(node), sender_path: text})

    def input_rewrites(self) -> dict[JournalKey, Any]:
        """The entries in which `before` hooks rewrote the run's input. Hooks that changed nothing are left out."""
        keys = (key for key in self if not key.path and _REWRITTEN_INPUT.fullmatch(key.name))
        return {key: value for key in keys if isinstance(value := self.get(key), dict)}

    def copy_for_rerun(self, finished: Collection[str], last_rounds: Mapping[str, int]) -> Journal:
        """The entries that let a new run replay up to a step. Their checkpoints are marked as reused.

        Args:
            finished: The paths of the turns whose results are reused, with all turns below them.
            last_rounds: For each turn above the step, by path, the last round whose routing is reused.
        """

        def is_finished(path: str) -> bool:
            return any(above in finished for above in accumulate(path.split("/"), "{}/{}".format))

        copy = Journal()
        for key in self:
            if is_finished(key.path):
                if key.name not in ("session", "usage"):  # they belong to the original run
                    copy.put(key, self.get(key))
            elif key.path in last_rounds and _is_decided_by(key, last_rounds[key.path]):
                copy.put(key, self.get(key))
            elif not key.path and key.name.startswith(_CONTEXT) and last_rounds:
                copy.put(key, {sender: text for sender, text in self.get(key).items() if is_finished(sender)})
        for turn in copy.turns():
            if turn.checkpoint:
                turn.checkpoint = replace(turn.checkpoint, reused=True)
        return copy


def _is_decided_by(key: JournalKey, last_round: int) -> bool:
    """Whether a turn writes this entry before the steps of that round run."""
    if key.round is not None:
        return key.round <= last_round
    return key.name == "definition" or bool(_REWRITTEN_INPUT.fullmatch(key.name))


def replaced_breakpoints(connection: Connection, run_ids: Collection[str]) -> dict[str, tuple[str, ...]]:
    """The breakpoints of those of these runs whose own were replaced, by run id."""
    rows = schema.journal.c
    query = select(rows.run_id, rows.value).where(
        is_among(connection, rows.run_id, run_ids), rows.key == str(JournalKey("", "breakpoints"))
    )
    return {run_id: tuple(value) for run_id, value in connection.execute(query)}


def is_checkpoint() -> ColumnElement[bool]:
    """The SQL condition for the rows that hold a checkpoint."""
    return schema.journal.c.key.endswith(str(JournalKey("", "checkpoint")))
