"""Passes a model's streamed text from the socket straight to its listeners.

Each event costs hundreds of microseconds in the SDK and pydantic-ai. The tap avoids that in two ways:

- Deltas that arrive together are merged into one event.
- Once pydantic-ai has reported a delta unchanged, the deltas that continue it bypass the SDK. The SDK gets them later,
  merged, and pydantic-ai's report of them is dropped.

A response's first output therefore always goes through the SDK. So retries and fallbacks work as they do without a tap,
and pydantic-ai alone decides what is text and what is reasoning.
"""

from __future__ import annotations

import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import httpx2
from pydantic_ai import messages as ai
from pydantic_core import from_json, to_json

from agentpool.models.lowlevel.json_replies import reply_as_events
from agentpool.models.lowlevel.transport import Consumer, ResponseBody
from agentpool.response_limits import response_too_long

DeltaKind = Literal["text", "reasoning", "arguments"]
TextListener = Callable[[str], None]

MAX_HELD_DELTAS = 1024
MAX_EVENT_BYTES = 64 * 1024 * 1024
# pydantic-ai may hold back or remove these: part of a tag such as <think>, or a joiner in a special token.
_NEEDS_PARSING = re.compile("[<>\u200b-\u200d\u2060\ufeff]")
_CHAT_FIELDS = ("content", "reasoning_content", "reasoning")
_ANTHROPIC_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}
_RESPONSES_TYPES = (
    "response.output_text.delta",
    "response.reasoning_summary_text.delta",
    "response.function_call_arguments.delta",
)
_PADDING = re.compile(rb',"obfuscation":"(\w*"})$')
_PADDED_END = re.compile(rb'\w*"}')
_PLAIN_END = re.compile(b"")

_TextField = tuple[dict[str, Any], str]
"""Where an event has its text: the object and the key."""

current_tap: ContextVar[StreamTap | None] = ContextVar("current_tap", default=None)


class StreamTap:
    """Gives its listeners each piece of a response once and in order, whether or not the piece bypassed the SDK."""

    def __init__(self, on_text: TextListener | None, on_reasoning: TextListener | None, max_size: int) -> None:
        self.max_size = max_size
        """The most characters in one response."""
        self._size = 0
        self.parsed: list[tuple[DeltaKind, str]] | None = None
        """While this is a list, the deltas that pydantic-ai reports are added to it."""
        self._listeners = {"text": on_text, "reasoning": on_reasoning, "arguments": None}
        self._ahead = 0
        """The number of characters that the listeners have received and pydantic-ai has not reported yet."""

    @property
    def unparsed(self) -> int:
        """How many characters of the current response have arrived that pydantic-ai has not seen."""
        return self._ahead

    @contextmanager
    def step(self, *, tapped: bool) -> Generator[None]:
        """Surround one step of a run. If `tapped`, the event streams that it opens may bypass the SDK."""
        self._ahead = self._size = 0
        token = current_tap.set(self if tapped else None)
        try:
            yield
        finally:
            current_tap.reset(token)

    def on_bypassed(self, kind: DeltaKind, text: str) -> None:
        """Receive text straight from the socket."""
        if listener := self._listeners[kind]:
            self._ahead += len(text)
            listener(text)

    def on_parsed(self, event: ai.PartStartEvent | ai.PartDeltaEvent) -> None:
        """Receive an event from pydantic-ai."""
        match event.part if isinstance(event, ai.PartStartEvent) else event.delta:
            case ai.TextPartDelta(content_delta=text) | ai.TextPart(content=text):
                kind = "text"
            case ai.ThinkingPartDelta(content_delta=str(text)) | ai.ThinkingPart(content=text):
                kind = "reasoning"
            case ai.ToolCallPartDelta(args_delta=str(text)):
                kind = "arguments"
            case ai.ToolCallPart(args=args) | ai.ToolCallPartDelta(args_delta=args):
                kind, text = None, str(args)  # whole arguments, which only count towards the size
            case _:
                return
        self._size += len(text)
        if self._size > self.max_size:
            raise response_too_long(self.max_size)
        if kind is None:
            return
        if self.parsed is not None:
            self.parsed.append((kind, text))
        if listener := self._listeners[kind]:
            unseen, self._ahead = text[self._ahead :], max(self._ahead - len(text), 0)
            if unseen:
                listener(unseen)


