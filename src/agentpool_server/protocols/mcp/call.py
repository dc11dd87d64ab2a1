"""One `tools/call` of a node, with its progress, its forms and its result.

A call starts or rejoins a run, and follows it until it ends or waits. Any result without an answer has `isError` set.
"""

from __future__ import annotations

import logging
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import anyio
from mcp import MCPError
from mcp.server import ServerRequestContext
from mcp_types import (
    INVALID_PARAMS,
    CallToolRequestParams,
    CallToolResult,
    ElicitRequest,
    ElicitRequestFormParams,
    ElicitResult,
    InputRequiredResult,
    InputResponse,
    TextContent,
)
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from agentpool.errors import AgentPoolError, InvalidRequest, NotFound, TooManyRequests, Unavailable, first_error
from agentpool.events import Event, InterruptClosed, MessageRetracted, TextDelta, ToolCallStarted
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import Message, as_json
from agentpool.records import Cursor, Run
from agentpool.requests import Caller, RunRequest
from agentpool.service import PoolService
from agentpool_server.protocols.mcp.primitives import McpToolArguments, file_block
from agentpool_server.shared.consumers import RunFollower
from agentpool_server.shared.files import MAX_INLINE_SIZE
from agentpool_server.shared.text_approvals import (
    GO_ON,
    PlainTextNarrator,
    describe_interrupt,
    option_labels,
    read_reply,
    reply_with,
    split_by_answerer,
    who_is_asked,
)
from agentpool_server.shared.web import validated

logger = logging.getLogger(__name__)


