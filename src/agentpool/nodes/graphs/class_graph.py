"""The part of a class agent that answers: a graph of its methods over a typed state."""

from __future__ import annotations

import copy
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Generic, Self, cast, get_args, get_origin

from agentpool.errors import InvalidRequest, RunError
from agentpool.messages import as_json, as_text, parsed
from agentpool.nodes.checkpoints import in_round
from agentpool.nodes.graphs.builder import GraphBuilder
from agentpool.nodes.graphs.compiler import CompiledPlan
from agentpool.nodes.graphs.functions import UserFunction
from agentpool.nodes.graphs.plan import Plan
from agentpool.nodes.graphs.stateful import State, StatefulPlanRun, StateShape, StateStep
from agentpool.nodes.homes import AgentFolder
from agentpool.nodes.node import AnyNode, MessageNode
from agentpool.nodes.turn import Turn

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
