"""The root model, `Manifest`, with the record of where it was loaded from."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from pydantic import Field, PrivateAttr

from agentpool.errors import ManifestProblem
from agentpool.manifest.approvals import ApprovalsConfig
from agentpool.manifest.document import DocumentItem, Loc, SourcePosition
from agentpool.manifest.knowledge import KnowledgeBaseConfig, KnowledgeBaseName
from agentpool.manifest.models import ModelConfig, ResilienceConfig
from agentpool.manifest.nodes import (
    AcpAgentConfig,
    AgentConfig,
    AnyAgentConfig,
    GraphConfig,
    ListenersConfig,
    MiddlewareConfig,
    TeamConfig,
)
from agentpool.manifest.prompts import PROMPTS_FILE, CommandConfig, PromptLibraryConfig
from agentpool.manifest.responses import ResponseConfig
from agentpool.manifest.settings import (
    ChatChannelsConfig,
    DelegationConfig,
    LimitsConfig,
    ServerConfig,
    StorageConfig,
    TracingConfig,
)
from agentpool.manifest.stored_agents import BuilderConfig, CatalogueConfig, StoredAgentsConfig
from agentpool.manifest.tools import McpServerConfig, SkillFoldersConfig
from agentpool.manifest.values import Config, NodeRef
from agentpool.manifest.variables import REDACTED, URL_SECRET, redact

Kind = TypeVar("Kind", bound=Config)

NO_FILE = SourcePosition("<manifest>")


# Secrets are also hidden by key name, because `Manifest.secrets` omits very short values.
_SECRET_KEY = re.compile(r"(.*[_-])?(key|token|secret|password|credentials?|webhook|headers|env|env_vars)", re.I)


# The files of a folder of agents: the shared manifest, and each subfolder's own.
SHARED_MANIFEST = "agents.yml"
AGENT_FILES = ("agent.yml", "agent.yaml")

SYSTEM_PROMPT = "system"
"""The key of the system prompt in an agent folder's `prompts.json`."""


@dataclass(frozen=True, slots=True)
class DiscoveredAgent:
    """An agent that was found in a subfolder."""

    folder: Path
    """The subfolder, as an absolute path."""
    prompts: Mapping[str, str]
    """The texts in its `prompts.json`, by name."""


@dataclass(frozen=True, slots=True)
class ManifestOrigin:
    """What loading found besides the values: source files, positions, warnings and secrets."""

    folder: Path = field(default_factory=Path.cwd)
    path: Path | None = None
    document: DocumentItem = field(default_factory=lambda: DocumentItem(None, NO_FILE))
    warnings: tuple[ManifestProblem, ...] = ()
    secrets: frozenset[str] = field(default=frozenset(), repr=False)
    environment: Mapping[str, str] = field(default_factory=dict[str, str], repr=False)
    discovered_agents: Mapping[str, DiscoveredAgent] = field(default_factory=dict[str, DiscoveredAgent])
    files: tuple[Path, ...] = ()


