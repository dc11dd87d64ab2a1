"""What the manifest lends to agents that are made while the daemon runs."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from agentpool.manifest.models import ModelConfig
from agentpool.manifest.nodes import UsageLimitsConfig
from agentpool.manifest.permissions import PermissionLevel
from agentpool.manifest.tools import McpServerConfig, ToolConfig
from agentpool.manifest.values import Config, Duration, declared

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
