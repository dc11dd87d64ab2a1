"""The plain description of a graph. It names nodes and holds none, so it can be drawn and compared without a pool."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, pairwise
from typing import Any, Literal, cast

from agentpool.errors import RunError
from agentpool.manifest import END, START, Condition
from agentpool.nodes.graphs.functions import UserFunction
from agentpool.nodes.node import ConnectionType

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


def free_id(name: str, taken: Collection[str]) -> str:
    """The name, or else the first of `name_2`, `name_3`, ... that is neither taken nor reserved."""
    candidates = (name if number == 1 else f"{name}_{number}" for number in count(1))
    return next(found for found in candidates if found not in taken and found not in (START, END))
