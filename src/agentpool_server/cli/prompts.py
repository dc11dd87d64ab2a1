"""Lines from stdin, for a reader that may stop waiting for one.

Putting an approval or a question to the person at the keyboard.
"""

from __future__ import annotations

import asyncio
import json
import sys
import threading
from concurrent.futures import Future
from io import FileIO
from typing import Any, cast

from agentpool.errors import InvalidRequest
from agentpool.interrupts import Answer, Interrupt
from agentpool_server.cli import console
from agentpool_server.shared.text_approvals import describe, read_reply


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


CHOICES = "Allow it? [y]es, [a]lways in this session, [n]o, [e]dit the arguments: "


async def ask(keyboard: LineReader, interrupt: Interrupt) -> Answer:
    """Ask until the answer is clear. Raises `EOFError` if the input ends first."""
    keyboard.discard_typed()
    console.note(describe(interrupt))
    if interrupt.kind == "question":
        return read_reply(interrupt, await keyboard.ask("Your answer, or nothing to dismiss it: "))
    while True:
        match (await keyboard.ask(CHOICES)).lower():
            case "y" | "yes" | "approve":
                return Answer(approved=True)
            case "a" | "always":
                return Answer(approved=True, for_session=True)
            case "n" | "no" | "reject":
                return Answer(approved=False, note=await _reason(keyboard))
            case "e" | "edit":
                try:
                    return Answer(approved=True, arguments=parse_arguments(await keyboard.ask("Arguments, as JSON: ")))
                except InvalidRequest as error:
                    console.note(str(error))
            case _:
                console.note("Answer y, a, n or e.")


def parse_arguments(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise InvalidRequest('The arguments must be a JSON object, such as {"order_id": 7}.')
    return cast("dict[str, Any]", arguments)


async def _reason(keyboard: LineReader) -> str | None:
    try:
        return await keyboard.ask("Reason, for the model (optional): ") or None
    except EOFError:  # the no still stands
        return None
