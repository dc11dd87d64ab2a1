"""Approvals, questions and members' progress in plain text, for clients that have no message types for them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from agentpool.decoding import well_formed
from agentpool.errors import InvalidRequest
from agentpool.events import (
    Event,
    ReasoningDelta,
    SpawnSessionEnd,
    SpawnSessionStart,
    SpeakerChanged,
    TextDelta,
    ToolCallStarted,
)
from agentpool.interrupts import Answer, Interrupt
from agentpool.requests import Caller

_ID = re.compile(r"int_[0-9a-f]+", re.IGNORECASE)
_REJECTION = re.compile(rf"reject((?:[\s,:]+{_ID.pattern})*)(?:[\s,.:;!`]+(.*))?", re.IGNORECASE | re.DOTALL)
_TEMPLATE_BREAK = re.compile(r"</?[A-Za-z][^<>]*>|\\n|[\n\[\](){}:;,.!\"=>|]")
_LAST_WORD = re.compile(r"\b(approve|approve always|reject)$", re.IGNORECASE)
_PUNCTUATION = " \t\r\n.,:;!…。`*\"'"  # no question mark: "approve?" decides nothing
# Chat UIs treat anything like a tag as markup or reasoning, and hide it together with the text after it.
_TAG_START = re.compile(r"<(?=[A-Za-z/!?|])")

UNCLEAR_REPLY = "Your reply was not taken as an answer, because it came with other text. Send the answer on its own."
WAITS_FOR = "This waits for"
GO_ON = "You can go on writing, and will be told the outcome."


@dataclass(frozen=True, slots=True)
class TextDecision:
    """An approval or rejection that was read from a reply."""

    answer: Answer
    ids: tuple[str, ...] = ()
    """The approvals that the reply names. If there are none, it applies to all that were shown."""

    def among(self, asked: Sequence[Interrupt]) -> list[Interrupt]:
        """The interrupts that the decision applies to. Raises `InvalidRequest` if it names one outside `asked`."""
        known = [interrupt.id for interrupt in asked]
        if unknown := next((named for named in self.ids if named not in known), None):
            raise InvalidRequest(f"{unknown} is not one of the approvals that were asked for: {', '.join(known)}.")
        return [interrupt for interrupt in asked if not self.ids or interrupt.id in self.ids]


def describe_interrupt(interrupt: Interrupt) -> str:
    """An interrupt on one line, with its arguments and the id that an answer needs."""
    if interrupt.takes_reply:
        return f"{interrupt.node} asks: {_describe_question(interrupt)} (question {interrupt.id})"
    if interrupt.tool is None:
        return f"{interrupt.message} ({interrupt.id})"
    arguments = json.dumps(interrupt.arguments, ensure_ascii=False)
    if not arguments.isprintable():  # control characters could hide or reorder text for the approver
        arguments = json.dumps(interrupt.arguments)
    arguments = _TAG_START.sub(r"\\u003c", arguments)
    reason = f"[{_one_plain_line(interrupt.reason)}] " if interrupt.reason else ""
    return f"{reason}{interrupt.node} wants to run {interrupt.tool} with {arguments} (approval {interrupt.id})"


def reply_instructions(open_approvals: int) -> str:
    """A line that explains to a person which replies `read_decision` accepts."""
    line = "Reply `approve` or `reject`. You can also reply `approve always` or `reject` and your reason."
    return line if open_approvals == 1 else f"{line} That answers them all; for one, put its id after the word."


def split_by_answerer(interrupts: Sequence[Interrupt], caller: Caller) -> tuple[list[Interrupt], list[Interrupt]]:
    """The interrupts that the caller may answer, and the others. A caller is never asked the others."""
    return [i for i in interrupts if i.is_for(caller)], [i for i in interrupts if not i.is_for(caller)]


def next_to_ask(own: Sequence[Interrupt]) -> list[Interrupt]:
    """The interrupts that one reply in text answers: all the approvals or, if there are none, the first question."""
    return [interrupt for interrupt in own if not interrupt.takes_reply] or list(own[:1])


def are_for_others(interrupts: Sequence[Interrupt], caller: Caller) -> bool:
    """Whether there are interrupts, and the caller may answer none of them."""
    return bool(interrupts) and not any(interrupt.is_for(caller) for interrupt in interrupts)


def who_is_asked(interrupts: Sequence[Interrupt]) -> str:
    """A sentence for a person who may not answer these interrupts."""
    approvers = " and ".join(dict.fromkeys(interrupt.approver for interrupt in interrupts))
    cause = "" if all(i.approver_role or i.kind == "sign_in" for i in interrupts) else "; this credential may not"
    return f"{WAITS_FOR} {approvers}{cause}."


def waiting_notice(interrupts: Sequence[Interrupt]) -> str:
    """What a person is shown in place of a prompt for interrupts that they may not answer."""
    return "\n".join([*map(describe_interrupt, interrupts), f"{who_is_asked(interrupts)} {GO_ON}"])


def numbered_options(question: Interrupt) -> list[tuple[int, str]]:
    """The text of each option, with the number by which a reply can choose it."""
    options = enumerate(question.arguments.get("options", ()), 1)
    return [(number, ": ".join(filter(None, [option["label"], option["description"]]))) for number, option in options]


def option_labels(question: Interrupt) -> list[str]:
    return [option["label"] for option in question.arguments.get("options", ())]


def read_decision(text: str) -> TextDecision | None:
    """Parse `approve [all] [always] [ID...]` or `reject [ID...] [REASON]`. Returns None for any other text."""
    text = text.strip(_PUNCTUATION)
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


def read_decision_in_parts(parts: Sequence[str]) -> TextDecision | None:
    """Parse a message's text parts. Clients add context as separate parts, so a single part can hold the decision."""
    found = [decision for part in parts if (decision := read_decision(part))]
    if any(decision != found[0] for decision in found):
        return None
    return read_decision("\n\n".join(parts)) or next(iter(found), None)


