"""How an ACP agent is launched: its command, its working folder and the MCP servers that it may use."""

from __future__ import annotations

import asyncio
import json
import logging
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError

from agentpool.environment.execution import child_environment
from agentpool.environment.folders import SessionFolder
from agentpool.errors import RunError
from agentpool.manifest import AcpAgentConfig, Manifest, McpServerConfig, StdioMcpServerConfig, redact
from agentpool.messages import parse_if_json
from agentpool.nodes.node import Turn

logger = logging.getLogger(__name__)

MAX_REQUEST_TIMEOUT = 120
"""Seconds to wait for anything but a prompt, however long the agent's own `timeout` is."""

_OPENCODE_RULES = "OPENCODE_PERMISSION"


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
    "opencode": AcpPreset(("opencode", "acp"), asking_env={_OPENCODE_RULES: ""}),  # see `environment_for`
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
    def request_timeout(self) -> float:
        return min(self.config.timeout, MAX_REQUEST_TIMEOUT)

    async def environment_for(self, cwd: str) -> dict[str, str]:
        """The variables of a program that works in this folder. Raises `RunError` if OpenCode's rules are unknown."""
        variables, asking = child_environment(self.manifest) | self.config.env, self.preset.asking_env
        if _OPENCODE_RULES not in asking:
            return variables | asking
        config = await self._read_opencode_config(cwd, variables)
        inherited = parse_if_json(variables.get(_OPENCODE_RULES, ""))
        # OpenCode obeys the last rule that fits, and a key that it already has keeps its place. The pattern `edit *`
        # fits only `edit`, and as a new key it comes last.
        rules = {f"{tool} *": config.asking_rules(tool) for tool in ("edit", "bash")}
        return variables | {_OPENCODE_RULES: json.dumps(inherited | rules if isinstance(inherited, dict) else rules)}

    async def _read_opencode_config(self, cwd: str, variables: dict[str, str]) -> _OpenCodeConfig:
        program = self.command[0]
        with tempfile.TemporaryFile() as output:  # OpenCode may exit before it has written everything to a pipe
            null = asyncio.subprocess.DEVNULL
            try:
                process = await asyncio.create_subprocess_exec(
                    str(self.start_folder / program) if "/" in program else program,
                    *("debug", "config"),
                    cwd=cwd,
                    env=variables,
                    stdin=null,
                    stdout=output,
                    stderr=null,
                )
            except (OSError, ValueError) as error:
                raise RunError(f"{self.name} {self.start_problem(error)}", "misconfigured") from None
            try:
                with suppress(TimeoutError, ValidationError):
                    if await asyncio.wait_for(process.wait(), self.request_timeout) == 0:
                        output.seek(0)
                        return _OpenCodeConfig.model_validate_json(output.read())
            finally:
                if process.returncode is None:
                    process.kill()
                    await process.wait()
        advice = f"Check that `{program} debug config` works in its folder, or set {_OPENCODE_RULES} in `env`."
        raise RunError(
            f"{self.name} was not started, because its permission rules are unknown. {advice}", "misconfigured"
        )

    def start_problem(self, error: Exception) -> str:
        reason = "it is not installed, or not on the PATH" if isinstance(error, FileNotFoundError) else error
        return f"cannot start the program {self.command[0]!r}: {reason}."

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
        if not isinstance(server, StdioMcpServerConfig) and server.auth:
            return "users sign in to it, and their tokens are not given to other programs"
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


class _OpenCodeConfig(BaseModel):
    """The user's own configuration, which OpenCode merges from many sources."""

    permission: dict[str, str | dict[str, str]] = {}
    """By a pattern for tools: an action, or actions by a pattern for the tool's argument."""

    def asking_rules(self, tool: str) -> dict[str, str]:
        """Rules, in order, that deny what the user denies this tool, and ask about all else."""
        rules = {"*": "ask"}
        for tools, actions in self.permission.items():
            if fnmatchcase(tool, tools.removesuffix(" *")):
                for pattern, action in ({"*": actions} if isinstance(actions, str) else actions).items():
                    rules.pop(pattern, None)
                    rules[pattern] = "ask" if action in ("allow", "ask") else "deny"
        return rules


def _restricts_tools(server: McpServerConfig) -> bool:
    is_gated = server.requires_confirmation or server.approval or server.approver_role
    is_filtered = server.disabled_tools or server.enabled_tools is not None
    return bool(is_gated or is_filtered or (server.permission_level or server.category) == "admin")


def _address(server: McpServerConfig) -> tuple[str, ...]:
    return (server.command, *server.args) if isinstance(server, StdioMcpServerConfig) else (server.url,)
