"""Lines from stdin, for a reader that may stop waiting for one."""

from __future__ import annotations

import asyncio
import sys
import threading
from concurrent.futures import Future
from io import FileIO

from agentpool_server.cli import console


class LineReader:
    def __init__(self) -> None:
        self.is_terminal = sys.stdin.isatty()
        self._pending: asyncio.Future[str] | None = None

    async def ask(self, prompt: str) -> str:
        """Return the next line, stripped. If this is cancelled, the line goes to the next call.

        Raises:
            EOFError: The input has ended.
        """
        console.note(prompt, end="")
        if self._pending is None:
            reading: Future[str] = Future()
            # A daemon thread, since nothing can interrupt the read and the process must be able to exit.
            threading.Thread(target=_read_line, args=(reading,), daemon=True).start()
            self._pending = asyncio.wrap_future(reading)
        line = ""
        try:
            line = await asyncio.shield(self._pending)
        finally:
            if prompt and not (self.is_terminal and line):  # no typed Enter has ended the prompt's line
                console.note()
        self._pending = None
        if not line:
            raise EOFError
        return line.strip()

    def discard_typed(self) -> None:
        """Forget what was typed ahead, so that it does not answer a question for which it was not meant."""
        if not self.is_terminal:
            return
        if self._pending and self._pending.done():
            self._pending = None
        if sys.platform != "win32":
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)


def _read_line(reading: Future[str]) -> None:
    try:
        # Unbuffered: Python aborts at exit if a thread still holds the lock of `sys.stdin`.
        line = FileIO(sys.stdin.fileno(), closefd=False).readline()
    except OSError:  # the terminal is gone
        line = b""
    reading.set_result(line.decode(sys.stdin.encoding, "replace"))
