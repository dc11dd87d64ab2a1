"""`PoolService`: everything that a protocol may ask of a pool.

Protocols import only this module and the vocabulary (`messages`, `events`, `requests`, `records` and their
neighbours). So this module also exports the types that the service takes and returns.
"""

from __future__ import annotations

import asyncio
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from agentpool.accounts.connected import ConnectedAccount, ConnectedAccountService
from agentpool.accounts.keys import IssuedKey, KeyRequest, KeyService
from agentpool.accounts.users import ExportBatch, UserService
from agentpool.agents.agent import Agent
from agentpool.agents.builtins import shell
from agentpool.agents.builtins.toolsets import skill_source
from agentpool.agents.knowledge_service import KnowledgeService
from agentpool.automation import drafts, notices
from agentpool.automation.channels import ChannelService
from agentpool.automation.definitions import allowed_models
from agentpool.automation.drafts import Draft
from agentpool.automation.firings import Fired
from agentpool.automation.notices import ApprovalNotifier
from agentpool.automation.outbox import Outbox, WebhookRequest
from agentpool.automation.stored_agents import SavedAgent, StoredAgentService
from agentpool.automation.triggers import Execution, Statistics, TriggerService, TriggerState
from agentpool.automation.webhooks import WebhookChallenge, is_signed_by_slack
from agentpool.build.registry import build_catalogue
from agentpool.debugger.checkpoints import Checkpoint
from agentpool.debugger.debugger import Debugger
from agentpool.debugger.model_requests import ModelExchange
from agentpool.debugger.timeline import Span
from agentpool.environment import folders
from agentpool.environment.execution import CommandResult, EnvironmentUnavailable, ShellCommand
from agentpool.environment.folders import SessionFolder
from agentpool.errors import RunError
from agentpool.graphs.outline import Outline, OutlineEdge, OutlineNode, diagram_of_node, outline_of
from agentpool.knowledge.bases import MAX_QUESTION_LENGTH, KnowledgeBaseState
from agentpool.manifest import AgentConfig, Manifest
from agentpool.manifest.tools import SkillsConfig
from agentpool.nodes.agent_folders import import_from_agent_folder
from agentpool.nodes.host import VisibleNodes, route_caller
from agentpool.nodes.node import AnyNode, HostLookup, with_parts
from agentpool.records import Run
from agentpool.requests import Caller, RunRequest
from agentpool.runs.approvals import ApprovalService
from agentpool.runs.resent import RunOutput
from agentpool.runs.runner import Runner
from agentpool.runs.segments import RunSegment, SegmentStart
from agentpool.runs.sessions import SessionHistory, SessionService
from agentpool.runs.traces import Trace
from agentpool.spend.reports import BudgetStatus, UsageReports, parse_groups, report_columns
from agentpool.store.api_keys import ApiKey
from agentpool.store.audit import AuditEntry, AuditLog, AuditQuery
from agentpool.store.channel_tasks import ChannelTask
from agentpool.store.database import Database
from agentpool.store.feedback import Feedback, FeedbackQuery, FeedbackService, FeedbackTotals
from agentpool.store.grants import Grant, SessionGrant
from agentpool.store.journal import StepEdit
from agentpool.store.knowledge import KnowledgeFile
from agentpool.store.ledger import UsageQuery, UsageTotals
from agentpool.store.memories import MemoryService, UserMemory
from agentpool.store.notes import SecretNotes, SessionNote, SessionNotes
from agentpool.store.outbox import BudgetAddress, OutboxMessage, PushAddress
from agentpool.tools.catalogue import CatalogueEntry, ToolCatalogue
from agentpool.tools.mcp import McpServers
from agentpool.tools.mcp_accounts import SIGN_IN_PATH
from agentpool.tools.resources import Skill

