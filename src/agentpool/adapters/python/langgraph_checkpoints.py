"""A LangGraph graph's state as JSON: its checkpoints, the rounds that a re-run starts from, and edits to it.

The `TypedDict`s here are stored, so keep their keys. A delta channel is one that LangGraph rebuilds from all of its
past writes, so older checkpoints cannot be dropped while the graph has one.
"""

from __future__ import annotations

import base64
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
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
from agentpool.nodes.node import Turn
from agentpool.nodes.settings import describe_validation_error
from agentpool.store.journal import in_round

_BASE_KEY = in_round(0, "thread")
_APPROVED_KEY = "allowed"

_Packed = Sequence[str]
"""A serialized value: the name of its format, and its bytes in base64."""


class _SavedWrite(TypedDict):
    task: str
    path: str
    index: int
    channel: str
    value: _Packed


class _SavedCheckpoint(TypedDict, total=False):
    parent: str | None
    head: _Packed
    """The checkpoint without its channels' values, and its metadata. Missing while only writes have arrived."""
    values: dict[str, _Packed]
    writes: dict[str, _SavedWrite]


_Thread = dict[str, dict[str, _SavedCheckpoint]]
"""Checkpoints by namespace and id. The root graph's namespace is empty, and ids sort by age."""


class LangGraphCheckpointSaver(BaseCheckpointSaver[int]):
    """Keeps checkpoints in memory as JSON. The turn stores the `thread` when it pauses or ends."""

    def __init__(self, thread: _Thread) -> None:
        super().__init__()
        self.thread = thread

    def pruned(self, delta_channels: Collection[str]) -> _Thread:
        """The part of the thread that the next turn needs."""
        # A namespace with a task's id in it belongs to one finished call of a subgraph.
        kept = {namespace: saved for namespace, saved in self.thread.items() if ":" not in namespace}
        *older, last = sorted(root := kept[""])
        history = {key: _only_channels(root[key], delta_channels) for key in older if delta_channels}
        return {**kept, "": {**history, last: root[last]}}

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        checkpoints = self._namespace(config)
        complete = [key for key, saved in checkpoints.items() if "head" in saved]
        if (key := get_checkpoint_id(config) or max(complete, default=None)) is None or key not in complete:
            return None
        saved = checkpoints[key]
        checkpoint, metadata = self._unpack(saved.get("head", ()))
        checkpoint["channel_values"] = {name: self._unpack(value) for name, value in saved.get("values", {}).items()}
        writes = list(saved.get("writes", {}).values())
        writes.sort(key=lambda write: writes_sort_key(write["path"], write["task"], write["index"]))
        pending = [(write["task"], write["channel"], self._unpack(write["value"])) for write in writes]
        parent = _config_at(config, parent_id) if (parent_id := saved.get("parent")) else None
        return CheckpointTuple(_config_at(config, key), checkpoint, metadata, parent, pending)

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
        return _config_at(config, checkpoint["id"])

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        saved = self._namespace(config).setdefault(get_checkpoint_id(config) or "", {}).setdefault("writes", {})
        for position, (channel, value) in enumerate(writes):
            index = WRITES_IDX_MAP.get(channel, position)
            key = f"{task_id}.{index}"
            if index < 0 or key not in saved:  # only LangGraph's special writes replace earlier ones
                packed = self._pack(value)
                saved[key] = _SavedWrite(task=task_id, path=task_path, index=index, channel=channel, value=packed)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.get_tuple(config)

    async def aput(self, *args: Any, **kwargs: Any) -> RunnableConfig:
        return self.put(*args, **kwargs)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self.put_writes(config, writes, task_id, task_path)  # LangGraph passes `task_path` only if the signature has it

    def _namespace(self, config: RunnableConfig) -> dict[str, _SavedCheckpoint]:
        return self.thread.setdefault(config.get("configurable", {}).get("checkpoint_ns", ""), {})

    def _pack(self, value: Any) -> _Packed:
        format_name, data = self.serde.dumps_typed(value)
        return [format_name, base64.b64encode(data).decode()]

    def _unpack(self, packed: _Packed) -> Any:
        return self.serde.loads_typed((packed[0], base64.b64decode(packed[1])))


def _only_channels(saved: _SavedCheckpoint, channels: Collection[str]) -> _SavedCheckpoint:
    values = {name: value for name, value in saved.get("values", {}).items() if name in channels}
    writes = {key: write for key, write in saved.get("writes", {}).items() if write["channel"] in channels}
    return {**saved, "values": values, "writes": writes}


def _config_at(config: RunnableConfig, checkpoint_id: str) -> RunnableConfig:
    values = config.get("configurable", {})
    thread = {"thread_id": values["thread_id"], "checkpoint_ns": values.get("checkpoint_ns", "")}
    return {"configurable": {**thread, "checkpoint_id": checkpoint_id}}


