"""One run as an editor sees it. A turn knows nothing of the request that may be waiting for its ending."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_ai.toolsets import AbstractToolset

from agentpool.errors import Conflict, NotFound
from agentpool.events import Ending, Event, InterruptClosed, RunCancelled, RunFailed, RunWaiting
from agentpool.interrupts import Interrupt
from agentpool.requests import Caller
from agentpool.runs import Runner
from agentpool.store import Cursor, Run
from agentpool_server.acp_server.converter import Converter, remark
from agentpool_server.acp_server.editor import Editor
from agentpool_server.acp_server.permissions import ask_permission
from agentpool_server.mixins import RunFollower


@dataclass(slots=True)
class Stage:
    """What the turns of one session share."""

    runner: Runner
    caller: Caller
    editor: Editor
    converter: Converter
    toolsets: Sequence[AbstractToolset[Any]] = ()


class Turn:
    """Shows a run from its start to its ending, once `after` is done, and asks for its approvals on the way."""

    def __init__(self, stage: Stage, run: Run, *, prompted: bool, after: asyncio.Task[Any] | None) -> None:
        self.run = run
        self.prompted = prompted
        """This editor began the run, as opposed to having found it under way."""
        self._stage = stage
        self._cancelled = False
        self._asking = asyncio.TaskGroup()
        self._questions: dict[str, asyncio.Task[None]] = {}
        self.task = asyncio.create_task(self._play(after))

    async def cancel(self) -> None:
        self._cancelled = True
        with suppress(NotFound):  # deleted with its session, which ends it too
            await self._stage.runner.cancel(self._stage.caller, self.run.id)

    async def _play(self, after: asyncio.Task[Any] | None) -> Ending | RunWaiting:
        stage = self._stage
        if after:
            await asyncio.wait([after])
        if not self.prompted:
            await stage.editor.show(stage.converter.prompt_of(self.run.id, self.run.prompt))
        try:
            async with self._asking:
                last = await RunFollower(stage.runner, self.run, self._show, through_waits=True, owns=False).follow()
                for question in self._questions.values():
                    question.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        if isinstance(last, RunFailed) and not self.prompted:  # there is no request to fail
            await stage.editor.show([remark(f"The turn failed. {last.error.message}")])
        return RunCancelled(self.run.session_id, self.run.id) if self._cancelled else last

    async def _show(self, event: Event, cursor: Cursor) -> None:
        if isinstance(event, InterruptClosed) and (question := self._questions.pop(event.interrupt.id, None)):
            question.cancel()
        await self._stage.editor.show(self._stage.converter.convert(event))
        if isinstance(event, RunWaiting):
            for interrupt in event.interrupts:
                if interrupt.kind == "approval" and interrupt.id not in self._questions:
                    await self._raise(interrupt)

    async def _raise(self, interrupt: Interrupt) -> None:
        stage = self._stage
        # A log that is read from its start also holds the questions that were answered long ago.
        if (await stage.runner.interrupt(stage.caller, interrupt.id)).status == "open" and not self._cancelled:
            await stage.editor.show(stage.converter.announce(interrupt))
            self._questions[interrupt.id] = self._asking.create_task(self._ask(interrupt))

    async def _ask(self, interrupt: Interrupt) -> None:
        stage = self._stage
        with suppress(ConnectionError, Conflict):  # the editor left, or another client answered first
            answer = await ask_permission(stage.editor, stage.converter.call_for(interrupt))
            if answer is None:
                await self.cancel()
            elif not self._cancelled:
                await stage.runner.answer(stage.caller, {interrupt.id: answer}, toolsets=stage.toolsets)
