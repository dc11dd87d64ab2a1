"""A graph whose steps share one state: each is given all of it, and answers with what it changes."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar, cast

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from agentpool.errors import InvalidRequest, RunError
from agentpool.messages import ChatMessage, Reply, as_json
from agentpool.nodes.contract import mistakes
from agentpool.nodes.graphs.functions import UserFunction, takes
from agentpool.nodes.graphs.plan import Plan
from agentpool.nodes.graphs.step_context import StepContext
from agentpool.nodes.graphs.walk import PlanRun, Sources, StepJob
from agentpool.nodes.homes import AgentFolder
from agentpool.nodes.node import AnyNode, MessageNode
from agentpool.nodes.turn import Suspended, Turn

State = TypeVar("State")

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