class TappedStream(httpx2.AsyncByteStream):
    """The body of an event stream as the SDK reads it, with consecutive deltas merged."""

    def __init__(self, response: httpx2.Response, tap: StreamTap) -> None:
        self._response = response
        self._tap = tap
        self._splitter = EventSplitter()
        self._size = 0
        """The characters in all deltas. The tap cannot count those of a call until the call is complete."""
        self._ready: list[bytes] = []
        """Events that the SDK must get now."""
        self._latest: StreamDelta | None = None
        self._template: DeltaTemplate | None = None
        self._held: list[str] = []
        """The texts of the deltas with the envelope of `_latest` that the SDK has not had yet."""
        self._bypass_kind: DeltaKind | None = None
        """Set while deltas with that envelope go straight to the listener."""

    async def __aiter__(self) -> AsyncGenerator[bytes]:
        body = self._response.stream
        if isinstance(body, ResponseBody) and "content-encoding" not in self._response.headers:
            feed = body.feed
        else:
            feed = partial(_feed_from, self._response.aiter_bytes())
        try:
            while await feed(self._feed):
                if self._ready:
                    yield self._take_ready()
                if self._must_release():
                    text, parsed = self._release_held(), list[tuple[DeltaKind, str]]()
                    self._tap.parsed = parsed
                    yield self._take_ready()  # the SDK reads on only after pydantic-ai has reported this
                    self._tap.parsed = None
                    if self._latest and self._latest.key == "arguments":  # not reported until the call is complete
                        self._bypass_kind = "arguments"
                    else:
                        self._bypass_kind = parsed[0][0] if [reported for _, reported in parsed] == [text] else None
        except httpx2.RequestError:
            if self._release_held():
                yield self._take_ready()
            raise
        self._release_held()
        if rest := self._take_ready() + reply_as_events(bytes(self._splitter.rest)):
            yield rest

    async def aclose(self) -> None:
        await self._response.aclose()

    def _must_release(self) -> bool:
        return len(self._held) > (MAX_HELD_DELTAS if self._bypass_kind else 0)

    def _feed(self, piece: bytes) -> bool:
        """Sort a piece's events into held deltas and ready events, and give the listener what may bypass the SDK.

        Returns whether the SDK has something to read.
        """
        kind = self._bypass_kind
        bypassed: list[str] = []
        for event in self._splitter.feed(piece):
            text = self._template and self._template.read_text(event)
            if not text or _NEEDS_PARSING.search(text):
                text = self._parse(event)
            else:
                self._size += len(text)
            if text:
                self._held.append(text)
                if self._bypass_kind:
                    bypassed.append(text)
        if self._size > self._tap.max_size:
            raise response_too_long(self._tap.max_size)
        if kind and bypassed:
            self._tap.on_bypassed(kind, "".join(bypassed))
        return bool(self._ready) or self._must_release()

    def _parse(self, event: bytes) -> str | None:
        """Return the text of a plain delta. Any other event is made ready for the SDK."""
        if delta := read_delta(event):
            self._size += len(delta.text)
        if delta and _NEEDS_PARSING.search(delta.text):
            delta = None
        if delta and self._latest and delta.envelope == self._latest.envelope:
            self._template = self._template or DeltaTemplate(event, delta)
        else:
            self._release_held()
            self._latest = self._template = self._bypass_kind = None
            if delta is None or delta.text.isspace():  # pydantic-ai drops some models' leading white space
                self._ready.append(event)
                return None
        self._latest = delta
        return delta.text

    def _release_held(self) -> str:
        """Make the held deltas ready as one event, and return their text."""
        text, self._held = "".join(self._held), []
        if self._latest and text:
            self._ready.append(self._latest.encode_with(text))
        return text

    def _take_ready(self) -> bytes:
        ready, self._ready = self._ready, []
        return b"\n\n".join([*ready, b""])


async def _feed_from(pieces: AsyncIterator[bytes], consumer: Consumer) -> bool:
    """`ResponseBody.feed` for a body that is compressed, or comes through another transport."""
    async for piece in pieces:
        if consumer(piece):
            return True
    return False


