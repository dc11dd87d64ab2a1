"""The other side of a connection: what it offers, what can be said to it, and what can be asked of it.

Approvals and questions, put to the editor's user. Asking raises `ConnectionError` if the editor has left.

Our errors in ACP's codes.
"""

from __future__ import annotations

import logging
from collections.abc import Generator, Iterable
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from acp import RequestError, schema
from acp.connection import Connection
from pydantic import BaseModel, ValidationError

from agentpool.errors import AgentPoolError, Forbidden, InvalidRequest, NotFound, TooManyRequests
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import as_json
from agentpool_server.shared.jsonrpc import INTERNAL_ERROR, INVALID_PARAMS
from agentpool_server.shared.text_approvals import numbered_options
from agentpool_server.shared.web import UNEXPECTED

logger = logging.getLogger(__name__)

Response = TypeVar("Response", bound=BaseModel)

Update = (
    schema.UserMessageChunk
    | schema.AgentMessageChunk
    | schema.AgentThoughtChunk
    | schema.ToolCallStart
    | schema.ToolCallProgress
    | schema.AgentPlanUpdate
    | schema.AvailableCommandsUpdate
    | schema.CurrentModeUpdate
    | schema.ConfigOptionUpdate
    | schema.SessionInfoUpdate
    | schema.UsageUpdate
    | schema.SessionUpdateSubagentUpdate
    | dict[str, Any]  # as on the wire
)


class EditorConnection:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.offers = schema.ClientCapabilities()

    async def show(self, session_name: str, updates: Iterable[Update]) -> None:
        for update in updates:
            params = {"sessionId": session_name, "update": update if isinstance(update, dict) else _on_the_wire(update)}
            with suppress(ConnectionError):  # it has left, and the session is about to be closed
                await self.connection.send_notification("session/update", params)

    async def ask(self, method: str, request: BaseModel, response: type[Response]) -> Response:
        """Cancelling this withdraws the request.

        Raises:
            ConnectionError: The editor has left.
            RequestError: It answered with an error, or with nonsense.
        """
        answer = await self.connection.send_request(method, _on_the_wire(request))
        try:
            return response.model_validate(answer or {})
        except ValidationError:
            raise RequestError(INTERNAL_ERROR, f"The answer to {method} makes no sense") from None


def _on_the_wire(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True, exclude_unset=True)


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


NOT_FOUND = -32002


@contextmanager
def translated(method: str) -> Generator[None]:
    """Let only `RequestError` out: the SDK would send the text of any other to the editor."""
    try:
        yield
    except RequestError:
        raise
    except NotFound as error:
        raise RequestError(NOT_FOUND, str(error)) from None
    except (InvalidRequest, Forbidden) as error:
        raise RequestError(INVALID_PARAMS, str(error)) from None
    except TooManyRequests as error:
        raise RequestError(INTERNAL_ERROR, str(error), {"code": error.code, "retryAfter": error.retry_after}) from None
    except AgentPoolError as error:
        raise RequestError(INTERNAL_ERROR, str(error)) from None
    except Exception:
        logger.exception("%s failed unexpectedly", method)
        raise RequestError(INTERNAL_ERROR, UNEXPECTED) from None
