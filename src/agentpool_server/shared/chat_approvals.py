"""Approvals and questions as chat text: writing the prompt, finding it in resent history, and reading the reply."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from agentpool.errors import NotFound
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import Message, Text
from agentpool.requests import Caller
from agentpool.service import SIGN_IN_PATH, PoolService, Runner, RunSegment
from agentpool_server.shared.sessions import find_session
from agentpool_server.shared.text_approvals import (
    GO_ON,
    UNCLEAR_REPLY,
    WAITS_FOR,
    TextDecision,
    describe_interrupt,
    may_hold_decision,
    next_to_ask,
    read_decision_in_parts,
    read_reply,
    reply_instructions,
    split_by_answerer,
    who_is_asked,
)

_HEADING = "Approval needed:"
_APPROVAL_PROMPT = re.compile(rf"\s+```\r?\n(.+)\n```\s+(?:Reply `approve` or `reject`|{WAITS_FOR} )[^\n]*\s*", re.S)
_ID_AT_END = re.compile(r"(int_[0-9a-f]+)\)$")
_QUESTION_ID = re.compile(r"\(question (int_[0-9a-f]+)\)\s*$")
_SIGN_IN_ID = re.compile(rf"{SIGN_IN_PATH}/(int_[0-9a-f]+) [^\n]*\(question \1\)\s*$")
_TOO_LATE = r"Approval int_[0-9a-f]+ was already \w+, so your reply did not change it\."
_NOTICE = re.compile(rf"^(?:{_TOO_LATE}|{re.escape(UNCLEAR_REPLY)})\s*", re.MULTILINE)


def interrupt_prompt(interrupts: Sequence[Interrupt], caller: Caller) -> str:
    """The text that asks for all the caller's approvals or, if there are none, for the answer to the first question.

    Before that it says whom the other interrupts wait for.
    """
    own, others = split_by_answerer(interrupts, caller)
    if not own:
        return _listing(others, f"{who_is_asked(others)} {GO_ON}")
    asked = next_to_ask(own)
    prompt = describe_interrupt(asked[0]) if asked[0].takes_reply else _listing(asked, reply_instructions(len(asked)))
    return f"{_listing(others, who_is_asked(others))}\n\n{prompt}" if others else prompt


def late_notice(late: Iterable[Interrupt]) -> str:
    """The text that tells a user which approvals had closed before their reply came."""
    statuses = {interrupt.id: "expired" if interrupt.status == "open" else interrupt.status for interrupt in late}
    return "\n".join(
        f"Approval {interrupt_id} was already {status}, so your reply did not change it."
        for interrupt_id, status in statuses.items()
    )


def conflict_notice(late: Iterable[Interrupt], answers: Mapping[str, Answer]) -> str:
    """Reports the late answers that differ from the stored ones. A repeated answer needs no notice."""

    def differs(closed: Interrupt) -> bool:
        stored, sent = closed.answer or Answer(approved=False), answers[closed.id]
        return (stored.approved, stored.value, stored.arguments) != (sent.approved, sent.value, sent.arguments)

    return late_notice(filter(differs, late))


def approvals_shown_in(message: Message) -> dict[str, str]:
    """The lines of the approval prompt that ends a message, by interrupt id. Ids elsewhere do not count."""
    _, lines = _split_prompt(message.text)
    return {found[1]: line for line in lines if (found := _ID_AT_END.search(line))}


def without_approvals(messages: Sequence[Message]) -> Iterator[Message]:
    """The conversation without approval prompts, their replies and notices, none of which the model should see.

    The model's own questions stay.
    """
    after_prompt, last = False, _last_response(messages)
    for message, following in zip(messages, [*messages[1:], None], strict=False):
        if message.role == "assistant":
            text, lines = _split_prompt(message.text)
            text, after_prompt = _NOTICE.sub("", text), bool(lines)
            # Kept even if empty: it marks the start of the next turn, and the approval's id leads to the run.
            message_id = next(iter(approvals_shown_in(message) if lines else ()), message.id)
            if message is last and (found := _SIGN_IN_ID.search(text)):  # its run may have gone on after the sign-in
                message_id = found[1]
            yield replace(message, id=message_id, parts=(Text(text), *message.calls) if text else message.calls)
        elif not (after_prompt and (_decision_in(message) or (following and following.text.startswith(UNCLEAR_REPLY)))):
            yield message


@dataclass(frozen=True, slots=True)
class TextReply:
    """A user's message, read as the answer to interrupts that were shown as text."""

    interrupts: Sequence[Interrupt]
    answer: Answer | None
    """None if the message seems to contain an answer, but among other text. Such a reply decides nothing."""

    async def submit(self, runner: Runner, caller: Caller) -> RunSegment:
        """Answer the interrupts that are still open, and return the segment that follows."""
        if self.answer is None:
            return await runner.segment_after(caller, self.interrupts[0])
        return await runner.answer_open(caller, {interrupt.id: self.answer for interrupt in self.interrupts})


