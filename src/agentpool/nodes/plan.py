"""Plans: the steps and edges of teams, graphs and connections.

A plan names nodes and holds none, so it can be drawn and compared without a pool.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, pairwise
from typing import Any, Generic, Literal, Self, TypeVar, cast

from pydantic import ValidationError

from agentpool import manifest
from agentpool.errors import AgentPoolError, InvalidRequest, RunError
from agentpool.manifest import END, START, Condition
from agentpool.messages import Reply, TeamRun
from agentpool.threads import call_sync_or_async

logger = logging.getLogger(__name__)

MAX_STEPS = 100

TeamMode = Literal["sequential", "parallel"]
OnError = Literal["stop", "continue"]
ConnectionType = Literal["run", "context", "forward"]


@dataclass(frozen=True, slots=True)
class UserFunction:
    """A user's sync or async function of one value. It is loaded lazily, so that drawing a plan imports nothing."""

    name: str
    load: Callable[[], Callable[[Any], Any]] = field(repr=False)

    @classmethod
    def of(cls, function: Callable[[Any], Any]) -> Self:
        """Raises `InvalidRequest` unless the function can be called with one value."""
        name = getattr(function, "__name__", type(function).__name__)
        if not accepts_arguments(function, 1):
            raise InvalidRequest(f"Expected a function that takes one value, but got {name}.")
        return cls(name, lambda: function)

    async def __call__(self, value: Any) -> Any:
        """Call the function, in a thread if it is sync. Any exception becomes a `RunError`."""
        try:
            return await call_sync_or_async(self.name, self.load(), value)
        except AgentPoolError as error:
            raise error if isinstance(error, RunError) else RunError(str(error)) from None
        except (Exception, SystemExit) as error:
            logger.debug("%s raised", self.name, exc_info=error)
            raise RunError(f"{self.name} raised {type(error).__name__}: {error}") from error


def accepts_arguments(function: Any, count: int) -> bool:
    """Whether the function can be called with `count` positional arguments."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # some built-in functions have no signature to read
        return count == 1
    return True


@dataclass(frozen=True, slots=True)
class EdgeCondition:
    """A condition, with the functions that it names."""

    condition: Condition
    functions: Mapping[str, UserFunction] = field(default_factory=dict[str, UserFunction])


@dataclass(frozen=True, slots=True, eq=False)
class EdgeRouter:
    """A function that chooses among edges by their keys, the `ways`. It is called once for all of those edges."""

    function: UserFunction
    ways: tuple[Any, ...]

    async def choose(self, output: Any) -> list[int]:
        """The indexes of the chosen keys. Raises `RunError`."""
        choice = await self.function(output)
        chosen = cast("list[Any]", choice) if isinstance(choice, list) else [choice]
        if unknown := [key for key in chosen if key not in self.ways]:
            ways = ", ".join(map(repr, self.ways))
            raise RunError(f"{self.function.name} chose {unknown[0]!r}, which is none of {ways}.", "misconfigured")
        return [self.ways.index(key) for key in chosen]


@dataclass(frozen=True, slots=True)
class Step:
    """A step of a plan. `node` is the name of the node that it runs."""

    id: str
    node: str
    prompt_template: str | None = None
    time_limit: float | None = None
    function: UserFunction | None = None
    """Set if `node` is an import path in a manifest."""
    action: ConnectionType = "run"
    """With `run` the node answers the input. With `context` it sees the input later; `forward` skips the node."""
    label: str | None = field(default=None, repr=False)
    inner: Plan | None = field(default=None, repr=False)
    """A subgraph of another library's graph. It is only drawn, and has no breakpoints."""


@dataclass(frozen=True, slots=True)
class Edge:
    """An edge between steps, by their ids. Several sources make a join, and several targets run in parallel."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    condition: EdgeCondition | None = None
    stop_condition: EdgeCondition | None = None
    transform: UserFunction | None = None
    map: bool = False
    route: tuple[EdgeRouter, int] | None = None
    """The edge is taken if the router chooses this index."""
    label: str | None = field(default=None, repr=False)
    conditional: bool = field(default=False, repr=False)
    """For drawing another library's graph, whose own code decides whether the edge is taken."""

    @property
    def is_conditional(self) -> bool:
        return bool(self.condition or self.stop_condition or self.route or self.conditional)


@dataclass(frozen=True, slots=True)
class Plan:
    """The steps and edges of a team, a graph or a node's connections.

    A paused run is checked against its plan's fingerprint. So never rename a field of these classes, and give a
    cosmetic field `repr=False`.
    """

    steps: tuple[Step, ...]
    edges: tuple[Edge, ...]
    max_steps: int = MAX_STEPS
    output: str | None = None
    shared_prompt: str | None = None
    on_error: OnError = "stop"
    relay: bool = False
    """Set for connections: the first step answers the client, and the others need not reach the end."""

    def is_mapped(self, step_id: str) -> bool:
        """Whether the step runs once for each item of a list."""
        return any(edge.map and step_id in edge.targets for edge in self.edges)

    def answering_step(self) -> str | None:
        """The step whose answer, unchanged, is always the plan's answer."""
        endings = {(edge.sources, edge.transform is None) for edge in self.edges if END in edge.targets}
        for step in self.steps:
            answers = step.id == self.output if self.output else endings == {((step.id,), True)}
            if answers and not self.is_mapped(step.id):
                return step.id
        return None


