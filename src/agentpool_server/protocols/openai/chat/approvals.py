"""Finds the approvals, or the question, that a chat reply is for, and answers them.

Approvals as chat text: writing the question, and recognising it when a client sends it back.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from agentpool.errors import NotFound
from agentpool.events import Event, RunCompleted, RunWaiting, TextDelta
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import Message, Text
from agentpool.records import Cursor, Run
from agentpool.requests import Caller
from agentpool.service import PoolService
from agentpool_server.shared.answers import current_run, settle, too_late
from agentpool_server.shared.text_approvals import (
    UNCLEAR_REPLY,
    TextDecision,
    decision_among,
    describe,
    holds_decision,
    how_to_reply,
    read_reply,
)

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


@dataclass(frozen=True, slots=True)
class ChatSegment:
    """The part of a run that one completion tells."""

    run: Run
    after: Cursor | None = None
    """None for a run that this request started."""
    notice: str = ""
    """Said first: which approvals had been closed before the reply came."""
    past: Sequence[Event] = ()
    """All that there is to tell, if the run has already stopped."""


@dataclass(frozen=True, slots=True)
class TextReply:
    """What a message says to the interrupts that were asked in text."""

    asked: Sequence[Interrupt]
    answer: Answer | None
    """None if the message seems to hold an answer, but not one that counts."""


class ChatApprovals:
    def __init__(self, service: PoolService, caller: Caller, session: str | None) -> None:
        self._runner = service.runs
        self._sessions = service.sessions
        self._caller = caller
        self._session = session

    async def answer(self, conversation: Sequence[Message]) -> ChatSegment | None:
        """Take the last message as an answer, or give None if it is not one. Raises as `read` does."""
        if (reply := await self.read(conversation)) is None:
            return None
        if reply.answer:
            return await self._settle(reply.asked, reply.answer)
        run = await self._runner.get(self._caller, reply.asked[0].run_id)
        return ChatSegment(run, run.cursor, UNCLEAR_REPLY, _outcome(run))

    async def read(self, conversation: Sequence[Message]) -> TextReply | None:
        """What the last message answers, or None if it is an ordinary one.

        Raises:
            NotFound, InvalidRequest: It is an answer, but to nothing that it may answer.
        """
        if not conversation:
            return None
        said, last = (
            conversation[-1],
            next((m for m in reversed(conversation) if m.role == "assistant" and m.parts), None),
        )
        if said.role == "user" and not said.files and (question := await self._open_question(last)):
            return TextReply([question], read_reply(question, said.text))
        if (decision := decision_in(said)) is None:
            return await self._unclear(last) if is_unclear(said) else None
        asked = await (self._shown_in(last) if last else self._of_session(decision))
        asked = [interrupt for interrupt in asked if interrupt.kind != "question"]
        return TextReply(decision.among(asked), decision.answer) if asked else None

    async def _unclear(self, last: Message | None) -> TextReply | None:
        with suppress(NotFound):
            asked = await (self._shown_in(last) if last else self._of_session(None))
            if waiting := [interrupt for interrupt in asked if interrupt.is_open and interrupt.kind != "question"]:
                return TextReply(waiting, None)
        return None

    async def _open_question(self, last: Message | None) -> Interrupt | None:
        """The model's own question that ends the last message or, without one, that the session was shown."""
        waiting: Sequence[Interrupt] = ()
        with suppress(NotFound):
            if last and (interrupt_id := own_question_in(last)):
                shown = await self._runner.interrupt(self._caller, interrupt_id)
                waiting = [shown] if describe(shown) in last.text else []
            elif not last and self._session and (line := await self._runner.unfinished(self._caller, self._session)):
                waiting = line[0].interrupts
        return waiting[0] if waiting and all(one.kind == "question" and one.is_open for one in waiting) else None

    async def _shown_in(self, message: Message) -> list[Interrupt]:
        shown: list[Interrupt] = []
        for interrupt_id, line in asked_in(message).items():
            interrupt = await self._runner.interrupt(self._caller, interrupt_id)
            # A model can imitate a question, and put a harmless description beside another approval's id.
            if line != describe(interrupt):
                raise NotFound(f"There is no approval {interrupt_id} as the last assistant message describes it.")
            shown.append(interrupt)
        return shown

    async def _of_session(self, decision: TextDecision | None) -> list[Interrupt]:
        """What the session waits for or, if another client was quicker, what its last run waited for."""
        if self._session is None:
            return []
        try:
            session = await self._sessions.get(self._caller, self._session)
        except NotFound:
            return []
        if not (run := await current_run(self._runner, self._caller, session.id)):
            return []
        if run.interrupts and not (decision and decision.ids):
            return list(run.interrupts)
        return await self._runner.interrupts_of(self._caller, run.id)

    async def _settle(self, chosen: Sequence[Interrupt], answer: Answer) -> ChatSegment:
        run, after, late = await settle(self._runner, self._caller, {interrupt.id: answer for interrupt in chosen})
        notice = "\n".join(map(too_late, late))
        return ChatSegment(run, after, notice) if after else ChatSegment(run, run.cursor, notice, _outcome(run))


def _outcome(run: Run) -> list[Event]:
    """How a run stopped, or nothing if it is on its way."""
    if isinstance(ending := run.ending, RunCompleted) and ending.reply.text:
        return [TextDelta(run.session_id, run.id, ending.reply.text), ending]
    if ending:
        return [ending]
    waiting = tuple(interrupt for interrupt in run.interrupts if interrupt.is_open)
    return [RunWaiting(run.session_id, run.id, waiting, run.usage)] if waiting else []