class ApprovedAction(TypedDict):
    name: str
    arguments: dict[str, Any]


class LangGraphRound(TypedDict):
    """One superstep of the graph."""

    checkpoint: str
    tasks: dict[str, str]
    """The node of each task, by the task's id."""
    allowed: list[ApprovedAction]
    """The actions that were approved before this round."""
    saved: _SavedCheckpoint


class LangGraphRounds:
    """Journals a turn's supersteps as rounds, so that the debugger can show their state and re-run from any of them."""

    def __init__(self, turn: Turn, delta_channels: Collection[str]) -> None:
        self._turn = turn
        self._delta_channels = delta_channels
        self.all: list[LangGraphRound] = []
        while stored := turn.recall(in_round(len(self.all) + 1, "saved")):
            self.all.append(stored)
        self._first_open = max(len(self.all), 1)
        """Rounds before this number are never saved again: they are over, and a re-run has only part of their data."""

    @property
    def _approved(self) -> list[ApprovedAction]:
        return self._turn.recall(_APPROVED_KEY) or []

    def add_approved(self, actions: list[ApprovedAction]) -> None:
        if new := [action for action in actions if action not in self._approved]:
            self._turn.remember(_APPROVED_KEY, [*self._approved, *new])

    def add_checkpoint(self, snapshot: Mapping[str, Any]) -> None:
        """Start a round for an item of the `checkpoints` stream. A resumed graph repeats its last checkpoint."""
        checkpoint = snapshot["config"]["configurable"]["checkpoint_id"]
        if not (self.all and self.all[-1]["checkpoint"] == checkpoint):
            tasks = {task["id"]: task["name"] for task in snapshot["tasks"]}
            self.all.append(LangGraphRound(checkpoint=checkpoint, tasks=tasks, allowed=self._approved, saved={}))
        if snapshot["tasks"] and isinstance(snapshot["values"], Mapping):
            self._turn.journal.record_state_before(len(self.all), as_json(snapshot["values"]))

    def save_base(self, thread: _Thread) -> None:
        """Journal the checkpoints of earlier turns, unless each new checkpoint will hold the whole state anyway."""
        if self._delta_channels or len(thread) > 1:
            self._turn.remember(_BASE_KEY, thread)

    def save(self, thread: _Thread) -> None:
        """Journal each open round with its checkpoint."""
        for number, round_ in enumerate(self.all[self._first_open - 1 :], self._first_open):
            if round_["tasks"]:
                entry = {**round_, "saved": thread.get("", {}).get(round_["checkpoint"], {})}
                if entry != self._turn.recall(key := in_round(number, "saved")):
                    self._turn.remember(key, entry)

    def thread_before_last(self) -> _Thread:
        """The checkpoints as they were before the last round ran, so without its writes and its answers."""
        *older, last = self.all
        base: _Thread = self._turn.recall(_BASE_KEY) or {}
        root = {round_["checkpoint"]: _only_channels(round_["saved"], self._delta_channels) for round_ in older}
        return {**base, "": {**base.get("", {}), **root, last["checkpoint"]: {**last["saved"], "writes": {}}}}


def state_update(graph: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a person's JSON edits into writes that replace the channels' values. Raises `RunError` for a bad edit."""
    fields: list[str] = graph.stream_channels_list if hasattr(graph, "builder") else []
    update: dict[str, Any] = {}
    for name, value in changes.items():
        if name not in fields:
            raise RunError(f"The state has no {name!r}. It has {', '.join(fields) or 'no fields'}.", "invalid_input")
        channel = graph.channels[name]
        typed = _validate_messages(value) if name == "messages" else _validate(name, channel.ValueType, value)
        update[name] = Overwrite(typed) if isinstance(channel, BinaryOperatorAggregate | DeltaChannel) else typed
    return update


def _validate(name: str, value_type: Any, value: Any) -> Any:
    try:
        return TypeAdapter(value_type).validate_python(value)
    except PydanticUserError:  # a type that pydantic cannot describe
        return value
    except ValidationError as error:
        raise RunError(f"That does not fit {name}. {describe_validation_error(error)}", "invalid_input") from None


def _validate_messages(value: Any) -> list[Any]:
    def read(item: Any) -> Any:
        if isinstance(item, dict) and "type" in item:
            return messages_from_dict([{"type": item["type"], "data": item}])[0]
        return convert_to_messages([cast(Any, item)])[0]

    with suppress(ValueError, TypeError, KeyError, NotImplementedError):
        if isinstance(value, list):
            return [read(item) for item in cast("list[Any]", value)]
    raise RunError('messages must be a list of such as {"role": "user", "content": "Hello"}.', "invalid_input")
