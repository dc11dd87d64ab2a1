"""Keys and types of the manifest dialect that agentpool recognises but does not implement."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, get_args

from agentpool.errors import ManifestProblem
from agentpool.manifest.builtins import BuiltinConfig, SkillFoldersConfig
from agentpool.manifest.external import AcpAgentConfig, AguiAgentConfig, ExternalAgentConfig
from agentpool.manifest.models import ProviderModelConfig, ScriptedModelConfig
from agentpool.manifest.nodes import (
    AgentConfig,
    ConnectionConfig,
    EdgeConfig,
    GraphConfig,
    StepConfig,
    TeamConfig,
)
from agentpool.manifest.prompts import StaticPromptConfig
from agentpool.manifest.root import Manifest
from agentpool.manifest.settings import StorageConfig
from agentpool.manifest.tools import (
    FunctionToolConfig,
    HttpMcpServerConfig,
    StdioMcpServerConfig,
    SubagentToolConfig,
    WorkerConfig,
)
from agentpool.manifest.tree import DocumentItem
from agentpool.manifest.triggers import TimeTriggerConfig, WebhookTriggerConfig
from agentpool.manifest.values import Config


@dataclass(frozen=True, slots=True)
class UnsupportedKeys:
    owners: tuple[type[Config], ...]
    errors: str = ""  # ignoring one would change what an agent does, or who may reach it
    warnings: str = ""
    instead: str = ""  # advice for these owners alone


KEYS = (
    UnsupportedKeys(
        (Manifest,),
        errors="file_agents jobs resources compaction conversion pool_server team_mode",
        warnings="observability session_pool acp opencode include_packages",
    ),
    UnsupportedKeys((WebhookTriggerConfig,), errors="port path"),
    UnsupportedKeys(
        (AgentConfig,),
        errors="resilience hooks environment knowledge session tool_mode",
        warnings="avatar debug",
    ),
    UnsupportedKeys(
        (ExternalAgentConfig,),
        errors="hooks environment requires_tool_confirmation mcp_servers",
        warnings="avatar debug",
    ),
    UnsupportedKeys((AcpAgentConfig,), errors="registry_id extra_args"),
    UnsupportedKeys(
        (AcpAgentConfig,), errors="tools toolsets", instead="give an ACP agent its tools through 'mcp_servers'"
    ),
    UnsupportedKeys((AguiAgentConfig,), errors="startup_command", warnings="startup_delay"),
    UnsupportedKeys(
        (ExternalAgentConfig,),
        errors="tools toolsets model system_prompt system_prompts",
        instead="an external agent has its own; set it in that agent's settings or code",
    ),
    UnsupportedKeys((TeamConfig,), errors="mcp_servers"),
    UnsupportedKeys((GraphConfig,), errors="joins"),
    UnsupportedKeys((StepConfig,), errors="shared_prompt mcp_servers member_retry_attempts member_retry_delay"),
    UnsupportedKeys((EdgeConfig,), errors="stop_condition join mode async delay", warnings="priority"),
    UnsupportedKeys(
        (ConnectionConfig,),
        errors="exit_condition delay queued queue_strategy wait_for_completion",
        warnings="priority",
    ),
    UnsupportedKeys((WorkerConfig,), errors="reset_history_on_run"),
    UnsupportedKeys((StdioMcpServerConfig, HttpMcpServerConfig), errors="auth", warnings="lazy"),
    UnsupportedKeys((ScriptedModelConfig,), errors="resilience"),
    UnsupportedKeys(
        (ProviderModelConfig,),
        errors="thinking_budget",
    ),
    UnsupportedKeys((StorageConfig,), errors="log_messages", warnings="default_provider title_generation_model"),
)

# Other manifests give these many options. A key that resembles none of ours is taken for one of those.
TOOLSETS: tuple[type[Config], ...] = (*get_args(BuiltinConfig), SubagentToolConfig, SkillFoldersConfig)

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
TYPES: dict[type[Config], str] = {
    AgentConfig: "claude_code codex",
    ProviderModelConfig: "test function import input",
    StaticPromptConfig: "package",
    TimeTriggerConfig: "email",
    ConnectionConfig: "file callable",
    FunctionToolConfig: (
        "custom vfs workers notifications code_mode mcp_discovery delete_path download_file execute_code"
    ),
}


# What does the same job here, in another shape.
INSTEAD = {
    "claude_code": "use {type: acp, provider: claude}",
    "codex": "use {type: acp, provider: codex}",
    "compaction": "long sessions are compacted anyway; to choose how, give an agent 'memory'",
    "execute_code": "use the toolset bash",
    "exit_condition": "use 'stop_condition'",
    "file_agents": "serve a folder of agents",
    "hooks": "use 'middleware', or 'capabilities' for tool calls",
    "observability": "use 'tracing'",
    "path": "webhooks have their own addresses on the daemon",
    "pool_server": "'agentpool serve' serves MCP",
    "port": "webhooks arrive at the daemon's port",
    "resilience": "set it on a provider's model, or at the top level",
    "test": "use the type scripted",
    "thinking_budget": "use 'thinking'",
    "workers": "use the agent's key 'workers'",
}


def unsupported_key(owner: type[Config], key: str, item: DocumentItem) -> ManifestProblem | None:
    for keys in KEYS:
        if issubclass(owner, keys.owners) and key in (*keys.errors.split(), *keys.warnings.split()):
            instead = keys.instead or INSTEAD.get(key)
            if key in keys.warnings.split() or item.value in (None, [], {}, _HARMLESS.get(key)):
                advice = f"; {instead}" if instead else ""
                return item.start.problem(f"'{key}' is not supported, and is ignored{advice}", "warning")
            advice = f" ({instead})" if instead else ""
            return item.start.problem(f"'{key}' is not supported; remove it{advice}")
    return None


def unsupported_type(family: type[Config], kind: DocumentItem, supported: list[str]) -> ManifestProblem | None:
    if (name := kind.text or "") not in TYPES.get(family, "").split():
        return None
    advice = INSTEAD.get(name) or f"use {' or '.join(supported)}"
    return kind.place.problem(f"the type '{name}' is not supported; {advice}")