class Manifest(Config):
    """Agents, teams and graphs, and the settings of the pool that runs them."""

    name: str | None = Field(default=None, description="The pool's name.")
    default_agent: NodeRef | None = Field(default=None, description="The node for clients that name none.")
    agents: dict[str, AnyAgentConfig] = Field(default={}, description="Agents by name.")
    teams: dict[str, TeamConfig] = Field(default={}, description="Teams by name.")
    graphs: dict[str, GraphConfig] = Field(default={}, description="Graphs by name.")
    responses: dict[str, ResponseConfig] = Field(default={}, description="Shapes of structured output, by name.")
    model_variants: dict[str, ModelConfig] = Field(default={}, description="Models with their settings, by name.")
    resilience: ResilienceConfig = Field(default_factory=ResilienceConfig, description="For every model.")
    middleware: tuple[MiddlewareConfig, ...] = Field(default=(), description="Around each run, outermost first.")
    listeners: ListenersConfig = Field(
        default_factory=ListenersConfig, description="Functions that are called with events."
    )
    mcp_servers: tuple[McpServerConfig, ...] = Field(default=(), description="MCP servers that every agent gets.")
    catalogue: CatalogueConfig = Field(default_factory=CatalogueConfig, description="Tools for stored agents.")
    stored_agents: StoredAgentsConfig = Field(
        default_factory=StoredAgentsConfig, description="Limits on stored agents."
    )
    builder: BuilderConfig = Field(default_factory=BuilderConfig, description="Drafts stored agents.")
    prompts: PromptLibraryConfig = Field(default_factory=PromptLibraryConfig, description="Shared prompts.")
    skills: SkillFoldersConfig = Field(default_factory=SkillFoldersConfig, description="Where skills are.")
    knowledge: dict[KnowledgeBaseName, KnowledgeBaseConfig] = Field(default={}, description="Knowledge bases by name.")
    commands: dict[str, CommandConfig] = Field(default={}, description="Slash commands by name.")
    storage: StorageConfig = Field(default_factory=StorageConfig, description="Where sessions are kept.")
    approvals: ApprovalsConfig = Field(default_factory=ApprovalsConfig, description="Settings for approvals.")
    channels: ChatChannelsConfig = Field(default_factory=ChatChannelsConfig, description="Chat apps, such as Slack.")
    delegation: DelegationConfig = Field(default_factory=DelegationConfig, description="Limits on delegation.")
    limits: LimitsConfig = Field(default_factory=LimitsConfig, description="Caps and budgets for every run.")
    server: ServerConfig = Field(default_factory=ServerConfig, description="Settings for the daemon.")
    tracing: TracingConfig | None = Field(default=None, description="Where OpenTelemetry traces are sent.")

    _origin: ManifestOrigin = PrivateAttr(default_factory=ManifestOrigin)

    def with_origin(self, origin: ManifestOrigin) -> Self:
        manifest = self.model_copy()
        manifest._origin = origin
        return manifest

    def for_reload(self, running: Manifest) -> tuple[Self, list[str]]:
        """Prepare this manifest to replace a running one, keeping the settings that need a restart.

        Also returns the names of the settings whose new values were not applied.
        """
        server = self.server.for_reload(running.server)
        differing = (name for name, value in self.server if value != getattr(server, name))
        pending = [f"server.{name}.storage" if name == "rate_limits" else f"server.{name}" for name in differing]
        pending += ["storage.url"] * (self.storage.url != running.storage.url)
        pending += ["tracing"] * (self.tracing != running.tracing)
        storage = self.storage.model_copy(update={"url": running.storage.url})
        kept = self.model_copy(update={"server": server, "storage": storage, "tracing": running.tracing})
        return kept.with_origin(replace(self._origin, secrets=self.secrets | running.secrets)), pending

    def files(self) -> set[Path]:
        """The files that loading reads, or would read if they existed, apart from Python code."""
        prompts = (
            folder / PROMPTS_FILE
            for folder in (self.folder, *(agent.folder for agent in self.discovered_agents.values()))
        )
        return {*self.sources, self.folder / ".env", *prompts, *filter(Path.is_file, _paths_in(self))}

    @property
    def folder(self) -> Path:
        """The absolute folder that relative paths and import paths are resolved against."""
        return self._origin.folder

    @property
    def path(self) -> Path | None:
        """The file or the folder of agents, absolute, or None for a manifest that was given as a dict."""
        return self._origin.path

    @property
    def sources(self) -> list[Path]:
        """The files that define the agents: YAML files, MCP servers' `envFile`s, and agent files not yet created."""
        entries = [agent.folder / name for agent in self.discovered_agents.values() for name in AGENT_FILES]
        return [*self._origin.files, *entries, *[self.folder / SHARED_MANIFEST] * bool(entries)]

    @property
    def discovered_agents(self) -> Mapping[str, DiscoveredAgent]:
        """The agents that were found in subfolders, by name."""
        return self._origin.discovered_agents

    @property
    def warnings(self) -> tuple[ManifestProblem, ...]:
        return self._origin.warnings

    @property
    def secrets(self) -> frozenset[str]:
        """Strings that must not reach clients or the store."""
        return self._origin.secrets

    @property
    def environment(self) -> Mapping[str, str]:
        """The variables that `.env` adds to the real environment."""
        return self._origin.environment

    def problem(self, loc: Loc, message: str, position: SourcePosition | None = None) -> ManifestProblem:
        """An error at the given position, or else at the value at `loc`, a path through these models' fields."""
        return (position or self._origin.document.locate(loc)).problem(redact(message, self.secrets))

    @property
    def node_configs(self) -> dict[str, AnyAgentConfig | TeamConfig | GraphConfig]:
        """The entries of all agents, teams and graphs, by name."""
        return {**self.agents, **self.teams, **self.graphs}

    def agent(self, name: str, kind: type[Kind]) -> Kind:
        """The config of an agent that is known to be of this kind."""
        config = self.agents[name]
        assert isinstance(config, kind)
        return config

    def folder_of(self, agent: str) -> Path:
        """The absolute folder that an agent's relative paths and import paths are resolved against."""
        return self.discovered_agents[agent].folder if agent in self.discovered_agents else self.folder

    def mcp_servers_of(self, agent: str) -> dict[Loc, McpServerConfig]:
        """An agent's enabled MCP servers by their `Loc`, with the shared servers first."""
        if not isinstance(config := self.agents[agent], AgentConfig | AcpAgentConfig):
            return {}
        lists = {("mcp_servers",): self.mcp_servers, ("agents", agent, "mcp_servers"): config.mcp_servers}
        return {
            (*loc, index): server
            for loc, servers in lists.items()
            for index, server in enumerate(servers)
            if server.enabled
        }


def redacted_node_config(manifest: Manifest, name: str) -> dict[str, Any] | None:
    """A node's config as clients may see it: the keys that were set, redacted. None for an unknown node."""
    if not (config := manifest.node_configs.get(name)):
        return None
    return _redact_values(config.model_dump(mode="json", exclude_unset=True, warnings=False), manifest.secrets)


def _redact_values(value: Any, secrets: Collection[str], secret: bool = False) -> Any:
    if isinstance(value, dict):
        return {
            "from" if key == "from_" else key: _redact_values(item, secrets, secret or bool(_SECRET_KEY.fullmatch(key)))
            for key, item in cast(dict[str, Any], value).items()
        }
    if isinstance(value, list):
        return [_redact_values(item, secrets, secret) for item in cast(list[Any], value)]
    if secret and value is not None:
        return REDACTED
    if isinstance(value, str):
        return redact(URL_SECRET.sub(_redact_url_secret, value), secrets, everywhere=True)
    return value


def _redact_url_secret(found: re.Match[str]) -> str:
    start, end = found.span(1 if found[1] else 2)
    return found.string[found.start() : start] + REDACTED + found.string[end : found.end()]


def _paths_in(value: object) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
    elif isinstance(value, Config | dict | tuple):
        parts = vars(value) if isinstance(value, Config) else cast("dict[str, object] | tuple[object, ...]", value)
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from _paths_in(part)
