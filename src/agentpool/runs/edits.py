"""Detects that a client has edited a message or asked for another answer, from the history that it resends.

A resent history differs from the stored one for many other reasons. Clients trim it and rewrap its text, middleware
rewrites what is stored, and other clients add turns that this one never saw. So each stored message records which
message it followed in its client's history. A request that follows the same message again is an edit.
"""

from __future__ import annotations

import re
import zlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from agentpool.messages import Message
from agentpool.requests import RunRequest

_SENT = "sent"
"""The key in a user message's `native` that records how a client sent it."""

_CANDIDATES = 8
"""How many stored exchanges with the same key are tried for each resent one, which keeps matching linear."""
_REPLY_KEY_LENGTH = 80
_COMPARED_LENGTH = 4000
_MIN_SIMILARITY = 0.6
_GENERATED_ID = re.compile(r"msg_[0-9a-f]{32}")
_INTERRUPT_ID = re.compile(r"int_[0-9a-f]{32}")
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")
_TEMPLATE_BEFORE, _TEMPLATE_AFTER = "\n>:])}\"'`", "\n<[({\"'`"


@dataclass(frozen=True, slots=True)
class HistoryMatch:
    """How a request relates to the stored messages that it was compared with."""

    follows: str | None = None
    """What the request's new messages follow: the id of a stored user message, or a checksum of the client's text."""
    replace_from: str | None = None
    """For an edit, the id of the first stored message that is replaced."""
    replacement: Sequence[Message] = ()
    """For an edit, the request's messages that take the place of the replaced ones."""
    is_complete: bool = True
    """Whether all the resent history was found. If not, older stored messages could change the result."""
    may_be_repeat: bool | None = None
    """Set if the first message came again, alone. True if it may be a repeated message, and not a regenerate."""
    was_repeat: bool = False
    """The client turns out to resend no history, so what was taken for a regenerate was a repeated message."""


@dataclass
class _Exchange:
    """A user's message with the responses to it. A trimmed history may begin with responses alone."""

    start: int
    prompt: Message | None
    responses: list[Message]

    @property
    def id(self) -> str | None:
        return self.prompt.id if self.prompt else None

    @cached_property
    def record(self) -> dict[str, Any]:
        return ((self.prompt and self.prompt.native) or {}).get(_SENT, {})

    @cached_property
    def client_id(self) -> str | None:
        return self.record.get("id", self.id)

    def has_id(self, message_id: str | None) -> bool:
        """A client knows a message by the id that it gave, or by the stored one if it has loaded the session."""
        return message_id in (self.id, self.client_id)

    @cached_property
    def text(self) -> str:
        return self.prompt.text if self.prompt else ""

    @cached_property
    def checksum(self) -> str:
        """The checksum of the text as the client sent it."""
        return self.record.get("checksum") or _checksum(self.text)

    @cached_property
    def reply(self) -> str:
        return _letters("".join(response.text for response in self.responses))


def match_history(request: RunRequest, stored: Sequence[Message]) -> HistoryMatch:
    """Compare a request's messages with the latest messages of its session, which must not include hidden ones."""
    if not stored:
        return HistoryMatch(_follows_unstored(request))
    if edit := _repeated_results(request, stored):
        return edit
    sent, held = _exchanges(request.messages), _exchanges(stored)
    if not has_history(request):
        return _match_first_turn(request, sent, held, stored)
    is_whole = len(sent) == len(held) and all(map(_same_prompt, sent, held))
    new = sent.pop() if request.messages[-1].role == "user" else None
    pairs = {index: index for index in range(len(sent))} if is_whole else _align(sent, held)
    follows = _follows_unstored(request)
    for index, position in sorted(pairs.items()):
        if sent[index].prompt and _was_changed(sent[index], held[position]):
            return HistoryMatch(follows, held[position].id, request.messages[sent[index].start :])
        follows = held[position].id or follows
    last = max(pairs, default=None)
    later = held if last is None else held[pairs[last] + 1 :]
    replaced = new and _replaced_by(new, later, follows, request.origin, is_next=last is not None)
    if not (new and replaced) or _is_retry(new, replaced, held, stored):
        return HistoryMatch(follows, is_complete=len(pairs) == len(sent))
    if last is None:
        start = new.start if replaced.start else 0
    else:  # the reply to an agent's question is an exchange only to the client
        unstored = (each for each in sent[last + 1 :] if not each.reply or each.reply not in held[pairs[last]].reply)
        start = next(unstored, new).start
    return HistoryMatch(follows, replaced.id, request.messages[start:])


