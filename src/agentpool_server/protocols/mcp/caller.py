"""The client behind one request, and what it can do.

An approval or a question, as a form for the client's user.

A result is not streamed, so what a run says on its way goes out as progress.
"""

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
from agentpool_server.shared.text_approvals import PlainTextNarrator, describe, labels_of, read_reply

logger = logging.getLogger(__name__)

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


def form_for(asked: Interrupt) -> ElicitRequestFormParams:
    schema = _reply_schema(asked) if asked.kind == "question" else _DECISION_SCHEMA
    return ElicitRequestFormParams(mode="form", message=describe(asked), requested_schema=schema)


def answer_in(reply: InputResponse, asked: Interrupt) -> Answer | None:
    """None if the form was cancelled, or came back without an answer."""
    if not isinstance(reply, ElicitResult) or reply.action == "cancel":
        return None
    content = reply.content or {}
    if asked.kind == "question":
        return Answer(approved=False) if reply.action == "decline" else _reply_in(content, asked)
    decision = "reject" if reply.action == "decline" else content.get("decision")
    if decision not in _DECISIONS:
        return None
    note = _text(content, "reason") or None
    return Answer(approved=decision != "reject", for_session=decision == "approve_for_session", note=note)


def _reply_schema(question: Interrupt) -> dict[str, Any]:
    """Several options are chosen by their numbers, since older clients cannot show a list to tick."""
    answer = {"type": "string", "title": "Answer"}
    labels = labels_of(question)
    if labels and not question.arguments.get("multiple"):
        choice = {"type": "string", "title": "Choice", "enum": labels}
        return {"type": "object", "properties": {"choice": choice, "answer": {**answer, "title": "Or in your words"}}}
    hint = {"description": "The numbers of your choices, or your own words."} if labels else {}
    return {"type": "object", "properties": {"answer": {**answer, **hint}}, "required": ["answer"]}


def _reply_in(content: Mapping[str, object], question: Interrupt) -> Answer | None:
    choice, words = _text(content, "choice"), _text(content, "answer")
    if choice:
        return Answer(approved=True, value=[choice, words] if words else choice)
    return read_reply(question, words) if words else None


def _text(content: Mapping[str, object], field: str) -> str:
    return "" if (value := content.get(field)) is None else str(value).strip()


Context = ServerRequestContext[Any, Any]


@dataclass(frozen=True, slots=True)
class McpCaller:
    context: Context
    caller: Caller
    rest_url: str | None = None
    """Where this client finds the REST API, if that is served."""
    left: anyio.Event = field(default_factory=anyio.Event)
    """Set by a transport that can lose a request's connection without the SDK cancelling its handler."""

    @property
    def can_elicit(self) -> bool:
        capabilities = self.context.session.client_capabilities
        modes = capabilities and capabilities.elicitation
        return modes is not None and (modes.form is not None or modes.url is None)  # naming no mode means forms

    @property
    def asks_by_result(self) -> bool:
        """Since 2026 a server sends no requests: it returns its questions, and is called again with the answers."""
        return self.context.protocol_version in MODERN_PROTOCOL_VERSIONS

    async def ask(self, asked: Interrupt) -> Answer | None:
        """The user's answer, or None if they gave none."""
        form = form_for(asked)
        try:
            reply = await self.context.session.elicit_form(form.message, form.requested_schema, self.context.request_id)
        except (MCPError, ValidationError) as error:
            logger.warning("An MCP client could not ask about %s: %s", asked.id, error)
            return None
        return answer_in(reply, asked)

    async def report(self, count: int, message: str | None) -> None:
        await self.context.session.report_progress(count, None, message)


INTERVAL = 0.25
"""The least time between two notifications, in seconds."""
HEARTBEAT = 2
"""The most. Clients can restart their timeout at each one."""


class ProgressReporter:
    """Each notification's message is the text since the one before. On a quiet run it has none."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._narrator = PlainTextNarrator(run.session_id)
        self._unsent: list[str] = []
        self._speaker: str | None = None

    def note(self, event: Event, cursor: Cursor) -> None:
        if told := self._narrator.tell(event):
            self._add("members", told.lstrip("\n") if self._speaker != "members" else told)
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

    async def report_to(self, peer: McpCaller) -> NoReturn:
        count, last = 0, anyio.current_time()
        while True:
            await anyio.sleep(INTERVAL)
            if self._unsent or anyio.current_time() - last >= HEARTBEAT:
                message, self._unsent = "".join(self._unsent), []
                count, last = count + 1, anyio.current_time()
                await peer.report(count, message or None)

    def _add(self, speaker: str, text: str) -> None:
        self._unsent.append(text if self._speaker in (None, speaker) else f"\n\n{text}")
        self._speaker = speaker