__all__ = [
    "MAX_QUESTION_LENGTH",
    "SIGN_IN_PATH",
    "Agent",
    "AnyNode",
    "ApiKey",
    "AuditEntry",
    "AuditQuery",
    "BudgetStatus",
    "CatalogueEntry",
    "ChannelService",
    "ChannelTask",
    "Checkpoint",
    "CommandResult",
    "ConnectedAccount",
    "Draft",
    "EnvironmentUnavailable",
    "Execution",
    "ExportBatch",
    "Feedback",
    "FeedbackQuery",
    "FeedbackTotals",
    "Fired",
    "Grant",
    "IssuedKey",
    "KeyRequest",
    "KnowledgeBaseState",
    "KnowledgeFile",
    "McpServers",
    "ModelExchange",
    "OutboxMessage",
    "Outline",
    "OutlineEdge",
    "OutlineNode",
    "PoolService",
    "PushAddress",
    "RunOutput",
    "RunSegment",
    "Runner",
    "SavedAgent",
    "SegmentStart",
    "SessionFolder",
    "SessionGrant",
    "SessionHistory",
    "SessionNote",
    "ShellCommand",
    "Span",
    "Statistics",
    "StepEdit",
    "Trace",
    "TriggerState",
    "UsageQuery",
    "UsageTotals",
    "UserMemory",
    "VisibleNodes",
    "WebhookChallenge",
    "WebhookRequest",
    "is_signed_by_slack",
    "parse_groups",
    "report_columns",
]


