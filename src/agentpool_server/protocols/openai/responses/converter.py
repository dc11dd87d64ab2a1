"""Converts a run's events into a response and its stream events. Creating and retrieving a response both use this."""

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
from agentpool.requests import Caller
from agentpool.service import RunSegment
from agentpool_server.protocols.openai.errors import OpenAiError
from agentpool_server.protocols.openai.responses.items import Item, approval_item, call_item, message_item, output_text
from agentpool_server.protocols.openai.responses.stored import StoredResponse
from agentpool_server.shared.chat import WITHDRAWN
from agentpool_server.shared.chat_approvals import interrupt_prompt
from agentpool_server.shared.consumers import CANCELLED
from agentpool_server.shared.files import links_after, with_links
from agentpool_server.shared.streams import EventConverter, sse_frame
from agentpool_server.shared.text_approvals import PlainTextNarrator, split_by_answerer
from agentpool_server.shared.web import encode_json

TextKind = Literal["message", "reasoning"]

_NARRATION = "narration"
_INCOMPLETE_REASONS = {"max_tokens": "max_output_tokens", "refusal": "content_filter"}
# The SDKs accept only a fixed list of codes for a failed response.
_ERROR_CODES = {
    "budget_exceeded": "rate_limit_exceeded",
    "model_rate_limited": "rate_limit_exceeded",
    "invalid_input": "invalid_prompt",
}
_EVENTS = {
    "message": ("response.content_part", "response.output_text"),
    "reasoning": ("response.reasoning_summary_part", "response.reasoning_summary_text"),
}


def response_object(stored: StoredResponse, status: str, **fields: Any) -> dict[str, Any]:
    unset = ("completed_at", "error", "incomplete_details", "usage", "max_tool_calls", "safety_identifier")
    return {
        "id": stored.id,
        "object": "response",
        "created_at": int(stored.created_at.timestamp()),
        "status": status,
        "output": [],
        "truncation": "disabled",
        "service_tier": "default",
        "top_logprobs": 0,
        "prompt_cache_key": None,
        **dict.fromkeys(unset),
        **stored.echo,
        **fields,
    }


