"""Reads a person's plain-text answer to an approval or a question, for protocols that have no message for one.

For clients that have no notion of children or of approvals: both, in plain words.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from agentpool.errors import InvalidRequest
from agentpool.events import Event, ReasoningDelta, SpawnSessionEnd, SpawnSessionStart, TextDelta, ToolCallStarted
from agentpool.interrupts import Answer, Interrupt

_ID = re.compile(r"int_[0-9a-f]+", re.IGNORECASE)
_REJECTION = re.compile(rf"reject((?:[\s,:]+{_ID.pattern})*)(?:[\s,.:;!`]+(.*))?", re.IGNORECASE | re.DOTALL)
_TEMPLATE_BREAK = re.compile(r"</?[A-Za-z][^<>]*>|\\n|[\n\[\](){}:;,.!\"=>|]")
_LAST_WORD = re.compile(r"\b(approve|approve always|reject)$", re.IGNORECASE)
_MARKS = " \t\r\n.,:;!…。`*\"'"  # no question mark: "approve?" decides nothing

UNCLEAR_REPLY = "Your reply was not taken as an answer, because it came with other text. Send the answer on its own."


@dataclass(frozen=True, slots=True)
class TextDecision:
    answer: Answer
    ids: tuple[str, ...] = ()
    """The approvals that it singles out. With none, it is for all that were asked."""

    def among(self, asked: Sequence[Interrupt]) -> list[Interrupt]:
        """Those of `asked` that it is for. Raises `InvalidRequest` if it names any other."""
        known = [interrupt.id for interrupt in asked]
        if stray := next((named for named in self.ids if named not in known), None):
            raise InvalidRequest(f"{stray} is not one of the approvals that were asked for: {', '.join(known)}.")
        return [interrupt for interrupt in asked if not self.ids or interrupt.id in self.ids]


def read_decision(text: str) -> TextDecision | None:
    """Read `approve [all] [always] [ID...]` or `reject [ID...] [REASON]`. Any other text decides nothing."""
    text = text.strip(_MARKS)
    if rejection := _REJECTION.fullmatch(text):
        reason = (rejection[2] or "").lstrip("-\N{EN DASH}\N{EM DASH} ")
        note = None if reason.lower() in ("", "all") else reason
        return TextDecision(Answer(approved=False, note=note), tuple(_ID.findall(rejection[1].lower())))
    if text[:7].lower() != "approve":
        return None
    verb, *words = re.split(r"[\s,:]+", text.lower())
    ids = tuple(word for word in words if word not in ("all", "always"))
    if verb != "approve" or not all(map(_ID.fullmatch, ids)):
        return None
    return TextDecision(Answer(approved=True, for_session="always" in words), ids)


def decision_among(parts: Sequence[str]) -> TextDecision | None:
    """Read a message's text parts. Clients add context as parts of their own, so one part can decide."""
    found = [decision for part in parts if (decision := read_decision(part))]
    if any(decision != found[0] for decision in found):
        return None
    return read_decision("\n\n".join(parts)) or next(iter(found), None)


def holds_decision(text: str) -> bool:
    """Whether a text that decides nothing may be an answer inside a template. It must then not count as moving on."""
    return bool(_LAST_WORD.search(text.strip(_MARKS))) or any(map(read_decision, _TEMPLATE_BREAK.split(text)))


def labels_of(question: Interrupt) -> list[str]:
    return [option["label"] for option in question.arguments.get("options", ())]


def read_reply(question: Interrupt, text: str) -> Answer:
    """Read the answer to a question: the numbers of its options, or any words. No text dismisses it."""
    if not (text := text.strip()):
        return Answer(approved=False)
    labels = labels_of(question)
    numbered = {str(number): label for number, label in enumerate(labels, 1)}
    chosen = [numbered.get(word) for word in re.split(r"[\s,]+", text)]
    if text in labels or None in chosen:
        return Answer(approved=True, value=text)
    return Answer(approved=True, value=chosen[0] if len(chosen) == 1 else chosen)


def how_to_reply(open_approvals: int) -> str:
    """One line that tells a person what `read_decision` understands."""
    line = "Reply `approve` or `reject`. You can also reply `approve always` or `reject` and your reason."
    return line if open_approvals == 1 else f"{line} That answers them all; for one, put its id after the word."


# Chat UIs take what looks like a tag for markup or for reasoning, and hide it with what follows.
_TAG_START = re.compile(r"<(?=[A-Za-z/!?|])")


class PlainTextNarrator:
    """Tells what the members and subagents of one session do, as running text."""

    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._names: dict[str, str] = {}
        self._speaking: str | None = None

    def tell(self, event: Event) -> str:
        """More text for this event, or none."""
        match event:
            case SpawnSessionStart():
                self._names[event.child_session_id] = event.node
            case SpawnSessionEnd(status="failed") if event.error:
                return self._line(event.child_session_id, f"failed: {event.error.message}")
            case _ if event.session_id == self._session_id:
                pass
            case TextDelta() | ReasoningDelta():
                if self._speaking == (speech := f"{event.type} {event.message_id}"):
                    return event.text
                line = self._line(event.session_id, event.text)
                self._speaking = speech
                return line
            case ToolCallStarted():
                return self._line(event.session_id, f"calls {event.name}")
            case _:
                pass
        return ""

    def _line(self, session_id: str, text: str) -> str:
        gap = "" if self._speaking is None else "\n\n"
        self._speaking = ""
        return f"{gap}[{self._names.get(session_id, 'member')}] {text}"


def describe(interrupt: Interrupt) -> str:
    """What is asked, on one line, with the arguments and the id that an answer needs."""
    if interrupt.kind == "question":
        return f"{interrupt.node} asks: {_question(interrupt)} (question {interrupt.id})"
    if interrupt.tool is None:
        return f"{interrupt.message} ({interrupt.id})"
    arguments = json.dumps(interrupt.arguments, ensure_ascii=False)
    if not arguments.isprintable():  # nothing may hide from, or reorder the text for, the person who decides
        arguments = json.dumps(interrupt.arguments)
    arguments = _TAG_START.sub(r"\\u003c", arguments)
    return f"{interrupt.node} wants to run {interrupt.tool} with {arguments} (approval {interrupt.id})"


def numbered_options(question: Interrupt) -> list[tuple[int, str]]:
    """Each option in words, with the number by which a reply may choose it."""
    options = enumerate(question.arguments.get("options", ()), 1)
    return [(number, ": ".join(filter(None, [it["label"], it["description"]]))) for number, it in options]


def _question(asked: Interrupt) -> str:
    options = [f"[{number}] {option}" for number, option in numbered_options(asked)]
    words = " ".join([asked.message, *options]).split()
    return _TAG_START.sub("< ", "".join(letter for letter in " ".join(words) if letter.isprintable()))
