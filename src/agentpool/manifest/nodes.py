"""What a client can talk to: agents, teams and graphs."""

from __future__ import annotations

from decimal import Decimal
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from agentpool.manifest.conditions import Condition
from agentpool.manifest.event_handlers import EventHandler
from agentpool.manifest.memory import MemoryConfig
from agentpool.manifest.middleware import CapabilityConfig, MiddlewareConfig
from agentpool.manifest.models import ModelConfig
from agentpool.manifest.prompt_versions import PromptVersionsConfig
from agentpool.manifest.prompts import PromptConfig
from agentpool.manifest.responses import ResponseConfig
from agentpool.manifest.tools import McpServerConfig, ToolConfig, WorkerConfig
from agentpool.manifest.triggers import Alerts, Triggers
from agentpool.manifest.values import Config, ImportPath, NodeRef, Template, Text, Timeout

START = "start"
END = "end"


class ConnectionConfig(Config):
    """Passes a node's output to another node."""

    type: Literal["node"] = Field(default="node", description="The kind of target.")
    name: NodeRef = Field(description="The agent, team or graph that receives the output.")
    connection_type: Literal["run", "context", "forward"] = Field(
        default="run", description="The target runs on the output, only remembers it, or sends it on as its own."
    )
    transform: ImportPath | None = Field(default=None, description="A function that changes the output on its way.")
    filter_condition: Condition | None = Field(default=None, description="Only an output that meets this passes.")
    stop_condition: Condition | None = Field(default=None, description="Once this holds, nothing more passes.")


class NodeConfig(Config):
    display_name: str | None = Field(default=None, description="The name that people see.")
    description: str | None = Field(default=None, description="What it is for. Shown to clients and to other agents.")
    middleware: tuple[MiddlewareConfig, ...] = Field(default=(), description="Around this node, outermost first.")
    event_handlers: tuple[EventHandler, ...] = Field(default=(), description="Log its tool calls and answers.")
    triggers: Triggers = Field(default=(), description="What starts it when no one is there.")
    alerts: Alerts = Field(default=(), description="Checks on the answers of its triggered runs.")


class UsageLimitsConfig(Config):
    """The most that one run may use."""

    request_limit: PositiveInt | None = Field(default=50, description="Requests to the model.")
    tool_calls_limit: NonNegativeInt | None = Field(default=None, description="Tool calls.")
    input_tokens_limit: PositiveInt | None = Field(default=None, description="Tokens sent to the model.")
    output_tokens_limit: PositiveInt | None = Field(default=None, description="Tokens that the model writes.")
    total_tokens_limit: PositiveInt | None = Field(default=None, description="Tokens in both directions.")
    cost_limit: Decimal | None = Field(default=None, gt=0, description="US dollars.")


class AgentConfig(NodeConfig):
    """A language model with a prompt and tools."""

    type: Literal["native"] = Field(default="native", description="The kind of agent.")
    model: ModelConfig = Field(description="provider:model, a name in model_variants, scripted, or a map.")
    system_prompt: tuple[PromptConfig, ...] = Field(default=(), description="Text, or a list of parts.")
    prompt_versions: PromptVersionsConfig | None = Field(default=None, description="Other versions of the prompt.")
    tools: tuple[ToolConfig, ...] = Field(default=(), description="Functions and toolsets.")
    workers: tuple[WorkerConfig, ...] = Field(default=(), description="Other nodes, each as a tool.")
    mcp_servers: tuple[McpServerConfig, ...] = Field(default=(), description="MCP servers for this agent alone.")
    output_type: ResponseConfig | None = Field(default=None, description="A name in `responses`, or a response.")
    memory: MemoryConfig | None = Field(default=None, description="How much of a session the model is shown.")
    capabilities: tuple[CapabilityConfig, ...] = Field(default=(), description="Capabilities of pydantic-ai.")
    usage_limits: UsageLimitsConfig = Field(default_factory=UsageLimitsConfig, description="Limits for each run.")
    retries: NonNegativeInt = Field(default=1, description="Further tries after an invalid tool call.")
    output_retries: NonNegativeInt | None = Field(default=None, description="Further tries after an invalid answer.")
    end_strategy: Literal["early", "graceful", "exhaustive"] = Field(
        default="early", description="What becomes of tool calls that arrive together with the final answer."
    )
    requires_tool_confirmation: Literal["always", "never", "per_tool"] = Field(
        default="per_tool", description="Which tool calls need approval."
    )
    connections: tuple[ConnectionConfig, ...] = Field(default=(), description="Where the agent's output goes next.")


class MemberConfig(Config):
    """A node in a team."""

    name: NodeRef = Field(description="An agent, team or graph.")
    prompt_template: Template | None = Field(default=None, description="A Jinja2 template for the member's input.")


class TeamConfig(NodeConfig):
    """Nodes that work in turn or side by side."""

    mode: Literal["sequential", "parallel"] = Field(description="Whether members form a chain or run at once.")
    members: tuple[MemberConfig, ...] = Field(min_length=1, description="The members, in order.")
    shared_prompt: str | None = Field(default=None, description="Put in front of the input.")
    member_timeout: Timeout | None = Field(default=None, description="How long each member may take.")
    on_error: Literal["stop", "continue"] = Field(default="stop", description="What to do when a member fails.")
    connections: tuple[ConnectionConfig, ...] = Field(default=(), description="Where the team's output goes next.")


class StepConfig(Config):
    """One step of a graph. It has either `agent` or `function`."""

    id: Text = Field(description="What edges, templates and conditions call the step.")
    agent: NodeRef | None = Field(default=None, description="The agent, team or graph to run.")
    function: ImportPath | None = Field(default=None, description="The Python function to run.")
    label: str | None = Field(default=None, description="Shown in diagrams.")
    prompt_template: Template | None = Field(default=None, description="A Jinja2 template for the step's input.")
    member_timeout: Timeout | None = Field(default=None, description="How long the step may take.")


class EdgeConfig(Config):
    """A way from steps to steps."""

    from_: tuple[str, ...] = Field(validation_alias="from", min_length=1, description="A step or start; a list joins.")
    to: tuple[str, ...] = Field(min_length=1, description="A step or end; a list forks.")
    condition: Condition | None = Field(default=None, description="The edge is taken only if this holds.")
    transform: ImportPath | None = Field(default=None, description="A function that changes the output on its way.")
    map: bool = Field(default=False, description="Run the target once for each item of a list.")
    label: str | None = Field(default=None, description="Shown in diagrams.")


class GraphConfig(NodeConfig):
    """Steps joined by edges. Once loaded, it always has its name and its edges."""

    name: str = Field(default="graph", description="The graph's name. Under `graphs`, its key.")
    max_steps: PositiveInt = Field(default=100, description="The most steps in one run, which bounds loops.")
    output: str | None = Field(default=None, description="The step whose output is the answer. Default: the last.")
    steps: tuple[StepConfig, ...] = Field(min_length=1, description="The steps.")
    edges: tuple[EdgeConfig, ...] = Field(default=(), description="Without edges, the steps run in listed order.")
