"""A remote run's interrupts as our questions, and their answers in the form that each interrupt asks for."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

from ag_ui import core as ag

from agentpool.interrupts import Answer
from agentpool.messages import ToolCall, as_json, as_text, parsed
from agentpool.nodes.external.remote.questions import RemoteQuestion, is_edit


def question_of(interrupt: ag.Interrupt, call: ToolCall | None, agent: str) -> RemoteQuestion:
    """`call` is the open one that the interrupt names."""
    schema: dict[str, Any] = as_json(interrupt.response_schema or {})
    fields = _fields(schema)
    yes_or_no = schema.get("type") == "boolean" or "approved" in fields
    if yes_or_no or interrupt.reason == "tool_call" or (interrupt.reason == "confirmation" and not schema):
        message = interrupt.message or f"{agent} wants to {f'run {call.name}' if call else 'go on'}."
        question = RemoteQuestion.approval(interrupt.id, message, None, None)
        return replace(question, call=call or question.call, made_up=call is None, schema=schema)
    message = interrupt.message or f"{agent} needs more input."
    if len(fields) > 1:
        message += f" Answer with a JSON object of {', '.join(fields)}."
    labels = _as_dict(next(iter(fields.values())) if len(fields) == 1 else schema).get("enum")
    choice = {"options": [{"label": as_text(label)} for label in labels]} if labels else None
    question = RemoteQuestion.question(interrupt.id, message, choice or (interrupt.metadata or {}).get("arguments"))
    if call:
        question = replace(question, call=replace(call, arguments=question.call.arguments), made_up=False)
    return replace(question, schema=schema)


def sendable(question: RemoteQuestion, answer: Answer) -> Answer:
    """An agent that takes no edits would run the call as it stands, which no one has approved."""
    if is_edit(question, answer) and "editedArgs" not in _fields(question.schema or {}):
        return Answer(approved=False, note=f"The user wants these arguments instead: {as_text(answer.arguments)}")
    return answer


def resume_entry(question: RemoteQuestion, answer: Answer) -> ag.ResumeEntry:
    schema, interrupt_id = question.schema or {}, question.id or ""
    payload: Any
    if question.kind == "question":
        if not answer.approved:
            return ag.ResumeEntry(interrupt_id=interrupt_id, status="cancelled")
        if len(fields := _fields(schema)) == 1:
            payload = {name: _typed(answer.value, _as_dict(field)) for name, field in fields.items()}
        else:
            payload = _typed(answer.value, schema)
    elif schema.get("type") == "boolean":
        payload = answer.approved
    else:
        edited = answer.arguments if is_edit(question, answer) else None
        given = {
            "approved": answer.approved,
            "editedArgs": edited,
            "reason": None if answer.approved else answer.refusal,
        }
        payload = {name: value for name, value in given.items() if value is not None}
    return ag.ResumeEntry(interrupt_id=interrupt_id, status="resolved", payload=payload)


def _typed(value: Any, schema: dict[str, Any]) -> Any:
    """People answer in text. What is not JSON is sent as it is, for the agent to judge."""
    return value if schema.get("type", "string") == "string" else as_json(parsed(value))


def _fields(schema: dict[str, Any]) -> dict[str, Any]:
    return _as_dict(schema.get("properties"))


def _as_dict(value: object) -> dict[str, Any]:
    return cast(dict[str, Any], value) if isinstance(value, dict) else {}
