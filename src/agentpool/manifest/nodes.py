"""Config models for nodes (native and external agents, teams and graphs), with their conditions and extensions."""

from __future__ import annotations

from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from agentpool.manifest.approvals import ApprovalRules, check_rules, rules_field
from agentpool.manifest.models import ModelConfig
from agentpool.manifest.prompts import PromptConfig, PromptVersionsConfig
from agentpool.manifest.responses import ResponseConfig
from agentpool.manifest.tools import McpServerConfig, SandboxConfig, ToolConfig, WorkerConfig
from agentpool.manifest.triggers import Alerts, Triggers
from agentpool.manifest.values import (
    Cel,
    Config,
    Duration,
    ImportPath,
    NodeRef,
    SocketUrl,
    Template,
    Text,
    Timeout,
    Url,
)

START = "start"
END = "end"
_KIND = "The kind of condition."
EventHandler = Literal["simple", "detailed"]


class CelCondition(Config):
    """Holds when a CEL expression is true."""

    type: Literal["cel"] = Field(default="cel", description=_KIND)
    expression: Cel = Field(description="It sees input, output and steps.")


class MatchCondition(Config):
    """Holds when a field of the output has a value."""

    type: Literal["match"] = Field(default="match", description=_KIND)
    field: Text = Field(description="A field of the output.")
    value: Any = Field(description="What it must equal.")


class WordMatchCondition(Config):
    """Holds when the output contains words."""

    type: Literal["word_match"] = Field(default="word_match", description=_KIND)
    words: tuple[Text, ...] = Field(min_length=1, description="The words to look for.")
    mode: Literal["any", "all"] = Field(default="any", description="How many of them must appear.")
    case_sensitive: bool = Field(default=False, description="Whether case matters.")


class MessageCountCondition(Config):
    """Holds once the number of messages reaches a limit."""

    type: Literal["message_count"] = Field(default="message_count", description=_KIND)
    max_messages: PositiveInt = Field(description="The count at which it holds.")
    count_mode: Literal["total", "per_agent"] = Field(default="total", description="Whose messages count.")


class TokenThresholdCondition(Config):
    """Holds once the number of tokens used reaches a limit."""

    type: Literal["token_threshold"] = Field(default="token_threshold", description=_KIND)
    max_tokens: PositiveInt = Field(description="The count at which it holds.")
    count_type: Literal["total", "prompt", "completion"] = Field(default="total", description="Which tokens count.")


class CostCondition(Config):
    """Holds once the cost reaches a limit."""

    type: Literal["cost", "cost_limit"] = Field(default="cost", description=_KIND)
    max_cost: NonNegativeFloat = Field(description="The cost at which it holds, in US dollars.")


class TimeCondition(Config):
    """Holds once a duration has passed."""

    type: Literal["time"] = Field(default="time", description=_KIND)
    duration: Duration = Field(description="The time after which it holds.")


class TemplateCondition(Config):
    """Holds when a Jinja2 template renders as true."""

    type: Literal["jinja2"] = Field(default="jinja2", description=_KIND)
    template: Template = Field(description="The template.")


class CallableCondition(Config):
    """Holds when a Python function returns true."""

    type: Literal["callable"] = Field(default="callable", description=_KIND)
    predicate: ImportPath = Field(description="The function, as module.name or module:name.")


class CompoundCondition(Config):
    """Holds when all (`and`) or any (`or`) of its conditions do."""

    type: Literal["and", "or"] = Field(description=_KIND)
    conditions: tuple[Condition, ...] = Field(min_length=1, description="The conditions to combine.")


Condition = Annotated[
    CelCondition
    | MatchCondition
    | WordMatchCondition
    | MessageCountCondition
    | TokenThresholdCondition
    | CostCondition
    | TimeCondition
    | TemplateCondition
    | CallableCondition
    | CompoundCondition,
    Field(discriminator="type"),
]


class SlidingWindowConfig(Config):
    """The newest messages, by number."""

    type: Literal["sliding_window"] = Field(default="sliding_window", description="The kind of memory.")
    max_messages: PositiveInt = Field(default=40, description="The most messages shown. Each tool result is one.")


class TokenLimitConfig(Config):
    """The newest messages, by size."""

    type: Literal["token_limit"] = Field(default="token_limit", description="The kind of memory.")
    max_tokens: PositiveInt = Field(description="The most tokens of messages shown, by an estimate.")


class SummaryConfig(Config):
    """A summary of the older messages, and the newer ones as they are."""

    type: Literal["summary"] = Field(default="summary", description="The kind of memory.")
    summarize_after: PositiveInt = Field(default=40, description="How many messages may follow the last summary.")


MemoryConfig = Annotated[SlidingWindowConfig | TokenLimitConfig | SummaryConfig, Field(discriminator="type")]


