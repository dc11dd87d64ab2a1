"""JSON-RPC messages, one to a line, over a process's standard streams."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, BinaryIO

from agentpool_server.acp_server.wire import admit
from agentpool_server.jsonrpc import RequestId
from agentpool_server.stdio import CHUNK, StdinLines

LAST_WORDS = 2
"""Seconds that requests other than prompts get to be answered once the input has ended."""


class StdioTransport:
    """The SDK's `Transport`. A line that is too long or makes no sense is refused, and the next is read."""

    def __init__(self, reader: BinaryIO, writer: BinaryIO, max_line: int) -> None:
        self._lines = StdinLines(reader, writer, max_line)
        self._unwritten = bytearray()
        self._unanswered: set[RequestId] = set()
        self._writing = False
        self._changed = asyncio.Condition()

    async def carry(self, conversation: Coroutine[Any, Any, None]) -> None:
        """Run a conversation over these streams. It is cancelled if the other side stops reading for good."""
        async with asyncio.TaskGroup() as tasks:
            talking = tasks.create_task(conversation)
            writing = tasks.create_task(self._write_out())
            await asyncio.wait([talking, writing], return_when=asyncio.FIRST_COMPLETED)
            talking.cancel()
            writing.cancel()

    async def send(self, message: dict[str, Any]) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: len(self._unwritten) < CHUNK)
            self._unwritten += json.dumps(message, separators=(",", ":")).encode() + b"\n"
            if "method" not in message:
                self._unanswered.discard(message["id"])
            self._changed.notify_all()

    async def receive(self) -> dict[str, Any] | None:
        while line := await self._lines.read():
            if line.strip() and (message := await admit(line.removesuffix(b"\n"), self._lines.limit, self.send)):
                if "id" in message and message.get("method") not in (None, "session/prompt"):
                    self._unanswered.add(message["id"])
                return message
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_WORDS), self._changed:
                await self._changed.wait_for(lambda: not (self._unanswered or self._unwritten or self._writing))
        return None

    async def close(self) -> None:
        """The streams stay open: they belong to the process."""

    async def _write_out(self) -> None:
        with suppress(OSError):
            while True:
                async with self._changed:
                    self._writing = False
                    self._changed.notify_all()
                    await self._changed.wait_for(lambda: self._unwritten)
                    data, self._unwritten, self._writing = self._unwritten, bytearray(), True
                await self._lines.write(data)