def sequential_edges(ids: Sequence[str]) -> tuple[Edge, ...]:
    """The edges that run these steps in order."""
    return tuple(Edge((source,), (target,)) for source, target in pairwise([START, *ids, END]))


def sketch(*edges: tuple[str, str]) -> Plan:
    """The `view` of a node that takes its own steps, from pairs of their names, "start" and "end"."""
    ids = dict.fromkeys(name for edge in edges for name in edge if name not in (START, END))
    return Plan(tuple(Step(name, name) for name in ids), tuple(Edge((source,), (target,)) for source, target in edges))


def team_plan(
    mode: TeamMode, members: Sequence[Step], shared_prompt: str | None = None, on_error: OnError = "stop"
) -> Plan:
    """A team's plan. A member that occurs twice gets a second step id."""
    ids: list[str] = []
    for member in members:
        ids.append(unique_step_id(member.id, ids))
    steps = tuple(replace(member, id=step_id) for member, step_id in zip(members, ids, strict=True))
    edges = sequential_edges(ids) if mode == "sequential" else (Edge((START,), tuple(ids)), Edge(tuple(ids), (END,)))
    return Plan(steps, edges, max_steps=len(steps), shared_prompt=shared_prompt, on_error=on_error)


def team_reply(plan: Plan, mode: TeamMode, reply: TeamRun, messages: Sequence[Reply]) -> TeamRun:
    """Add the members' messages to `reply`, and compose its content from them."""
    if mode == "parallel":
        texts = [f"Failed: {message.error.message}" if message.error else message.text for message in messages]
        content = "\n\n".join(f"## {step.id}\n\n{text}" for step, text in zip(plan.steps, texts, strict=True))
    else:
        last = next(message for message in reversed(messages) if not message.error)
        failures = describe_failures(plan, messages)
        content = "\n\n".join([last.text, *failures]) if failures else last.content
    return replace(reply, content=content, messages=tuple(messages))


def describe_failures(plan: Plan, messages: Sequence[Reply]) -> list[str]:
    pairs = zip(plan.steps, messages, strict=True)
    return [f"{step.id} failed: {message.error.message}" for step, message in pairs if message.error]


def unique_step_id(name: str, taken: Collection[str]) -> str:
    """The name, or else the first of `name_2`, `name_3`, ... that is neither taken nor reserved."""
    candidates = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(candidate for candidate in candidates if candidate not in taken and candidate not in (START, END))


Target = TypeVar("Target", bound=Hashable)


@dataclass(frozen=True, slots=True)
class Connection(Generic[Target]):
    """Passes a node's answers on to `target`, which is a node or, in a manifest, a node's name."""

    target: Target
    type: ConnectionType = "run"
    transform: UserFunction | None = None
    filter_condition: EdgeCondition | None = None
    stop_condition: EdgeCondition | None = None


def connection_plan(
    sender: Target, connections_of: Callable[[Target], Sequence[Connection[Target]]], name_of: Callable[[Target], str]
) -> tuple[Plan, dict[str, Target]]:
    """The plan that follows a sender's connections, and the target of each of its steps by id."""
    steps: dict[tuple[Target, ConnectionType], Step] = {}
    edges: list[Edge] = []

    def add_step(target: Target, action: ConnectionType) -> str:
        if (target, action) in steps:
            return steps[target, action].id
        name = name_of(target)
        step_id = unique_step_id(name if action == "run" else f"{name}_{action}", [step.id for step in steps.values()])
        steps[target, action] = Step(step_id, name, action=action, label=None if action == "run" else name)
        for connection in connections_of(target) if action != "context" else ():
            to = add_step(connection.target, connection.type)
            conditions = connection.filter_condition, connection.stop_condition
            label = None if connection.type == "run" else connection.type
            edges.append(Edge((step_id,), (to,), *conditions, connection.transform, label=label))
        return step_id

    first = add_step(sender, "run")
    plan = Plan(tuple(steps.values()), (Edge((START,), (first,)), Edge((first,), (END,)), *edges), relay=True)
    return plan, {step.id: target for (target, _), step in steps.items()}


ConditionSource = str | Callable[[Any], Any]
"""A condition in Python: a CEL expression, or a function of the output."""


def as_condition(when: ConditionSource | None) -> EdgeCondition | None:
    """Raises `InvalidRequest` for an invalid expression or function."""
    if when is None:
        return None
    if not isinstance(when, str):
        function = UserFunction.of(when)
        return EdgeCondition(
            manifest.CallableCondition.model_construct(predicate=function.name), {function.name: function}
        )
    try:
        return EdgeCondition(manifest.CelCondition(expression=when))
    except ValidationError:
        raise InvalidRequest(f"{when!r} is not a CEL expression. One looks like: output.score > 3") from None
