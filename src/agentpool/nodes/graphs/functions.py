"""The user's own functions: as steps, transforms and conditions."""

from __future__ import annotations

import asyncio
import inspect
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from agentpool.errors import AgentPoolError, InvalidRequest, RunError
from agentpool.nodes.node import AnyNode, Member, MessageNode

if TYPE_CHECKING:
    from agentpool.nodes.turn import Turn

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class UserFunction:
    """A sync or async function of one value. It is loaded only when needed, so that drawing a plan imports nothing."""

    name: str
    load: Callable[[], Callable[[Any], Any]] = field(repr=False)

    @classmethod
    def of(cls, function: Callable[[Any], Any]) -> Self:
        """Raises `InvalidRequest` unless it can be called with one value."""
        name = getattr(function, "__name__", type(function).__name__)
        if not takes(function, 1):
            raise InvalidRequest(f"Expected a function that takes one value, but got {name}.")
        return cls(name, lambda: function)

    async def __call__(self, value: Any) -> Any:
        """Raises `RunError`, whatever the function raised."""
        try:
            function = self.load()
            if inspect.iscoroutinefunction(function):
                return await function(value)
            result = await asyncio.to_thread(self._in_thread, function, value)
            return await result if inspect.isawaitable(result) else result
        except AgentPoolError as error:
            raise error if isinstance(error, RunError) else RunError(str(error)) from None
        except (Exception, SystemExit) as error:
            logger.debug("%s raised", self.name, exc_info=error)
            raise RunError(f"{self.name} raised {type(error).__name__}: {error}") from error

    def _in_thread(self, function: Callable[[Any], Any], value: Any) -> Any:
        try:
            return function(value)
        except StopIteration as error:  # a future cannot carry it, and would never finish
            raise RunError(f"{self.name} raised StopIteration.") from error


class FunctionNode(MessageNode[Any, Any]):
    """Answers with what a function makes of its input."""

    kind = "function"

    def __init__(self, function: UserFunction) -> None:
        super().__init__(re.sub(r"\W", "", re.split(r"[.:]", function.name)[-1], flags=re.ASCII)[:64] or "function")
        self._function = function

    async def process(self, turn: Turn) -> Any:
        return await self._function(turn.input.content)


def as_node(member: Member) -> AnyNode:
    return member if isinstance(member, MessageNode) else FunctionNode(UserFunction.of(member))  # pyright: ignore[reportUnknownVariableType]


def takes(function: Any, count: int) -> bool:
    """Whether it can be called with so many values."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # some built-in functions have no signature to read
        return count == 1
    return True
