"""The manifest as a whole.

A node's entry in the manifest, as it may be shown.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from pydantic import Field, PrivateAttr

from agentpool.errors import ManifestProblem
from agentpool.manifest.agents import AcpAgentConfig, AnyAgentConfig, BuilderConfig, CatalogueConfig, StoredAgentsConfig
from agentpool.manifest.discovery import ENTRIES, SHARED_MANIFEST, DiscoveredAgent
from agentpool.manifest.document import DocumentItem, Loc, SourcePosition
from agentpool.manifest.models import ModelConfig, ResilienceConfig
from agentpool.manifest.nodes import AgentConfig, GraphConfig, ListenersConfig, MiddlewareConfig, TeamConfig
from agentpool.manifest.prompts import PROMPTS_FILE, CommandConfig, PromptLibraryConfig
from agentpool.manifest.responses import ResponseConfig
from agentpool.manifest.settings import (
    ApprovalsConfig,
    DelegationConfig,
    LimitsConfig,
    ServerConfig,
    StorageConfig,
    TracingConfig,
)
from agentpool.manifest.tools import McpServerConfig, SkillFoldersConfig
from agentpool.manifest.values import Config, NodeRef
from agentpool.manifest.variables import URL_SECRET, redact

Kind = TypeVar("Kind", bound=Config)

NO_FILE = SourcePosition("<manifest>")


@dataclass(frozen=True, slots=True)
class ManifestOrigin:
    """What loading learned, besides the values."""

    folder: Path = field(default_factory=Path.cwd)
    path: Path | None = None
    document: DocumentItem = field(default_factory=lambda: DocumentItem(None, NO_FILE))
    warnings: tuple[ManifestProblem, ...] = ()
    secrets: frozenset[str] = field(default=frozenset(), repr=False)
    environment: Mapping[str, str] = field(default_factory=dict[str, str], repr=False)
    homes: Mapping[str, DiscoveredAgent] = field(default_factory=dict[str, DiscoveredAgent])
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
    listeners: ListenersConfig = Field(default_factory=ListenersConfig, description="Told what happened.")
    mcp_servers: tuple[McpServerConfig, ...] = Field(default=(), description="MCP servers that every agent gets.")
    catalogue: CatalogueConfig = Field(default_factory=CatalogueConfig, description="Tools for stored agents.")
    stored_agents: StoredAgentsConfig = Field(default_factory=StoredAgentsConfig, description="Bounds on those.")
    builder: BuilderConfig = Field(default_factory=BuilderConfig, description="What drafts them.")
    prompts: PromptLibraryConfig = Field(default_factory=PromptLibraryConfig, description="Shared prompts.")
    skills: SkillFoldersConfig = Field(default_factory=SkillFoldersConfig, description="Where skills are.")
    commands: dict[str, CommandConfig] = Field(default={}, description="Slash commands by name.")
    storage: StorageConfig = Field(default_factory=StorageConfig, description="Where sessions are kept.")
    approvals: ApprovalsConfig = Field(default_factory=ApprovalsConfig, description="Settings for approvals.")
    delegation: DelegationConfig = Field(default_factory=DelegationConfig, description="Limits on delegation.")
    limits: LimitsConfig = Field(default_factory=LimitsConfig, description="Caps and budgets for every run.")
    server: ServerConfig = Field(default_factory=ServerConfig, description="Settings for the daemon.")
    tracing: TracingConfig | None = Field(default=None, description="Where OpenTelemetry traces are sent.")

    _origin: ManifestOrigin = PrivateAttr(default_factory=ManifestOrigin)

    def loaded_from(self, origin: ManifestOrigin) -> Self:
        manifest = self.model_copy()
        manifest._origin = origin
        return manifest

    def succeeding(self, running: Manifest) -> tuple[Self, list[str]]:
        """This one with the settings that a running pool cannot change, and the names of those that differed."""
        server = self.server.succeeding(running.server)
        differing = (name for name, value in self.server if value != getattr(server, name))
        pending = [f"server.{name}.storage" if name == "rate_limits" else f"server.{name}" for name in differing]
        pending += ["storage.url"] * (self.storage.url != running.storage.url)
        pending += ["tracing"] * (self.tracing != running.tracing)
        storage = self.storage.model_copy(update={"url": running.storage.url})
        kept = self.model_copy(update={"server": server, "storage": storage, "tracing": running.tracing})
        return kept.loaded_from(replace(self._origin, secrets=self.secrets | running.secrets)), pending

    def files(self) -> set[Path]:
        """What loading reads, or would if it were there, apart from Python code."""
        prompts = (folder / PROMPTS_FILE for folder in (self.folder, *(home.folder for home in self.homes.values())))
        return {*self.sources, self.folder / ".env", *prompts, *filter(Path.is_file, _paths_in(self))}

    @property
    def folder(self) -> Path:
        """Where paths and import paths start. Absolute."""
        return self._origin.folder

    @property
    def path(self) -> Path | None:
        """The file or the folder of agents, absolute, or None for a manifest that was given as a dict."""
        return self._origin.path

    @property
    def sources(self) -> list[Path]:
        """The YAML files that define the agents, inherited and included ones too, and those that would if created."""
        entries = [home.folder / name for home in self.homes.values() for name in ENTRIES]
        return [*self._origin.files, *entries, *[self.folder / SHARED_MANIFEST] * bool(entries)]

    @property
    def homes(self) -> Mapping[str, DiscoveredAgent]:
        """The subfolder of each agent that was found in one."""
        return self._origin.homes

    @property
    def warnings(self) -> tuple[ManifestProblem, ...]:
        return self._origin.warnings

    @property
    def secrets(self) -> frozenset[str]:
        """Texts that must reach neither clients nor the store."""
        return self._origin.secrets

    @property
    def environment(self) -> Mapping[str, str]:
        """The variables that `.env` adds to the real environment."""
        return self._origin.environment

    def problem(self, loc: Loc, message: str, place: SourcePosition | None = None) -> ManifestProblem:
        """An error at `place`, or else where the value at `loc` was written. `loc` follows these models' fields."""
        return (place or self._origin.document.locate(loc)).problem(redact(message, self.secrets))

    def agent(self, name: str, kind: type[Kind]) -> Kind:
        """The entry of an agent that is known to be of this kind."""
        config = self.agents[name]
        assert isinstance(config, kind)
        return config

    def folder_of(self, agent: str) -> Path:
        """Where an agent's paths and import paths start. Absolute."""
        return self.homes[agent].folder if agent in self.homes else self.folder

    def mcp_servers_of(self, agent: str) -> dict[Loc, McpServerConfig]:
        """The enabled MCP servers that an agent gets, the shared ones first, each under its `loc`."""
        if not isinstance(config := self.agents[agent], AgentConfig | AcpAgentConfig):
            return {}
        lists = {("mcp_servers",): self.mcp_servers, ("agents", agent, "mcp_servers"): config.mcp_servers}
        return {
            (*loc, index): server
            for loc, servers in lists.items()
            for index, server in enumerate(servers)
            if server.enabled
        }