def may_hold_decision(text: str) -> bool:
    """Whether a client's template may have wrapped a decision in this text, which then must not start a run."""
    lowered = text.lower()
    if "approve" not in lowered and "reject" not in lowered:  # most messages, which need not be split
        return False
    return bool(_LAST_WORD.search(text.strip(_PUNCTUATION))) or any(map(read_decision, _TEMPLATE_BREAK.split(text)))


def read_reply(question: Interrupt, text: str) -> Answer:
    """Parse the answer to a question: the numbers of its options, or free text. Empty text dismisses it."""
    text, labels = text.strip(), option_labels(question)
    numbered = {str(number): label for number, label in enumerate(labels, 1)}
    chosen = [numbered.get(word) for word in re.split(r"[\s,]+", text)]
    return reply_with([text] if text in labels or None in chosen else chosen)


def reply_with(values: Iterable[str | None]) -> Answer:
    """The answer to a question that gives these options or words. If all are blank, it dismisses the question."""
    if not (given := [well_formed(value) for value in values if value and value.strip()]):
        return Answer(approved=False)
    return Answer(approved=True, value=given[0] if len(given) == 1 else given)


def _describe_question(asked: Interrupt) -> str:
    options = [f"[{number}] {option}" for number, option in numbered_options(asked)]
    return _one_plain_line(" ".join([asked.message, *options]))


def _one_plain_line(text: str) -> str:
    return _TAG_START.sub("< ", "".join(char for char in " ".join(text.split()) if char.isprintable()))


def describe_speaker(change: SpeakerChanged) -> str:
    """The words that follow the new speaker's name."""
    return f"answers for {change.previous}" if change.reason is None else f"takes over from {change.previous}"


class PlainTextNarrator:
    """Reports what members and subagents do, and who takes the session over, for clients that show only text."""

    def __init__(self, session_id: str) -> None:
        self._session_id = session_id
        self._names: dict[str, str] = {}
        self._current_passage: str | None = None

    @property
    def speaker(self) -> str | None:
        """The node that answers in the session after a handoff."""
        return self._names.get(self._session_id)

    def narrate(self, event: Event) -> str:
        """The text to append for this event, which may be empty."""
        match event:
            case SpawnSessionStart():
                self._names[event.child_session_id] = event.node
            case SpawnSessionEnd(status="failed") if event.error:
                return self._line(event.child_session_id, f"failed: {event.error.message}")
            case SpeakerChanged():
                self._names[event.session_id] = event.node
                return self._line(event.session_id, describe_speaker(event))
            case _ if event.session_id == self._session_id:
                pass
            case TextDelta() | ReasoningDelta():
                if self._current_passage == (passage := f"{event.type} {event.message_id}"):
                    return event.text
                line = self._line(event.session_id, event.text)
                self._current_passage = passage
                return line
            case ToolCallStarted():
                return self._line(event.session_id, f"calls {event.name}")
            case _:
                pass
        return ""

    def _line(self, session_id: str, text: str) -> str:
        gap = "" if self._current_passage is None else "\n\n"
        self._current_passage = ""
        return f"{gap}[{self._names.get(session_id, 'member')}] {text}"