def has_history(request: RunRequest) -> bool:
    return len(request.latest) < len(request.messages)


def may_replace_first(request: RunRequest, first: Message) -> bool:
    """Whether a request without history could be another version of the session's first message."""
    sent, held = _Exchange(0, request.messages[0], []), _Exchange(0, first, [])
    return held.has_id(sent.id) or sent.checksum == held.checksum or _is_similar(sent.text, held.text)


def with_records(messages: Sequence[Message], match: HistoryMatch, origin: str) -> Iterator[Message]:
    """The messages, with what `match_history` needs to know about each of the user's once it is stored."""
    follows, repeat = match.follows, {} if match.may_be_repeat is None else {"may_be_repeat": match.may_be_repeat}
    for message in messages:
        if message.role == "user":
            record = {"origin": origin, "follows": follows, "checksum": _checksum(message.text), **repeat}
            earlier = (message.native or {}).get(_SENT, {})
            message, follows = replace(message, native={_SENT: {**earlier, **record}}), message.id
        yield message


def with_id(message: Message, message_id: str) -> Message:
    """The message under another id. A user's message is still recognized by the id that its client knows."""
    native = {_SENT: {"id": message.id}} if message.role == "user" else message.native
    return replace(message, id=message_id, native=native)


def _follows_unstored(request: RunRequest) -> str | None:
    """Identifies the end of a history that the session does not have."""
    return _checksum(request.messages[-len(request.latest) - 1].text) if has_history(request) else None


def _repeated_results(request: RunRequest, stored: Sequence[Message]) -> HistoryMatch | None:
    """The edit for a request that ends with tool results to which the session already has a response."""
    if not (results := request.messages[-1].results):
        return None
    after = (index + 1 for index, m in enumerate(stored) if any(r.call_id == results[-1].call_id for r in m.results))
    responses = (message for message in stored[max(after, default=len(stored)) :] if message.role == "assistant")
    response = next(responses, None)
    return HistoryMatch(replace_from=response.id) if response and response.status != "failed" else None


def _match_first_turn(
    request: RunRequest, sent: Sequence[_Exchange], held: Sequence[_Exchange], stored: Sequence[Message]
) -> HistoryMatch:
    """A request without history is a new turn, unless it reuses an id or is another version of the first turn."""
    new, first = sent[-1], held[0].record
    if replaced := next((each for each in held if each.prompt and each.has_id(new.id)), None):
        if _is_retry(new, replaced, held, stored):
            return HistoryMatch()
        return HistoryMatch(replaced.record.get("follows"), replaced.id, request.messages[new.start :])
    if first.get("origin") != request.origin or _is_retry(new, held[-1], held, stored):
        return HistoryMatch()
    if _is_first_turn(sent, held):
        may_be_repeat = len(sent) == len(held) and first.get("may_be_repeat", True)
        return HistoryMatch(None, held[0].id, request.messages, may_be_repeat=may_be_repeat)
    if _is_edited_first_turn(sent, held, request.origin):
        return HistoryMatch(None, held[0].id, request.messages, may_be_repeat=False)
    return HistoryMatch(was_repeat=all(each.record.get("may_be_repeat") for each in held))


