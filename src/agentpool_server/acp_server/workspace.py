"""The editor's buffers and terminals, lent to the runs of one session."""

from __future__ import annotations

import asyncio
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

from acp import RequestError, schema

from agentpool.errors import Unavailable
from agentpool.tools.workspace import CommandResult, EnvironmentUnavailable, ShellCommand
from agentpool_server.acp_server.errors import NOT_FOUND
from agentpool_server.acp_server.screen import SessionUpdateWriter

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