class TextReplyReader:
    """Finds the interrupts that a user's message answers: those in the last assistant message, or the session's."""

    def __init__(self, service: PoolService, caller: Caller, session: str | None) -> None:
        self._service = service
        self._runner = service.runs
        self._caller = caller
        self._session = session

    async def read(self, conversation: Sequence[Message]) -> TextReply | None:
        """Read the conversation's last message as a reply. Returns None if it is an ordinary message.

        Raises:
            NotFound, InvalidRequest: It is a reply, but not to an interrupt that it may answer.
        """
        if not conversation:
            return None
        if answered := await self.read_question_reply(conversation):
            return answered
        reply, last = conversation[-1], _last_response(conversation)
        if (decision := _decision_in(reply)) is None:
            return await self._unclear_reply(last) if reply.role == "user" and may_hold_decision(reply.text) else None
        asked = await (self._approvals_in(last) if last else self._session_interrupts(decision))
        asked = [interrupt for interrupt in asked if not interrupt.takes_reply]
        if not decision.ids:
            asked = split_by_answerer(asked, self._caller)[0] or asked
        return TextReply(decision.among(asked), decision.answer) if asked else None

    async def read_question_reply(self, conversation: Sequence[Message]) -> TextReply | None:
        """Like `read`, for a client that answers only questions in text. The conversation must not be empty."""
        reply = conversation[-1]
        if (
            reply.role == "user"
            and not reply.files
            and (asked := await self._open_question(_last_response(conversation)))
        ):
            return TextReply([asked], read_reply(asked, reply.text))
        return None

    async def _unclear_reply(self, last: Message | None) -> TextReply | None:
        with suppress(NotFound):
            asked = await (self._approvals_in(last) if last else self._session_interrupts(None))
            if waiting := [i for i in asked if i.is_open and not i.takes_reply and i.is_for(self._caller)]:
                return TextReply(waiting, None)
        return None

    async def _open_question(self, last: Message | None) -> Interrupt | None:
        """The open question that ends the last assistant message or, without such a message, the session's."""
        waiting: Sequence[Interrupt] = ()
        with suppress(NotFound):
            if last and (found := _QUESTION_ID.search(last.text)):
                shown = await self._runner.interrupt(self._caller, found[1])
                waiting = [shown] if describe_interrupt(shown) in last.text else []
            elif not last and self._session and (runs := await self._runner.unfinished(self._caller, self._session)):
                waiting = next(filter(None, (split_by_answerer(r.interrupts, self._caller)[0] for r in runs)), ())
        return waiting[0] if waiting and all(i.takes_reply and i.is_open for i in waiting) else None

    async def _approvals_in(self, message: Message) -> list[Interrupt]:
        shown: list[Interrupt] = []
        for interrupt_id, line in approvals_shown_in(message).items():
            interrupt = await self._runner.interrupt(self._caller, interrupt_id)
            # A model can imitate an approval prompt, and put a harmless description beside another approval's id.
            if line != describe_interrupt(interrupt):
                raise NotFound(f"There is no approval {interrupt_id} as the last assistant message describes it.")
            shown.append(interrupt)
        return shown

    async def _session_interrupts(self, decision: TextDecision | None) -> list[Interrupt]:
        """The interrupts that the session waits for or, if another client has answered, those of its latest run."""
        session = await find_session(self._service, self._caller, self._session)
        if not (run := session and await self._runner.current(self._caller, session.id)):
            return []
        if run.interrupts and not (decision and decision.ids):
            return list(run.interrupts)
        return await self._runner.interrupts_of(self._caller, run.id)


def _last_response(conversation: Sequence[Message]) -> Message | None:
    return next((m for m in reversed(conversation) if m.role == "assistant" and m.parts), None)


def _listing(approvals: Sequence[Interrupt], last_line: str) -> str:
    # The fence keeps a chat UI from rendering arguments as Markdown, which could hide part of them.
    lines = "\n".join(map(describe_interrupt, approvals))
    return f"{_HEADING}\n\n```\n{lines}\n```\n\n{last_line}"


def _decision_in(message: Message) -> TextDecision | None:
    texts = [part.text for part in message.parts if isinstance(part, Text)]
    return read_decision_in_parts(texts) if message.role == "user" else None


def _split_prompt(text: str) -> tuple[str, list[str]]:
    """The model's own text, and the lines of the approval prompt that follows it."""
    # With its line break, the heading cannot come from arguments: `describe_interrupt` escapes those.
    start = max(text.rfind(f"{_HEADING}\n"), text.rfind(f"{_HEADING}\r\n"))
    if start < 0 or not (found := _APPROVAL_PROMPT.fullmatch(text, start + len(_HEADING))):
        return text, []
    return text[:start].rstrip(), found[1].splitlines()
