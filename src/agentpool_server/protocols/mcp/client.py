"""Messages to an MCP client during a tool call: progress notifications, and forms for approvals and questions."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import anyio
from mcp import MCPError
from mcp.server import ServerRequestContext
from mcp_types import ElicitRequestFormParams, ElicitResult, InputResponse
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from agentpool.events import Event, MessageRetracted, TextDelta, ToolCallStarted
from agentpool.interrupts import Answer, Interrupt
from agentpool.records import Cursor, Run
from agentpool.requests import Caller
from agentpool_server.shared.text_approvals import PlainTextNarrator, describe_interrupt, option_labels, read_reply

logger = logging.getLogger(__name__)


RequestContext = ServerRequestContext[Any, Any]

MIN_PROGRESS_INTERVAL = 0.25
"""Minimum seconds between progress notifications."""
MAX_PROGRESS_INTERVAL = 2
"""Maximum seconds between progress notifications. Clients can reset their timeout on each."""


_DECISIONS = ["approve", "approve_for_session", "reject"]
_DECISION_SCHEMA = {
    "type": "object",
    "properties": {
        "decision": {
            "type": "string",
            "title": "Decision",
            "description": "approve_for_session also allows this tool for the rest of the session.",
            "enum": _DECISIONS,
        },
        "reason": {"type": "string", "title": "Reason", "description": "If you reject, the agent is told this."},
    },
    "required": ["decision"],
}


@dataclass(frozen=True, slots=True)
class McpClient:
    """The client behind one request, with its caller and capabilities."""

    context: RequestContext
    caller: Caller
    rest_url: str | None = None
    """The REST API's URL as this client sees it, if that API is served."""
    disconnected: anyio.Event = field(default_factory=anyio.Event)
    """Set by transports on which the SDK does not cancel the handler when the connection closes."""

    @property
    def can_elicit(self) -> bool:
        capabilities = self.context.session.client_capabilities
        modes = capabilities and capabilities.elicitation
        return modes is not None and (modes.form is not None or modes.url is None)  # no mode at all means forms

    @property
    def asks_via_result(self) -> bool:
        """In the 2026 versions a server sends no requests. It returns forms, and is called again with the answers."""
        return self.context.protocol_version in MODERN_PROTOCOL_VERSIONS

    async def ask(self, interrupt: Interrupt) -> Answer | None:
        """Show a form, and return the user's answer, or None if they gave none."""
        form = elicitation_form(interrupt)
        try:
            reply = await self.context.session.elicit_form(form.message, form.requested_schema, self.context.request_id)
        except (MCPError, ValidationError) as error:
            logger.warning("An MCP client could not ask about %s: %s", interrupt.id, error)
            return None
        return read_form(reply, interrupt)

    async def report_progress(self, count: int, message: str | None) -> None:
        await self.context.session.report_progress(count, None, message)


class ProgressReporter:
    """Sends a run's text as progress, since a tool's result cannot be streamed.

    Each notification carries the text since the previous one, or no message if the run has been quiet.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._narrator = PlainTextNarrator(run.session_id)
        self._unsent: list[str] = []
        self._source: str | None = None

    def on_event(self, event: Event, cursor: Cursor) -> None:
        if narration := self._narrator.narrate(event):
            self._add("members", narration.lstrip("\n") if self._source != "members" else narration)
        elif event.session_id == self._run.session_id:
            match event:
                case TextDelta():
                    self._add(event.message_id, event.text)
                case ToolCallStarted():
                    self._add(event.call_id, f"[{self._run.node}] calls {event.name}")
                case MessageRetracted():
                    self._add("retraction", f"[{self._run.node}] starts over")
                case _:
                    pass

    async def report_to(self, client: McpClient) -> NoReturn:
        count, last = 0, anyio.current_time()
        while True:
            await anyio.sleep(MIN_PROGRESS_INTERVAL)
            if self._unsent or anyio.current_time() - last >= MAX_PROGRESS_INTERVAL:
                message, self._unsent = "".join(self._unsent), []
                count, last = count + 1, anyio.current_time()
                await client.report_progress(count, message or None)

    def _add(self, source: str, text: str) -> None:
        self._unsent.append(text if self._source in (None, source) else f"\n\n{text}")
        self._source = source


def elicitation_form(interrupt: Interrupt) -> ElicitRequestFormParams:
    schema = _question_schema(interrupt) if interrupt.kind == "question" else _DECISION_SCHEMA
    return ElicitRequestFormParams(mode="form", message=describe_interrupt(interrupt), requested_schema=schema)


def read_form(reply: InputResponse, interrupt: Interrupt) -> Answer | None:
    """Return the answer in a form's response, or None if the form was cancelled or has no answer."""
    if not isinstance(reply, ElicitResult) or reply.action == "cancel":
        return None
    content = reply.content or {}
    if interrupt.kind == "question":
        return Answer(approved=False) if reply.action == "decline" else _read_question_form(content, interrupt)
    decision = "reject" if reply.action == "decline" else content.get("decision")
    if decision not in _DECISIONS:
        return None
    note = _field_text(content, "reason") or None
    return Answer(approved=decision != "reject", for_session=decision == "approve_for_session", note=note)


def _question_schema(question: Interrupt) -> dict[str, Any]:
    """A multiple choice is answered by option numbers, since older clients cannot display checkboxes."""
    answer = {"type": "string", "title": "Answer"}
    labels = option_labels(question)
    if labels and not question.arguments.get("multiple"):
        choice = {"type": "string", "title": "Choice", "enum": labels}
        return {"type": "object", "properties": {"choice": choice, "answer": {**answer, "title": "Or in your words"}}}
    hint = {"description": "The numbers of your choices, or your own words."} if labels else {}
    return {"type": "object", "properties": {"answer": {**answer, **hint}}, "required": ["answer"]}


def _read_question_form(content: Mapping[str, object], question: Interrupt) -> Answer | None:
    choice, words = _field_text(content, "choice"), _field_text(content, "answer")
    if choice:
        return Answer(approved=True, value=[choice, words] if words else choice)
    return read_reply(question, words) if words else None


def _field_text(content: Mapping[str, object], field: str) -> str:
    return "" if (value := content.get(field)) is None else str(value).strip()
