"""A LangGraph graph's `interrupt()`s as our approvals, and their answers as what it resumes with."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

from agentpool.errors import RunError
from agentpool.ids import new_id
from agentpool.interrupts import Answer
from agentpool.messages import ToolCall, as_json
from agentpool.nodes.external.calls import edit_call
from agentpool.nodes.external.python import actions
from agentpool.nodes.external.python.graph_rounds import LangGraphAction
from agentpool.nodes.turn import Suspended, Turn


@dataclass(frozen=True, slots=True)
class LangGraphInterrupt:
    """One interrupt. LangChain's middleware asks about a `batch` of tool calls, or about a single `call`."""

    id: str
    shape: Literal["batch", "call", "plain"]
    calls: tuple[ToolCall, ...]
    message: str | None = None


def pause_of(node: str, interrupt: Mapping[str, Any], open_calls: Iterable[ToolCall]) -> LangGraphInterrupt:
    unclaimed = list(open_calls)

    def call(action: Mapping[str, Any]) -> ToolCall:
        for index, known in enumerate(unclaimed):
            if (known.name, known.arguments) == (action["name"], action["args"]):
                return unclaimed.pop(index)
        return ToolCall(new_id("call"), action["name"], action["args"])

    value: Any = as_json(interrupt["value"])
    fields = cast("dict[str, Any]", value) if isinstance(value, dict) else {"value": value}
    if {"action_requests", "review_configs"} <= fields.keys():
        return LangGraphInterrupt(interrupt["id"], "batch", tuple(map(call, fields["action_requests"])))
    if fields.get("type") == "tool_approval":
        return LangGraphInterrupt(interrupt["id"], "call", (call(fields),))
    words = next((text for key in ("value", "question", "message") if isinstance(text := fields.get(key), str)), None)
    return LangGraphInterrupt(interrupt["id"], "plain", (ToolCall(new_id("call"), node, fields),), words)


def replies_to(turn: Turn, pauses: Iterable[LangGraphInterrupt], rejected: set[str]) -> dict[str, Any]:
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


def allowed_in(turn: Turn, pauses: Iterable[LangGraphInterrupt]) -> list[LangGraphAction]:
    """What has been approved of these, as it is to run."""
    answers = ((call, _answer(turn, pause, call)) for pause in pauses for call in pause.calls)
    return [
        LangGraphAction(name=call.name, arguments=call.arguments if answer.arguments is None else answer.arguments)
        for call, answer in answers
        if answer and answer.approved
    ]


def asked_again(allowed: Iterable[LangGraphAction]) -> tuple[LangGraphInterrupt, ...]:
    """A node that acts on an approval may come after the node that asked for it, so a re-run cannot rely on that."""
    return tuple(
        LangGraphInterrupt(
            "again",
            "plain",
            (ToolCall(new_id("call"), action["name"], action["arguments"]),),
            f"This re-run rests on an earlier approval of {action['name']}, and may act on it again.",
        )
        for action in allowed
    )


def allow_again(turn: Turn, pauses: Sequence[LangGraphInterrupt]) -> None:
    """Raises `Suspended` until all are answered, and `RunError` unless they were approved as they stand."""
    asked = [(call, _answer(turn, pause, call)) for pause in pauses for call in pause.calls]
    for call, answer in asked:
        if answer and not (answer.approved and answer.arguments in (None, call.arguments)):
            advice = "To decide anew, run it again from the step that asks."
            raise RunError(f"{call.name} was not approved again as it was. {advice}", "cancelled")
    if unanswered := [call for call, answer in asked if answer is None]:
        for call in unanswered:
            if not actions.is_shown(turn, call):
                actions.show(turn, call)
        raise Suspended
    for call, answer in asked:
        actions.settle(turn, call, cast(Answer, answer))


def _answer(turn: Turn, pause: LangGraphInterrupt, call: ToolCall) -> Answer | None:
    message = pause.message or f"{turn.node.name} wants to run {call.name}."
    return turn.ask(f"{pause.id}.{call.id}", message, kind="approval", call=call)


def _ask(turn: Turn, pause: LangGraphInterrupt, call: ToolCall) -> Answer | None:
    answer = _answer(turn, pause, call)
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
    edit_call(turn.transcript, call.id, answer.arguments or {})
    return {"type": "edit", "edited_action": {"name": call.name, "args": answer.arguments}}
