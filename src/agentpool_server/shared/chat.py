"""What Chat Completions and Anthropic's Messages have in common: a turn, and what its reply contains.

Their clients resend the history with each request, and are asked for approvals in text.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from starlette.requests import Request
from starlette.responses import Response

from agentpool.errors import Failure, Unavailable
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
from agentpool.messages import StopReason, ToolCall, Usage
from agentpool.records import Cursor
from agentpool.requests import Caller, RunRequest
from agentpool.service import PoolService, RunSegment
from agentpool_server.shared.chat_approvals import TextReplyReader, interrupt_prompt, late_notice, without_approvals
from agentpool_server.shared.consumers import CANCELLED
from agentpool_server.shared.files import with_links
from agentpool_server.shared.streams import EventConverter, SegmentEvents
from agentpool_server.shared.text_approvals import UNCLEAR_REPLY, PlainTextNarrator
from agentpool_server.shared.web import SESSION_HEADER, json_response, while_connected

Channel = Literal["text", "reasoning"]

WITHDRAWN = "[The text above was withdrawn. A new attempt follows.]"


class ChatConverter(ABC):
    """Turns a segment's events into text, reasoning and calls to the client's tools.

    Each channel is written in passages, separated by blank lines: the `notice`, each message, the narration of members'
    work, and the prompt for interrupts.
    """

    def __init__(self, segment: RunSegment, caller: Caller, notice: str = "") -> None:
        self._session_id = segment.run.session_id
        self._caller = caller
        self._notice = notice
        self._earlier_usage = segment.start.usage
        self._narrator = PlainTextNarrator(self._session_id)

    def add(self, event: Event, cursor: Cursor) -> None:
        match event:
            case TextDelta() if event.session_id == self._session_id:
                self._write("text", event.message_id, event.text)
            case ReasoningDelta() if event.session_id == self._session_id:
                self._write("reasoning", event.message_id, event.text)
            case MessageRetracted() if event.session_id == self._session_id:
                self._retract(event.message_id)
            case RunWaiting():
                self._write("text", "question", interrupt_prompt(event.interrupts, self._caller))
                self._finish("finished", (), event.usage - self._earlier_usage)
            case RunCompleted(reply=reply):
                if reply.files:  # after a structured answer, the links would make its JSON invalid
                    channel = "text" if isinstance(reply.content, str) else "reasoning"
                    self._write(channel, "files", with_links("", reply.files))
                self._finish(reply.stop_reason, reply.client_calls, reply.usage - self._earlier_usage)
            case RunFailed():
                self.fail(event.error)
            case RunCancelled():
                self.fail(CANCELLED)
            case _:
                if narration := self._narrator.narrate(event):
                    self._write("reasoning", "narration", narration)

    def fail(self, failure: Failure) -> None:
        self._fail(Failure(failure.code, f"{self._notice} {failure.message}".lstrip()))

    def _write_notice(self) -> None:
        if self._notice:
            self._write("text", "notice", self._notice)

    @abstractmethod
    def _write(self, channel: Channel, passage: str, text: str) -> None: ...

    @abstractmethod
    def _retract(self, passage: str) -> None: ...

    @abstractmethod
    def _finish(self, reason: StopReason, calls: Sequence[ToolCall], used: Usage) -> None:
        """`used` is the usage of this segment alone, so that a conversation's replies add up."""

    @abstractmethod
    def _fail(self, failure: Failure) -> None: ...


class WholeChatConverter(ChatConverter):
    """Collects the passages into the `body` of one response. A retracted passage is left out."""

    body: dict[str, Any]

    def __init__(self, segment: RunSegment, caller: Caller, notice: str = "") -> None:
        super().__init__(segment, caller, notice)
        self.failure: Failure | None = None
        self._passages: dict[Channel, list[tuple[str, list[str]]]] = {"text": [], "reasoning": []}
        self._write_notice()

    @abstractmethod
    def failure_response(self, failure: Failure, headers: Mapping[str, str]) -> Response: ...

    def _written(self, channel: Channel) -> str:
        return "\n\n".join("".join(pieces) for _, pieces in self._passages[channel])

    def _write(self, channel: Channel, passage: str, text: str) -> None:
        passages = self._passages[channel]
        if passages and passages[-1][0] == passage:
            passages[-1][1].append(text)
        else:
            passages.append((passage, [_first_text(passage, text)]))

    def _retract(self, passage: str) -> None:
        for passages in self._passages.values():
            passages[:] = [kept for kept in passages if kept[0] != passage]

    def _fail(self, failure: Failure) -> None:
        self.failure = failure


class StreamedChatConverter(ChatConverter, EventConverter):
    """Buffers the frames of each passage. A retracted passage is followed by a note."""

    joins_deltas = True

    def __init__(self, segment: RunSegment, caller: Caller, notice: str = "") -> None:
        super().__init__(segment, caller, notice)
        self._frames: list[bytes] = []
        self._passages: dict[Channel, str] = {}
        self._write_notice()

    def convert(self, event: Event, cursor: Cursor) -> bytes:
        if (  # the fast path, which nearly every event takes
            isinstance(event, TextDelta)
            and event.session_id == self._session_id
            and event.message_id == self._passages.get("text")
        ):
            self._frames.append(self._delta("text", event.text))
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
        self._frames.append(self._delta(channel, text))

    def _retract(self, passage: str) -> None:
        if self._passages.get("text") == passage:
            self._write("text", "withdrawal", WITHDRAWN)

    @abstractmethod
    def _delta(self, channel: Channel, text: str) -> bytes:
        """The frames that add text to a channel."""


def _first_text(passage: str, text: str) -> str:
    """Drops the blank line that the narrator puts before each speaker, since passages are already separated."""
    return text.removeprefix("\n\n") if passage == "narration" else text


def session_in(request: Request, header: str = SESSION_HEADER) -> str | None:
    """The session that a header names. Clients send it as UTF-8 or as Latin-1, and Starlette decodes it as Latin-1."""
    name = request.headers.get(header, "")
    try:
        return name.encode("latin-1").decode() or None
    except UnicodeDecodeError:
        return name


async def serve_chat_turn(
    service: PoolService,
    http: Request,
    request: RunRequest,
    converter_for: Callable[[RunSegment, str], WholeChatConverter | StreamedChatConverter],
) -> Response:
    """Answer a waiting run or submit a new one, and respond. `converter_for` takes the segment and its `notice`."""
    segment, notice = await _start_turn(service, request)
    events = SegmentEvents(service, request.caller, segment, owns=segment.is_first)
    # A client may reuse the last session id that it got, which must not be that of a request for a title.
    headers = {} if request.auxiliary else {SESSION_HEADER: segment.run.session_id}
    if isinstance(converter := converter_for(segment, notice), StreamedChatConverter):
        return await events.stream(converter, headers)
    try:
        await while_connected(http.receive, events.follow(converter.add))
    except Unavailable as error:  # not the usual 503, which the SDKs would retry
        converter.fail(Failure("interrupted", str(error)))
    if converter.failure:
        return converter.failure_response(converter.failure, headers)
    return json_response(converter.body, headers)


async def _start_turn(service: PoolService, request: RunRequest) -> tuple[RunSegment, str]:
    reader = TextReplyReader(service, request.caller, request.session)
    if not request.auxiliary and (reply := await reader.read(request.messages)):
        segment = await reply.submit(service.runs, request.caller)
        return segment, late_notice(segment.late) if reply.answer else UNCLEAR_REPLY
    messages = tuple(without_approvals(request.messages))
    return RunSegment.first(await service.runs.submit(replace(request, messages=messages))), ""
