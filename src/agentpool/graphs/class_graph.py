"""The graph of a class agent: methods as steps, which share one typed state and answer with what they change."""

from __future__ import annotations

import copy
import hashlib
import json
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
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
from agentpool.messages import ChatMessage, Reply, as_json, as_text, parsed
from agentpool.nodes.agent_folders import AgentFolder
from agentpool.nodes.contexts import PythonAgentContext
from agentpool.nodes.contract import mistakes
from agentpool.nodes.node import AnyNode, MessageNode, Suspended, Turn
from agentpool.nodes.plan import Plan, UserFunction, takes
from agentpool.store.journal import in_round

State = TypeVar("State")


class StepContext(PythonAgentContext):
    """If a call needs an approval, the step is stopped. It later runs again, without repeating finished calls."""

    def __init__(self, turn: Turn, agent_folder: AgentFolder) -> None:
        super().__init__(turn, agent_folder)
        # A step has a child session and an input of its own, but its author means those of the agent's caller.
        self.session_id = turn.run.session.id
        self.files = (turn.parent or turn).input.files
        self.is_waiting = False
        self._asked: Counter[str] = Counter()

    async def call(self, name: str, prompt: Any, *, with_history: bool = False) -> Any:
        """The answer of one of the pool's nodes. Raises `RunError`."""
        registry = self._turn.run.host.registry
        if name not in registry:
            raise RunError(f"There is no agent {name!r}. Available: {', '.join(registry) or 'none'}.", "misconfigured")
        depth, above, limit = 0, self._turn.parent, self._turn.run.host.manifest.delegation.max_depth
        while above:
            depth, above = depth + (above.node.kind == "class"), above.parent
        if depth > limit:
            raise RunError(f"Class agents may call each other only {limit} deep.", "limit_exceeded")
        return await self._ask(registry[name], prompt, with_history)

    async def complete(
        self,
        prompt: Any,
        *,
        model: str | Model,
        instructions: str = "",
        output_type: type[Any] = str,
        with_history: bool = False,
    ) -> Any:
        """A model's answer. A name is that of one of the manifest's `model_variants`. Raises `RunError`."""
        chosen = await self._turn.run.host.models.get(model) if isinstance(model, str) else model
        agent = Agent(self._turn.node.name, model=chosen, system_prompt=instructions, output_type=output_type)
        return await self._ask(agent, prompt, with_history)

    async def _ask(self, node: AnyNode, prompt: Any, with_history: bool) -> Any:
        # The key holds what is asked, so that it does not depend on timing, and no other question gets this answer.
        asked = [node.name, prompt, getattr(node, "system_prompt", "") if not node.is_registered else ""]
        digest = hashlib.sha256(ascii(as_text(asked)).encode()).hexdigest()[:16]
        self._asked[digest] += 1
        key = f"{digest}.{self._asked[digest]}"
        try:
            return (await self._turn.call(node, ChatMessage(prompt), key, with_history=with_history)).content
        except Suspended:
            self.is_waiting = True
            raise


Fields = dict[str, Any]
"""A state, or a part of it, as JSON."""


@dataclass(frozen=True, slots=True)
class StateShape(Generic[State]):
    """A pydantic model, a dataclass or a TypedDict, and the way between it and JSON."""

    kind: type[State]
    adapter: TypeAdapter[State]
    fields: tuple[str, ...]
    required: tuple[str, ...]

    @classmethod
    def of(cls, kind: type[State]) -> Self:
        """Raises `InvalidRequest`."""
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
        """Raises `RunError`."""
        if unknown := fields.keys() - self.fields:
            raise RunError(f"The state has no {min(unknown)!r}. It has {', '.join(self.fields)}.", "invalid_input")
        try:
            return self.adapter.validate_json(json.dumps(fields), by_name=True)
        except ValidationError as error:
            raise RunError(f"That does not fit the state. {mistakes(error)}", "invalid_input") from None

    def write(self, state: Any) -> Fields:
        """A whole state, or a map of some of its fields. Nothing is checked until it is read again."""
        if isinstance(state, Mapping):
            return as_json(dict(cast("Mapping[str, Any]", state)))
        return as_json({name: getattr(state, name) for name in self.fields})


