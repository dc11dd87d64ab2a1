"""Approvals as chat text: writing the question, and recognising it when a client sends it back."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from agentpool.interrupts import Interrupt
from agentpool.messages import Message, Text
from agentpool_server.narration import describe
from agentpool_server.replies import UNCLEAR_REPLY, TextDecision, decision_among, holds_decision, how_to_reply

_HEADING = "Approval needed:"
_QUESTION = re.compile(r"\s+```\r?\n(.+)\n```\s+Reply `approve` or `reject`[^\n]*\s*", re.DOTALL)
_ID_AT_END = re.compile(r"(int_[0-9a-f]+)\)$")
_OWN_QUESTION = re.compile(r"\(question (int_[0-9a-f]+)\)\s*$")
_TOO_LATE = r"Approval int_[0-9a-f]+ was already \w+, so your reply did not change it\."
_NOTICE = re.compile(rf"^(?:{_TOO_LATE}|{re.escape(UNCLEAR_REPLY)})\s*", re.MULTILINE)


def question(interrupts: Sequence[Interrupt]) -> str:
    """The approvals or, once there are none, the first of the model's own questions."""
    if not (approvals := [interrupt for interrupt in interrupts if interrupt.kind != "question"]):
        return describe(interrupts[0])
    # The fence keeps a chat UI from rendering arguments as Markdown, which could hide part of them.
    lines = "\n".join(map(describe, approvals))
    return f"{_HEADING}\n\n```\n{lines}\n```\n\n{how_to_reply(len(approvals))}"


def asked_in(message: Message) -> dict[str, str]:
    """The lines of the question that ends a message, by their ids. An id anywhere else does not count."""
    _, lines = _split(message.text)
    return {found[1]: line for line in lines if (found := _ID_AT_END.search(line))}


def own_question_in(message: Message) -> str | None:
    """The id of the model's own question, if the message ends with one. Such text stays in the conversation."""
    return found[1] if (found := _OWN_QUESTION.search(message.text)) else None


def decision_in(message: Message) -> TextDecision | None:
    texts = [part.text for part in message.parts if isinstance(part, Text)]
    return decision_among(texts) if message.role == "user" else None


def is_unclear(message: Message) -> bool:
    """For a message that decides nothing: whether it seems meant to."""
    return message.role == "user" and holds_decision(message.text)


def without_approvals(messages: Sequence[Message]) -> Iterator[Message]:
    """The conversation for the model, which neither asked these questions nor was given the answers."""
    asking = False
    for message, following in zip(messages, [*messages[1:], None], strict=False):
        if message.role == "assistant":
            said, lines = _split(message.text)
            said, asking = _NOTICE.sub("", said), bool(lines)
            # Even if empty, it marks where the next turn begins, and its approval's id leads back to the run.
            known_as = next(iter(asked_in(message)), message.id)
            yield replace(message, id=known_as, parts=(Text(said), *message.calls) if said else message.calls)
        elif not (asking and (decision_in(message) or (following and following.text.startswith(UNCLEAR_REPLY)))):
            yield message


def _split(text: str) -> tuple[str, list[str]]:
    """What the model said, and the lines of the question after it."""
    # With its line break, the heading cannot come from arguments: `describe` escapes those.
    start = max(text.rfind(f"{_HEADING}\n"), text.rfind(f"{_HEADING}\r\n"))
    if start < 0 or not (found := _QUESTION.fullmatch(text, start + len(_HEADING))):
        return text, []
    return text[:start].rstrip(), found[1].splitlines()
