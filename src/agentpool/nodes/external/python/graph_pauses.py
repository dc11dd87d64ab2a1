"""A LangGraph graph's `interrupt()`s as our approvals, and their answers as what it resumes with."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

from agentpool.ids import new_id
from agentpool.interrupts import Answer
from agentpool.messages import ToolCall, as_json
from agentpool.nodes.external.python import actions
from agentpool.nodes.turn import Suspended, Turn


@dataclass(frozen=True, slots=True)
class Pause:
    """One interrupt. LangChain's middleware asks about a `batch` of tool calls, or about a single `call`."""

    id: str
    shape: Literal["batch", "call", "plain"]
    calls: tuple[ToolCall, ...]
    message: str | None = None


def pause_of(node: str, interrupt: Mapping[str, Any], open_calls: Iterable[ToolCall]) -> Pause:
    unclaimed = list(open_calls)

    def call(action: Mapping[str, Any]) -> ToolCall:
        for index, known in enumerate(unclaimed):
            if (known.name, known.arguments) == (action["name"], action["args"]):
                return unclaimed.pop(index)
        return ToolCall(new_id("call"), action["name"], action["args"])

    value: Any = as_json(interrupt["value"])
    fields = cast("dict[str, Any]", value) if isinstance(value, dict) else {"value": value}
    if {"action_requests", "review_configs"} <= fields.keys():
        return Pause(interrupt["id"], "batch", tuple(map(call, fields["action_requests"])))
    if fields.get("type") == "tool_approval":
        return Pause(interrupt["id"], "call", (call(fields),))
    words = next((text for key in ("value", "question", "message") if isinstance(text := fields.get(key), str)), None)
    return Pause(interrupt["id"], "plain", (ToolCall(new_id("call"), node, fields),), words)


def replies_to(turn: Turn, pauses: Iterable[Pause], rejected: set[str]) -> dict[str, Any]:
    """What each interrupt returns, by its id. The ids of refused calls are added to `rejected`.

    Raises:
        Suspended: Not all are answered yet.
    """
    asked = [(pause, [_ask(turn, pause, call) for call in pause.calls]) for pause in pauses]
    if any(None in answers for _, answers in asked):
        raise Suspended
    replies: dict[str, Any] = {}
    for pause, answers in asked:
        pairs = list(zip(pause.calls, filter(None, answers), strict=True))
        rejected.update(call.id for call, answer in pairs if not answer.approved)
        if pause.shape == "plain":
            replies[pause.id] = _plain_reply(pairs[0][1])
        else:
            decisions = [_decision(turn, call, answer) for call, answer in pairs]
            replies[pause.id] = {"decisions": decisions} if pause.shape == "batch" else decisions[0]
    return replies


def _ask(turn: Turn, pause: Pause, call: ToolCall) -> Answer | None:
    message = pause.message or f"{turn.node.name} wants to run {call.name}."
    answer = turn.ask(f"{pause.id}.{call.id}", message, kind="approval", call=call)
    if call.native is None:  # no model made this call, so the stream tells nothing of it
        if answer:
            actions.settle(turn, call, answer)
        else:
            actions.show(turn, call)
    return answer


def _plain_reply(answer: Answer) -> Any:
    given = (value for value in (answer.value, answer.arguments) if value is not None)
    return answer.approved and next(given, True)


def _decision(turn: Turn, call: ToolCall, answer: Answer) -> dict[str, Any]:
    if not answer.approved:
        return {"type": "reject", "message": answer.refusal}
    if answer.arguments in (None, call.arguments):
        return {"type": "approve"}
    for message in turn.transcript.own:  # the transcript shows what really runs
        if call in message.calls:
            parts = (replace(call, arguments=answer.arguments) if part == call else part for part in message.parts)
            turn.transcript.revise(replace(message, parts=tuple(parts)))
    return {"type": "edit", "edited_action": {"name": call.name, "args": answer.arguments}}