class StatefulPlanRun(PlanRun):
    stateful = True

    def __init__(
        self, plan: Plan, nodes: Mapping[str, AnyNode], turn: Turn, shape: StateShape[Any], state: Fields
    ) -> None:
        super().__init__(plan, nodes, turn)
        self._shape = shape
        self._state = state

    @property
    def state(self) -> Fields:
        return self._state

    def given(self, job: StepJob) -> Reply:
        return ChatMessage(self._state)

    def _change(self, changes: Mapping[str, Any]) -> None:
        self._state = {**self._state, **changes}

    def _record_round(self) -> list[tuple[str, Reply]]:
        updates = super()._record_round()
        writers: dict[str, str] = {}
        for step_id, update in updates:
            for name, value in update.content.items():
                if writers.setdefault(name, step_id) != step_id and value != self._state[name]:
                    both = f"In {self.turn.node.name}, {writers[name]} and {step_id} ran side by side and both changed"
                    raise RunError(f"{both} {name!r}. Give each a field of its own.", "misconfigured")
                self._change({name: value})
        return updates

    async def _follow(self, sources: Sources, output: Reply) -> None:
        await super()._follow(sources, ChatMessage(self._shape.read(self._state)))


class StateStep(MessageNode[Any, Any]):
    """A function of the state, and perhaps of a `StepContext`. It answers with the fields that it changed."""

    kind = "function"

    def __init__(
        self, name: str, function: Callable[..., Any], shape: StateShape[Any], agent_folder: AgentFolder
    ) -> None:
        """Raises `InvalidRequest`."""
        super().__init__(name)
        self._function = function
        self._shape = shape
        self._agent_folder = agent_folder
        self._takes_context = takes(function, 2)
        if not (self._takes_context or takes(function, 1)):
            raise InvalidRequest(f"The step {name!r} must take (state) or (state, ctx).")

    async def process(self, turn: Turn) -> Fields:
        before: Fields = turn.input.content
        state, context = self._shape.read(before), StepContext(turn, self._agent_folder)
        try:
            result = await UserFunction(self.name, lambda: self._bound(context))(state)
        except RunError:
            if context.is_waiting:
                raise Suspended from None
            raise
        if context.is_waiting:  # the step caught it, and went on without its answer
            raise Suspended
        if not (result is None or isinstance(result, Mapping | type(state))):
            kind = type(result).__name__
            raise RunError(f"A step returns the state, a dict of changes or None, not a {kind}.", "misconfigured")
        after = before | self._shape.write(state) | self._shape.write({} if result is None else result)
        after = self._shape.write(self._shape.read(after))
        return {name: value for name, value in after.items() if name not in before or before[name] != value}

    def _bound(self, context: StepContext) -> Callable[[Any], Any]:
        return (lambda state: self._function(state, context)) if self._takes_context else self._function


_FIRST_STATE = in_round(0, "state")


