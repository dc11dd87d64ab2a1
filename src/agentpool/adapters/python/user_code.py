"""The boundary around the user's code.

An action that code, not a model, asks leave for. Clients expect every approval to be about a tool call.
"""

from __future__ import annotations

import logging
import traceback
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager

from agentpool.adapters.turns import unrepeatable
from agentpool.errors import RunError
from agentpool.interrupts import Answer
from agentpool.messages import ToolCall, ToolResult
from agentpool.models import describe_failure
from agentpool.nodes.node import Suspended, Turn

logger = logging.getLogger(__name__)

# Only their errors are about a model. A plain connection error may come from any request that the code makes.
_MODEL_LIBRARIES = {"pydantic_ai", "openai", "anthropic"}


@asynccontextmanager
async def users_code(turn: Turn) -> AsyncGenerator[None]:
    """Run code that a crash must not repeat, and whose exceptions fail the turn with their cause."""
    async with unrepeatable(turn):
        try:
            yield
        except (Suspended, RunError):
            raise
        except (Exception, SystemExit) as error:
            raise explain(turn.node.name, error) from error


def explain(node: str, error: BaseException) -> RunError:
    libraries = {kind.__module__.partition(".")[0] for kind in type(error).__mro__}
    if libraries & _MODEL_LIBRARIES and (failure := describe_failure(error)):
        return RunError(failure.message, failure.code)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    details = error if logger.isEnabledFor(logging.DEBUG) else None
    logger.warning("%s raised %s at %s:%s", node, type(error).__name__, frame.filename, frame.lineno, exc_info=details)
    return RunError(f"{node} raised {type(error).__name__}: {error}".removesuffix(": "))


def show(turn: Turn, call: ToolCall) -> None:
    turn.transcript.finish_message()
    if message := turn.transcript.finish_message([call]):
        turn.transcript.announce(message, call)


def is_shown(turn: Turn, call: ToolCall) -> bool:
    return any(call.id == shown.id for message in turn.transcript.own for shown in message.calls)


def settle(turn: Turn, call: ToolCall, answer: Answer) -> None:
    """Give a call that was shown its answer as its result."""
    if is_shown(turn, call):
        content, outcome = ("Approved.", "success") if answer.approved else (answer.refusal, "rejected")
        turn.transcript.add_result(ToolResult(call.id, call.name, content, outcome))