def _is_first_turn(sent: Sequence[_Exchange], held: Sequence[_Exchange]) -> bool:
    if len(sent) > len(held) or held[0].record["follows"] or not all(map(_is_identical, sent, held)):
        return False
    if not _GENERATED_ID.fullmatch(sent[0].id or ""):  # the client names its messages, and this name is new
        return False
    # If the second turn came without the first, the client sends only new messages, and the user has repeated one.
    return len(sent) == len(held) or held[len(sent)].record.get("follows") == held[len(sent) - 1].id


def _is_edited_first_turn(sent: Sequence[_Exchange], held: Sequence[_Exchange], origin: str) -> bool:
    """Whether a client that has resent its history on every turn now sends, alone, a variant of the first message."""
    first, *later = (each.record for each in held if each.record.get("origin") == origin)
    has_resent = bool(later) or first.get("may_be_repeat") is False  # in turns that have been replaced
    always_resends = has_resent and not first["follows"] and all(record["follows"] for record in later)
    is_unnamed = len(sent) == 1 and bool(_GENERATED_ID.fullmatch(sent[0].id or ""))
    return always_resends and is_unnamed and _is_similar(sent[0].text, held[0].text)


def _replaced_by(
    new: _Exchange, later: Sequence[_Exchange], follows: str | None, origin: str, *, is_next: bool
) -> _Exchange | None:
    """The exchange that the new message replaces. `is_next` means that `later` follows the client's history."""
    if is_next and later and _is_identical(new, later[0]):
        return later[0]
    for exchange in later:
        is_sibling = (exchange.record.get("origin"), exchange.record.get("follows")) == (origin, follows)
        if is_sibling or exchange.has_id(new.id):
            return exchange
    # Turns that came through another protocol are replaced only if this client has had them in its history.
    followed = {exchange.record["follows"] for exchange in later if exchange.record.get("origin") == origin}
    has_seen = any(exchange.id in followed and exchange.record.get("origin") != origin for exchange in later)
    return later[0] if is_next and has_seen else None


def _is_retry(new: _Exchange, replaced: _Exchange, held: Sequence[_Exchange], stored: Sequence[Message]) -> bool:
    """Whether the message repeats a last turn that failed. That turn continues, with the results of its tools."""
    last = stored[-1]
    was_rejected = any(result.outcome == "rejected" for result in last.results)
    is_unanswered = last.status == "failed" or (last.role != "assistant" and not was_rejected)
    return is_unanswered and replaced is held[-1] and new.text == replaced.text and _is_identical(new, replaced)


def _exchanges(messages: Sequence[Message]) -> list[_Exchange]:
    exchanges: list[_Exchange] = []
    for index, message in enumerate(messages):
        if message.role == "user" or not exchanges:
            exchanges.append(_Exchange(index, message if message.role == "user" else None, []))
        if message.role == "assistant":
            exchanges[-1].responses.append(message)
    return exchanges


def _align(sent: Sequence[_Exchange], held: Sequence[_Exchange]) -> dict[int, int]:
    """Pair resent exchanges with stored ones, by index and in order. Of equal candidates the latest wins.

    Exchanges that agree in two ways are paired first, so that a common message such as "yes" cannot mislead.
    """
    positions: defaultdict[object, list[int]] = defaultdict(list)
    for position, exchange in enumerate(held):
        for key in _keys(exchange):
            positions[key].append(position)
    pairs: dict[int, int] = {}

    def pair_up(agree: Callable[[_Exchange, _Exchange], bool]) -> None:
        floors, end = [0], len(held)
        for index in range(len(sent)):
            floors.append(pairs[index] + 1 if index in pairs else floors[-1])
        for index in reversed(range(len(sent))):
            if index not in pairs:
                found = (p for p in candidates(sent[index], end) if p >= floors[index] and agree(sent[index], held[p]))
                if (position := next(found, None)) is not None:
                    pairs[index] = position
            end = pairs.get(index, end)

    def candidates(exchange: _Exchange, end: int) -> Iterator[int]:
        for key in _keys(exchange):
            count = bisect_left(positions[key], end)
            yield from reversed(positions[key][max(count - _CANDIDATES, 0) : count])
        yield from reversed(range(max(end - _CANDIDATES, 0), end))

    pair_up(lambda one, other: other.has_id(one.id) + _same_prompt(one, other) + _same_reply(one, other) > 1)
    pair_up(_same_prompt)
    pair_up(lambda one, other: bool(one.reply and one.reply == other.reply))
    return pairs


