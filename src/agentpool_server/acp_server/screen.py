"""What an editor is shown of one session. Turns and terminals both write to it, one at a time."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from acp import schema

from agentpool.events import Event
from agentpool.interrupts import Interrupt
from agentpool.tools.workspace import ShellCommand
from agentpool_server.acp_server.converter import AcpConverter
from agentpool_server.acp_server.editor import EditorConnection, Update
from agentpool_server.acp_server.family import AcpSessionTree

CATCH_UP = 5
"""Seconds that a command waits for the editor to hear of its tool call."""


class SessionUpdateWriter:
    def __init__(self, editor: EditorConnection, name: str, folder: Path) -> None:
        self.editor = editor
        self.converter = AcpConverter(name, folder)
        self._family = AcpSessionTree(self.converter, subagents=editor.offers.subagents is not None)
        self._changed = asyncio.Condition()

    def name_of(self, session_id: str) -> str:
        """The session in which the editor sees what happens in this one."""
        return self._family.converter_for(session_id).name

    async def show(self, updates: Iterable[Update]) -> None:
        async with self._changed:
            await self.editor.show(self.converter.name, updates)

    async def tell(self, event: Event) -> None:
        async with self._changed:
            for name, updates in self._family.convert(event):
                await self.editor.show(name, updates)
            self._changed.notify_all()

    async def announce(self, interrupt: Interrupt) -> schema.ToolCallUpdate:
        """Show the call that an interrupt holds up as waiting, and return it."""
        async with self._changed:
            converter = self._family.converter_for(interrupt.asking_session_id)
            await self.editor.show(converter.name, converter.announce(interrupt))
            return converter.call_for(interrupt)

    async def catch_up(self, command: ShellCommand) -> None:
        """A tool starts at once, while the news of it comes by way of the run's log."""
        with suppress(TimeoutError):
            async with asyncio.timeout(CATCH_UP), self._changed:
                await self._changed.wait_for(
                    lambda: self._family.converter_for(command.session_id).is_open(command.call_id)
                )

    async def show_terminal(self, command: ShellCommand, terminal_id: str) -> None:
        async with self._changed:
            converter = self._family.converter_for(command.session_id)
            terminal = schema.TerminalToolCallContent(terminal_id=terminal_id)
            await self.editor.show(converter.name, converter.embed(command.call_id, terminal))
