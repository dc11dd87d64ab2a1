"""Keys and types of the manifest dialect that agentpool recognises but does not implement."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from agentpool.errors import Problem
from agentpool.manifest.external import AcpAgentConfig, AguiAgentConfig, ExternalAgentConfig
from agentpool.manifest.models import ProviderModelConfig, ScriptedModelConfig
from agentpool.manifest.nodes import (
    AgentConfig,
    ConnectionConfig,
    EdgeConfig,
    GraphConfig,
    NodeConfig,
    StepConfig,
    TeamConfig,
)
from agentpool.manifest.prompts import StaticPromptConfig
from agentpool.manifest.root import Manifest
from agentpool.manifest.settings import StorageConfig
from agentpool.manifest.tools import FunctionToolConfig, HttpMcpServerConfig, StdioMcpServerConfig, WorkerConfig
from agentpool.manifest.tree import Item
from agentpool.manifest.triggers import TimeTriggerConfig, WebhookTriggerConfig
from agentpool.manifest.values import Config


@dataclass(frozen=True, slots=True)
class _Keys:
    owners: tuple[type[Config], ...]
    errors: str = ""  # ignoring one would change what an agent does, or who may reach it
    warnings: str = ""


_KEYS = (
    _Keys(
        (Manifest,),
        errors="file_agents skills jobs resources compaction conversion pool_server team_mode",
        warnings="observability session_pool acp opencode include_packages",
    ),
    _Keys((NodeConfig,), warnings="event_handlers"),
    _Keys((WebhookTriggerConfig,), errors="port path"),
    _Keys(
        (AgentConfig,),
        errors="resilience hooks environment knowledge session tool_mode inherits",
        warnings="avatar debug",
    ),
    _Keys(
        (ExternalAgentConfig,),
        errors="hooks environment requires_tool_confirmation mcp_servers",
        warnings="avatar debug",
    ),
    _Keys((AcpAgentConfig,), errors="registry_id extra_args"),
    _Keys((AguiAgentConfig,), errors="startup_command tools", warnings="startup_delay"),
    _Keys((TeamConfig,), errors="mcp_servers"),
    _Keys((GraphConfig,), errors="joins"),
    _Keys((StepConfig,), errors="shared_prompt mcp_servers member_retry_attempts member_retry_delay"),
    _Keys((EdgeConfig,), errors="stop_condition join mode async delay", warnings="priority"),
    _Keys(
        (ConnectionConfig,),
        errors="exit_condition delay queued queue_strategy wait_for_completion",
        warnings="priority",
    ),
    _Keys((WorkerConfig,), errors="reset_history_on_run"),
    _Keys((StdioMcpServerConfig, HttpMcpServerConfig), errors="auth", warnings="lazy"),
    _Keys((ScriptedModelConfig,), errors="resilience"),
    _Keys(
        (ProviderModelConfig,),
        errors="thinking_budget",
        warnings="cache_instructions cache_tool_definitions cache_messages",
    ),
    _Keys((StorageConfig,), errors="log_messages", warnings="default_provider title_generation_model"),
)

# Values that ask for what happens anyway, and so earn only a warning. An empty list or map is one too.
_HARMLESS: dict[str, Any] = {
    "async": False,
    "log_messages": True,
    "member_retry_attempts": 0,
    "queued": False,
    "reset_history_on_run": True,
    "wait_for_completion": True,
}

# Under the first class of each union.
_TYPES: dict[type[Config], str] = {
    AgentConfig: "claude_code codex",
    ProviderModelConfig: "test function import input",
    StaticPromptConfig: "package",
    TimeTriggerConfig: "email",
    ConnectionConfig: "file callable",
    FunctionToolConfig: (
        "search code agent_cli agent_management custom vfs workers notifications code_mode mcp_discovery "
        "delete_path download_file execute_code"
    ),
}


def unsupported_key(owner: type[Config], key: str, item: Item) -> Problem | None:
    for keys in _KEYS:
        if issubclass(owner, keys.owners) and key in (*keys.errors.split(), *keys.warnings.split()):
            if key in keys.warnings.split() or item.value in (None, [], {}, _HARMLESS.get(key)):
                return item.start.problem(f"'{key}' is not supported, and is ignored", "warning")
            return item.start.problem(f"'{key}' is not supported; remove it")
    return None


def is_unsupported_type(family: type[Config], name: str) -> bool:
    return name in _TYPES.get(family, "").split()
