"""What a call to an MCP server may need from the run's user, and the means to ask for it. This imports no SDK."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from pydantic_ai import RunContext

from agentpool.interrupts import Answer, InterruptKind
from agentpool.requests import Caller


class UserDialog(Protocol):
    """The user of one turn. `agents.dialog` implements this."""

    @property
    def caller(self) -> Caller: ...

    @property
    def call_id(self) -> str | None:
        """The tool call that is running, if any."""

    def ask(self, key: str, kind: InterruptKind, arguments: dict[str, Any], interrupt_id: str | None = None) -> Answer:
        """The stored answer to a question or sign-in. Without one, this pauses the turn by raising."""
        ...

    def recall(self, key: str) -> Any: ...

    def remember(self, key: str, value: Any) -> None: ...

    def tell_model(self, note: str) -> None:
        """Show the model a note, as the user's data, for the rest of the turn."""


@runtime_checkable
class _HasDialog(Protocol):
    def dialog(self, ctx: RunContext[Any]) -> UserDialog: ...


def dialog_of(ctx: RunContext[Any]) -> UserDialog | None:
    """None outside a turn, as when the catalogue lists tools."""
    return ctx.deps.dialog(ctx) if isinstance(ctx.deps, _HasDialog) else None


class SignInNeeded(Exception):
    """The server refused a request for want of a sign-in, and so did nothing."""

    def __init__(self, challenge: dict[str, str]) -> None:
        self.challenge = challenge
        """The parameters of its `WWW-Authenticate` header."""


@dataclass(frozen=True, slots=True)
class InputRound:
    """What a server asks before it finishes a call, and how the call goes on afterwards."""

    requests: dict[str, dict[str, Any]]
    """The parameters of each elicitation, by the server's key for it."""
    state: str | None = None
    """What the server wants back when the call is repeated."""
    held: str | None = None
    """Names the call if it is still open, in the process that made it."""
    responses: dict[str, dict[str, Any]] = field(default_factory=dict[str, dict[str, Any]])


class InputNeeded(Exception):
    """The server has questions for the user."""

    def __init__(self, asked: InputRound) -> None:
        self.asked = asked