class ClassGraph(MessageNode[Any, Any], Generic[State]):
    kind = "class"
    inputs: ClassVar[Sequence[str] | None] = None
    """The fields of the state that a caller may set. Default: those without a default, or else the first."""
    agent_folder = AgentFolder()

    def __init__(self, name: str | None = None, *, description: str | None = None) -> None:
        kind = type(self)
        summary = (kind.__doc__ or "").strip().partition("\n\n")[0] or None
        own_name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind.__name__).lower()
        super().__init__(name or own_name, description=description or summary)

    @abstractmethod
    def build_graph(self) -> GraphBuilder:
        """Wire the methods: `GraphBuilder(self.name).add_node("id", self.method)`, and edges."""

    def initial_state(self, input: Any) -> State:
        """An object sets the `inputs` that it names, and anything else the first of them."""
        shape = self._shape
        allowed = self.inputs or shape.required or shape.fields[:1]
        data = parsed(as_json(input))
        if self.contract.request:
            return shape.read({name: value for name, value in data.items() if name in shape.fields})
        if isinstance(data, dict) and (not isinstance(input, str) or data.keys() & allowed):
            if others := (fields := cast("dict[str, Any]", data)).keys() - allowed:
                raise RunError(f"{self.name} takes {', '.join(allowed)}, and not {min(others)!r}.", "invalid_input")
            return shape.read(fields)
        try:
            return shape.read({allowed[0]: as_json(input)})
        except RunError:  # most protocols carry only text
            return shape.read({allowed[0]: data if isinstance(input, str) else as_text(input)})

    def answer(self, state: State) -> Any:
        """The field `output`, if the state has one, or else all of it."""
        if "output" not in self._shape.fields:
            return state
        return cast("dict[str, Any]", state).get("output") if isinstance(state, dict) else cast(Any, state).output

    @property
    def plan(self) -> Plan:
        return self._wiring[0]

    @property
    def members(self) -> Sequence[AnyNode]:
        return tuple(self._wiring[1].values())

    def check_wiring(self) -> None:
        """Raises `InvalidRequest`."""
        _ = self._wiring

    def check_state(self, before: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
        self._shape.read({**before, **changes})

    async def process(self, turn: Turn) -> Any:
        (plan, nodes), shape = self._wiring, self._shape
        if (first := turn.recall(_FIRST_STATE)) is None:
            made = await UserFunction.of(self.initial_state)(turn.input.content)
            turn.remember(_FIRST_STATE, first := shape.write(shape.read(shape.write(made))))
        walk = await self._program.run(turn, StatefulPlanRun(plan, nodes, turn, shape, first))
        if not walk.ended:
            raise RunError(f"{self.name} came to a dead end: no edge to `end` was taken.", "misconfigured")
        answer = await UserFunction.of(self.answer)(shape.read(walk.state))
        return "" if answer is None else answer

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.forget_graph()  # its steps are this one's methods
        return twin

    def forget_graph(self) -> None:
        """Have `build_graph` called again."""
        vars(self).pop("_wiring", None)
        vars(self).pop("_program", None)

    @cached_property
    def _shape(self) -> StateShape[State]:
        for kind in type(self).__mro__:
            for base in vars(kind).get("__orig_bases__", ()):
                origin = get_origin(base)
                if isinstance(origin, type) and issubclass(origin, ClassGraph) and isinstance(get_args(base)[0], type):
                    return StateShape[State].of(get_args(base)[0])
        raise InvalidRequest(f"{type(self).__name__} must name its state, as in `class Mine(GraphAgent[State])`.")

    @cached_property
    def _wiring(self) -> tuple[Plan, dict[str, AnyNode]]:
        builder, shape = self.build_graph(), self._shape
        if not isinstance(builder, GraphBuilder):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise InvalidRequest(
                f"{type(self).__name__}.build_graph() must return its GraphBuilder, without `build()`."
            )

        def step_of(step_id: str, function: Callable[..., Any]) -> AnyNode:
            if isinstance(function, MessageNode):
                raise InvalidRequest(
                    f"The step {step_id!r} must be a method. Ask a node with `await ctx.call(name, …)`."
                )
            if getattr(function, "__self__", None) is self and hasattr(ClassGraph, name := function.__name__):
                raise InvalidRequest(
                    f"Every class agent needs its own `{name}`, so the method of the step {step_id!r} must have "
                    f"another name, such as `{name}_step`."
                )
            return StateStep(re.sub(r"\W", "_", step_id, flags=re.ASCII)[:64], function, shape, self.agent_folder)

        plan, nodes = builder.assemble(cast("Callable[[str, Any], AnyNode]", step_of))
        reshaped = any(e.map or e.transform for e in plan.edges) or any(s.prompt_template for s in plan.steps)
        if reshaped or plan.output:
            raise InvalidRequest("A class agent's steps share the state: use no map, transform, template or output.")
        return plan, nodes

    @cached_property
    def _program(self) -> CompiledPlan:
        return CompiledPlan(*self._wiring)


def adopt(source: ClassGraph[Any] | type[ClassGraph[Any]], agent_folder: AgentFolder | None) -> ClassGraph[Any]:
    """An agent of this class, or this one, with its wiring checked. Raises `InvalidRequest`."""
    try:
        node = source() if isinstance(source, type) else source
        if agent_folder:
            node = copy.copy(node)
            node.agent_folder = agent_folder
        node.check_wiring()
        _ = node.name  # missing if its constructor does not call ours
    except InvalidRequest:
        raise
    except Exception as error:  # the constructor and `build_graph` are the user's code
        name = source.__name__ if isinstance(source, type) else type(source).__name__
        raise InvalidRequest(f"{name} cannot be built: {type(error).__name__}: {error}") from error
    return node