def _keys(exchange: _Exchange) -> list[tuple[str, str | None]]:
    reply = [("reply", exchange.reply[-_REPLY_KEY_LENGTH:])] if exchange.reply else []
    return [("id", exchange.client_id), *reply, ("prompt", exchange.checksum)]


def _was_changed(sent: _Exchange, held: _Exchange) -> bool:
    """Whether the user has changed a message of this exchange, and kept the messages after it."""
    if not held.record:
        return False
    if not _same_prompt(sent, held):
        # A history may begin with the reply to an approval or a question, in the middle of a stored exchange.
        may_be_reply = sent.start == 0 and not held.has_id(sent.id) and any(m.calls for m in held.responses)
        was_rewritten = held.checksum != _checksum(held.text)
        return not (may_be_reply or was_rewritten)
    has_answer = any(response.is_answer for response in held.responses)
    is_question = any(_INTERRUPT_ID.search(response.text) for response in sent.responses)
    return bool(sent.reply and held.reply and has_answer) and not is_question and not _same_reply(sent, held)


def _same_prompt(sent: _Exchange, held: _Exchange) -> bool:
    if not (sent.prompt and held.prompt):
        return False
    return _same_text(sent, held) or _is_wrapped(sent.text, held.text) or _is_wrapped(held.text, sent.text)


def _same_text(sent: _Exchange, held: _Exchange) -> bool:
    if sent.text == held.text or without_spaces(sent.text) == without_spaces(held.text):
        return True
    return sent.checksum == held.checksum != _checksum(held.text)


def _is_identical(sent: _Exchange, held: _Exchange) -> bool:
    if not (sent.prompt and held.prompt and _same_text(sent, held)):
        return False
    return [file.url or file.data for file in sent.prompt.files] == [f.url or f.data for f in held.prompt.files]


def _same_reply(sent: _Exchange, held: _Exchange) -> bool:
    """Whether the replies match. A client may have only part of a reply, or have it among notices and reasoning."""
    if not (sent.reply and held.reply):
        return False
    texts = (_letters(response.text) for response in held.responses)
    return sent.reply in held.reply or any(text and text in sent.reply for text in texts)


def _is_wrapped(text: str, template: str) -> bool:
    """Whether a text stands on its own inside another: on its own lines, in tags or quotes, or after a label."""
    if len(text) >= len(template) or not (text := " ".join(text.split())):
        return False
    template = "\n".join(" ".join(words) for line in template.splitlines() if (words := line.split()))
    before, found, _ = template.replace("\n", " ").rpartition(text)
    before, after = template[: len(before)].rstrip(" "), template[len(before) + len(found) :].lstrip(" ")
    return bool(found) and before[-1:] in _TEMPLATE_BEFORE and after[:1] in _TEMPLATE_AFTER


def _is_similar(one: str, other: str) -> bool:
    """Compares the sets of three letters in a row, which needs no words and so works in any script."""
    texts = (_letters(text[:_COMPARED_LENGTH]).lower() for text in (one, other))
    first, second = ({text[start : start + 3] for start in range(len(text) - 2)} for text in texts)
    return 2 * len(first & second) > _MIN_SIMILARITY * (len(first) + len(second))


def _checksum(text: str) -> str:
    """A checksum of only 16 bits, so that it does not reveal what middleware removed from the text."""
    return f"{zlib.crc32(without_spaces(text).encode(errors='replace')) & 0xFFFF:04x}"


def without_spaces(text: str) -> str:
    return "".join(text.split())


def _letters(text: str) -> str:
    """Only letters and digits, since a client may render or strip Markdown."""
    return _NOT_ALPHANUMERIC.sub("", text)