@dataclass(slots=True)
class StreamDelta:
    """An event that only adds a piece of text, of reasoning or of a tool call's arguments."""

    text: str
    envelope: tuple[bytes, dict[str, Any]]
    """The event without its text. Deltas with equal envelopes continue one another."""
    _field: _TextField
    _sequence_number: object

    @property
    def key(self) -> str:
        return self._field[1]

    def encode_with(self, text: str) -> bytes:
        """Encode this event with another text."""
        (head, data), (holder, key) = self.envelope, self._field
        holder[key] = text
        number = self._sequence_number
        encoded = to_json(data if number is None else {**data, "sequence_number": number})
        holder[key] = None
        return b"%bdata: %b" % (head, encoded)


class DeltaTemplate:
    """Reads events that equal a known delta except for their text and padding, without parsing all their JSON."""

    def __init__(self, event: bytes, delta: StreamDelta) -> None:
        # The key is found first, because a text such as "," also occurs elsewhere in the event.
        head, key, rest = event.partition(b'"%b":' % delta.key.encode())
        space, _, after = rest.partition(to_json(delta.text))
        self._before = head + key + space
        padding = _PADDING.search(after)
        self._after = after[: padding.start(1)] if padding else after
        self._rest = _PADDED_END if padding else _PLAIN_END
        probe = read_delta(b'%b"\\u0000"%b' % (self._before, after))
        self._is_valid = probe is not None and (probe.text, probe.envelope) == ("\0", delta.envelope)

    def read_text(self, event: bytes) -> str | None:
        """The event's text, or None if the event does not match the template."""
        if not (self._is_valid and event.startswith(self._before)):
            return None
        end = event.rfind(self._after)
        if end < 0 or not self._rest.fullmatch(event, end + len(self._after)):
            return None
        try:
            text = from_json(event[len(self._before) : end], cache_strings=False)
        except ValueError:
            return None
        return text if isinstance(text, str) else None


def read_delta(event: bytes) -> StreamDelta | None:
    """Parse a plain delta. None if the event carries anything besides a piece of text, or is unusual in any way."""
    head, _, payload = event.partition(b"data:")
    if head and not (head.startswith(b"event:") and head.find(b"\n") == len(head) - 1):
        return None
    try:
        data = from_json(payload)
        if (text_field := _chat_text_field(data) if "choices" in data else _typed_text_field(data)) is None:
            return None
        holder, key = text_field
        text, holder[key] = holder[key], None
    except (ValueError, LookupError, TypeError, AttributeError):  # left for the SDK to handle
        return None
    if not isinstance(text, str) or not text or data.get("error") or data.get("usage") is not None:
        return None
    data.pop("obfuscation", None)  # OpenAI's random padding
    return StreamDelta(text, (head, data), text_field, data.pop("sequence_number", None))


def _chat_text_field(chunk: dict[str, Any]) -> _TextField | None:
    [choice] = chunk["choices"]
    for key, value in choice.items():
        if value and key != "delta":
            return None
    delta = choice["delta"]
    [field] = [key for key, value in delta.items() if value and key != "role"]
    if field != "tool_calls":
        return (delta, field) if field in _CHAT_FIELDS else None
    [call] = delta[field]
    starts_call = call["function"].get("name") or any(call[key] for key in call.keys() - {"index", "type", "function"})
    return None if starts_call else (call["function"], "arguments")


def _typed_text_field(event: dict[str, Any]) -> _TextField | None:
    """For Anthropic's and the Responses API's events, which have a `type`."""
    if event["type"] == "content_block_delta":
        return event["delta"], _ANTHROPIC_FIELDS[event["delta"]["type"]]
    return (event, "delta") if event["type"] in _RESPONSES_TYPES and not event.get("logprobs") else None


class EventSplitter:
    """Splits bytes into server-sent events, across any network boundaries and with any line ending."""

    def __init__(self) -> None:
        self.rest = bytearray()
        self._after_cr = False

    def feed(self, piece: bytes) -> list[bytes]:
        if self._after_cr or b"\r" in piece:
            half_a_crlf = self._after_cr and piece.startswith(b"\n")
            self._after_cr = piece.endswith(b"\r")
            piece = piece[half_a_crlf:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if self.rest:
            searched = len(self.rest) - 1
            self.rest += piece
            if self.rest.find(b"\n\n", searched) < 0:
                if len(self.rest) > MAX_EVENT_BYTES:
                    raise httpx2.RemoteProtocolError("The server sent an event that is too long.")
                return []
            piece = bytes(self.rest)
        events = piece.split(b"\n\n")
        self.rest[:] = events.pop()
        return events