class MiddlewareConfig(Config):
    """One layer around a node: an object with hooks, or a function for each hook."""

    import_path: ImportPath | None = Field(default=None, description="An object with hooks, or its factory.")
    args: dict[str, Any] = Field(default={}, repr=False, description="Keyword arguments for making the object.")
    before: ImportPath | None = Field(default=None, description="A function that gets the input.")
    after: ImportPath | None = Field(default=None, description="A function that gets the answer.")
    on_error: ImportPath | None = Field(default=None, description="A function that gets the failure.")

    @model_validator(mode="after")
    def _check_object_or_functions(self) -> Self:
        if bool(self.import_path) == bool(self.before or self.after or self.on_error):
            raise ValueError("middleware needs either 'import_path', or some of 'before', 'after' and 'on_error'")
        if self.args and not self.import_path:
            raise ValueError("'args' go to an 'import_path', and there is none; remove them")
        return self


class CapabilityConfig(Config):
    """A capability of pydantic-ai."""

    type: Text = Field(description="The name of one of pydantic-ai's, such as Thinking, or an import path.")
    args: dict[str, Any] = Field(default={}, repr=False, description="Keyword arguments for making it.")


class ListenersConfig(Config):
    """Functions that are called with an event, and cannot change the run."""

    run_completed: tuple[ImportPath, ...] = Field(default=(), description="Called for each run that gave an answer.")
    tool_executed: tuple[ImportPath, ...] = Field(default=(), description="Called for each tool's result.")
    tokens_used: tuple[ImportPath, ...] = Field(default=(), description="Called for each model response's usage.")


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
    """The keys that every node has."""

    display_name: str | None = Field(default=None, description="The name that people see.")
    description: str | None = Field(default=None, description="What it is for. Shown to clients and to other agents.")
    middleware: tuple[MiddlewareConfig, ...] = Field(default=(), description="Around this node, outermost first.")
    event_handlers: tuple[EventHandler, ...] = Field(default=(), description="Log its tool calls and answers.")
    triggers: Triggers = Field(default=(), description="Schedules, webhooks and file changes that start it.")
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
    handoffs: tuple[NodeRef, ...] = Field(default=(), description="Other nodes that it may hand the conversation to.")
    mcp_servers: tuple[McpServerConfig, ...] = Field(default=(), description="MCP servers for this agent alone.")
    output_type: ResponseConfig | None = Field(default=None, description="A name in `responses`, or a response.")
    memory: MemoryConfig | None = Field(default=None, description="How much of a session the model is shown.")
    capabilities: tuple[CapabilityConfig, ...] = Field(default=(), description="Capabilities of pydantic-ai.")
    usage_limits: UsageLimitsConfig = Field(default_factory=UsageLimitsConfig, description="Limits for each run.")
    retries: NonNegativeInt = Field(default=1, description="Further tries after an invalid tool call.")
    output_retries: NonNegativeInt | None = Field(default=None, description="Further tries after an invalid answer.")
    end_strategy: Literal["early", "graceful", "exhaustive"] = Field(
        default="early", description="How to treat tool calls that arrive together with the final answer."
    )
    requires_tool_confirmation: Literal["always", "never", "per_tool"] = Field(
        default="per_tool", description="Which tool calls need approval."
    )
    approval: ApprovalRules | None = rules_field("each call of any tool, in addition to the tool's own settings")
    connections: tuple[ConnectionConfig, ...] = Field(default=(), description="Where the agent's output goes next.")

    @model_validator(mode="after")
    def _check_approval(self) -> Self:
        check_rules(self, self.approval, "requires_tool_confirmation")
        return self


class ExternalAgentConfig(NodeConfig):
    """The keys of every agent that runs outside the native loop: a program, a remote server or Python code."""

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
    sandbox: SandboxConfig = Field(default_factory=SandboxConfig, description="How those commands are confined.")
    auto_approve: bool = Field(default=False, description="Grant its permission requests without asking anyone.")
    approval: ApprovalRules | None = rules_field("each of its permission requests")
    mcp_servers: tuple[McpServerConfig, ...] = Field(default=(), description="MCP servers for this agent alone.")
    max_processes: PositiveInt = Field(default=4, description="The most copies of the program that run at once.")
    idle_timeout: Timeout = Field(default=600, description="How long an unused process is kept.")
    timeout: Timeout = Field(default=600, description="How long the agent may stay silent.")

    @model_validator(mode="after")
    def _check_approval(self) -> Self:
        check_rules(self, self.approval, "auto_approve")
        return self

    @model_validator(mode="after")
    def _check_program_or_url(self) -> Self:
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


class MemberConfig(Config):
    """A node in a team."""

    name: NodeRef = Field(description="An agent, team or graph.")
    prompt_template: Template | None = Field(default=None, description="A Jinja2 template for the member's input.")


class TeamConfig(NodeConfig):
    """Nodes that run in sequence or in parallel."""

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
    """A link from one or more steps to one or more steps."""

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