class ResponseConverter(EventConverter):
    """Builds `response`, and stream frames for the events after the number `starting_after` (by default, none)."""

    def __init__(
        self, stored: StoredResponse, segment: RunSegment, caller: Caller, starting_after: float = math.inf
    ) -> None:
        self._stored = stored
        self.response = response_object(stored, "in_progress")
        self.error: OpenAiError | None = None
        self._run = segment.run
        self._caller = caller
        self._session_id = segment.run.session_id
        self._narrator = PlainTextNarrator(self._session_id)
        self._output = ResponseOutput(stored.key, starting_after)
        created = response_object(stored, "queued") if stored.echo["background"] else self.response
        self._output.emit("response.created", response=created)
        self._output.emit("response.in_progress", response=self.response)
        if stored.notice:
            source = f"msg_{stored.key}_notice"
            if stored.approval_form == "items":
                self._output.write("reasoning", source, stored.notice)
            else:
                self._output.write("message", source, stored.notice + "\n\n")

    def add(self, event: Event, cursor: Cursor) -> None:
        match event:
            case TextDelta() if event.session_id == self._session_id:
                self._output.write("message", event.message_id, event.text)
            case ReasoningDelta() if event.session_id == self._session_id:
                self._output.write("reasoning", event.message_id, event.text)
            case ToolCallStarted() if event.session_id == self._session_id:
                self._output.write(
                    "reasoning", event.call_id, f"[{self._narrator.speaker or self._run.node}] calls {event.name}"
                )
            case MessageRetracted() if event.session_id == self._session_id:
                self._retract(event.message_id)
            case RunWaiting():
                self._write_interrupts(event.interrupts)
                self._complete(event.interrupts[0].created_at, event.usage)
            case RunCompleted():
                self._finish_reply(event.reply)
            case RunFailed():
                self._fail("failed", event.error)
            case RunCancelled():
                self._fail("cancelled", CANCELLED)
            case _:
                self._narrate(self._narrator.narrate(event))

    def convert(self, event: Event, cursor: Cursor) -> bytes:
        self.add(event, cursor)
        return b""

    def flush(self) -> bytes:
        frames = b"".join(self._output.frames)
        self._output.frames.clear()
        return frames

    def error_frame(self, reason: str) -> bytes:
        # The error gets no new sequence number: the run may continue, and a client resumes after its last number.
        error = _error_fields(OpenAiError.from_failure(Failure("interrupted", reason)))
        return self.flush() + sse_frame(
            {"type": "error", "sequence_number": self._output.number, **error}, event="error"
        )

    def _write_interrupts(self, interrupts: Sequence[Interrupt]) -> None:
        own, others = split_by_answerer(interrupts, self._caller)
        if as_text := others if self._stored.approval_form == "items" else interrupts:
            self._output.close()
            # Clients join a response's messages without a separator.
            written = self._output.items[1:] if self._stored.notice else self._output.items
            gap = "\n\n" if any(item["type"] == "message" for item in written) else ""
            prompt = interrupt_prompt(as_text, self._caller)
            self._output.write("message", f"msg_{self._stored.key}_question", gap + prompt)
        if self._stored.approval_form != "text":
            for interrupt in own:
                self._output.add_item(approval_item(interrupt))

    def _narrate(self, text: str) -> None:
        if (open_item := self._output.open_item) is None or open_item.source != _NARRATION:
            text = text.removeprefix("\n\n")  # the narrator puts a blank line before each speaker
        if text:
            self._output.write("reasoning", _NARRATION, text)

    def _retract(self, message_id: str) -> None:
        if (open_item := self._output.open_item) and open_item.source == message_id:
            self._output.write(open_item.kind, message_id, f"\n\n{WITHDRAWN}\n\n")
            self._output.close("incomplete")
        self._output.discard(message_id)

    def _write_links(self, reply: Reply) -> None:
        if not isinstance(reply.content, str):  # the links would make its JSON invalid
            self._output.write("reasoning", "files", with_links("", reply.files))
        elif (answer := self._output.open_item) and answer.kind == "message":
            self._output.write("message", answer.source, links_after(reply))
        else:
            self._output.write("message", f"msg_{self._stored.key}_0", links_after(reply))

    def _finish_reply(self, reply: Reply) -> None:
        if reply.files:
            self._write_links(reply)
        if reason := _INCOMPLETE_REASONS.get(reply.stop_reason):
            self._output.close("incomplete")
            self._end("incomplete", "incomplete", incomplete_details={"reason": reason}, usage=self._usage(reply.usage))
            return
        for call in reply.client_calls:
            self._output.add_item(call_item(call))
        self._complete(self._run.ended_at or now(), reply.usage)

    def _complete(self, at: datetime, total: Usage) -> None:
        self._output.close()
        completed_at = int(max(at, self._stored.created_at).timestamp())
        self._end("completed", "completed", completed_at=completed_at, usage=self._usage(total))

    def _fail(self, status: str, failure: Failure) -> None:
        self._output.close("incomplete")
        self.error = OpenAiError.from_failure(failure)
        self._output.emit("error", **_error_fields(self.error))
        error = {"code": _ERROR_CODES.get(failure.code, "server_error"), "message": failure.message}
        self._end("failed", status, error=error if status == "failed" else None)

    def _end(self, event: str, status: str, **fields: Any) -> None:
        self.response = response_object(self._stored, status, output=self._output.items, **fields)
        self._output.emit(f"response.{event}", response=self.response)

    def _usage(self, total: Usage) -> dict[str, Any]:
        used = total - self._stored.start.usage
        return {
            "input_tokens": used.input_tokens,
            "output_tokens": used.output_tokens,
            "total_tokens": used.total_tokens,
            "input_tokens_details": {"cached_tokens": used.cached_tokens, "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": used.reasoning_tokens},
        }


