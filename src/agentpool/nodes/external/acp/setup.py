"""What the manifest's entry for an ACP agent comes to: a command, a folder and the MCP servers that it may have."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

from agentpool.manifest import AcpAgentConfig, Manifest, McpServerConfig, StdioMcpServerConfig
from agentpool.nodes.turn import Turn
from agentpool.tools.folders import Folder

logger = logging.getLogger(__name__)

PRESETS = {
    "opencode": ("opencode", "acp"),
    "claude": ("claude-agent-acp",),
    "codex": ("codex-acp",),
    "gemini": ("gemini", "--acp"),
    "goose": ("goose", "acp"),
    "custom": ("",),
}


@dataclass(frozen=True, slots=True)
class Setup:
    manifest: Manifest
    name: str
    config: AcpAgentConfig

    @property
    def command(self) -> list[str]:
        program, *arguments = PRESETS[self.config.provider]
        return [self.config.command or program, *arguments, *self.config.args]

    @property
    def home(self) -> Path:
        """Where the program starts."""
        return self.manifest.folder_of(self.name)

    async def folder_for(self, turn: Turn) -> Folder:
        """Where a session works: in the manifest's `cwd`, whoever calls, or else in its own folder."""
        if self.config.cwd is None:
            return await turn.run.folder()
        return await turn.run.host.folder(turn.run.host.local_caller, str(self.home / self.config.cwd))

    @property
    def mcp_servers(self) -> list[McpServerConfig]:
        """Those that the agent may connect to by itself, each once."""
        servers = self.manifest.mcp_servers_of(self.name).values()
        return list({_address(server): server for server in servers if not self._objection_to(server)}.values())

    def warn_of_withheld_servers(self) -> None:
        for loc, server in self.manifest.mcp_servers_of(self.name).items():
            if objection := self._objection_to(server):
                label = server.name or ".".join(map(str, loc))
                logger.warning("%s does not get the MCP server %s: %s", self.name, label, objection)

    def _objection_to(self, server: McpServerConfig) -> str | None:
        if self.config.url and isinstance(server, StdioMcpServerConfig):
            return "a remote agent cannot start a program here"
        entries = [s for s in self.manifest.mcp_servers_of(self.name).values() if _address(s) == _address(server)]
        if any(s.requires_confirmation or s.disabled_tools or s.enabled_tools is not None for s in entries):
            return "it would call the server directly, past the rules for its tools"
        return None


def _address(server: McpServerConfig) -> tuple[str, ...]:
    return (server.command, *server.args) if isinstance(server, StdioMcpServerConfig) else (server.url,)
