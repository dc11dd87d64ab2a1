"""`GraphBuilder`, for graphs that are written in Python."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

from agentpool.errors import InvalidRequest
from agentpool.manifest import END, START, check_template, graph_mistakes
from agentpool.nodes.node import AnyNode, Graph, Member, MessageNode, as_node
from agentpool.nodes.plan import (
    MAX_STEPS,
    ConditionSource,
    Edge,
    EdgeRouter,
    Plan,
    Step,
    UserFunction,
    as_condition,
    sequential_edges,
)

StepFunction = TypeVar("StepFunction", bound=Callable[[Any], Any])


class GraphBuilder:
    """Collects steps and edges, with the same meaning as in a manifest. Its methods raise `InvalidRequest`."""

    def __init__(
        self, name: str, *, description: str | None = None, max_steps: int = MAX_STEPS, output: str | None = None
    ) -> None:
        self._name = name
        self._description = description
        self._max_steps = max_steps
        self._output = output
        self._steps: list[Step] = []
        self._edges: list[Edge] = []
        self._members: dict[str, Any] = {}

    def step(self, function: StepFunction) -> StepFunction:
        """A decorator that makes a sync or async function of one value a step, with the function's name as its id."""
        self.add_step(function)
        return function

    def add_step(
        self,
        member: Member,
        *,
        id: str | None = None,
        prompt_template: str | None = None,
        timeout: float | None = None,
        label: str | None = None,
    ) -> Self:
        """Add a node or a function. Its name is the step's id unless one is given."""
        name = as_node(member).name
        step = Step(id or name, name, prompt_template, timeout, label=label)
        if prompt_template is not None:
            try:
                check_template(prompt_template)
            except ValueError as error:
                raise InvalidRequest(f"The prompt_template of {step.id!r} {error}.") from None
        self._steps.append(step)
        self._members[step.id] = member
        return self

    def add_node(self, id: str, member: Member | Callable[..., Any], *, timeout: float | None = None) -> Self:
        """Add a step with this id. In a class agent, `member` takes the state and optionally a `StepContext`."""
        if not (callable(member) or isinstance(member, MessageNode)):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise InvalidRequest(f"The step {id!r} must be a function or a node, not a {type(member).__name__}.")
        self._steps.append(Step(id, id, time_limit=timeout))
        self._members[id] = member
        return self

    def set_entry_point(self, id: str) -> Self:
        return self.add_edge(START, id)

    def set_finish_point(self, id: str) -> Self:
        return self.add_edge(id, END)

    def add_conditional_edges(
        self, source: str, router: Callable[[Any], Any], targets: Mapping[Any, str] | Sequence[str]
    ) -> Self:
        """Let a function of the output choose the next steps: one or a list of step ids, "end" or keys of `targets`."""
        by_key: Mapping[Any, str] = targets if isinstance(targets, Mapping) else {to: to for to in _step_ids(targets)}
        edge_router = EdgeRouter(UserFunction.of(router), tuple(by_key))
        for index, (key, target) in enumerate(by_key.items()):
            self._edges.append(Edge(_step_ids(source), _step_ids(target), route=(edge_router, index), label=str(key)))
        return self

    def add_edge(
        self,
        source: str | Sequence[str],
        target: str | Sequence[str],
        *,
        condition: ConditionSource | None = None,
        transform: Callable[[Any], Any] | None = None,
        map: bool = False,
        label: str | None = None,
    ) -> Self:
        """Add an edge from steps or "start" to steps or "end". A condition is CEL, or a function of the output."""
        function = None if transform is None else UserFunction.of(transform)
        self._edges.append(
            Edge(
                _step_ids(source), _step_ids(target), as_condition(condition), transform=function, map=map, label=label
            )
        )
        return self

    def build(self) -> Graph:
        """Check the graph and make it a node. Without edges, the steps run in the order in which they were added."""
        plan, nodes = self.assemble(lambda _, member: as_node(member))
        return Graph(self._name, plan, nodes, description=self._description)

    def assemble(self, to_node: Callable[[str, Any], AnyNode]) -> tuple[Plan, dict[str, AnyNode]]:
        """Return the checked plan, and each step's node by id. `to_node` converts a step's member to its node."""
        if not self._steps:
            raise InvalidRequest(f"The graph {self._name!r} has no steps.")
        edges = tuple(self._edges) or sequential_edges([step.id for step in self._steps])
        config = {
            "output": self._output,
            "steps": [{"id": step.id, "agent": step.node} for step in self._steps],
            "edges": [{"from": list(edge.sources), "to": list(edge.targets), "map": edge.map} for edge in edges],
        }
        if mistakes := graph_mistakes(config):
            raise InvalidRequest("\n".join([f"The graph {self._name!r} cannot be built:", *mistakes]))
        nodes = {step_id: to_node(step_id, member) for step_id, member in self._members.items()}
        steps = tuple(replace(step, node=nodes[step.id].name) for step in self._steps)
        return Plan(steps, edges, self._max_steps, self._output), nodes


def _step_ids(value: Any) -> tuple[str, ...]:
    match value:
        case str():
            return (value,)
        case [str(), *_] if all(isinstance(end, str) for end in value):
            return tuple(value)
        case _:
            raise InvalidRequest(f"An edge takes the id of a step, or a list of ids, and not {value!r}.")
