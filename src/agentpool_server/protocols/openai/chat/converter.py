"""Converts a run's events into a chat completion, whole or streamed."""

from __future__ import annotations

import json
import time
from abc import ABC, abstractmethod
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
)
from agentpool.ids import new_id
from agentpool.messages import StopReason, ToolCall, Usage
from agentpool.records import Cursor
from agentpool.requests import Caller
from agentpool.service import RunSegment
from agentpool_server.protocols.openai.approvals import interrupt_prompt
from agentpool_server.protocols.openai.errors import OpenAiError
from agentpool_server.shared.streams import EventConverter, encode_json, sse_frame
from agentpool_server.shared.text_approvals import PlainTextNarrator

Channel = Literal["content", "reasoning_content"]

WITHDRAWN = "[The text above was withdrawn. A new attempt follows.]"

_DONE = b"data: [DONE]\n\n"
_FINISH_REASONS: dict[StopReason, str] = {
    "finished": "stop",
    "max_tokens": "length",
    "refusal": "content_filter",
    "client_calls": "tool_calls",
}


class CompletionConverter(ABC):
    """Decides what a completion contains, so that its whole and streamed forms agree.

    Text is written in passages, separated by blank lines: the `notice`, each message, the narration of members' work,
    and the prompt for interrupts.
    """

    def __init__(self, segment: RunSegment, caller: Caller, model: str, notice: str = "") -> None:
        self._common_fields = {"id": f"chatcmpl-{new_id('msg')[4:]}", "created": int(time.time()), "model": model}
        self._session_id = segment.run.session_id
        self._caller = caller
        self._notice = notice
        self._earlier_usage = segment.start.usage
        self._narrator = PlainTextNarrator(self._session_id)

    def _write_notice(self) -> None:
        if self._notice:
            self._write("content", "notice", self._notice)

    def add(self, event: Event, cursor: Cursor) -> None:
        match event:
            case TextDelta() if event.session_id == self._session_id:
                self._write("content", event.message_id, event.text)
            case ReasoningDelta() if event.session_id == self._session_id:
                self._write("reasoning_content", event.message_id, event.text)
            case MessageRetracted() if event.session_id == self._session_id:
                self._retract(event.message_id)
            case RunWaiting():
                self._write("content", "question", interrupt_prompt(event.interrupts, self._caller))
                self._finish("stop", [], self._usage(event.usage))
            case RunCompleted(reply=reply):
                calls = [_tool_call(call) for call in reply.client_calls]
                self._finish(_FINISH_REASONS[reply.stop_reason], calls, self._usage(reply.usage))
            case RunFailed():
                self.fail(event.error)
            case RunCancelled():
                self.fail(Failure("cancelled", "The run was cancelled."))
            case _:
                if narration := self._narrator.narrate(event):
                    self._write("reasoning_content", "narration", narration)

    def fail(self, failure: Failure) -> None:
        self._fail(OpenAiError.from_failure(Failure(failure.code, f"{self._notice} {failure.message}".lstrip())))

    def _usage(self, total: Usage) -> dict[str, Any]:
        """The usage of this segment alone, so that a conversation's completions add up."""
        used = total - self._earlier_usage
        return {
            "prompt_tokens": used.input_tokens,
            "completion_tokens": used.output_tokens,
            "total_tokens": used.total_tokens,
            "prompt_tokens_details": {"cached_tokens": used.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": used.reasoning_tokens},
        }

    @abstractmethod
    def _write(self, channel: Channel, passage: str, text: str) -> None: ...

    @abstractmethod
    def _retract(self, passage: str) -> None: ...

    @abstractmethod
    def _finish(self, reason: str, calls: list[dict[str, Any]], usage: dict[str, Any]) -> None: ...

    @abstractmethod
    def _fail(self, error: OpenAiError) -> None: ...


class WholeCompletion(CompletionConverter):
    def __init__(self, segment: RunSegment, caller: Caller, model: str, notice: str = "") -> None:
        self.outcome: dict[str, Any] | OpenAiError = OpenAiError(500, "The run gave no answer.", "internal")
        self._passages: dict[Channel, list[tuple[str, list[str]]]] = {"content": [], "reasoning_content": []}
        super().__init__(segment, caller, model, notice)
        self._write_notice()

    def _write(self, channel: Channel, passage: str, text: str) -> None:
        passages = self._passages[channel]
        if passages and passages[-1][0] == passage:
            passages[-1][1].append(text)
        else:
            passages.append((passage, [_first_text(passage, text)]))

    def _retract(self, passage: str) -> None:
        self._passages["content"] = [kept for kept in self._passages["content"] if kept[0] != passage]

    def _finish(self, reason: str, calls: list[dict[str, Any]], usage: dict[str, Any]) -> None:
        message: dict[str, Any] = {"role": "assistant", "refusal": None, "annotations": []}
        message["content"] = None if calls else ""
        if speaker := self._narrator.speaker:
            message["name"] = speaker
        for channel, passages in self._passages.items():
            if passages:
                message[channel] = "\n\n".join("".join(pieces) for _, pieces in passages)
        if calls:
            message["tool_calls"] = calls
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": reason}
        self.outcome = {**self._common_fields, "object": "chat.completion", "choices": [choice], "usage": usage}

    def _fail(self, error: OpenAiError) -> None:
        self.outcome = error


class StreamedCompletion(CompletionConverter, EventConverter):
    joins_deltas = True

    def __init__(self, segment: RunSegment, caller: Caller, model: str, notice: str = "", *, with_usage: bool) -> None:
        self._with_usage = with_usage
        self._frames: list[bytes] = []
        self._passages: dict[Channel, str] = {}
        super().__init__(segment, caller, model, notice)
        fixed = {**self._common_fields, "object": "chat.completion.chunk"}
        self._head = b'data: %s,"choices":' % encode_json(fixed)[:-1]
        self._tail = b',"usage":null}\n\n' if with_usage else b"}\n\n"
        before, _, after = self._chunk({"content": None}).rpartition(b'"content":null')
        self._around_text = before + b'"content":', after
        self._write_notice()

    def start(self) -> bytes:
        return self._chunk({"role": "assistant", "content": ""})

    def convert(self, event: Event, cursor: Cursor) -> bytes:
        if (  # the fast path, which nearly every event takes
            isinstance(event, TextDelta)
            and event.session_id == self._session_id
            and event.message_id == self._passages.get("content")
        ):
            self._frames.append(encode_json(event.text).join(self._around_text))
        else:
            self.add(event, cursor)
        return b""

    def flush(self) -> bytes:
        frames, self._frames = self._frames, []
        return b"".join(frames)

    def error_frame(self, reason: str) -> bytes:
        self.fail(Failure("interrupted", reason))
        return self.flush()

    def _write(self, channel: Channel, passage: str, text: str) -> None:
        if (previous := self._passages.get(channel)) != passage:
            self._passages[channel] = passage
            text = ("" if previous is None else "\n\n") + _first_text(passage, text)
        self._frames.append(self._chunk({channel: text}))

    def _retract(self, passage: str) -> None:
        if self._passages.get("content") == passage:
            self._write("content", "withdrawal", WITHDRAWN)

    def _finish(self, reason: str, calls: list[dict[str, Any]], usage: dict[str, Any]) -> None:
        self._frames += (self._chunk({"tool_calls": [{"index": index, **call}]}) for index, call in enumerate(calls))
        self._frames.append(self._chunk({}, encode_json(reason)))
        if self._with_usage:
            self._frames.append(b'%s[],"usage":%s}\n\n' % (self._head, encode_json(usage)))
        self._frames.append(_DONE)

    def _fail(self, error: OpenAiError) -> None:
        self._frames.append(sse_frame(error.body))

    def _chunk(self, delta: dict[str, Any], reason: bytes = b"null") -> bytes:
        return b'%s[{"index":0,"delta":%s,"finish_reason":%s}]%s' % (self._head, encode_json(delta), reason, self._tail)


def _first_text(passage: str, text: str) -> str:
    """Drops the blank line that the narrator puts before each speaker, since passages are already separated."""
    return text.removeprefix("\n\n") if passage == "narration" else text


def _tool_call(call: ToolCall) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