def _paths_in(value: object) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
    elif isinstance(value, Config | dict | tuple):
        parts = vars(value) if isinstance(value, Config) else cast("dict[str, object] | tuple[object, ...]", value)
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from _paths_in(part)


HIDDEN = "[redacted]"

# By name as well as by value, since `Manifest.secrets` leaves out the shortest.
_SECRET_KEY = re.compile(r"(.*[_-])?(key|token|secret|password|credentials?|webhook|headers|env|env_vars)", re.I)


def disclosed(manifest: Manifest, name: str) -> dict[str, Any] | None:
    """The keys that were set, with secrets hidden. None for a node that the manifest does not define."""
    if not (config := {**manifest.agents, **manifest.teams, **manifest.graphs}.get(name)):
        return None
    return _screened(config.model_dump(mode="json", exclude_unset=True, warnings=False), manifest.secrets)


def _screened(value: Any, secrets: Collection[str], secret: bool = False) -> Any:
    if isinstance(value, dict):
        return {
            "from" if key == "from_" else key: _screened(item, secrets, secret or bool(_SECRET_KEY.fullmatch(key)))
            for key, item in cast(dict[str, Any], value).items()
        }
    if isinstance(value, list):
        return [_screened(item, secrets, secret) for item in cast(list[Any], value)]
    if secret and value is not None:
        return HIDDEN
    if isinstance(value, str):
        return redact(URL_SECRET.sub(_without_secret, value), secrets, everywhere=True)
    return value


def _without_secret(found: re.Match[str]) -> str:
    start, end = found.span(1 if found[1] else 2)
    return found.string[found.start() : start] + HIDDEN + found.string[end : found.end()]
