"""A response's output items, and the numbered events that build them up."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from agentpool_server.openai_api_server.responses.items import Item, message_item, output_text
from agentpool_server.sse import encode, frame

Kind = Literal["message", "reasoning"]

_EVENTS = {
    "message": ("response.content_part", "response.output_text"),
    "reasoning": ("response.reasoning_summary_part", "response.reasoning_summary_text"),
}


@dataclass(slots=True)
class OpenTextItem:
    """The item that is being written. `source` names where its text comes from."""

    kind: Kind
    source: str
    id: str
    index: int
    pieces: list[str] = field(default_factory=list[str])

    @property
    def place(self) -> dict[str, Any]:
        part = "content_index" if self.kind == "message" else "summary_index"
        return {"item_id": self.id, "output_index": self.index, part: 0}

    @property
    def text_place(self) -> dict[str, Any]:
        return {**self.place, "logprobs": []} if self.kind == "message" else self.place

    def part(self, text: str) -> Item:
        return output_text(text) if self.kind == "message" else {"type": "summary_text", "text": text}

    def item(self, parts: list[Item], status: str) -> Item:
        if self.kind == "message":
            return message_item(self.id, parts, status)
        return {"type": "reasoning", "id": self.id, "summary": parts}


class ResponseOutput:
    """Deltas are never joined, so that each event has the same number however often the run is told.

    Frames are made only for the events after `starting_after`.
    """

    def __init__(self, response_id: str, starting_after: float) -> None:
        self.frames: list[bytes] = []
        self.number = -1
        """That of the last event."""
        self.passage: OpenTextItem | None = None
        self._key = response_id.removeprefix("resp_")
        self._starting_after = starting_after
        self._done: list[tuple[str, Item]] = []
        self._void: set[str] = set()
        self._delta_head = b""

    @property
    def items(self) -> list[Item]:
        return [item for source, item in self._done if source not in self._void]

    def emit(self, kind: str, **fields: Any) -> None:
        self.number += 1
        if self.number > self._starting_after:
            self.frames.append(frame({"type": kind, "sequence_number": self.number, **fields}, event=kind))

    def write(self, kind: Kind, source: str, text: str) -> None:
        passage = self.passage
        if passage is None or passage.source != source or passage.kind != kind:
            passage = self._open(kind, source)
        passage.pieces.append(text)
        self.number += 1
        if self.number > self._starting_after:
            self.frames.append(b'%s%d,"delta":%s}\n\n' % (self._delta_head, self.number, encode(text)))

    def add(self, item: Item) -> None:
        """An item that is known whole."""
        self.close()
        index = len(self._done)
        if item["type"] == "function_call":
            place, arguments = {"item_id": item["id"], "output_index": index}, item["arguments"]
            begun = {**item, "arguments": "", "status": "in_progress"}
            self.emit("response.output_item.added", output_index=index, item=begun)
            self.emit("response.function_call_arguments.delta", **place, delta=arguments)
            self.emit("response.function_call_arguments.done", **place, name=item["name"], arguments=arguments)
        else:
            self.emit("response.output_item.added", output_index=index, item=item)
        self._finish(item["id"], item)

    def close(self, status: str = "completed") -> None:
        if (passage := self.passage) is None:
            return
        self.passage = None
        part_event, text_event = _EVENTS[passage.kind]
        text = "".join(passage.pieces)
        self.emit(f"{text_event}.done", **passage.text_place, text=text)
        self.emit(f"{part_event}.done", **passage.place, part=passage.part(text))
        self._finish(passage.source, passage.item([passage.part(text)], status))

    def void(self, source: str) -> None:
        """Leave what came from a source out of the final output."""
        self._void.add(source)

    def _open(self, kind: Kind, source: str) -> OpenTextItem:
        self.close()
        index = len(self._done)
        item_id = f"{'msg' if kind == 'message' else 'rs'}_{self._key}_{index}"
        if kind == "message" and all(item["id"] != source for _, item in self._done):
            item_id = source  # as in the conversation
        passage = self.passage = OpenTextItem(kind, source, item_id, index)
        part_event, text_event = _EVENTS[kind]
        self.emit("response.output_item.added", output_index=index, item=passage.item([], "in_progress"))
        self.emit(f"{part_event}.added", **passage.place, part=passage.part(""))
        delta = frame({"type": f"{text_event}.delta", **passage.text_place}, event=f"{text_event}.delta")
        self._delta_head = delta.removesuffix(b"}\n\n") + b',"sequence_number":'
        return passage

    def _finish(self, source: str, item: Item) -> None:
        self.emit("response.output_item.done", output_index=len(self._done), item=item)
        self._done.append((source, item))
