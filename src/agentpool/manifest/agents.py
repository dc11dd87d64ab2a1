"""Agents that were built elsewhere: programs, remote servers and the user's own Python.

What the manifest lends to agents that are made while the daemon runs.
"""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from agentpool.manifest.models import ModelConfig
from agentpool.manifest.nodes import AgentConfig, ConnectionConfig, NodeConfig, UsageLimitsConfig
from agentpool.manifest.tools import McpServerConfig, ToolConfig
from agentpool.manifest.values import (
    Config,
    Duration,
    ImportPath,
    PermissionLevel,
    SocketUrl,
    Text,
    Timeout,
    Url,
    declared,
)


class ExternalAgentConfig(NodeConfig):
    connections: tuple[ConnectionConfig, ...] = Field(default=(), description="Where the agent's output goes next.")


class AcpAgentConfig(ExternalAgentConfig):
    """A program or server that speaks the Agent Client Protocol."""

    type: Literal["acp"] = Field(default="acp", description="The kind of agent.")
    provider: Literal["opencode", "claude", "codex", "gemini", "goose", "custom"] = Field(
        default="custom", description="A known program, which then needs no `command`."
    )
    command: Text | None = Field(default=None, description="The program.")
    args: tuple[str, ...] = Field(default=(), description="Its arguments. They follow those of a `provider`.")
    env: dict[str, str] = Field(default={}, repr=False, description="Variables added to its environment.")
    cwd: Text | None = Field(default=None, description="The folder that it works in, from the manifest's folder.")
    url: SocketUrl | None = Field(default=None, description="A running agent to connect to, in place of a program.")
    headers: dict[str, str] = Field(default={}, repr=False, description="Sent to `url`.")
    auth_method: Text | None = Field(
        default=None, description="The id of the method to use if it demands `authenticate`. Default: one with a key."
    )
    allow_file_operations: bool = Field(default=True, description="Serve its requests to read and write files.")
    allow_terminal: bool = Field(default=False, description="Serve its requests to run commands.")
    auto_approve: bool = Field(default=False, description="Grant its permission requests without asking anyone.")
    mcp_servers: tuple[McpServerConfig, ...] = Field(default=(), description="MCP servers for this agent alone.")
    max_processes: PositiveInt = Field(default=4, description="The most copies of the program that run at once.")
    idle_timeout: Timeout = Field(default=600, description="How long an unused process is kept.")
    timeout: Timeout = Field(default=600, description="How long the agent may stay silent.")

    @model_validator(mode="after")
    def _is_a_program_or_a_server(self) -> Self:
        if self.url is None:
            if self.command is None and self.provider == "custom":
                raise ValueError("an ACP agent needs a 'command', a 'provider' or a 'url'; add one")
            if self.headers:
                raise ValueError("'headers' are sent to a 'url', and there is none; remove them")
        elif self.command or self.args or self.env or self.provider != "custom":
            raise ValueError("'url' starts no program; remove it, or 'command', 'provider', 'args' and 'env'")
        return self


class A2aAgentConfig(ExternalAgentConfig):
    """A remote agent that speaks A2A."""

    type: Literal["a2a"] = Field(default="a2a", description="The kind of agent.")
    url: Url = Field(description="The agent's address, or that of its card.")
    headers: dict[str, str] = Field(default={}, repr=False, description="Sent with every request.")
    timeout: Timeout = Field(default=60, description="How long the agent may stay silent.")


class AguiAgentConfig(ExternalAgentConfig):
    """A remote agent that speaks AG-UI."""

    type: Literal["agui"] = Field(default="agui", description="The kind of agent.")
    endpoint: Url = Field(description="Where runs are posted.")
    headers: dict[str, str] = Field(default={}, repr=False, description="Sent with every request.")
    timeout: Timeout = Field(default=60, description="How long the agent may stay silent.")


class PythonAgentConfig(ExternalAgentConfig):
    """A function, a generator, a node, a pydantic-ai agent, a LangChain runnable or a compiled LangGraph graph."""

    type: Literal["python"] = Field(default="python", description="The kind of agent.")
    import_path: ImportPath = Field(description="The object, as module.name or module:name.")


AnyAgentConfig = Annotated[
    AgentConfig | AcpAgentConfig | A2aAgentConfig | AguiAgentConfig | PythonAgentConfig, Field(discriminator="type")
]

VariantRef = Annotated[str, declared("model variant", lambda scope: scope.variants)]


class CatalogueConfig(Config):
    """The tools that stored agents choose from."""

    tools: tuple[ToolConfig, ...] = Field(default=(), description="Functions and toolsets, as an agent lists them.")
    mcp_servers: tuple[McpServerConfig, ...] = Field(default=(), description="MCP servers, as an agent lists them.")
    from_agents: bool = Field(default=True, description="Also hold the tools of the manifest's agents.")
    model_levels: dict[VariantRef, PermissionLevel] = Field(
        default={}, description="The least level that may choose each of these model variants. Default: basic."
    )
    search_above: PositiveInt = Field(default=40, description="An agent with more tools finds them by search.")


class StoredAgentsConfig(Config):
    """Bounds on the agents that callers store."""

    permission_level: PermissionLevel = Field(default="standard", description="The least level that may store one.")
    models: tuple[VariantRef, ...] | None = Field(
        default=None, min_length=1, description="The variants that they may use, their default first. Default: all."
    )
    max_per_workspace: NonNegativeInt = Field(default=100, description="How many there may be. 0 turns them off.")
    min_interval: Duration = Field(default=60, description="The least time between two ticks of a schedule.")
    usage_limits: UsageLimitsConfig = Field(default_factory=UsageLimitsConfig, description="Limits for each run.")


class BuilderConfig(Config):
    """What drafts an agent from a description."""

    model: ModelConfig | None = Field(default=None, description="Default: the default model of stored agents.")
