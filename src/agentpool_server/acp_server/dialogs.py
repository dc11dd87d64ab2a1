"""Approvals and questions, put to the editor's user. Asking raises `ConnectionError` if the editor has left."""

from __future__ import annotations

import logging
from typing import Any

from acp import RequestError, schema
from pydantic import BaseModel

from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import as_json
from agentpool_server.acp_server.editor import EditorConnection, Update
from agentpool_server.narration import numbered_options

logger = logging.getLogger(__name__)

_ALLOW = schema.PermissionOption(option_id="allow_once", kind="allow_once", name="Allow")
_ALWAYS = schema.PermissionOption(option_id="allow_always", kind="allow_always", name="Allow for this session")
_REJECT = schema.PermissionOption(option_id="reject_once", kind="reject_once", name="Reject")
_ANSWERS = {
    "allow_once": Answer(approved=True),
    "allow_always": Answer(approved=True, for_session=True),
    "reject_once": Answer(approved=False),
}
_UNUSABLE = Answer(approved=False, note="The editor gave no usable answer.")


class _Filled(BaseModel):
    choice: str | list[str] | None = None
    answer: str | None = None


class _FormResponse(BaseModel):
    action: str
    content: _Filled | None = None


async def ask_permission(
    editor: EditorConnection, name: str, asked: Interrupt, call: schema.ToolCallUpdate
) -> Answer | None:
    """The user's answer, or None if they stopped the turn instead."""
    options = [_ALLOW, _ALWAYS, _REJECT] if asked.kind == "approval" else [_ALLOW, _REJECT]
    request = schema.RequestPermissionRequest(session_id=name, tool_call=call, options=options)
    try:
        outcome = (await editor.ask("session/request_permission", request, schema.RequestPermissionResponse)).outcome
    except RequestError as error:
        logger.warning("The editor could not ask about %s: %s", call.title, error)
        return _UNUSABLE
    return _ANSWERS.get(outcome.option_id, _UNUSABLE) if isinstance(outcome, schema.AllowedOutcome) else None


def has_forms(editor: EditorConnection) -> bool:
    return editor.offers.elicitation is not None and editor.offers.elicitation.form is not None


async def ask_by_form(editor: EditorConnection, name: str, question: Interrupt) -> Answer:
    request = schema.CreateFormSessionElicitationRequest(
        session_id=name, tool_call_id=question.call_id, message=question.message, requested_schema=_form(question)
    )
    try:
        response = await editor.ask("elicitation/create", request, _FormResponse)
    except RequestError as error:
        logger.warning("The editor could not ask a question: %s", error)
        return _UNUSABLE
    filled = response.content if response.action == "accept" and response.content else _Filled()
    chosen = filled.choice if isinstance(filled.choice, list) else [filled.choice]
    if not (values := [value for value in (*chosen, filled.answer) if value and value.strip()]):
        return Answer(approved=False)
    return Answer(approved=True, value=as_json(values[0] if len(values) == 1 else values))


def in_words(question: Interrupt) -> Update:
    """The question as a part of the conversation, for the next prompt to answer."""
    lines = [f"{number}. {option}" for number, option in numbered_options(question)]
    numbers = "one or more numbers" if question.arguments.get("multiple") else "a number"
    choices = ["\n".join(lines), f"Reply with {numbers}, or in your own words."] if lines else []
    text = "\n\n".join(["", question.message, *choices, ""])
    return schema.AgentMessageChunk(content=schema.TextContentBlock(text=text))


def _form(question: Interrupt) -> schema.ElicitationSchema:
    options = [
        {"const": option["label"], "title": option["label"], "description": option["description"] or None}
        for option in question.arguments.get("options", ())
    ]
    form: dict[str, Any] = {"properties": {"answer": {"type": "string", "title": "Answer"}}, "required": ["answer"]}
    if options:
        one, several = {"type": "string", "oneOf": options}, {"type": "array", "items": {"anyOf": options}}
        choice = {"title": "Choose", **(several if question.arguments.get("multiple") else one)}
        form = {"properties": {"choice": choice, "answer": {"type": "string", "title": "Or in your own words"}}}
    return schema.ElicitationSchema.model_validate({"type": "object", **form})
