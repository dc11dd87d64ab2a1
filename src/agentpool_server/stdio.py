"""Serves one client on the process's standard streams, which nothing else may touch."""

from __future__ import annotations

import asyncio
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

if TYPE_CHECKING:
    from types import ModuleType

    from agentpool.pool import AgentPool

DRAIN_TIMEOUT = 2
"""Short, because a client that has let go of its child process soon kills it."""


class Wire(NamedTuple):
    """The real standard streams, unbuffered. They stay open for as long as the process lives."""

    stdin: BinaryIO
    stdout: BinaryIO


def take_wire() -> Wire:
    """From here on, whatever prints reaches stderr and whatever reads gets nothing, in child processes too."""
    wire = Wire(os.fdopen(os.dup(0), "rb", 0, closefd=False), os.fdopen(os.dup(1), "wb", 0, closefd=False))
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return wire


async def serve(pool: AgentPool, package: ModuleType, wire: Wire) -> None:
    """Serve a protocol until the input ends or this is cancelled."""
    async with pool:
        with suppress(asyncio.CancelledError):
            await asyncio.create_task(package.serve_stdio(pool, *wire))
        await pool.runner.drain(min(DRAIN_TIMEOUT, pool.manifest.server.drain_timeout))
