"""The tools that a request offers and its client runs, and the request's choice among them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from agentpool.requests import ClientTool
from agentpool_server.shared.inputs import ToolSchema
from agentpool_server.shared.web import InvalidBody

ToolName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]


class ClientFunction(BaseModel):
    name: ToolName
    description: str | None = None
    parameters: ToolSchema | None = None


@dataclass(frozen=True, slots=True)
class ToolChoice:
    """A `tool_choice`, in a form common to all APIs."""

    mode: Literal["none", "auto", "required"] = "auto"
    forced: str | None = None
    allowed: tuple[str, ...] | None = None
    """None allows all of the request's tools."""


def select_tools(
    functions: Iterable[ClientFunction], choice: ToolChoice | None
) -> tuple[tuple[ClientTool, ...], tuple[str, ...]]:
    """The tools that the model may call, and the names of those among which it must call one.

    Raises:
        InvalidBody: `tools` and `tool_choice` are inconsistent.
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
