"""Whole tool calls from a Chat Completions stream, however a server splits them over deltas.

- Ollama and Gemini give every call the index 0 or none, and perhaps no id.
- llama.cpp and vLLM may repeat the name or the id in each delta.
- LocalAI sends one call under several indexes, whole or in part, with one id.
- Gateways send the name late or in pieces, or give each delta a new id or index. Their arguments may start as `{}`,
  grow as snapshots, or come again at the end.

Only the end of the stream shows which of these it was, so no call is given out before then.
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
    """A tool call, or any part of one."""

    index: int | None = None
    id: str = ""
    name: str = ""
    arguments: str = ""
    extra: dict[str, Any] = field(default_factory=dict[str, Any])
    """A vendor's own fields, such as Gemini's signature."""

    def extend(self, other: StreamedCall) -> None:
        self.id, self.name = self.id or other.id, self.name or other.name
        self.arguments += other.arguments
        self.extra |= other.extra


class CallAssembler:
    """For one response. It starts a new call whenever a delta may be one, and joins and drops calls at the end."""

    def __init__(self, tools: Collection[str]) -> None:
        self._tools = tools
        self._calls: list[StreamedCall] = []

    def add(self, delta: StreamedCall) -> None:
        at_index = [call for call in self._calls if call.index == delta.index]
        same_id = [call for call in at_index if delta.id and call.id == delta.id]
        call = next(reversed(same_id or at_index), None)
        if call is None or (delta.id and call.id and delta.id != call.id) or (name := self._name(call, delta)) is None:
            self._calls.append(delta)
        else:
            call.extend(delta)
            call.name = name

    def finish(self, *, cut: bool = False) -> list[StreamedCall]:
        """The calls, each once. `cut` says that the token limit ended the response.

        Raises:
            UnexpectedModelBehavior: A call has no name.
        """
        calls = self._joined()
        for call in calls:
            if not (cut and call is calls[-1]):
                call.arguments = _without_repeats(call.arguments)
            elif not call.arguments.strip():
                call.arguments = "{"  # they were still to come, so it must not run with its defaults
        kept = list(calls)
        for call in reversed(calls):
            if original := next((other for other in kept if _repeats(call, other, calls)), None):
                original.extra = call.extra | original.extra
                kept.remove(call)
        ids: set[str] = set()
        for call in kept:
            if call.id in ids:
                call.id = ""  # so that it is given one of its own
            ids.add(call.id)
        return kept

    def _name(self, call: StreamedCall, delta: StreamedCall) -> str | None:
        """The name of `call` if `delta` continues it."""
        if not (call.name and delta.name):
            return call.name or delta.name
        if delta.name == call.name:
            return None if not _is_fragment(delta.arguments) and _is_whole(call.arguments) else call.name
        if call.name in self._tools and _is_whole(call.arguments):
            return None
        if any(tool.startswith(call.name + delta.name) for tool in self._tools):
            return call.name + delta.name
        return delta.name if call.name not in self._tools and delta.name.startswith(call.name) else None

    def _joined(self) -> list[StreamedCall]:
        """Join each piece that cannot be a call by itself to the call that it belongs to."""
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
    arguments = _parsed(_without_repeats(call.arguments))
    unfinished = not arguments
    if not piece.name:
        return related or unfinished or not piece.arguments.strip()
    if piece.name != call.name or not unfinished:
        return False
    # With a new id and the name in each delta, only the arguments show that it is the same call.
    begun = piece.index == call.index and bool(call.arguments.strip()) and arguments is None
    return begun or _is_fragment(piece.arguments)


def _repeats(call: StreamedCall, other: StreamedCall, order: Sequence[StreamedCall]) -> bool:
    """Whether `call` says nothing that `other` does not."""
    if call is other or call.name != other.name:
        return False
    follows = not call.id and call.index == other.index and order.index(other) < order.index(call)
    if not (call.id and call.id == other.id) and not (follows and (other.id or not call.arguments.strip())):
        return False
    mine, theirs = _parsed(call.arguments.strip() or "{}"), _parsed(other.arguments.strip() or "{}")
    if mine is None:
        return "".join(other.arguments.split()).startswith("".join(call.arguments.split()))
    return not mine or mine == theirs


def _is_fragment(arguments: str) -> bool:
    return bool(arguments) and not arguments.lstrip().startswith("{")


def _is_whole(arguments: str) -> bool:
    return arguments.rstrip().endswith("}") and _parsed(_without_repeats(arguments)) is not None


def _parsed(arguments: str) -> object:
    """None unless they are whole JSON."""
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return None


def _without_repeats(arguments: str) -> str:
    """The object at the end of the text, if all before it is `{}`, itself again or its beginning. Else the text."""
    if _parsed(arguments) is not None:
        return arguments
    text = arguments.strip()
    while text.endswith("}{}"):
        text = text[:-2]
    start = len(text) if text.endswith("}") else 0
    while (start := text.rfind("{", 0, start)) >= 0:
        value, end = _object_at(text, start)
        if end == len(text) and _only_repeats(text[:start], text[start:], value):
            return text[start:]
    return arguments


def _only_repeats(head: str, last: str, value: object) -> bool:
    starts = {0}  # where a repeat may begin
    for start in range(len(head)):
        if start not in starts:
            continue
        if head[start].isspace():
            starts.add(start + 1)
        elif head[start] == "{":
            earlier, end = _object_at(head, start)
            if end and earlier in ({}, value):
                starts.add(end)
            for offset, character in enumerate(last):
                if head[start + offset : start + offset + 1] != character:
                    break
                starts.add(start + offset + 1)
    return len(head) in starts


def _object_at(text: str, start: int) -> tuple[object, int]:
    """The JSON value that begins at `start`, and its end, which is 0 if there is none."""
    try:
        return _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, 0
