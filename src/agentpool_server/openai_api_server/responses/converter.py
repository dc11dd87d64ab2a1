"""A run's events as a response. The stream, the whole reply and a later retrieval all come from here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import datetime
from typing import Any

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
from agentpool.store import Cursor
from agentpool_server.narration import PlainTextNarrator
from agentpool_server.openai_api_server.chat.converter import WITHDRAWN
from agentpool_server.openai_api_server.chat.questions import question
from agentpool_server.openai_api_server.errors import OpenAiError
from agentpool_server.openai_api_server.responses.items import approval_item, call_item
from agentpool_server.openai_api_server.responses.output import ResponseOutput
from agentpool_server.openai_api_server.responses.stretch import ResponseState, StoredResponse
from agentpool_server.sse import EventConverter, frame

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
