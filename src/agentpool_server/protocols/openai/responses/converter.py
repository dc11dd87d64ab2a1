"""A run's events as a response. The stream, the whole reply and a later retrieval all come from here.

A response's output items, and the numbered events that build them up.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from agentpool.errors import Failure
from agentpool.events import (
    Event,
    MessageRetracted,
    ReasoningDelta,
    RunCancelled,
    RunCompleted,
    RunFailed,
    RunWaiting,
    TextDelta,
    ToolCallStarted,
)
from agentpool.interrupts import Interrupt
from agentpool.messages import Reply, Usage, now
from agentpool.records import Cursor
from agentpool_server.protocols.openai.chat.approvals import question
from agentpool_server.protocols.openai.chat.converter import WITHDRAWN
from agentpool_server.protocols.openai.errors import OpenAiError
from agentpool_server.protocols.openai.responses.stored import (
    Item,
    ResponseState,
    StoredResponse,
    approval_item,
    call_item,
    message_item,
    output_text,
)
from agentpool_server.shared.streams import EventConverter, encode, frame
from agentpool_server.shared.text_approvals import PlainTextNarrator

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


_NARRATION = "narration"
_INCOMPLETE = {"max_tokens": "max_output_tokens", "refusal": "content_filter"}
# The SDKs know a closed list of codes for a failed response.
_ERROR_CODES = {"model_rate_limited": "rate_limit_exceeded", "invalid_input": "invalid_prompt"}


def resource(stretch: StoredResponse, status: str, **fields: Any) -> dict[str, Any]:
    unset = ("completed_at", "error", "incomplete_details", "usage", "max_tool_calls", "safety_identifier")
    return {
        "id": stretch.id,
        "object": "response",
        "created_at": int(stretch.created_at.timestamp()),
        "status": status,
        "output": [],
        "truncation": "disabled",
        "service_tier": "default",
        "top_logprobs": 0,
        "prompt_cache_key": None,
        **dict.fromkeys(unset),
        **stretch.echo,
        **fields,
    }


class ResponseConverter(EventConverter):
    """Makes frames for the events after `starting_after`, by default for none."""

    def __init__(self, view: ResponseState, starting_after: float = math.inf) -> None:
        stretch = self._stretch = view.stretch
        self.response = resource(stretch, "in_progress")
        self.error: OpenAiError | None = None
        self._run = view.run
        self._session_id = view.run.session_id
        self._narrator = PlainTextNarrator(self._session_id)
        self._output = ResponseOutput(stretch.id, starting_after)
        created = resource(stretch, "queued") if stretch.echo["background"] else self.response
        self._output.emit("response.created", response=created)
        self._output.emit("response.in_progress", response=self.response)
        if stretch.notice:
            kind = "reasoning" if stretch.approval_form == "items" else "message"
            self._output.write(
                kind,
                f"msg_{stretch.id.removeprefix('resp_')}_notice",
                stretch.notice + ("\n\n" if kind == "message" else ""),
            )

    def take(self, event: Event, cursor: Cursor) -> None:
        match event:
            case TextDelta() if event.session_id == self._session_id:
                self._output.write("message", event.message_id, event.text)
            case ReasoningDelta() if event.session_id == self._session_id:
                self._output.write("reasoning", event.message_id, event.text)
            case ToolCallStarted() if event.session_id == self._session_id:
                self._output.write("reasoning", event.call_id, f"[{self._run.node}] calls {event.name}")
            case MessageRetracted() if event.session_id == self._session_id:
                self._retract(event.message_id)
            case RunWaiting():
                self._ask(event.interrupts)
                self._complete(event.interrupts[0].created_at, event.usage)
            case RunCompleted():
                self._conclude(event.reply)
            case RunFailed():
                self._fail("failed", event.error)
            case RunCancelled():
                self._fail("cancelled", Failure("cancelled", "The run was cancelled."))
            case _:
                self._narrate(self._narrator.tell(event))

    def convert(self, event: Event, cursor: Cursor) -> bytes:
        self.take(event, cursor)
        return b""

    def flush(self) -> bytes:
        frames = b"".join(self._output.frames)
        self._output.frames.clear()
        return frames

    def cut(self, reason: str) -> bytes:
        # It takes no number of its own: the run may go on, and a client resumes after the last number that it saw.
        error = _both_shapes(OpenAiError.of(Failure("interrupted", reason)))
        return self.flush() + frame({"type": "error", "sequence_number": self._output.number, **error}, event="error")

    def _ask(self, interrupts: Sequence[Interrupt]) -> None:
        if self._stretch.approval_form != "items":
            self._output.close()
            # Clients join a response's messages with nothing between them.
            said = self._output.items[1:] if self._stretch.notice else self._output.items
            gap = "\n\n" if any(item["type"] == "message" for item in said) else ""
            self._output.write("message", self._stretch.question_id, gap + question(interrupts))
        if self._stretch.approval_form != "text":
            for interrupt in interrupts:
                self._output.add(approval_item(interrupt))

    def _narrate(self, text: str) -> None:
        if (passage := self._output.passage) is None or passage.source != _NARRATION:
            text = text.removeprefix("\n\n")  # the narrator puts a blank line before each speaker
        if text:
            self._output.write("reasoning", _NARRATION, text)

    def _retract(self, message_id: str) -> None:
        if (passage := self._output.passage) and passage.source == message_id:
            self._output.write(passage.kind, message_id, f"\n\n{WITHDRAWN}\n\n")
            self._output.close("incomplete")
        self._output.void(message_id)

    def _conclude(self, reply: Reply) -> None:
        if reason := _INCOMPLETE.get(reply.stop_reason):
            self._output.close("incomplete")
            self._end("incomplete", "incomplete", incomplete_details={"reason": reason}, usage=self._usage(reply.usage))
            return
        for call in reply.client_calls:
            self._output.add(call_item(call))
        self._complete(self._run.ended_at or now(), reply.usage)

    def _complete(self, at: datetime, total: Usage) -> None:
        self._output.close()
        completed_at = int(max(at, self._stretch.created_at).timestamp())
        self._end("completed", "completed", completed_at=completed_at, usage=self._usage(total))

    def _fail(self, status: str, failure: Failure) -> None:
        self._output.close("incomplete")
        self.error = OpenAiError.of(failure)
        self._output.emit("error", **_both_shapes(self.error))
        error = {"code": _ERROR_CODES.get(failure.code, "server_error"), "message": failure.message}
        self._end("failed", status, error=error if status == "failed" else None)

    def _end(self, event: str, status: str, **fields: Any) -> None:
        self.response = resource(self._stretch, status, output=self._output.items, **fields)
        self._output.emit(f"response.{event}", response=self.response)

    def _usage(self, total: Usage) -> dict[str, Any]:
        used = total - self._stretch.reported
        return {
            "input_tokens": used.input_tokens,
            "output_tokens": used.output_tokens,
            "total_tokens": used.total_tokens,
            "input_tokens_details": {"cached_tokens": used.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": used.reasoning_tokens},
        }


def _both_shapes(error: OpenAiError) -> dict[str, Any]:
    """OpenAI has the fields at the top, and Open Responses nests them. The Python SDK raises only for the latter."""
    return {"code": error.code, "message": error.message, "param": error.param, **error.body}