class PoolService:
    """The services for runs, sessions and automation, and what protocols need to know about nodes and the manifest.

    A method that takes a `Caller` returns only what that caller may see, and raises `NotFound` for anything else.
    """

    def __init__(self, database: Database, manifest: Manifest, runs: Runner, host: HostLookup) -> None:
        self.runs = runs
        self.sessions = SessionService(database, manifest)
        self.files = runs.files
        self.notes = SessionNotes(database)
        self.secret_notes = SecretNotes(database, manifest)
        self.feedback = FeedbackService(database)
        self.outbox = Outbox(database)
        self.approvals = ApprovalService(database)
        self.notifier = ApprovalNotifier(host, runs.bus, self.outbox)
        self.channels = ChannelService(database, runs)
        self.triggers = TriggerService(database, runs, host, self.outbox)
        self.stored_agents = StoredAgentService(database, host)
        self.usage = UsageReports(database, lambda: host().manifest)
        self.outbox.register(BudgetAddress, partial(notices.budget_request, host))
        host().reservations.on_notice = self.outbox.wake
        self.knowledge = KnowledgeService(host)
        self.memories = MemoryService(database)
        self.debugger = Debugger(runs, host)
        self.keys = KeyService(database)
        self.connected_accounts = ConnectedAccountService(database, runs, host)
        self.users = UserService(database, lambda: self.manifest, self.connected_accounts)
        self.audit = AuditLog(database)
        self._database = database
        self._host = host

    @property
    def manifest(self) -> Manifest:
        """The current manifest. A reload replaces it."""
        return self._host().manifest

    @property
    def local_caller(self) -> Caller:
        """The user on stdio, on the command line and in Python."""
        return self._host().local_caller

    @property
    def database_file(self) -> Path | None:
        """None for a database in memory or on a server."""
        return self._database.path

    @property
    def has_database_server(self) -> bool:
        return self._database.is_server

    def redact(self, text: str) -> str:
        """The text with the manifest's secrets hidden."""
        return self._host().redact(text)

    def nodes_for(self, caller: Caller) -> VisibleNodes[AnyNode]:
        return self._host().nodes_for(caller)

    def is_registered(self, name: str) -> bool:
        """Whether the manifest or Python code defines this node. A stored agent does not count."""
        return name in self._host().registry

    def has_before_hooks(self, node: AnyNode) -> bool:
        """Whether middleware may rewrite or refuse this node's input. A protocol must then keep no copy of it."""
        return any(layer.before for layer in (*self._host().middleware, *node.middleware))

    def models_for(self, caller: Caller) -> tuple[str, ...]:
        """The names of the model variants that a caller may choose."""
        return self._host().models_for(caller)

    def models_for_stored_agents(self, caller: Caller) -> list[str]:
        """The names of the model variants that a caller's stored agents may use, their default first."""
        return allowed_models(self._host(), caller)

    def outline(self, node: AnyNode) -> Outline:
        """A node's members and connections, as nodes and edges to draw."""
        return outline_of(node)

    def diagram(self, node: AnyNode) -> str:
        """A node's members and connections, as a Mermaid flowchart."""
        return diagram_of_node(node)

    def agent_module(self, agent: str, module: str) -> ModuleType | None:
        """Import a module of an agent's own folder, if the folder has it. Raises `ManifestError`."""
        return import_from_agent_folder(self.manifest, agent, module)

    @contextmanager
    def acting_as(self, caller: Caller) -> Generator[None]:
        """Attribute the runs that Python code starts in this context to `caller`."""
        token = route_caller.set(caller)
        try:
            yield
        finally:
            route_caller.reset(token)

    async def context_window(self, agent: Agent[object], variant: str | None) -> int | None:
        """The context window of a model variant, or else of the agent's own model. None if it is unknown."""
        try:
            model = await self._host().models.get(variant) if variant else agent.model
        except RunError:  # a run with this model will report the cause
            return None
        return model.context_window

    async def tool_catalogue(self, caller: Caller) -> list[CatalogueEntry]:
        return await build_catalogue(self._host(), caller).entries(caller)

    async def tools_of(self, agent: Agent[Any], caller: Caller) -> list[CatalogueEntry]:
        """An agent's tools, without those that cannot be listed now or outside a run."""
        try:
            return await ToolCatalogue([agent]).entries(caller)
        except Exception:  # a user's toolset may need a run's context
            return await ToolCatalogue([agent]).entries(caller, with_toolsets=False)

    async def skills(self, caller: Caller) -> dict[str, Skill]:
        """The skills of all agents that the caller can reach, by name. For a duplicate name, the first agent wins."""
        found: dict[str, Skill] = {}
        for name, agent in self._native_agents(caller):
            for tool in agent.tools:
                if isinstance(tool, SkillsConfig) and tool.enabled:
                    found = await skill_source(tool, self.manifest.folder_of(name)).all() | found
        return found

    async def mcp_server_states(self, caller: Caller) -> dict[str, bool]:
        """Whether each MCP server is up, by name. ACP programs connect to theirs directly, so those are left out."""
        names = [name for name, _ in self._native_agents(caller)]
        configs = [config for name in names for config in self.manifest.mcp_servers_of(name).values()]
        states = await self._host().mcp_servers.reachable(configs)
        return {self.redact(name): is_up for name, is_up in states.items()}

    async def session_folder(self, caller: Caller, cwd: str | None) -> SessionFolder:
        """The folder that this caller gets for a session's `cwd`, with its access rules."""
        return await self._host().folder(caller, cwd)

    async def session_root(self, caller: Caller, cwd: str | None) -> Path:
        """The path of the `session_folder`, without loading its rules."""
        return await asyncio.to_thread(folders.session_folder, self.manifest, caller, cwd)

    async def submit_shell_command(self, request: RunRequest) -> Run:
        """Run the request's text as a shell command. Only an admin may."""
        return await shell.submit_command(self._host(), request)

    async def draft_agent(self, caller: Caller, description: str, timezone: str) -> Draft:
        return await drafts.draft_agent(self._host(), self.sessions, caller, description, timezone)

    def _native_agents(self, caller: Caller) -> Iterable[tuple[str, AgentConfig]]:
        """The native agents that the caller can reach, including the members of teams."""
        for node in with_parts(self.nodes_for(caller).values()):
            if isinstance(config := self.manifest.agents.get(node.name), AgentConfig):
                yield node.name, config
