"""Loads YAML manifests into validated config models. Loading imports no user code and starts nothing.

A loaded manifest is normalised: shorthands are expanded, references to model variants and responses are resolved, and
durations are in seconds. `loader` runs the stages in this order: `document` parses, `variables` expands, `validation`
normalises with `dialect`, and `checks` tests what spans several nodes.
"""

from agentpool.manifest.checks import graph_mistakes
from agentpool.manifest.document import Loc
from agentpool.manifest.imports import ImportFailed, import_object
from agentpool.manifest.loader import load_manifest, parse_manifest
from agentpool.manifest.models import (
    FallbackModelConfig,
    ModelConfig,
    ProviderModelConfig,
    ScriptedCall,
    ScriptedModelConfig,
    ScriptedRule,
)
from agentpool.manifest.nodes import (
    END,
    START,
    A2aAgentConfig,
    AcpAgentConfig,
    AgentConfig,
    AguiAgentConfig,
    CallableCondition,
    CelCondition,
    CompoundCondition,
    Condition,
    ConnectionConfig,
    CostCondition,
    EdgeConfig,
    GraphConfig,
    MatchCondition,
    MemberConfig,
    MessageCountCondition,
    PythonAgentConfig,
    StepConfig,
    TeamConfig,
    TemplateCondition,
    TimeCondition,
    TokenThresholdCondition,
    UsageLimitsConfig,
    WordMatchCondition,
)
from agentpool.manifest.prompts import (
    FilePromptConfig,
    FunctionPromptConfig,
    LibraryPromptConfig,
    PromptConfig,
    StaticPromptConfig,
)
from agentpool.manifest.responses import ImportedSchemaConfig, InlineSchemaConfig, ResponseConfig, response_model
from agentpool.manifest.root import Manifest
from agentpool.manifest.schema import manifest_schema
from agentpool.manifest.settings import ServerConfig
from agentpool.manifest.tools import (
    FunctionToolConfig,
    HttpMcpServerConfig,
    McpServerConfig,
    StdioMcpServerConfig,
    SubagentToolConfig,
    ToolConfig,
    WorkerConfig,
)
from agentpool.manifest.values import check_template
from agentpool.manifest.variables import redact

__all__ = [
    "END",
    "START",
    "A2aAgentConfig",
    "AcpAgentConfig",
    "AgentConfig",
    "AguiAgentConfig",
    "CallableCondition",
    "CelCondition",
    "CompoundCondition",
    "Condition",
    "ConnectionConfig",
    "CostCondition",
    "EdgeConfig",
    "FallbackModelConfig",
    "FilePromptConfig",
    "FunctionPromptConfig",
    "FunctionToolConfig",
    "GraphConfig",
    "HttpMcpServerConfig",
    "ImportFailed",
    "ImportedSchemaConfig",
    "InlineSchemaConfig",
    "LibraryPromptConfig",
    "Loc",
    "Manifest",
    "MatchCondition",
    "McpServerConfig",
    "MemberConfig",
    "MessageCountCondition",
    "ModelConfig",
    "PromptConfig",
    "ProviderModelConfig",
    "PythonAgentConfig",
    "ResponseConfig",
    "ScriptedCall",
    "ScriptedModelConfig",
    "ScriptedRule",
    "ServerConfig",
    "StaticPromptConfig",
    "StdioMcpServerConfig",
    "StepConfig",
    "SubagentToolConfig",
    "TeamConfig",
    "TemplateCondition",
    "TimeCondition",
    "TokenThresholdCondition",
    "ToolConfig",
    "UsageLimitsConfig",
    "WordMatchCondition",
    "WorkerConfig",
    "check_template",
    "graph_mistakes",
    "import_object",
    "load_manifest",
    "manifest_schema",
    "parse_manifest",
    "redact",
    "response_model",
]
