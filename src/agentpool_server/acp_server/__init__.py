"""The Agent Client Protocol, version 1, for editors. Its SDK is imported only once an editor connects."""

from __future__ import annotations

import json
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import BinaryIO

from starlette.responses import PlainTextResponse

from agentpool.pool import AgentPool
from agentpool_server.web import Address, Front

__all__ = ["create_front", "serve_stdio"]


def create_front(pool: AgentPool) -> Front:
    """No routes: an editor starts a process of its own, and shares the daemon's sessions through the database."""
    return Front(
        prefixes=(),
        routes=(),
        error=lambda status, message: PlainTextResponse(message, status),
        addresses=lambda _: _editor_settings(pool),
    )


async def serve_stdio(pool: AgentPool, reader: BinaryIO, writer: BinaryIO) -> None:
    """Serve one editor over unbuffered streams, until it goes away."""
    from agentpool_server.acp_server.agent import AcpAgent
    from agentpool_server.acp_server.stdio import StdioTransport

    transport = StdioTransport(reader, writer, pool.manifest.server.max_body_size)
    await transport.carry(AcpAgent(pool, pool.get_context().local_caller, transport).serve())


def _editor_settings(pool: AgentPool) -> list[Address]:
    if (manifest := pool.manifest.path) is None:
        return []
    command = shutil.which("agentpool", path=sysconfig.get_path("scripts")) or str(Path(sys.argv[0]).absolute())
    args = ["serve", str(manifest.absolute()), "--protocol", "acp"]
    if (database := pool.get_context().storage.path) and database.parent != pool.manifest.folder / ".agentpool":
        args += ["--db", f"sqlite:///{database}"]
    settings = {"agent_servers": {"agentpool": {"type": "custom", "command": command, "args": args}}}
    return [Address("ACP editors", "stdio, from the editor's settings", json.dumps(settings, ensure_ascii=False))]
