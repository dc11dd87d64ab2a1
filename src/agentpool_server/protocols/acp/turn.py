"""One run as an editor sees it. A turn can outlive the prompt request that started it, and continue under another."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from acp import RequestError, schema
from pydantic_ai.toolsets import AbstractToolset

from agentpool.errors import Conflict, NotFound
from agentpool.events import Ending, Event, InterruptClosed, RunCancelled, RunCompleted, RunFailed, RunWaiting
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import StopReason
from agentpool.records import Cursor, Run
from agentpool.requests import Caller
from agentpool.service import Runner
from agentpool_server.protocols.acp.converter import failure_notice, server_notice
from agentpool_server.protocols.acp.editor import (
    EditorEnvironment,
    SessionUpdateWriter,
    ask_by_form,
    ask_permission,
    question_as_text,
    supports_forms,
)
from agentpool_server.shared.consumers import RunFollower
from agentpool_server.shared.jsonrpc import INTERNAL_ERROR
from agentpool_server.shared.text_approvals import read_reply

_STOP_REASONS: dict[StopReason, Literal["max_tokens", "refusal"]] = {"max_tokens": "max_tokens", "refusal": "refusal"}


@dataclass(slots=True)
class AcpTurnContext:
    """The state that all turns of one session share."""

    runner: Runner
    caller: Caller
    writer: SessionUpdateWriter
    environment: EditorEnvironment
    after_turn: Callable[[], Awaitable[None]]
    toolsets: Sequence[AbstractToolset[Any]] = ()


class AcpTurn:
    """Streams a run to the editor once the task `after` is done, and presents the run's approvals and questions."""

    def __init__(self, context: AcpTurnContext, run: Run, *, is_own: bool, after: asyncio.Task[Any] | None) -> None:
        self.run = run
        self.is_own = is_own
        """Whether this editor started the run, rather than another client."""
        self._context = context
        self._cancelled = False
        self._dialog_tasks = asyncio.TaskGroup()
        self._dialogs: dict[str, asyncio.Task[None]] = {}
        self._text_question: Interrupt | None = None
        """The question that was asked as text, which the next prompt answers."""
        self._paused = asyncio.Future[RunWaiting]()
        self._prompt_open = is_own
        self.task = asyncio.create_task(self._follow(after))

    async def response(self) -> schema.PromptResponse:
        """Return the prompt's response when the run ends or asks a question as text.

        Raises `RequestError` on failure.
        """
        paused = self._paused
        await asyncio.wait([self.task, paused], return_when=asyncio.FIRST_COMPLETED)
        match paused.result() if paused.done() else self.task.result():
            case RunCompleted(reply=reply):
                return schema.PromptResponse(stop_reason=_STOP_REASONS.get(reply.stop_reason, "end_turn"))
            case RunFailed(error=error):
                raise RequestError(INTERNAL_ERROR, error.message, {"code": error.code})
            case RunWaiting():
                return schema.PromptResponse(stop_reason="end_turn")
            case RunCancelled():
                return schema.PromptResponse(stop_reason="cancelled")

    async def answer_question(self, text: str) -> bool:
        """Use a prompt's text to answer the open text question. Returns False if there is none."""
        question, self._text_question = self._text_question, None
        if question is None:
            return False
        self._paused, self._prompt_open = asyncio.Future[RunWaiting](), True
        try:
            await self._answer(question, read_reply(question, text))
        except Conflict:  # another client answered first
            self._prompt_open = False
        return self._prompt_open

    async def cancel(self) -> None:
        self._cancelled = True
        with suppress(NotFound):  # the session was deleted, which also ends the run
            await self._context.runner.cancel(self._context.caller, self.run.id)

    async def _follow(self, after: asyncio.Task[Any] | None) -> Ending | RunWaiting:
        context, writer = self._context, self._context.writer
        if after:
            await asyncio.wait([after])
        if not self.is_own:
            await writer.send(writer.converter.prompt_echo(self.run.id, self.run.prompt))
        follower = RunFollower(context.runner, self.run, self._on_event, through_waits=True, owns=False)
        follower.joins_deltas = True
        try:
            async with self._dialog_tasks:
                last = await follower.follow()
                for dialog in self._dialogs.values():
                    dialog.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        if isinstance(last, RunFailed) and not self._prompt_open:
            await writer.send([failure_notice(last.error)])
        await context.after_turn()
        return RunCancelled(self.run.session_id, self.run.id) if self._cancelled else last

    async def _on_event(self, event: Event, cursor: Cursor) -> None:
        if isinstance(event, InterruptClosed):
            if dialog := self._dialogs.pop(event.interrupt.id, None):
                dialog.cancel()
            if self._text_question and self._text_question.id == event.interrupt.id:
                self._text_question = None
        await self._context.writer.send_event(event)
        if isinstance(event, RunWaiting) and not self._cancelled:
            await self._present_interrupts(event)

    async def _present_interrupts(self, waiting: RunWaiting) -> None:
        context, writer = self._context, self._context.writer
        text_questions: list[Interrupt] = []
        for interrupt in waiting.interrupts:
            if interrupt.id in self._dialogs:
                continue
            # A log that is read from its start also contains interrupts that are already closed.
            if (await context.runner.interrupt(context.caller, interrupt.id)).status != "open":
                continue
            call = await writer.mark_pending(interrupt)
            if objection := context.runner.why_forbidden(context.caller, interrupt):
                self._dialogs[interrupt.id] = self._dialog_tasks.create_task(writer.send([server_notice(objection)]))
            elif interrupt.kind == "question" and not supports_forms(writer.editor):
                text_questions.append(interrupt)
            else:
                self._dialogs[interrupt.id] = self._dialog_tasks.create_task(self._ask(interrupt, call))
        # A text question ends the prompt, so it comes last. After each answer, the run repeats its open interrupts.
        if text_questions and not self._dialogs and not self._text_question:
            await writer.send([question_as_text(text_questions[0])])
            self._text_question, self._prompt_open = text_questions[0], False
            if not self._paused.done():
                self._paused.set_result(waiting)

    async def _ask(self, interrupt: Interrupt, call: schema.ToolCallUpdate) -> None:
        editor, name = self._context.writer.editor, self._context.writer.editor_session_id(interrupt.asking_session_id)
        with suppress(ConnectionError, Conflict):  # the editor left, or another client answered first
            if interrupt.kind == "question":
                answer = await ask_by_form(editor, name, interrupt)
            else:
                answer = await ask_permission(editor, name, interrupt, call)
            if answer is None:
                await self.cancel()
            elif not self._cancelled:
                await self._answer(interrupt, answer)

    async def _answer(self, interrupt: Interrupt, answer: Answer) -> None:
        context = self._context
        await context.runner.answer(
            context.caller, {interrupt.id: answer}, toolsets=context.toolsets, environment=context.environment
        )
