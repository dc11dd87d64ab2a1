"""LangGraph's checkpoints as JSON. A turn works on them in memory, and stores them when it pauses or ends.

A LangGraph graph's supersteps as our rounds: their state for the debugger, and all that a re-run starts from.
"""

from __future__ import annotations

import base64
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict, cast

from langchain_core.messages import convert_to_messages, messages_from_dict
from langchain_core.runnables import RunnableConfig
from langgraph.channels.binop import BinaryOperatorAggregate  # pyright: ignore[reportMissingTypeStubs]
from langgraph.channels.delta import DeltaChannel  # pyright: ignore[reportMissingTypeStubs]
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_id,
    writes_sort_key,
)
from langgraph.types import Overwrite
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from agentpool.errors import RunError
from agentpool.messages import as_json
from agentpool.nodes.contract import mistakes
from agentpool.nodes.node import Turn
from agentpool.store.journal import in_round

Packed = Sequence[str]
"""A value as its format and its bytes in base64."""


class PendingWrite(TypedDict):
    task: str
    path: str
    index: int
    channel: str
    value: Packed


class SavedCheckpoint(TypedDict, total=False):
    parent: str | None
    head: Packed
    values: dict[str, Packed]
    writes: dict[str, PendingWrite]


Thread = dict[str, dict[str, SavedCheckpoint]]
"""Checkpoints by namespace and id. Ids sort by age."""


class LangGraphCheckpoints(BaseCheckpointSaver[int]):
    def __init__(self, thread: Thread) -> None:
        super().__init__()
        self.thread = thread

    def lasting(self, deltas: Collection[str]) -> Thread:
        """What the next turn needs. The `deltas` are channels that are rebuilt from all of their past writes."""
        # A namespace that holds a task's id belongs to one finished call of a subgraph.
        kept = {namespace: saved for namespace, saved in self.thread.items() if ":" not in namespace}
        *older, last = sorted(root := kept[""])
        kept[""] = {key: only(root[key], deltas) for key in (older if deltas else ())} | {last: root[last]}
        return kept

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        checkpoints = self._namespace(config)
        whole = [key for key, saved in checkpoints.items() if "head" in saved]
        if (key := get_checkpoint_id(config) or max(whole, default=None)) is None or key not in whole:
            return None
        saved = checkpoints[key]
        checkpoint, metadata = self._unpack(saved.get("head", ()))
        checkpoint["channel_values"] = {name: self._unpack(value) for name, value in saved.get("values", {}).items()}
        writes = sorted(
            saved.get("writes", {}).values(), key=lambda w: writes_sort_key(w["path"], w["task"], w["index"])
        )
        pending = [(write["task"], write["channel"], self._unpack(write["value"])) for write in writes]
        parent = saved.get("parent")
        return CheckpointTuple(_at(config, key), checkpoint, metadata, _at(config, parent) if parent else None, pending)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        saved = self._namespace(config).setdefault(checkpoint["id"], {})
        saved["values"] = {name: self._pack(value) for name, value in checkpoint["channel_values"].items()}
        saved["head"] = self._pack([{**checkpoint, "channel_values": {}}, metadata])
        if (parent := get_checkpoint_id(config)) != checkpoint["id"]:
            saved["parent"] = parent
        return _at(config, checkpoint["id"])

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        stored = self._namespace(config).setdefault(get_checkpoint_id(config) or "", {}).setdefault("writes", {})
        for position, (channel, value) in enumerate(writes):
            index = WRITES_IDX_MAP.get(channel, position)
            if index < 0 or f"{task_id}.{index}" not in stored:  # only the special writes replace earlier ones
                write = PendingWrite(
                    task=task_id, path=task_path, index=index, channel=channel, value=self._pack(value)
                )
                stored[f"{task_id}.{index}"] = write

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.get_tuple(config)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return self.put(config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self.put_writes(config, writes, task_id, task_path)

    def _namespace(self, config: RunnableConfig) -> dict[str, SavedCheckpoint]:
        return self.thread.setdefault(config.get("configurable", {}).get("checkpoint_ns", ""), {})

    def _pack(self, value: Any) -> Packed:
        kind, data = self.serde.dumps_typed(value)
        return [kind, base64.b64encode(data).decode()]

    def _unpack(self, packed: Packed) -> Any:
        return self.serde.loads_typed((packed[0], base64.b64decode(packed[1])))


def only(saved: SavedCheckpoint, channels: Collection[str]) -> SavedCheckpoint:
    values = {name: value for name, value in saved.get("values", {}).items() if name in channels}
    writes = {key: write for key, write in saved.get("writes", {}).items() if write["channel"] in channels}
    return {**saved, "values": values, "writes": writes}


def _at(config: RunnableConfig, checkpoint_id: str) -> RunnableConfig:
    given = config.get("configurable", {})
    place = {"thread_id": given["thread_id"], "checkpoint_ns": given.get("checkpoint_ns", "")}
    return {"configurable": {**place, "checkpoint_id": checkpoint_id}}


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
            self._turn.journal.record_state_before(len(self.all), as_json(snapshot["values"]))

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
