"""Putting an approval or a question to the person at the keyboard."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any, cast

from agentpool.errors import InvalidRequest
from agentpool.interrupts import Answer, Interrupt
from agentpool_server.cli import console
from agentpool_server.narration import describe
from agentpool_server.replies import read_reply

if TYPE_CHECKING:
    from agentpool_server.cli.keyboard import LineReader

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
