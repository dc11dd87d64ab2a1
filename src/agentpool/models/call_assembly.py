"""Assembles complete tool calls from a Chat Completions stream, however the server splits them into deltas.

- Ollama and Gemini give every call the index 0 or none, and perhaps no id.
- llama.cpp and vLLM may repeat the name or the id in each delta.
- LocalAI sends one call under several indexes, whole or in part, with one id.
- Gateways send the name late or in pieces, or give each delta a new id or index. Their arguments may start as `{}`,
  grow as snapshots, or be repeated at the end.

These cases can only be distinguished at the end of the stream, so no call is returned before then.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai.exceptions import UnexpectedModelBehavior

_DECODER = json.JSONDecoder()


@dataclass(slots=True, eq=False)
class StreamedCall:
    """A tool call, or a piece of one."""

    index: int | None = None
    id: str = ""
    name: str = ""
    arguments: str = ""
    extra: dict[str, Any] = field(default_factory=dict[str, Any])
    """Vendor-specific fields, such as Gemini's signature."""

    def extend(self, other: StreamedCall) -> None:
        self.id, self.name = self.id or other.id, self.name or other.name
        self.arguments += other.arguments
        self.extra |= other.extra


class CallAssembler:
    """Assembles the calls of one response. `add` starts a new call when in doubt, and `finish` merges and dedupes."""

    def __init__(self, tools: Collection[str]) -> None:
        self._tools = tools
        self._calls: list[StreamedCall] = []

    def add(self, delta: StreamedCall) -> None:
        at_index = [call for call in self._calls if call.index == delta.index]
        same_id = [call for call in at_index if delta.id and call.id == delta.id]
        call = next(reversed(same_id or at_index), None)
        if (
            call is None
            or (delta.id and call.id and delta.id != call.id)
            or (name := self._continued_name(call, delta)) is None
        ):
            self._calls.append(delta)
        else:
            call.extend(delta)
            call.name = name

    def finish(self, *, truncated: bool = False) -> list[StreamedCall]:
        """The calls, without duplicates. `truncated` means that the token limit ended the response.

        Raises:
            UnexpectedModelBehavior: A call has no name.
        """
        calls = self._join_pieces()
        for call in calls:
            if not (truncated and call is calls[-1]):
                call.arguments = _without_repeats(call.arguments)
            elif not call.arguments.strip():
                call.arguments = "{"  # invalid JSON, so that the tool does not run with its default arguments
        kept = list(calls)
        for call in reversed(calls):
            if original := next((other for other in kept if _is_duplicate(call, other, calls)), None):
                original.extra = call.extra | original.extra
                kept.remove(call)
        ids: set[str] = set()
        for call in kept:
            if call.id in ids:
                call.id = ""  # the caller generates a new id
            ids.add(call.id)
        return kept

    def _continued_name(self, call: StreamedCall, delta: StreamedCall) -> str | None:
        """The name of `call` after adding `delta`, or None if `delta` starts another call."""
        if not (call.name and delta.name):
            return call.name or delta.name
        if delta.name == call.name:
            return None if not _is_fragment(delta.arguments) and _is_complete(call.arguments) else call.name
        if call.name in self._tools and _is_complete(call.arguments):
            return None
        if any(tool.startswith(call.name + delta.name) for tool in self._tools):
            return call.name + delta.name
        return delta.name if call.name not in self._tools and delta.name.startswith(call.name) else None

    def _join_pieces(self) -> list[StreamedCall]:
        """Append each piece that is not a call in its own right to the call that it continues."""
        calls: list[StreamedCall] = []
        for piece in self._calls:
            same_id = [call for call in calls if piece.id and call.id == piece.id]
            same_index = [call for call in calls if call.index == piece.index]
            both = [call for call in same_id if call in same_index]
            call = next(reversed(both or same_id or same_index or calls), None)
            if call and _continues(call, piece):
                call.extend(piece)
            else:
                calls.append(piece)
        if any(not call.name and (call.id or call.arguments.strip()) for call in calls):
            raise UnexpectedModelBehavior("It made a tool call without a name")
        return [call for call in calls if call.name]


def _continues(call: StreamedCall, piece: StreamedCall) -> bool:
    related = not piece.id or piece.id == call.id
    if not call.name:
        return related or not piece.name
    arguments = _parse_json(_without_repeats(call.arguments))
    unfinished = not arguments
    if not piece.name:
        return related or unfinished or not piece.arguments.strip()
    if piece.name != call.name or not unfinished:
        return False
    # With a new id and the name in each delta, only the arguments show that it is the same call.
    begun = piece.index == call.index and bool(call.arguments.strip()) and arguments is None
    return begun or _is_fragment(piece.arguments)


def _is_duplicate(call: StreamedCall, other: StreamedCall, order: Sequence[StreamedCall]) -> bool:
    """Whether `call` only repeats all or part of `other`."""
    if call is other or call.name != other.name:
        return False
    follows = not call.id and call.index == other.index and order.index(other) < order.index(call)
    if not (call.id and call.id == other.id) and not (follows and (other.id or not call.arguments.strip())):
        return False
    arguments = _parse_json(call.arguments.strip() or "{}")
    if arguments is None:
        return "".join(other.arguments.split()).startswith("".join(call.arguments.split()))
    return not arguments or arguments == _parse_json(other.arguments.strip() or "{}")


def _is_fragment(arguments: str) -> bool:
    return bool(arguments) and not arguments.lstrip().startswith("{")


def _is_complete(arguments: str) -> bool:
    return arguments.rstrip().endswith("}") and _parse_json(_without_repeats(arguments)) is not None


def _parse_json(arguments: str) -> object:
    """None if the text is not complete JSON."""
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return None


def _without_repeats(arguments: str) -> str:
    """The last JSON object in the text, if only `{}` and copies or prefixes of it come before. Otherwise the text."""
    if _parse_json(arguments) is not None:
        return arguments
    text = arguments.strip()
    while text.endswith("}{}"):
        text = text[:-2]
    start = len(text) if text.endswith("}") else 0
    while (start := text.rfind("{", 0, start)) >= 0:
        value, end = _decode_at(text, start)
        if end == len(text) and _has_only_repeats(text[:start], text[start:], value):
            return text[start:]
    return arguments


def _has_only_repeats(head: str, last: str, value: object) -> bool:
    """Whether `head` consists of `{}`, objects equal to `value`, and prefixes of its text `last`."""
    starts = {0}  # the offsets at which a repeat may begin
    for start in range(len(head)):
        if start not in starts:
            continue
        if head[start].isspace():
            starts.add(start + 1)
        elif head[start] == "{":
            earlier, end = _decode_at(head, start)
            if end and earlier in ({}, value):
                starts.add(end)
            for offset, character in enumerate(last):
                if head[start + offset : start + offset + 1] != character:
                    break
                starts.add(start + offset + 1)
    return len(head) in starts


def _decode_at(text: str, start: int) -> tuple[object, int]:
    """The JSON value that begins at `start` and the offset of its end, or `(None, 0)`."""
    try:
        return _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, 0
