"""How an ACP agent is launched: its command, its working folder and the MCP servers that it may use."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from agentpool.environment.folders import SessionFolder
from agentpool.manifest import AcpAgentConfig, Manifest, McpServerConfig, StdioMcpServerConfig, redact
from agentpool.nodes.node import Turn

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class AcpPreset:
    """A known program's command, and the settings that make it ask before it edits a file or runs a command."""

    command: tuple[str, ...]
    asking_args: tuple[str, ...] = ()
    asking_env: dict[str, str] = field(default_factory=dict[str, str])
    asking_modes: tuple[str, ...] = ()
    """The session modes that never act without permission. A session in any other mode is switched to the first."""
    mode_flags: tuple[str, ...] = ()
    """The arguments with which a manifest chooses the mode itself."""


PRESETS = {
    "opencode": AcpPreset(("opencode", "acp"), asking_env={"OPENCODE_PERMISSION": '{"edit": "ask", "bash": "ask"}'}),
    "claude": AcpPreset(("claude-agent-acp",), asking_modes=("default", "plan", "dontAsk")),
    "codex": AcpPreset(("codex-acp",), asking_env={"INITIAL_AGENT_MODE": "read-only"}, asking_modes=("read-only",)),
    "gemini": AcpPreset(
        ("gemini", "--acp"),
        asking_args=("--approval-mode", "default"),
        asking_modes=("default", "plan"),
        mode_flags=("--approval-mode", "--yolo", "-y"),
    ),
    "goose": AcpPreset(("goose", "acp"), asking_env={"GOOSE_MODE": "approve"}, asking_modes=("approve", "chat")),
    "custom": AcpPreset(("",)),
}


@dataclass(frozen=True, slots=True)
class AcpLaunchSettings:
    """An ACP agent's entry in the manifest, combined with its provider's preset."""

    manifest: Manifest
    name: str
    config: AcpAgentConfig

    @property
    def preset(self) -> AcpPreset:
        """The provider's preset. It sets no mode if the manifest chooses one, or approves every request."""
        config, preset = self.config, PRESETS[self.config.provider]
        by_flag = any(argument.partition("=")[0] in preset.mode_flags for argument in config.args)
        by_env = not config.env.keys().isdisjoint(preset.asking_env)
        return AcpPreset(preset.command) if by_flag or by_env or config.auto_approve else preset

    @property
    def command(self) -> list[str]:
        program, *arguments = self.preset.command
        return [self.config.command or program, *arguments, *self.preset.asking_args, *self.config.args]

    @property
    def start_folder(self) -> Path:
        return self.manifest.folder_of(self.name)

    async def working_folder(self, turn: Turn) -> SessionFolder:
        """The manifest's `cwd`, for every caller. Without that setting, the session's own folder."""
        if self.config.cwd is None:
            return await turn.run.folder()
        return await turn.run.host.folder(turn.run.host.local_caller, str(self.start_folder / self.config.cwd))

    @property
    def mcp_servers(self) -> list[McpServerConfig]:
        """The MCP servers that the agent may connect to directly, without duplicates."""
        servers = self.manifest.mcp_servers_of(self.name).values()
        return list({_address(server): server for server in servers if not self.reason_to_withhold(server)}.values())

    def warn_of_withheld_servers(self) -> None:
        for loc, server in self.manifest.mcp_servers_of(self.name).items():
            if reason := self.reason_to_withhold(server):
                label = server.name or ".".join(map(str, loc))
                logger.warning("%s does not get the MCP server %s: %s", self.name, label, reason)

    def reason_to_withhold(self, server: McpServerConfig) -> str | None:
        """Why the agent must not be given this MCP server, or None if it may be."""
        if self.config.url:
            if isinstance(server, StdioMcpServerConfig):
                return "a remote agent cannot start a program here"
            url = urlsplit(server.url)
            has_secret = url.username or url.query or redact(server.url, self.manifest.secrets) != server.url
            if (server.headers or has_secret) and server not in self.config.mcp_servers:
                return "its credentials would go to another host. To send them, list it in this agent's mcp_servers"
        entries = [s for s in self.manifest.mcp_servers_of(self.name).values() if _address(s) == _address(server)]
        if any(map(_restricts_tools, entries)):
            return "it would call the server directly, past the rules for its tools"
        return None


def _restricts_tools(server: McpServerConfig) -> bool:
    is_gated = server.requires_confirmation or server.approver_role
    is_filtered = server.disabled_tools or server.enabled_tools is not None
    return bool(is_gated or is_filtered or (server.permission_level or server.category) == "admin")


def _address(server: McpServerConfig) -> tuple[str, ...]:
    return (server.command, *server.args) if isinstance(server, StdioMcpServerConfig) else (server.url,)