RequestContext = ServerRequestContext[Any, Any]
ToolOutcome = CallToolResult | InputRequiredResult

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
_STOP_WARNINGS = {
    "max_tokens": "The answer was cut off at the token limit. ",
    "refusal": "The model refused to answer. ",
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
    base_url: str | None = None
    """The daemon's URL as this client sees it. None on stdio."""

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
            speaker = self._narrator.speaker or self._run.node
            match event:
                case TextDelta():
                    self._add(event.message_id, event.text)
                case ToolCallStarted():
                    self._add(event.call_id, f"[{speaker}] calls {event.name}")
                case MessageRetracted():
                    self._add("retraction", f"[{speaker}] starts over")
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


class McpToolCall:
    def __init__(self, service: PoolService, client: McpClient, params: CallToolRequestParams) -> None:
        self._service = service
        self._runner = service.runs
        self._client = client
        self._params = params
        self._owns = False
        self._dismissed: set[str] = set()
        """Interrupts whose form the user cancelled. Asking again at once would trap the user in the form."""
        self._late_ids: list[str] = []
        """Interrupts that had already received a different answer when this user's answer arrived."""

    async def serve(self) -> ToolOutcome:
        """Raises `MCPError` for a `requestState` that does not belong to this call."""
        outcome: ToolOutcome = _error_result(Unavailable("The client has left."))
        try:
            run = await self._find_run()
            progress = ProgressReporter(run)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(progress.report_to, self._client)
                tasks.start_soon(self._cancel_on_disconnect, tasks.cancel_scope)
                outcome = await self._follow(run, progress)
                tasks.cancel_scope.cancel()
        except* AgentPoolError as errors:
            outcome = _error_result(first_error(errors))
        except* MCPError as errors:
            raise first_error(errors) from None
        if self._late_ids and isinstance(outcome, CallToolResult):
            late = f"The user's answer to {', '.join(self._late_ids)} did not count: it was no longer open."
            outcome.content.append(TextContent(text=late))
        return outcome

    async def _cancel_on_disconnect(self, scope: anyio.CancelScope) -> None:
        await self._client.disconnected.wait()
        scope.cancel()

    async def _find_run(self) -> Run:
        arguments = validated(McpToolArguments, self._params.arguments or {})
        if self._params.request_state is not None or self._params.input_responses:
            return await self._apply_responses(arguments.session_id)
        if arguments.prompt and arguments.prompt.strip():
            self._owns = True
            request = RunRequest(
                node=self._params.name,
                messages=(Message.user(arguments.prompt),),
                caller=self._client.caller,
                session=arguments.session_id or None,
                catches_up=True,
                origin="mcp",
            )
            return await self._runner.submit(request)
        if arguments.session_id:
            return await self._rejoin(arguments.session_id)
        raise InvalidRequest("Give a prompt, or the session_id of a session whose run you want to pick up.")

    async def _rejoin(self, name: str) -> Run:
        caller = self._client.caller
        session = await self._service.sessions.get(caller, name)
        if not (run := await self._runner.current(caller, session.id)):
            raise NotFound(f"The session {name!r} has no run to pick up. Give a prompt.")
        if run.node != self._params.name:  # its output would not match this tool's schema
            raise InvalidRequest(f"That session's run belongs to {run.node}. Call that tool with this session_id.")
        return run

    async def _apply_responses(self, session: str | None) -> Run:
        """Answer the returned forms. The state is just the run's id: it needs no signature, as access is checked."""
        caller, replies = self._client.caller, self._params.input_responses or {}
        mismatch = MCPError(INVALID_PARAMS, "The requestState or inputResponses do not belong to this call.")
        try:
            run = await self._runner.get(caller, self._params.request_state or "")
            session_id = (await self._service.sessions.get(caller, session)).id if session else run.session_id
        except NotFound:
            raise mismatch from None
        known = {interrupt.id: interrupt for interrupt in await self._runner.interrupts_of(caller, run.id)}
        if (run.node, run.session_id) != (self._params.name, session_id) or not replies.keys() <= known.keys():
            raise mismatch
        await self._answer({key: read_form(reply, known[key]) for key, reply in replies.items()})
        return await self._runner.get(caller, run.id)

    async def _follow(self, run: Run, progress: ProgressReporter) -> ToolOutcome:
        while not run.ending:
            is_expiring = not all(interrupt.is_open for interrupt in run.interrupts)
            if run.status != "waiting" or is_expiring:
                await RunFollower(self._runner, run, progress.on_event, after=run.cursor, owns=self._owns).follow()
            elif not (own := self._askable(run)):
                return _waiting_result(run, self._service, self._client)
            elif self._client.asks_via_result:
                requests = {i.id: ElicitRequest(params=elicitation_form(i)) for i in own}
                return InputRequiredResult(input_requests={**requests}, request_state=run.id)
            else:
                await self._ask_all(run, own)
            run = await self._runner.get(self._client.caller, run.id)
        result = _final_result(run)
        if run.reply:
            reply = await self._service.files.with_data(run.reply, MAX_INLINE_SIZE)
            result.content += (file_block(file, self._client.base_url) for file in reply.files)
        return result

    def _askable(self, run: Run) -> list[Interrupt]:
        """The caller's interrupts, if a form can be shown for every one of them."""
        own, _ = split_by_answerer(run.interrupts, self._client.caller)
        return own if self._client.can_elicit and self._dismissed.isdisjoint(i.id for i in own) else []

    async def _ask_all(self, run: Run, interrupts: list[Interrupt]) -> None:
        """Show a form per interrupt until each is answered or dismissed. A form answered elsewhere is withdrawn."""
        forms = {interrupt.id: anyio.CancelScope() for interrupt in interrupts}

        async def ask(interrupt: Interrupt) -> None:
            with forms[interrupt.id]:
                await self._answer({interrupt.id: await self._client.ask(interrupt)})

        def withdraw(event: Event, cursor: Cursor) -> None:
            if isinstance(event, InterruptClosed) and event.interrupt.id in forms:
                forms[event.interrupt.id].cancel()

        follower = RunFollower(self._runner, run, withdraw, after=run.cursor, through_waits=True, owns=False)
        async with anyio.create_task_group() as watching:
            watching.start_soon(follower.follow)
            async with anyio.create_task_group() as asking:
                for interrupt in interrupts:
                    asking.start_soon(ask, interrupt)
            watching.cancel_scope.cancel()

    async def _answer(self, answers: dict[str, Answer | None]) -> None:
        """Store the answers together, so that approving a tool for the session cannot override a rejection."""
        given = {key: answer for key, answer in answers.items() if answer is not None}
        self._dismissed |= answers.keys() - given.keys()
        if given:
            segment = await self._runner.answer_open(self._client.caller, given)
            self._late_ids += [closed.id for closed in segment.late if closed.answer != given[closed.id]]


def elicitation_form(interrupt: Interrupt) -> ElicitRequestFormParams:
    schema = _question_schema(interrupt) if interrupt.takes_reply else _DECISION_SCHEMA
    return ElicitRequestFormParams(mode="form", message=describe_interrupt(interrupt), requested_schema=schema)


def read_form(reply: InputResponse, interrupt: Interrupt) -> Answer | None:
    """Return the answer in a form's response, or None if the form was cancelled or has no answer."""
    if not isinstance(reply, ElicitResult) or reply.action == "cancel":
        return None
    content = reply.content or {}
    if interrupt.takes_reply:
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
        return reply_with([choice, words])
    return read_reply(question, words) if words else None


def _field_text(content: Mapping[str, object], field: str) -> str:
    return "" if (value := content.get(field)) is None else str(value).strip()


def _error_result(error: BaseException) -> CallToolResult:
    result = CallToolResult(content=[TextContent(text=str(error))], is_error=True)
    if isinstance(error, TooManyRequests):
        details = {"code": error.code, "message": str(error), "retry_after": error.retry_after}
        result.structured_content = {"status": "refused", "error": details}
    return result


def _final_result(run: Run) -> CallToolResult:
    how_to_continue = f'To continue this conversation, call {run.node} again with session_id "{run.session_id}".'
    if run.error:
        return _result(run, [run.error.message, how_to_continue], error=as_json(run.error))
    if (reply := run.reply) is None:
        return _result(run, ["The run was cancelled.", how_to_continue])
    if reply.client_calls:
        explanation = "The run ended with calls to another client's tools, and has no answer."
        return _result(run, [explanation, how_to_continue], stop_reason=reply.stop_reason)
    texts = [reply.text, _STOP_WARNINGS.get(reply.stop_reason, "") + how_to_continue]
    return _result(run, texts, output=as_json(reply.content), stop_reason=reply.stop_reason)


def _waiting_result(run: Run, service: PoolService, client: McpClient) -> CallToolResult:
    lines = [f"No answer yet: {run.node} is waiting for a person. Show this to the user; do not answer it yourself."]
    own, others = split_by_answerer(run.interrupts, client.caller)
    for interrupt in run.interrupts:
        ways = _ways_to_answer(interrupt, service, client) if interrupt in own else [who_is_asked([interrupt])]
        lines += ["", describe_interrupt(interrupt), *(f"  {way}" for way in ways)]
    asks_again = own and client.can_elicit
    next_time = "the user is asked again if it is still open" if asks_again else "do so once they have answered"
    effect = "rejects what the user may answer" if others else "rejects what is waiting"
    lines += [
        "",
        f'To get the outcome, call {run.node} with session_id "{run.session_id}" and no prompt; {next_time}. '
        + (f"A prompt in this session, whatever it says, {effect}." if own else GO_ON),
    ]
    approvals = [{"id": i.id, "tool": i.tool, "arguments": i.arguments} for i in run.interrupts if i.kind == "approval"]
    return _result(run, ["\n".join(lines)], approvals=approvals)


def _ways_to_answer(interrupt: Interrupt, service: PoolService, client: McpClient) -> list[str]:
    ways: list[str] = []
    is_approval, manifest, database = interrupt.kind == "approval", service.manifest.path, service.database_file
    if client.rest_url and is_approval:
        ways.append(f"Over REST: POST {client.rest_url}/approvals/{interrupt.id}/approve (or /reject)")
    elif client.rest_url:
        body = '{"value": "THE REPLY"}' if interrupt.takes_reply else '{"approved": true}'
        ways.append(f"Over REST: POST {client.rest_url}/interrupts/{interrupt.id}/answer with {body}")
    if is_approval and manifest and database and client.caller.is_admin:  # only admins may see the server's paths
        arguments = shlex.join([str(manifest.absolute()), interrupt.id, f"--db=sqlite:///{database}"])
        ways.append(f"In a terminal: agentpool approvals approve {arguments} (or reject)")
    return ways or ["It can be answered from another client of this server."]


def _result(run: Run, texts: list[str], **fields: Any) -> CallToolResult:
    first, *rest = texts
    texts = ["\n\n".join(filter(None, [*run.missed_replies, first])), *rest]
    return CallToolResult(
        content=[TextContent(text=text) for text in texts if text],
        structured_content={"session_id": run.session_id, "run_id": run.id, "status": run.status, **fields},
        is_error="output" not in fields,
    )
