"""One run as an editor sees it. A turn may outlive the prompt that began it, and be taken up by another.

The editor's buffers and terminals, lent to the runs of one session.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Generator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from acp import RequestError, schema
from pydantic_ai.toolsets import AbstractToolset

from agentpool.errors import Conflict, NotFound, Unavailable
from agentpool.events import Ending, Event, InterruptClosed, RunCancelled, RunCompleted, RunFailed, RunWaiting
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import StopReason
from agentpool.records import Cursor, Run
from agentpool.requests import Caller
from agentpool.service import CommandResult, EnvironmentUnavailable, Runner, ShellCommand, objection_to
from agentpool_server.protocols.acp import editor as dialogs
from agentpool_server.protocols.acp.converter import SessionUpdateWriter, failure_remark, remark
from agentpool_server.protocols.acp.editor import NOT_FOUND
from agentpool_server.shared.consumers import RunFollower
from agentpool_server.shared.jsonrpc import INTERNAL_ERROR
from agentpool_server.shared.text_approvals import read_reply

CLEAN_UP = 2
"""Seconds that a cancelled run waits for its terminal to be killed and released."""


class EditorEnvironment:
    def __init__(self, screen: SessionUpdateWriter) -> None:
        self._screen = screen
        self._editor = screen.editor
        self._lent = True
        self._terminals: dict[asyncio.Task[CommandResult], asyncio.Event] = {}

    async def close(self) -> None:
        """From now on, runs use the server's disk and shell."""
        self._lent = False
        await self._stop(*self._terminals)
        for terminal in self._terminals:
            terminal.cancel()
        await asyncio.gather(*self._terminals, return_exceptions=True)

    async def read_text(self, path: Path) -> str:
        request = schema.ReadTextFileRequest(session_id=self._screen.converter.name, path=str(path))
        with self._using((fs := self._editor.offers.fs) and fs.read_text_file, f"read {path}"):
            try:
                return (await self._editor.ask("fs/read_text_file", request, schema.ReadTextFileResponse)).content
            except RequestError as error:  # editors differ in the code that they give for a missing file
                if error.code == NOT_FOUND or not await asyncio.to_thread(path.exists):
                    raise FileNotFoundError(path) from None
                raise

    async def write_text(self, path: Path, text: str) -> None:
        request = schema.WriteTextFileRequest(session_id=self._screen.converter.name, path=str(path), content=text)
        with self._using((fs := self._editor.offers.fs) and fs.write_text_file, f"write {path}"):
            await self._editor.ask("fs/write_text_file", request, schema.WriteTextFileResponse)

    async def run(self, command: ShellCommand) -> CommandResult:
        with self._using(self._editor.offers.terminal, "run the command"):
            await self._screen.catch_up(command)
            # A task of its own, so that even a terminal that is created after a cancellation is released.
            stop = asyncio.Event()
            terminal = asyncio.create_task(self._in_terminal(command, stop))
            self._terminals[terminal] = stop
            terminal.add_done_callback(self._forget)
            try:
                await asyncio.wait([terminal])
            except asyncio.CancelledError:
                await self._stop(terminal)
                raise
            if terminal.cancelled():
                raise ConnectionError
            return terminal.result()

    @contextmanager
    def _using(self, offered: bool | None, action: str) -> Generator[None]:
        if not (offered and self._lent):
            raise EnvironmentUnavailable
        try:
            yield
        except ConnectionError:
            raise Unavailable(f"The editor left while it was to {action}, so the outcome is unknown.") from None
        except RequestError as error:
            raise Unavailable(f"The editor did not {action}: {error}") from None

    async def _in_terminal(self, command: ShellCommand, stop: asyncio.Event) -> CommandResult:
        ask, session = self._editor.ask, self._screen.name_of(command.session_id)
        request = schema.CreateTerminalRequest(
            session_id=session,
            command="bash",
            args=["-c", command.line],
            cwd=str(command.cwd),
            output_byte_limit=command.max_output,
        )
        created = await ask("terminal/create", request, schema.CreateTerminalResponse)
        terminal = schema.TerminalOutputRequest(session_id=session, terminal_id=created.terminal_id)
        try:
            await self._screen.show_terminal(command, created.terminal_id)
            if not (status := await self._exit_of(terminal, command.timeout, stop)):
                await ask("terminal/kill", terminal, schema.KillTerminalResponse)
            shown = await ask("terminal/output", terminal, schema.TerminalOutputResponse)
        finally:
            if not (task := asyncio.current_task()) or not task.cancelling():
                with suppress(ConnectionError, RequestError):
                    await ask("terminal/release", terminal, schema.ReleaseTerminalResponse)
        timed_out = status is None and not stop.is_set()
        return CommandResult(shown.output, status.exit_code if status else None, timed_out, shown.truncated)

    async def _exit_of(
        self, terminal: schema.TerminalOutputRequest, seconds: float, stop: asyncio.Event
    ) -> schema.WaitForTerminalExitResponse | None:
        """None if the time is over, or the command is to stop, first."""
        asking = self._editor.ask("terminal/wait_for_exit", terminal, schema.WaitForTerminalExitResponse)
        exiting, stopping = asyncio.create_task(asking), asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([exiting, stopping], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            return exiting.result() if exiting.done() else None
        finally:
            exiting.cancel()
            stopping.cancel()

    async def _stop(self, *terminals: asyncio.Task[CommandResult]) -> None:
        if running := [terminal for terminal in terminals if not terminal.done()]:
            for terminal in running:
                self._terminals[terminal].set()
            await asyncio.wait(running, timeout=CLEAN_UP)

    def _forget(self, terminal: asyncio.Task[CommandResult]) -> None:
        del self._terminals[terminal]
        if not terminal.cancelled():
            terminal.exception()  # a cancelled run no longer asks for it


_STOP_REASONS: dict[StopReason, Literal["max_tokens", "refusal"]] = {"max_tokens": "max_tokens", "refusal": "refusal"}


@dataclass(slots=True)
class AcpTurnContext:
    """What the turns of one session share."""

    runner: Runner
    caller: Caller
    screen: SessionUpdateWriter
    workspace: EditorEnvironment
    after_turn: Callable[[], Awaitable[None]]
    toolsets: Sequence[AbstractToolset[Any]] = ()


class AcpTurn:
    """Shows a run from its start to its ending, once `after` is done, and asks what it waits for on the way."""

    def __init__(self, stage: AcpTurnContext, run: Run, *, prompted: bool, after: asyncio.Task[Any] | None) -> None:
        self.run = run
        self.prompted = prompted
        """This editor began the run, as opposed to having found it under way."""
        self._stage = stage
        self._cancelled = False
        self._asking = asyncio.TaskGroup()
        self._dialogs: dict[str, asyncio.Task[None]] = {}
        self._spoken: Interrupt | None = None
        """The question that was asked in words, which the next prompt answers."""
        self._pause = asyncio.Future[RunWaiting]()
        self._has_prompt = prompted
        self.task = asyncio.create_task(self._play(after))

    async def response(self) -> schema.PromptResponse:
        """Ends the open prompt, at the run's ending or at a question in words. Raises `RequestError` for a failure."""
        pause = self._pause
        await asyncio.wait([self.task, pause], return_when=asyncio.FIRST_COMPLETED)
        match pause.result() if pause.done() else self.task.result():
            case RunCompleted(reply=reply):
                return schema.PromptResponse(stop_reason=_STOP_REASONS.get(reply.stop_reason, "end_turn"))
            case RunFailed(error=error):
                raise RequestError(INTERNAL_ERROR, error.message, {"code": error.code})
            case RunWaiting():
                return schema.PromptResponse(stop_reason="end_turn")
            case RunCancelled():
                return schema.PromptResponse(stop_reason="cancelled")

    async def reply(self, text: str) -> bool:
        """Take a prompt's text as the answer to the question in words. False if none is open."""
        question, self._spoken = self._spoken, None
        if question is None:
            return False
        self._pause, self._has_prompt = asyncio.Future[RunWaiting](), True
        try:
            await self._answer(question, read_reply(question, text))
        except Conflict:  # another client answered first
            self._has_prompt = False
        return self._has_prompt

    async def cancel(self) -> None:
        self._cancelled = True
        with suppress(NotFound):  # deleted with its session, which ends it too
            await self._stage.runner.cancel(self._stage.caller, self.run.id)

    async def _play(self, after: asyncio.Task[Any] | None) -> Ending | RunWaiting:
        stage, screen = self._stage, self._stage.screen
        if after:
            await asyncio.wait([after])
        if not self.prompted:
            await screen.show(screen.converter.prompt_of(self.run.id, self.run.prompt))
        follower = RunFollower(stage.runner, self.run, self._show, through_waits=True, owns=False)
        follower.joins_deltas = True
        try:
            async with self._asking:
                last = await follower.follow()
                for dialog in self._dialogs.values():
                    dialog.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        if isinstance(last, RunFailed) and not self._has_prompt:
            await screen.show([failure_remark(last.error)])
        await stage.after_turn()
        return RunCancelled(self.run.session_id, self.run.id) if self._cancelled else last

    async def _show(self, event: Event, cursor: Cursor) -> None:
        if isinstance(event, InterruptClosed):
            if dialog := self._dialogs.pop(event.interrupt.id, None):
                dialog.cancel()
            if self._spoken and self._spoken.id == event.interrupt.id:
                self._spoken = None
        await self._stage.screen.tell(event)
        if isinstance(event, RunWaiting) and not self._cancelled:
            await self._raise(event)

    async def _raise(self, waiting: RunWaiting) -> None:
        stage, screen = self._stage, self._stage.screen
        in_words: list[Interrupt] = []
        for asked in waiting.interrupts:
            # A log that is read from its start also holds the questions that were answered long ago.
            if asked.id in self._dialogs or (await stage.runner.interrupt(stage.caller, asked.id)).status != "open":
                continue
            call = await screen.announce(asked)
            if objection := objection_to(stage.caller, asked):
                self._dialogs[asked.id] = self._asking.create_task(screen.show([remark(objection)]))
            elif asked.kind == "question" and not dialogs.has_forms(screen.editor):
                in_words.append(asked)
            else:
                self._dialogs[asked.id] = self._asking.create_task(self._ask(asked, call))
        # This ends the prompt, so it comes last. After each answer, the run says again what it still waits for.
        if in_words and not self._dialogs and not self._spoken:
            await screen.show([dialogs.in_words(in_words[0])])
            self._spoken, self._has_prompt = in_words[0], False
            if not self._pause.done():
                self._pause.set_result(waiting)

    async def _ask(self, asked: Interrupt, call: schema.ToolCallUpdate) -> None:
        editor, name = self._stage.screen.editor, self._stage.screen.name_of(asked.asking_session_id)
        with suppress(ConnectionError, Conflict):  # the editor left, or another client answered first
            if asked.kind == "question":
                answer = await dialogs.ask_by_form(editor, name, asked)
            else:
                answer = await dialogs.ask_permission(editor, name, asked, call)
            if answer is None:
                await self.cancel()
            elif not self._cancelled:
                await self._answer(asked, answer)

    async def _answer(self, asked: Interrupt, answer: Answer) -> None:
        stage = self._stage
        await stage.runner.answer(stage.caller, {asked.id: answer}, toolsets=stage.toolsets, workspace=stage.workspace)
