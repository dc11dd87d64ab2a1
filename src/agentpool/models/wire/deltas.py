"""Server-sent events, and which of them only add a piece of text, of reasoning or of a tool call's arguments."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import httpx2
from pydantic_core import from_json, to_json

MAX_EVENT = 64 * 1024 * 1024
_CHAT_FIELDS = ("content", "reasoning_content", "reasoning")
_ANTHROPIC_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"}
_RESPONSES_TYPES = (
    "response.output_text.delta",
    "response.reasoning_summary_text.delta",
    "response.function_call_arguments.delta",
)
_PADDING = re.compile(rb',"obfuscation":"(\w*"})$')
_PADDED_END = re.compile(rb'\w*"}')
_END = re.compile(b"")

_Place = tuple[dict[str, Any], str]


class EventSplitter:
    """Cuts bytes into events, wherever the network divided them and whichever line ending they have."""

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
                if len(self.rest) > MAX_EVENT:
                    raise httpx2.RemoteProtocolError("The server sent an event that is too long.")
                return []
            piece = bytes(self.rest)
        events = piece.split(b"\n\n")
        self.rest[:] = events.pop()
        return events


@dataclass(slots=True)
class StreamDelta:
    text: str
    envelope: tuple[bytes, dict[str, Any]]
    """The event without its text. Deltas with equal envelopes continue one another."""
    _place: _Place
    _number: object

    @property
    def key(self) -> str:
        return self._place[1]

    def saying(self, text: str) -> bytes:
        """This event with another text."""
        (head, data), (holder, key) = self.envelope, self._place
        holder[key] = text
        encoded = to_json(data if self._number is None else {**data, "sequence_number": self._number})
        holder[key] = None
        return b"%bdata: %b" % (head, encoded)


class DeltaTemplate:
    """Reads the events that repeat a delta byte for byte, but for its text and padding, without parsing them whole."""

    def __init__(self, event: bytes, delta: StreamDelta) -> None:
        head, key, rest = event.partition(b'"%b":' % delta.key.encode())  # a text such as "," is found elsewhere too
        space, _, after = rest.partition(to_json(delta.text))
        self._before = head + key + space
        padding = _PADDING.search(after)
        self._after = after[: padding.start(1)] if padding else after
        self._rest = _PADDED_END if padding else _END
        probe = read_delta(b'%b"\\u0000"%b' % (self._before, after))
        self._fits = probe is not None and (probe.text, probe.envelope) == ("\0", delta.envelope)

    def text_in(self, event: bytes) -> str | None:
        if not (self._fits and event.startswith(self._before)):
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
    """None if the event says anything more than a piece of text, or is in any way unusual."""
    head, _, payload = event.partition(b"data:")
    if head and not (head.startswith(b"event:") and head.find(b"\n") == len(head) - 1):
        return None
    try:
        data = from_json(payload)
        if (place := _chat_place(data) if "choices" in data else _typed_place(data)) is None:
            return None
        holder, key = place
        text, holder[key] = holder[key], None
    except (ValueError, LookupError, TypeError, AttributeError):  # the SDK decides what to make of it
        return None
    if not isinstance(text, str) or not text or data.get("error") or data.get("usage") is not None:
        return None
    data.pop("obfuscation", None)  # padding
    return StreamDelta(text, (head, data), place, data.pop("sequence_number", None))


def _chat_place(chunk: dict[str, Any]) -> _Place | None:
    [choice] = chunk["choices"]
    for key, value in choice.items():
        if value and key != "delta":
            return None
    delta = choice["delta"]
    [field] = [key for key, value in delta.items() if value and key != "role"]
    if field != "tool_calls":
        return (delta, field) if field in _CHAT_FIELDS else None
    [call] = delta[field]
    begins = call["function"].get("name") or any(call[key] for key in call.keys() - {"index", "type", "function"})
    return None if begins else (call["function"], "arguments")


def _typed_place(event: dict[str, Any]) -> _Place | None:
    if event["type"] == "content_block_delta":
        return event["delta"], _ANTHROPIC_FIELDS[event["delta"]["type"]]
    return (event, "delta") if event["type"] in _RESPONSES_TYPES and not event.get("logprobs") else None
