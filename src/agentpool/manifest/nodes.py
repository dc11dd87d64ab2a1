"""What a client can talk to: agents, teams and graphs.

Conditions on the edges of a graph and on connections.

How much of a session an agent's model is shown.

The user's code around nodes and inside agents, and that which is told what happened.

How much the log says of a node's work.
"""

from __future__ import annotations

from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from agentpool.errors import ManifestProblem
from agentpool.manifest.document import DocumentItem
from agentpool.manifest.models import ModelConfig
from agentpool.manifest.prompts import PromptConfig, PromptVersionsConfig
from agentpool.manifest.responses import ResponseConfig
from agentpool.manifest.tools import McpServerConfig, ToolConfig, WorkerConfig
from agentpool.manifest.triggers import Alerts, Triggers
from agentpool.manifest.values import Cel, Config, Duration, ImportPath, NodeRef, Template, Text, Timeout

_KIND = "The kind of condition."


class CelCondition(Config):
    """Holds when a CEL expression is true. A condition written as text is one of these."""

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
    """Holds once there have been so many messages."""

    type: Literal["message_count"] = Field(default="message_count", description=_KIND)
    max_messages: PositiveInt = Field(description="The count at which it holds.")
    count_mode: Literal["total", "per_agent"] = Field(default="total", description="Whose messages count.")


class TokenThresholdCondition(Config):
    """Holds once so many tokens are used."""

    type: Literal["token_threshold"] = Field(default="token_threshold", description=_KIND)
    max_tokens: PositiveInt = Field(description="The count at which it holds.")
    count_type: Literal["total", "prompt", "completion"] = Field(default="total", description="Which tokens count.")


class CostCondition(Config):
    """Holds once so much is spent."""

    type: Literal["cost", "cost_limit"] = Field(default="cost", description=_KIND)
    max_cost: NonNegativeFloat = Field(description="The cost at which it holds, in US dollars.")


class TimeCondition(Config):
    """Holds once so much time has passed."""

    type: Literal["time"] = Field(default="time", description=_KIND)
    duration: Duration = Field(description="The time after which it holds.")


class TemplateCondition(Config):
    """Holds when a Jinja2 template renders as true."""

    type: Literal["jinja2"] = Field(default="jinja2", description=_KIND)
    template: Template = Field(description="The template.")


class CallableCondition(Config):
    """Holds when a Python function says so."""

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

    import_path: ImportPath | None = Field(default=None, description="An object with hooks, or what makes one.")
    args: dict[str, Any] = Field(default={}, repr=False, description="Keyword arguments for making the object.")
    before: ImportPath | None = Field(default=None, description="A function that gets the input.")
    after: ImportPath | None = Field(default=None, description="A function that gets the answer.")
    on_error: ImportPath | None = Field(default=None, description="A function that gets the failure.")

    @model_validator(mode="after")
    def _is_an_object_or_functions(self) -> Self:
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
    """Functions of one value, which are told what happened and can change nothing."""

    run_completed: tuple[ImportPath, ...] = Field(default=(), description="Told of each run that gave an answer.")
    tool_executed: tuple[ImportPath, ...] = Field(default=(), description="Told of each tool's result.")
    tokens_used: tuple[ImportPath, ...] = Field(default=(), description="Told of each model response's usage.")


EventHandler = Literal["simple", "detailed"]

_UNSUPPORTED = "this event handler is not supported, and is ignored; use simple, detailed or 'listeners'"


def handler_names(handlers: DocumentItem, problems: list[ManifestProblem]) -> DocumentItem:
    """The names of the built-in handlers in a list. Others only watch, so a node does the same without them."""
    names: list[DocumentItem] = []
    for entry in handlers.as_list().elements:
        named = entry.with_default("handler", "simple")
        if entry.text is not None and entry.text.isidentifier():
            names.append(entry)
        elif entry.get("type").text in (None, "builtin") and named.without("type").entries.keys() == {"handler"}:
            names.append(named.get("handler"))
        else:
            problems.append(entry.place.problem(_UNSUPPORTED, "warning"))
    return handlers.holding(names)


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
