"""Converts what a node returns or raises into the form that is stored and shown."""

from __future__ import annotations

import logging
import sysconfig
import traceback
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from pydantic import TypeAdapter

from agentpool.errors import AgentPoolError, Failure, RunError
from agentpool.messages import ChatMessage, Reply, TeamRun, as_json
from agentpool.models import describe_failure
from agentpool.nodes.node import AnyNode, HostContext

logger = logging.getLogger(__name__)

REPLY: TypeAdapter[Reply] = TypeAdapter(Reply)

_LIBRARIES = (
    str(Path(__file__).parents[1]),
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    "<",
    "uvloop/",
)
"""The beginnings of the names of files that are not the user's own."""


def storable(reply: Reply) -> Reply:
    """The reply with JSON-compatible content."""
    reply = replace(reply, content=as_json(reply.content))
    return replace(reply, messages=tuple(map(storable, reply.messages))) if isinstance(reply, TeamRun) else reply


def as_reply(output: Any) -> Reply:
    """A node may return a message, or only its content."""
    return storable(cast("Reply", output) if isinstance(output, ChatMessage) else ChatMessage(output))


def as_run_error(host: HostContext, node: AnyNode, error: Exception) -> RunError:
    """A `RunError` for any exception, with the manifest's secrets redacted."""
    failure = _failure_of(node, error)
    return RunError(host.redact(failure.message, everywhere=True), failure.code)


def describe_exception(host: HostContext, error: BaseException) -> str | None:
    """The exception of a user's code behind an error, with its file and line. None if no such code raised it."""
    while isinstance(error, AgentPoolError) and error.__cause__:
        error = error.__cause__
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_LIBRARIES)]
    if isinstance(error, AgentPoolError) or not frames:
        return None
    place = f"{frames[-1].filename}:{frames[-1].lineno}, in {frames[-1].name}"
    return host.redact(f"{type(error).__name__}: {error}\n{place}", everywhere=True)


def _failure_of(node: AnyNode, error: Exception) -> Failure:
    if isinstance(error, RunError):
        return error.failure
    if isinstance(error, AgentPoolError):
        return Failure("internal", str(error))
    if failure := describe_failure(error):
        return failure
    logger.error("%s failed unexpectedly", node.name, exc_info=error)
    return Failure("internal", f"{node.name} failed with {type(error).__name__}. The server's log has the details.")
