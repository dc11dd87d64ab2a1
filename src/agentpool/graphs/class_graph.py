"""The graph of a class agent. Its steps are methods that share one typed state, and return their changes to it."""

from __future__ import annotations

import copy
import hashlib
import json
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, Self, TypeVar, cast, get_args, get_origin

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_ai.models import Model

from agentpool.agents.agent import Agent
from agentpool.errors import InvalidRequest, RunError
from agentpool.graphs.builder import GraphBuilder
from agentpool.graphs.compiler import CompiledPlan
from agentpool.graphs.plan_run import PlanRun, Sources, StepJob
from agentpool.messages import ChatMessage, Reply, as_json, as_text, parse_if_json
from agentpool.nodes.agent_folders import AgentFolder
from agentpool.nodes.contexts import PythonAgentContext
from agentpool.nodes.node import AnyNode, MessageNode, Turn
from agentpool.nodes.plan import Plan, UserFunction, accepts_arguments
from agentpool.nodes.settings import describe_validation_error
from agentpool.nodes.transcript import SINCE_SUMMARY
from agentpool.nodes.turn import Suspended

State = TypeVar("State")


class StepContext(PythonAgentContext):
    """A step's context. If a call needs an approval, the step stops and later runs again, reusing finished calls."""

    def __init__(self, turn: Turn, agent_folder: AgentFolder) -> None:
        super().__init__(turn, agent_folder)
        # A step has a child session and an input of its own, but its author means those of the agent's caller.
        self.session_id = turn.run.session.id
        self.files = (turn.parent or turn).input.files
        self.is_waiting = False
        self._call_counts: Counter[str] = Counter()

    async def call(self, name: str, prompt: Any, *, with_history: bool = False) -> Any:
        """Run one of the pool's nodes, and return its answer. Raises `RunError`."""
        registry = self._turn.run.host.registry
        if name not in registry:
            raise RunError(f"There is no agent {name!r}. Available: {', '.join(registry) or 'none'}.", "misconfigured")
        limit = self._turn.run.host.manifest.delegation.max_depth
        if sum(turn.node.kind == "class" for turn in self._turn.lineage[1:]) > limit:
            raise RunError(f"Class agents may call each other only {limit} deep.", "limit_exceeded")
        return await self._call_once(registry[name], prompt, with_history)

    async def complete(
        self,
        prompt: Any,
        *,
        model: str | Model,
        instructions: str = "",
        output_type: type[Any] = str,
        with_history: bool = False,
    ) -> Any:
        """Return a model's answer. `model` may name one of the manifest's `model_variants`. Raises `RunError`."""
        chosen = await self._turn.run.host.models.get(model) if isinstance(model, str) else model
        agent = Agent(self._turn.node.name, model=chosen, system_prompt=instructions, output_type=output_type)
        return await self._call_once(agent, prompt, with_history)

    async def _call_once(self, node: AnyNode, prompt: Any, with_history: bool) -> Any:
        # The key is a hash of the call, so that it does not depend on timing and no other call gets this answer.
        identity = [node.name, prompt, getattr(node, "system_prompt", "") if not node.is_registered else ""]
        digest = hashlib.sha256(ascii(as_text(identity)).encode()).hexdigest()[:16]
        self._call_counts[digest] += 1
        key = f"{digest}.{self._call_counts[digest]}"
        try:
            return (await self._turn.call(node, ChatMessage(prompt), key, with_history=with_history)).content
        except Suspended:
            self.is_waiting = True
            raise


Fields = dict[str, Any]
"""A state, or a part of it, as JSON."""


