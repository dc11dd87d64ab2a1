"""Plans: the steps and edges of teams, graphs and connections.

A plan names nodes and holds none, so it can be drawn and compared without a pool.
"""

from __future__ import annotations

import asyncio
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

logger = logging.getLogger(__name__)

ConnectionType = Literal["run", "context", "forward"]


@dataclass(frozen=True, slots=True)
class UserFunction:
    """A sync or async function of one value. It is loaded only when needed, so that drawing a plan imports nothing."""

    name: str
    load: Callable[[], Callable[[Any], Any]] = field(repr=False)

    @classmethod
    def of(cls, function: Callable[[Any], Any]) -> Self:
        """Raises `InvalidRequest` unless it can be called with one value."""
        name = getattr(function, "__name__", type(function).__name__)
        if not takes(function, 1):
            raise InvalidRequest(f"Expected a function that takes one value, but got {name}.")
        return cls(name, lambda: function)

    async def __call__(self, value: Any) -> Any:
        """Raises `RunError`, whatever the function raised."""
        try:
            function = self.load()
            if inspect.iscoroutinefunction(function):
                return await function(value)
            result = await asyncio.to_thread(self._in_thread, function, value)
            return await result if inspect.isawaitable(result) else result
        except AgentPoolError as error:
            raise error if isinstance(error, RunError) else RunError(str(error)) from None
        except (Exception, SystemExit) as error:
            logger.debug("%s raised", self.name, exc_info=error)
            raise RunError(f"{self.name} raised {type(error).__name__}: {error}") from error

    def _in_thread(self, function: Callable[[Any], Any], value: Any) -> Any:
        try:
            return function(value)
        except StopIteration as error:  # a future cannot carry it, and would never finish
            raise RunError(f"{self.name} raised StopIteration.") from error


def takes(function: Any, count: int) -> bool:
    """Whether it can be called with so many values."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # some built-in functions have no signature to read
        return count == 1
    return True


MAX_STEPS = 100

TeamMode = Literal["sequential", "parallel"]
OnError = Literal["stop", "continue"]


@dataclass(frozen=True, slots=True)
class EdgeCondition:
    """A condition, with the functions that it names."""

    condition: Condition
    functions: Mapping[str, UserFunction] = field(default_factory=dict[str, UserFunction])


@dataclass(frozen=True, slots=True, eq=False)
class EdgeRouter:
    """A function that chooses among `ways`. It is asked once for all of their edges."""

    function: UserFunction
    ways: tuple[Any, ...]

    async def choose(self, output: Any) -> list[int]:
        """The places of the chosen ways. Raises `RunError`."""
        choice = await self.function(output)
        chosen = cast("list[Any]", choice) if isinstance(choice, list) else [choice]
        if unknown := [way for way in chosen if way not in self.ways]:
            ways = ", ".join(map(repr, self.ways))
            raise RunError(f"{self.function.name} chose {unknown[0]!r}, which is none of {ways}.", "misconfigured")
        return [self.ways.index(way) for way in chosen]


@dataclass(frozen=True, slots=True)
class Step:
    id: str
    node: str
    prompt_template: str | None = None
    time_limit: float | None = None
    function: UserFunction | None = None
    """Set if `node` is an import path in a manifest."""
    action: ConnectionType = "run"
    """Whether the node answers the step's input, is only told of it, or hands it on unseen."""
    label: str | None = field(default=None, repr=False)
    inner: Plan | None = field(default=None, repr=False)
    """For showing a subgraph of another library's, which has no breakpoints."""


@dataclass(frozen=True, slots=True)
class Edge:
    sources: tuple[str, ...]
    targets: tuple[str, ...]
    condition: EdgeCondition | None = None
    stop_condition: EdgeCondition | None = None
    transform: UserFunction | None = None
    map: bool = False
    route: tuple[EdgeRouter, int] | None = None
    """It is taken if the router chooses the way at this place."""
    label: str | None = field(default=None, repr=False)
    conditional: bool = field(default=False, repr=False)
    """For drawing another library's graph, whose own code decides whether the edge is taken."""

    @property
    def is_conditional(self) -> bool:
        return bool(self.condition or self.stop_condition or self.route or self.conditional)


