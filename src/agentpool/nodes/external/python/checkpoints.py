"""LangGraph's checkpoints as JSON. A turn works on them in memory, and stores them when it pauses or ends."""

from __future__ import annotations

import base64
from collections.abc import Collection, Sequence
from typing import Any, TypedDict

from langchain_core.runnables import RunnableConfig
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
