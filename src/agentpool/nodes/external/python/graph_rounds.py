"""A LangGraph graph's supersteps as our rounds: their state for the debugger, and all that a re-run starts from."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, TypedDict, cast

from langchain_core.messages import convert_to_messages, messages_from_dict
from langgraph.channels.binop import BinaryOperatorAggregate  # pyright: ignore[reportMissingTypeStubs]
from langgraph.channels.delta import DeltaChannel  # pyright: ignore[reportMissingTypeStubs]
from langgraph.types import Overwrite
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from agentpool.errors import RunError
from agentpool.nodes.checkpoints import in_round, note_state
from agentpool.nodes.contract import mistakes
from agentpool.nodes.external.python.checkpoints import SavedCheckpoint, Thread, only
from agentpool.nodes.turn import Turn

_BASE = in_round(0, "thread")


class LangGraphAction(TypedDict):
    name: str
    arguments: dict[str, Any]


class LangGraphRound(TypedDict):
    checkpoint: str
    tasks: dict[str, str]
    """The name of each, by its id."""
    allowed: list[LangGraphAction]
    """What had been approved before it."""
    saved: SavedCheckpoint


class LangGraphRounds:
    def __init__(self, turn: Turn, deltas: Collection[str]) -> None:
        """The `deltas` are the channels that are rebuilt from all of their past writes."""
        self._turn = turn
        self._deltas = deltas
        self.all: list[LangGraphRound] = []
        while stored := turn.recall(in_round(len(self.all) + 1, "saved")):
            self.all.append(stored)
        self._first = max(len(self.all), 1)
        """Those before it are over, and a re-run's thread holds only a part of them."""

    @property
    def allowed(self) -> list[LangGraphAction]:
        return self._turn.recall("allowed") or []

    def allow(self, actions: list[LangGraphAction]) -> None:
        if new := [action for action in actions if action not in self.allowed]:
            self._turn.remember("allowed", [*self.allowed, *new])

    def begin(self, thread: Thread) -> None:
        """Keep what earlier turns left, unless each checkpoint holds all of it anyway."""
        if self._deltas or len(thread) > 1:
            self._turn.remember(_BASE, thread)

    def reach(self, snapshot: Mapping[str, Any]) -> None:
        """Take note of an item of the stream of checkpoints. One that the graph resumes from comes again."""
        checkpoint = snapshot["config"]["configurable"]["checkpoint_id"]
        if not (self.all and self.all[-1]["checkpoint"] == checkpoint):
            tasks = {task["id"]: task["name"] for task in snapshot["tasks"]}
            self.all.append(LangGraphRound(checkpoint=checkpoint, tasks=tasks, allowed=self.allowed, saved={}))
        if snapshot["tasks"] and isinstance(snapshot["values"], Mapping):
            note_state(self._turn, len(self.all), snapshot["values"])

    def keep(self, thread: Thread) -> None:
        for number, found in enumerate(self.all[self._first - 1 :], self._first):
            if found["tasks"]:
                kept = {**found, "saved": thread.get("", {}).get(found["checkpoint"], {})}
                if kept != self._turn.recall(key := in_round(number, "saved")):
                    self._turn.remember(key, kept)

    def thread(self) -> Thread:
        """The graph as it stood before the last round. That round's writes are left out, and its answers with them."""
        *older, last = self.all
        base: Thread = self._turn.recall(_BASE) or {}
        root = {found["checkpoint"]: only(found["saved"], self._deltas) for found in older}
        return {**base, "": {**base.get("", {}), **root, last["checkpoint"]: {**last["saved"], "writes": {}}}}


def update_of(graph: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Edits, which are JSON, as writes that replace what the channels hold. Raises `RunError`."""
    fields: list[str] = graph.stream_channels_list if hasattr(graph, "builder") else []
    update: dict[str, Any] = {}
    for name, value in changes.items():
        if name not in fields:
            raise RunError(f"The state has no {name!r}. It has {', '.join(fields) or 'no fields'}.", "invalid_input")
        channel = graph.channels[name]
        typed = _messages(value) if name == "messages" else _typed(name, channel.ValueType, value)
        update[name] = Overwrite(typed) if isinstance(channel, BinaryOperatorAggregate | DeltaChannel) else typed
    return update


def _typed(name: str, kind: Any, value: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except PydanticUserError:  # a type that pydantic cannot describe
        return value
    except ValidationError as error:
        raise RunError(f"That does not fit {name}. {mistakes(error)}", "invalid_input") from None


def _messages(given: Any) -> list[Any]:
    def read(item: Any) -> Any:
        if isinstance(item, dict) and "type" in item:
            return messages_from_dict([{"type": item["type"], "data": item}])[0]
        return convert_to_messages([cast(Any, item)])[0]

    try:
        if isinstance(given, list):
            return [read(item) for item in cast("list[Any]", given)]
    except (ValueError, TypeError, KeyError, NotImplementedError):
        pass
    raise RunError('messages must be a list of such as {"role": "user", "content": "Hello"}.', "invalid_input")
