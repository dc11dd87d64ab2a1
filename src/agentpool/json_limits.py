"""Bounds on JSON from callers, checked before it is parsed: parsed values can take 80 times the memory."""

from __future__ import annotations

from contextvars import ContextVar
from itertools import accumulate
from typing import Any

from pydantic_core import from_json

from agentpool.errors import InvalidRequest
from agentpool.messages import as_dict, as_list

PARTS_PER_MESSAGE = 3
"""A body may hold this many times `server.max_messages` parts, calls and tools in all."""

_SLICE = 2**16
_PADDING = b" \t\r\n\xef\xbb\xbf"
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_IRRELEVANT = bytes(set(range(256)) - set(b'[]{}",'))

request_meter: ContextVar[JsonMeter | None] = ContextVar("request_meter", default=None)
"""The meter of the body that the current task is reading."""


class JsonMeter:
    """Measures one JSON document's depth and number of values, chunk by chunk and in constant memory.

    Data that does not start with a bracket is ignored.
    """

    def __init__(self, max_depth: int, max_values: int, max_messages: int) -> None:
        self._max_messages = max_messages
        self._max_depth = max_depth
        self._max_values = max_values
        self._depth = self._values = 0
        self._is_json: bool | None = None
        self._in_string = False
        self._escape = b""

    def check(self, data: bytes) -> None:
        """Consume the next chunk. Raises `InvalidRequest` when the document exceeds a limit."""
        for start in range(0, len(data), _SLICE):
            chunk = data[start : start + _SLICE]
            if self._is_json is None and (opening := chunk.lstrip(_PADDING)):
                self._is_json = opening.startswith((b"[", b"{"))
            if self._is_json:
                self._measure(self._punctuation(chunk))

    def check_embedded(self, text: str) -> None:
        """Add the values of a string that will be parsed as JSON too. Raises `InvalidRequest`."""
        inner = JsonMeter(len(text), self._max_values, self._max_messages)
        inner._values = self._values
        inner.check(text.encode(errors="replace"))
        self._values = inner._values

    def check_share(self, divisor: int, protocol: str) -> None:
        """Apply a part of the limit on values, for a protocol that is slow to parse. Raises `InvalidRequest`."""
        if self._values > (limit := self._max_values // divisor):
            raise InvalidRequest(
                f"The JSON has over {limit} values, which server.max_json_values allows on {protocol}."
            )

    def check_conversation(self, body: bytes) -> None:
        """Count the messages and parts in the measured body of a chat API, which cost far more to validate than other
        values. Raises `InvalidRequest`.
        """
        if self._values <= self._max_messages:
            return
        try:
            fields = as_dict(from_json(body))
        except ValueError:
            return
        check_message_count(
            max(len(as_list(fields.get(name))) for name in ("messages", "input", "items")), self._max_messages
        )
        entries = _entries_of([fields])
        parts = _entries_of(entries)
        nested = sum(len(as_list(as_dict(part).get("content"))) for part in parts)
        if len(entries) + len(parts) + nested > (limit := (1 + PARTS_PER_MESSAGE) * self._max_messages):
            raise InvalidRequest(
                f"The request has over {limit} messages, parts, calls and tools, which server.max_messages allows."
            )

    def _punctuation(self, chunk: bytes) -> bytes:
        """Return the commas and brackets outside strings. Brackets become signed bytes: 1 to open, -1 to close."""
        chunk = (self._escape + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if chunk.endswith(b"\\") else b""
        parts = chunk.translate(_STEPS, _IRRELEVANT).split(b'"')
        outside = parts[self._in_string :: 2]
        self._in_string ^= len(parts) % 2 == 0
        return b"".join(outside)

    def _measure(self, punctuation: bytes) -> None:
        steps = punctuation.replace(b",", b"")
        opened, depths = steps.count(1), accumulate(memoryview(steps).cast("b"), initial=self._depth)
        if self._depth + opened > self._max_depth and max(depths) > self._max_depth:
            raise InvalidRequest(f"The JSON is nested over {self._max_depth} deep, which server.max_json_depth allows.")
        self._depth += 2 * opened - len(steps)
        self._values += opened + len(punctuation) - len(steps)  # a value follows each opening bracket and each comma
        if self._values > self._max_values:
            raise InvalidRequest(f"The JSON has over {self._max_values} values, which server.max_json_values allows.")


def _entries_of(objects: list[Any]) -> list[Any]:
    """The entries of all arrays in these objects' fields."""
    return [entry for each in objects for value in as_dict(each).values() for entry in as_list(value)]


def check_message_count(count: int, limit: int) -> None:
    if count > limit:
        raise InvalidRequest(f"The request has over {limit} messages, which server.max_messages allows.")


def check_embedded_json(text: str) -> None:
    """Count JSON inside a string, such as a tool call's arguments, towards the limit of the current request."""
    if meter := request_meter.get():
        meter.check_embedded(text)