class ResponseOutput:
    """A response's output items, and the numbered stream events that build them.

    Deltas are never joined, so that an event has the same sequence number each time the response is streamed.
    """

    def __init__(self, response_key: str, starting_after: float) -> None:
        self.frames: list[bytes] = []
        self.number = -1
        """The sequence number of the last event."""
        self.open_item: OpenTextItem | None = None
        self._key = response_key
        self._starting_after = starting_after
        self._done: list[tuple[str, Item]] = []
        self._discarded: set[str] = set()
        self._delta_head = b""

    @property
    def items(self) -> list[Item]:
        return [item for source, item in self._done if source not in self._discarded]

    def emit(self, kind: str, **fields: Any) -> None:
        self.number += 1
        if self.number > self._starting_after:
            self.frames.append(sse_frame({"type": kind, "sequence_number": self.number, **fields}, event=kind))

    def write(self, kind: TextKind, source: str, text: str) -> None:
        open_item = self.open_item
        if open_item is None or open_item.source != source or open_item.kind != kind:
            open_item = self._open(kind, source)
        open_item.pieces.append(text)
        self.number += 1
        if self.number > self._starting_after:
            self.frames.append(b'%s%d,"delta":%s}\n\n' % (self._delta_head, self.number, encode_json(text)))

    def add_item(self, item: Item) -> None:
        """Add an item that is already complete."""
        self.close()
        index = len(self._done)
        if item["type"] == "function_call":
            location, arguments = {"item_id": item["id"], "output_index": index}, item["arguments"]
            begun = {**item, "arguments": "", "status": "in_progress"}
            self.emit("response.output_item.added", output_index=index, item=begun)
            self.emit("response.function_call_arguments.delta", **location, delta=arguments)
            self.emit("response.function_call_arguments.done", **location, name=item["name"], arguments=arguments)
        else:
            self.emit("response.output_item.added", output_index=index, item=item)
        self._finish(item["id"], item)

    def close(self, status: str = "completed") -> None:
        if (open_item := self.open_item) is None:
            return
        self.open_item = None
        part_event, text_event = _EVENTS[open_item.kind]
        text = "".join(open_item.pieces)
        self.emit(f"{text_event}.done", **open_item.text_location, text=text)
        self.emit(f"{part_event}.done", **open_item.location, part=open_item.part(text))
        self._finish(open_item.source, open_item.item([open_item.part(text)], status))

    def discard(self, source: str) -> None:
        """Leave the items from this source out of the final output."""
        self._discarded.add(source)

    def _open(self, kind: TextKind, source: str) -> OpenTextItem:
        self.close()
        index = len(self._done)
        item_id = f"{'msg' if kind == 'message' else 'rs'}_{self._key}_{index}"
        if kind == "message" and all(item["id"] != source for _, item in self._done):
            item_id = source  # the id that the message has in the conversation
        open_item = self.open_item = OpenTextItem(kind, source, item_id, index)
        part_event, text_event = _EVENTS[kind]
        self.emit("response.output_item.added", output_index=index, item=open_item.item([], "in_progress"))
        self.emit(f"{part_event}.added", **open_item.location, part=open_item.part(""))
        delta = sse_frame({"type": f"{text_event}.delta", **open_item.text_location}, event=f"{text_event}.delta")
        self._delta_head = delta.removesuffix(b"}\n\n") + b',"sequence_number":'
        return open_item

    def _finish(self, source: str, item: Item) -> None:
        self.emit("response.output_item.done", output_index=len(self._done), item=item)
        self._done.append((source, item))


@dataclass(slots=True)
class OpenTextItem:
    """The message or reasoning item that is being streamed. `source` identifies where its text comes from."""

    kind: TextKind
    source: str
    id: str
    index: int
    pieces: list[str] = field(default_factory=list[str])

    @property
    def location(self) -> dict[str, Any]:
        part = "content_index" if self.kind == "message" else "summary_index"
        return {"item_id": self.id, "output_index": self.index, part: 0}

    @property
    def text_location(self) -> dict[str, Any]:
        return {**self.location, "logprobs": []} if self.kind == "message" else self.location

    def part(self, text: str) -> Item:
        return output_text(text) if self.kind == "message" else {"type": "summary_text", "text": text}

    def item(self, parts: list[Item], status: str) -> Item:
        if self.kind == "message":
            return message_item(self.id, parts, status)
        return {"type": "reasoning", "id": self.id, "summary": parts}


def _error_fields(error: OpenAiError) -> dict[str, Any]:
    """OpenAI puts these fields at the top, and Open Responses nests them. The Python SDK raises only if nested."""
    return {"code": error.code, "message": error.message, "param": error.param, **error.body}
