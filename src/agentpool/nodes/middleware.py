"""What middleware is made of. `layers` applies it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from agentpool.errors import InvalidRequest, RunError
from agentpool.messages import ChatMessage
from agentpool.requests import Caller

HOOKS = ("before", "after", "on_error")


class Refused(RunError):
    """Middleware raises this to fail the turn, with a reason that the caller sees."""

    def __init__(self, reason: str = "The message was refused.") -> None:
        super().__init__(reason, "refused")


@dataclass(frozen=True, slots=True, kw_only=True)
class MiddlewareContext:
    """A hook's second argument."""

    node: str
    caller: Caller
    session_id: str
    run_id: str
    shared_deps: Any
    input: ChatMessage[Any]
    """The node's input, as it reached this layer."""
    earlier: bool = False
    """`before` is given not the input, but an earlier message of the user's that came with it as history."""


Hook = Callable[[Any, MiddlewareContext], Any]


@dataclass(frozen=True, slots=True)
class Middleware:
    """One layer. A hook is sync or async, and returns None to change nothing, or else content or a `ChatMessage`.

    Raises:
        InvalidRequest: There is no hook, or one cannot be called with a value and a context.
    """

    before: Hook | None = None
    after: Hook | None = None
    on_error: Hook | None = None

    def __post_init__(self) -> None:
        hooks = {name: hook for name in HOOKS if (hook := getattr(self, name)) is not None}
        if not hooks:
            raise InvalidRequest("Middleware needs at least one of before, after and on_error.")
        for name, hook in hooks.items():
            try:
                inspect.signature(hook).bind(None, None)
            except (TypeError, ValueError):
                value = "error" if name == "on_error" else "message"
                raise InvalidRequest(f"The hook {name} must be a function of ({value}, context).") from None

    @classmethod
    def of(cls, source: object) -> Self:
        """From any object whose attributes are named as the hooks are."""
        if isinstance(source, type):
            raise InvalidRequest(f"Middleware must be an instance of {source.__name__}, not the class.")
        return cls(*(getattr(source, name, None) for name in HOOKS))
