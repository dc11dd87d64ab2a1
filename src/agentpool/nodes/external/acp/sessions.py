"""The agent's session that stands for one of ours: found again where that is possible, and otherwise made."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from acp import schema

from agentpool.errors import RunError
from agentpool.manifest import McpServerConfig, StdioMcpServerConfig
from agentpool.nodes.external.acp.link import AcpConnection, AcpRequestRefused
from agentpool.nodes.external.acp.setup import AcpLaunchSettings
from agentpool.nodes.external.notes import NodeNote
from agentpool.nodes.turn import Turn

logger = logging.getLogger(__name__)

MAX_OPEN = 64
"""The most sessions that stay open in one process, if it can close them."""

_NOTE = "acp.session"

_Server = schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer | schema.McpServerStdio
_Opened = schema.NewSessionResponse | schema.LoadSessionResponse | schema.ResumeSessionResponse


@dataclass(frozen=True, slots=True)
class AcpRemoteSession:
    id: str
    cwd: str
    seen: str
    """The mark of the last turn that it was given."""
    cost: float = 0
    """All that it has reported, in US dollars."""

    @classmethod
    async def of(cls, turn: Turn) -> AcpRemoteSession | None:
        found = await NodeNote.of(turn, _NOTE).read()
        return cls(**found) if found else None

    async def save(self, turn: Turn) -> None:
        await NodeNote.of(turn, _NOTE).write(asdict(self))

    @staticmethod
    async def forget(turn: Turn) -> None:
        """The next turn gets a new session, with the conversation so far as text."""
        await NodeNote.of(turn, _NOTE).write(None)

    def is_open_on(self, link: AcpConnection) -> bool:
        """Not if it has since had turns through another link."""
        return link.sessions.get(self.id) == self.seen


async def reopen(setup: AcpLaunchSettings, link: AcpConnection, session: AcpRemoteSession) -> bool:
    """Whether the agent still has the session. No one listens to it yet, so what the agent replays is dropped."""
    if session.is_open_on(link):
        return True
    await _make_room(link)
    servers = list(_servers(setup, link))
    opened: _Opened | None = None
    if _abilities(link).resume is not None:
        with contextlib.suppress(AcpRequestRefused):
            resume = schema.ResumeSessionRequest(session_id=session.id, cwd=session.cwd, mcp_servers=servers)
            opened = await link.request("session/resume", resume, schema.ResumeSessionResponse)
    if opened is None and link.capabilities.load_session:
        with contextlib.suppress(AcpRequestRefused):
            load = schema.LoadSessionRequest(session_id=session.id, cwd=session.cwd, mcp_servers=servers)
            opened = await link.request("session/load", load, schema.LoadSessionResponse)
    if opened is not None:
        await _set_asking_mode(setup, link, session.id, opened)
    return opened is not None


async def create(setup: AcpLaunchSettings, link: AcpConnection, cwd: Path) -> str:
    await _make_room(link)
    new = schema.NewSessionRequest(cwd=str(cwd), mcp_servers=list(_servers(setup, link)))
    opened = await link.request("session/new", new, schema.NewSessionResponse)
    await _set_asking_mode(setup, link, opened.session_id, opened)
    return opened.session_id


async def _set_asking_mode(setup: AcpLaunchSettings, link: AcpConnection, session_id: str, opened: _Opened) -> None:
    """A program's settings, or a session that it stored, may name a mode that does not ask. Raises `RunError`."""
    if not (asking := setup.preset.asking_modes):
        return
    if opened.modes:
        if opened.modes.current_mode_id not in asking:
            mode = schema.SetSessionModeRequest(session_id=session_id, mode_id=asking[0])
            await link.request("session/set_mode", mode, schema.SetSessionModeResponse)
        return
    for option in opened.config_options or ():
        if "mode" in (option.category, option.id) and option.current_value not in asking:
            value = schema.SetSessionConfigOptionSelectRequest(
                session_id=session_id, config_id=option.id, value=asking[0]
            )
            await link.request("session/set_config_option", value, schema.SetSessionConfigOptionResponse)


async def _make_room(link: AcpConnection) -> None:
    """Clients that name no session would otherwise fill the agent's memory, with one session for each request."""
    if len(link.sessions) < MAX_OPEN or _abilities(link).close is None:
        return
    if oldest := next((session_id for session_id in link.sessions if session_id not in link.listeners), None):
        del link.sessions[oldest]
        with contextlib.suppress(AcpRequestRefused):
            await link.request(
                "session/close", schema.CloseSessionRequest(session_id=oldest), schema.CloseSessionResponse
            )


def _abilities(link: AcpConnection) -> schema.SessionCapabilities:
    return link.capabilities.session_capabilities or schema.SessionCapabilities()


def missing_servers(setup: AcpLaunchSettings, link: AcpConnection) -> str | None:
    """What to tell the agent of the MCP servers that it does not get.

    Raises:
        RunError: One of them is listed for this very agent, and is not optional.
    """
    names: list[str] = []
    for loc, server in setup.manifest.mcp_servers_of(setup.name).items():
        reason = setup.objection_to(server) or (None if _can_reach(link, server) else f"it cannot use {server.type}")
        if reason:
            names.append(name := server.name or ".".join(map(str, loc)))
            if loc[0] == "agents" and not server.optional:
                advice = "Remove the server, or mark it `optional`."
                raise RunError(f"{setup.name} cannot get the MCP server {name}: {reason}. {advice}", "misconfigured")
    return f"These MCP servers and their tools are not available to you: {', '.join(names)}." if names else None


def _can_reach(link: AcpConnection, server: McpServerConfig) -> bool:
    takes = link.capabilities.mcp_capabilities or schema.McpCapabilities()
    return server.type == "stdio" or bool(takes.sse if server.type == "sse" else takes.http)


def _servers(setup: AcpLaunchSettings, link: AcpConnection) -> Iterator[_Server]:
    for number, server in enumerate(setup.mcp_servers, 1):
        name = server.name or f"server{number}"
        if isinstance(server, StdioMcpServerConfig):
            # ACP cannot say where a server starts, and the manifest's paths count on its folder.
            args = ["-c", 'cd "$0" && exec "$@"', str(setup.manifest.folder / server.cwd), server.command, *server.args]
            env = [schema.EnvVariable(name=key, value=value) for key, value in server.env.items()]
            yield schema.McpServerStdio(name=name, command="/bin/sh", args=args, env=env)
        elif _can_reach(link, server):
            headers = [schema.HttpHeader(name=key, value=value) for key, value in server.headers.items()]
            kind = schema.SseMcpServer if server.type == "sse" else schema.HttpMcpServer
            yield kind(name=name, url=server.url, headers=headers)
        else:
            logger.warning("%s does not get the MCP server %s: it cannot use %s", setup.name, name, server.type)
