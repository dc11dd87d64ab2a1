"""The client's own tools. Each endpoint nests them in its own way, and means the same."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field

from agentpool.requests import ClientTool
from agentpool_server.schemas import ToolSchema, arguments_in
from agentpool_server.web import InvalidBody


class ClientFunction(BaseModel):
    name: str = Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")
    description: str | None = None
    parameters: ToolSchema | None = None


class CalledFunction(BaseModel):
    name: str
    arguments: str = ""

    @property
    def parsed_arguments(self) -> dict[str, Any]:
        return arguments_in(self.arguments)


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    forced: str | None = None
    allowed: tuple[str, ...] | None = None
    """None for all that are offered."""


def as_choice(value: object) -> object:
    """A `tool_choice` may be just the name of its type."""
    return {"type": value} if isinstance(value, str) else value


def offer(
    functions: Iterable[ClientFunction], choice: ToolChoice | None
) -> tuple[tuple[ClientTool, ...], tuple[str, ...]]:
    """The tools that the model may call, and the names of those of which it must call one.

    Raises:
        InvalidBody: The tools and the choice among them do not fit together.
    """
    offered: dict[str, ClientTool] = {}
    for function in functions:
        if function.name in offered:
            raise InvalidBody(f"tools: Two tools are named {function.name}.", "tools")
        parameters = function.parameters or {"type": "object", "properties": {}}
        offered[function.name] = ClientTool(function.name, function.description, parameters)
    choice = choice or ToolChoice()
    allowed = () if choice.mode == "none" else tuple(offered) if choice.allowed is None else choice.allowed
    required = (choice.forced,) if choice.forced else allowed if choice.mode == "required" else ()
    if unknown := next((name for name in (*allowed, *required) if name not in offered), None):
        raise InvalidBody(f"tool_choice: {unknown} is not one of the request's tools.", "tool_choice")
    if choice.mode == "required" and not required:
        raise InvalidBody("tool_choice: A call is required, but the request has no tools.", "tool_choice")
    return tuple(tool for name, tool in offered.items() if name in allowed), required