@dataclass(frozen=True, slots=True)
class StateSchema(Generic[State]):
    """Converts a state, which is a pydantic model, a dataclass or a TypedDict, to and from JSON."""

    kind: type[State]
    adapter: TypeAdapter[State]
    fields: tuple[str, ...]
    required: tuple[str, ...]

    @classmethod
    def of(cls, kind: type[State]) -> Self:
        """Raises `InvalidRequest` if the type cannot be a state."""
        advice = "A state must be a pydantic model, a dataclass or a TypedDict, whose fields can be stored as JSON."
        try:
            schema = (adapter := TypeAdapter(kind)).json_schema(by_alias=False)
        except PydanticUserError as error:
            raise InvalidRequest(f"{advice} {error.message}") from None
        schema = schema["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
        if not schema.get("properties"):
            raise InvalidRequest(advice)
        return cls(kind, adapter, tuple(schema["properties"]), tuple(schema.get("required", ())))

    def read(self, fields: Mapping[str, Any]) -> State:
        """Validate JSON as a state. Raises `RunError`."""
        if unknown := fields.keys() - self.fields:
            raise RunError(f"The state has no {min(unknown)!r}. It has {', '.join(self.fields)}.", "invalid_input")
        try:
            return self.adapter.validate_json(json.dumps(fields), by_name=True)
        except ValidationError as error:
            raise RunError(
                f"That does not fit the state. {describe_validation_error(error)}", "invalid_input"
            ) from None

    def write(self, state: Any) -> Fields:
        """Convert a state, or a mapping of some of its fields, to JSON. It is validated only when it is read again."""
        if isinstance(state, Mapping):
            return as_json(dict(cast("Mapping[str, Any]", state)))
        return as_json({name: getattr(state, name) for name in self.fields})


class StatefulPlanRun(PlanRun):
    """A plan run whose steps get the shared state, and whose outputs are merged into it."""

    stateful = True

    def __init__(
        self, plan: Plan, nodes: Mapping[str, AnyNode], turn: Turn, state_schema: StateSchema[Any], state: Fields
    ) -> None:
        super().__init__(plan, nodes, turn)
        self._state_schema = state_schema
        self._state = state

    @property
    def state(self) -> Fields:
        return self._state

    def input_of(self, job: StepJob) -> Reply:
        return ChatMessage(self._state)

    def _apply_changes(self, changes: Mapping[str, Any]) -> None:
        self._state = {**self._state, **changes}

    def _record_round(self) -> list[tuple[str, Reply]]:
        updates = super()._record_round()
        writers: dict[str, str] = {}
        for step_id, update in updates:
            for name, value in update.content.items():
                if writers.setdefault(name, step_id) != step_id and value != self._state[name]:
                    both = f"In {self.turn.node.name}, {writers[name]} and {step_id} ran side by side and both changed"
                    raise RunError(f"{both} {name!r}. Give each a field of its own.", "misconfigured")
                self._apply_changes({name: value})
        return updates

    async def _follow_edges(self, sources: Sources, output: Reply) -> None:
        await super()._follow_edges(sources, ChatMessage(self._state_schema.read(self._state)))


class StateStep(MessageNode[Any, Any]):
    """A function of the state and optionally a `StepContext`, as a node. It answers with the fields that changed."""

    kind = "function"

    def __init__(
        self, name: str, function: Callable[..., Any], state_schema: StateSchema[Any], agent_folder: AgentFolder
    ) -> None:
        """Raises `InvalidRequest`."""
        super().__init__(name)
        self._function = function
        self._state_schema = state_schema
        self._agent_folder = agent_folder
        self._takes_context = accepts_arguments(function, 2)
        if not (self._takes_context or accepts_arguments(function, 1)):
            raise InvalidRequest(f"The step {name!r} must take (state) or (state, ctx).")

    async def process(self, turn: Turn) -> Fields:
        before: Fields = turn.input.content
        state, context = self._state_schema.read(before), StepContext(turn, self._agent_folder)
        try:
            result = await UserFunction(self.name, lambda: self._bound(context))(state)
        except RunError:
            if context.is_waiting:
                raise Suspended from None
            raise
        if context.is_waiting:  # the step caught `Suspended` and continued without the answer
            raise Suspended
        if not (result is None or isinstance(result, Mapping | type(state))):
            kind = type(result).__name__
            raise RunError(f"A step returns the state, a dict of changes or None, not a {kind}.", "misconfigured")
        after = before | self._state_schema.write(state) | self._state_schema.write({} if result is None else result)
        after = self._state_schema.write(self._state_schema.read(after))
        return {name: value for name, value in after.items() if name not in before or before[name] != value}

    def _bound(self, context: StepContext) -> Callable[[Any], Any]:
        return (lambda state: self._function(state, context)) if self._takes_context else self._function


class ClassGraph(MessageNode[Any, Any], Generic[State]):
    """The part of `GraphAgent` that runs its graph.

    Users name their steps and attributes freely in subclasses. So a new name here starts with `__` or `agentpool_`.
    """

    kind = "class"
    agentpool_window = SINCE_SUMMARY
    inputs: ClassVar[Sequence[str] | None] = None
    """The fields of the state that a caller may set. Default: those without a default, or else the first."""
    agentpool_folder = AgentFolder()

    def __init__(self, name: str | None = None, *, description: str | None = None) -> None:
        kind = type(self)
        summary = (kind.__doc__ or "").strip().partition("\n\n")[0] or None
        own_name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind.__name__).lower()
        super().__init__(name or own_name, description=description or summary)

    @abstractmethod
    def build_graph(self) -> GraphBuilder:
        """Connect the methods: `GraphBuilder(self.name).add_node("id", self.method)`, and edges."""

    def initial_state(self, input: Any) -> State:
        """The state for an input. An object sets the `inputs` that it names, and any other value sets the first."""
        state_schema = self.__state_schema
        allowed = self.inputs or state_schema.required or state_schema.fields[:1]
        data = parse_if_json(as_json(input))
        if self.contract.request:
            return state_schema.read({name: value for name, value in data.items() if name in state_schema.fields})
        if isinstance(data, dict) and (not isinstance(input, str) or data.keys() & allowed):
            if others := (fields := cast("dict[str, Any]", data)).keys() - allowed:
                raise RunError(f"{self.name} takes {', '.join(allowed)}, and not {min(others)!r}.", "invalid_input")
            return state_schema.read(fields)
        try:
            return state_schema.read({allowed[0]: as_json(input)})
        except RunError:  # most protocols carry only text
            return state_schema.read({allowed[0]: data if isinstance(input, str) else as_text(input)})

    def answer(self, state: State) -> Any:
        """The state's field `output` if it has one, or else the whole state."""
        if "output" not in self.__state_schema.fields:
            return state
        return cast("dict[str, Any]", state).get("output") if isinstance(state, dict) else cast(Any, state).output

    @property
    def plan(self) -> Plan:
        return self.__plan_and_nodes[0]

    @property
    def members(self) -> Sequence[AnyNode]:
        return tuple(self.__plan_and_nodes[1].values())

    def check_wiring(self) -> None:
        """Build the graph now. Raises `InvalidRequest` if it is invalid."""
        _ = self.__plan_and_nodes

    def check_state(self, before: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        self.__state_schema.read({**before, **changes})

    async def process(self, turn: Turn) -> Any:
        (plan, nodes), state_schema = self.__plan_and_nodes, self.__state_schema
        if (first := turn.journal.initial_state) is None:
            initial = await UserFunction.of(self.initial_state)(turn.input.content)
            first = state_schema.write(state_schema.read(state_schema.write(initial)))
            turn.journal.record_initial_state(first)
        plan_run = await self.__compiled_plan.run(turn, StatefulPlanRun(plan, nodes, turn, state_schema, first))
        if not plan_run.ended:
            raise RunError(f"{self.name} came to a dead end: no edge to `end` was taken.", "misconfigured")
        answer = await UserFunction.of(self.answer)(state_schema.read(plan_run.state))
        return "" if answer is None else answer

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        clone.forget_graph()  # the cached steps are methods of the original
        return clone

    def forget_graph(self) -> None:
        """Discard the cached graph, so that `build_graph` is called again."""
        with suppress(AttributeError):
            del self.__plan_and_nodes, self.__compiled_plan

    @cached_property
    def __state_schema(self) -> StateSchema[State]:
        for kind in type(self).__mro__:
            for base in vars(kind).get("__orig_bases__", ()):
                origin = get_origin(base)
                if isinstance(origin, type) and issubclass(origin, ClassGraph) and isinstance(get_args(base)[0], type):
                    return StateSchema[State].of(get_args(base)[0])
        raise InvalidRequest(f"{type(self).__name__} must name its state, as in `class Mine(GraphAgent[State])`.")

    @cached_property
    def __plan_and_nodes(self) -> tuple[Plan, dict[str, AnyNode]]:
        builder, state_schema = self.build_graph(), self.__state_schema
        if not isinstance(builder, GraphBuilder):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise InvalidRequest(
                f"{type(self).__name__}.build_graph() must return its GraphBuilder, without `build()`."
            )

        def to_node(step_id: str, function: Callable[..., Any]) -> AnyNode:
            if isinstance(function, MessageNode):
                raise InvalidRequest(
                    f"The step {step_id!r} must be a method. Ask a node with `await ctx.call(name, …)`."
                )
            if getattr(function, "__self__", None) is self and hasattr(ClassGraph, name := function.__name__):
                raise InvalidRequest(
                    f"Every class agent needs its own `{name}`, so the method of the step {step_id!r} must have "
                    f"another name, such as `{name}_step`."
                )
            return StateStep(
                re.sub(r"\W", "_", step_id, flags=re.ASCII)[:64], function, state_schema, self.agentpool_folder
            )

        plan, nodes = builder.assemble(cast("Callable[[str, Any], AnyNode]", to_node))
        reshaped = any(e.map or e.transform for e in plan.edges) or any(s.prompt_template for s in plan.steps)
        if reshaped or plan.output:
            raise InvalidRequest("A class agent's steps share the state: use no map, transform, template or output.")
        return plan, nodes

    @cached_property
    def __compiled_plan(self) -> CompiledPlan:
        return CompiledPlan(*self.__plan_and_nodes)


def prepare_class_agent(
    source: ClassGraph[Any] | type[ClassGraph[Any]], agent_folder: AgentFolder | None
) -> ClassGraph[Any]:
    """Prepare a user's class agent, given as a class or an instance, and check its graph. Raises `InvalidRequest`."""
    try:
        node = source() if isinstance(source, type) else source
        if agent_folder:
            node = copy.copy(node)
            node.agentpool_folder = agent_folder
        node.check_wiring()
        _ = node.name  # missing if its constructor does not call ours
    except InvalidRequest:
        raise
    except Exception as error:  # the constructor and `build_graph` are the user's code
        name = source.__name__ if isinstance(source, type) else type(source).__name__
        raise InvalidRequest(f"{name} cannot be built: {type(error).__name__}: {error}") from error
    return node