@dataclass(frozen=True, slots=True)
class Plan:
    """A paused run is checked against its `fingerprint`, so a field that is cosmetic has `repr=False`."""

    steps: tuple[Step, ...]
    edges: tuple[Edge, ...]
    max_steps: int = MAX_STEPS
    output: str | None = None
    shared_prompt: str | None = None
    on_error: OnError = "stop"
    relay: bool = False
    """The first step answers the client itself. The others follow from its answer, and may stop anywhere."""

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


def chain(ids: Sequence[str]) -> tuple[Edge, ...]:
    return tuple(Edge((source,), (target,)) for source, target in pairwise([START, *ids, END]))


def sketch(*edges: tuple[str, str]) -> Plan:
    """The `view` of a node that takes its own steps, from pairs of their names, "start" and "end"."""
    ids = dict.fromkeys(name for edge in edges for name in edge if name not in (START, END))
    return Plan(tuple(Step(name, name) for name in ids), tuple(Edge((source,), (target,)) for source, target in edges))


def team_plan(
    mode: TeamMode, members: Sequence[Step], shared_prompt: str | None = None, on_error: OnError = "stop"
) -> Plan:
    ids: list[str] = []
    for member in members:
        ids.append(free_id(member.id, ids))
    steps = tuple(replace(member, id=step_id) for member, step_id in zip(members, ids, strict=True))
    edges = chain(ids) if mode == "sequential" else (Edge((START,), tuple(ids)), Edge(tuple(ids), (END,)))
    return Plan(steps, edges, max_steps=len(steps), shared_prompt=shared_prompt, on_error=on_error)


def team_reply(plan: Plan, mode: TeamMode, reply: TeamRun, messages: Sequence[Reply]) -> TeamRun:
    """`reply` with the members' messages, and the content that they add up to."""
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


def free_id(name: str, taken: Collection[str]) -> str:
    """The name, or else the first of `name_2`, `name_3`, ... that is neither taken nor reserved."""
    candidates = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(found for found in candidates if found not in taken and found not in (START, END))


Target = TypeVar("Target", bound=Hashable)


@dataclass(frozen=True, slots=True)
class Connection(Generic[Target]):
    """`target` is a node, or in a manifest its name."""

    target: Target
    type: ConnectionType = "run"
    transform: UserFunction | None = None
    filter_condition: EdgeCondition | None = None
    stop_condition: EdgeCondition | None = None


def connection_plan(
    sender: Target, connections_of: Callable[[Target], Sequence[Connection[Target]]], name_of: Callable[[Target], str]
) -> tuple[Plan, dict[str, Target]]:
    """The plan, and whom each of its steps stands for."""
    steps: dict[tuple[Target, ConnectionType], Step] = {}
    edges: list[Edge] = []

    def reach(target: Target, action: ConnectionType) -> str:
        if (target, action) in steps:
            return steps[target, action].id
        name = name_of(target)
        step_id = free_id(name if action == "run" else f"{name}_{action}", [step.id for step in steps.values()])
        steps[target, action] = Step(step_id, name, action=action, label=None if action == "run" else name)
        for link in connections_of(target) if action != "context" else ():
            to, label = reach(link.target, link.type), None if link.type == "run" else link.type
            edges.append(
                Edge((step_id,), (to,), link.filter_condition, link.stop_condition, link.transform, label=label)
            )
        return step_id

    first = reach(sender, "run")
    plan = Plan(tuple(steps.values()), (Edge((START,), (first,)), Edge((first,), (END,)), *edges), relay=True)
    return plan, {step.id: target for (target, _), step in steps.items()}


ConditionSource = str | Callable[[Any], Any]
"""A condition in Python: a CEL expression, or a function of the output."""


def as_condition(when: ConditionSource | None) -> EdgeCondition | None:
    """Raises `InvalidRequest`."""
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
