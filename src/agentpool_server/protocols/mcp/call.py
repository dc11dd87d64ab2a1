"""One `tools/call`: it starts or picks up a run, and stays with it until there is something to return.

A node, as a tool.

A run that has stopped, as a tool's result. Only an answer is not marked as an error.
"""

from __future__ import annotations

import shlex
from typing import Any

import anyio
from mcp import MCPError
from mcp_types import (
    INVALID_PARAMS,
    CallToolRequestParams,
    CallToolResult,
    ElicitRequest,
    InputRequiredResult,
    TextContent,
    Tool,
)
from pydantic import BaseModel, ConfigDict

from agentpool.errors import AgentPoolError, InvalidRequest, NotFound, TooManyRequests, Unavailable
from agentpool.events import Event, InterruptClosed
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import Message, as_json
from agentpool.records import Cursor, Run
from agentpool.requests import RunRequest
from agentpool.service import AnyNode, PoolService, objection_to
from agentpool_server.protocols.mcp.caller import McpCaller, ProgressReporter, answer_in, form_for
from agentpool_server.shared.answers import current_run, settle
from agentpool_server.shared.consumers import RunFollower
from agentpool_server.shared.text_approvals import describe
from agentpool_server.shared.web import validated

_TEXT = {"type": "string"}

# Written out, because the nullable unions that pydantic would make of it are refused by some providers' models.
INPUT_SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        "prompt": {
            **_TEXT,
            "description": "The message to send. Leave it out, and give session_id, to pick up that session's "
            "unfinished run or get its last result.",
        },
        "session_id": {
            **_TEXT,
            "description": "The session to continue, from an earlier result. Leave it out to start a new one.",
        },
    },
    "additionalProperties": False,
}


class McpToolArguments(BaseModel):
    """Other names are refused: if a misspelt `session_id` were ignored, the message would lose its history."""

    model_config = ConfigDict(extra="forbid")

    prompt: str | None = None
    session_id: str | None = None


def tool_for(node: AnyNode) -> Tool:
    return Tool(
        name=node.name,
        title=node.display_name,
        description=node.description or f"Send a message to {node.display_name} and get its answer.",
        input_schema=INPUT_SCHEMA,
        output_schema=_result_schema(node),
    )


def _result_schema(node: AnyNode) -> dict[str, Any]:
    output = {"description": "The answer, once the run has completed.", **(node.output_schema or {})}
    # References start at the document's root, so that is where the node's definitions have to stand.
    definitions = {key: output.pop(key) for key in ("$defs", "definitions") if key in output}
    seconds = {"type": "integer", "description": "The seconds to wait before calling again."}
    approval = {"type": "object", "properties": {"id": _TEXT, "tool": _TEXT, "arguments": {"type": "object"}}}
    return {
        "type": "object",
        "properties": {
            "session_id": _TEXT,
            "run_id": _TEXT,
            "status": {**_TEXT, "enum": ["completed", "waiting", "failed", "cancelled", "refused"]},
            "output": output,
            "stop_reason": _TEXT,
            "error": {"type": "object", "properties": {"code": _TEXT, "message": _TEXT, "retry_after": seconds}},
            "approvals": {"type": "array", "items": approval},
        },
        "required": ["status"],
        **definitions,
    }


_CAVEATS = {"max_tokens": "The answer was cut off at the token limit. ", "refusal": "The model refused to answer. "}


def refusal(error: Exception) -> CallToolResult:
    result = CallToolResult(content=[TextContent(text=str(error))], is_error=True)
    if isinstance(error, TooManyRequests):
        details = {"code": error.code, "message": str(error), "retry_after": error.retry_after}
        result.structured_content = {"status": "refused", "error": details}
    return result


def ended(run: Run) -> CallToolResult:
    onward = f'To continue this conversation, call {run.node} again with session_id "{run.session_id}".'
    if run.error:
        return _result(run, [run.error.message, onward], error=as_json(run.error))
    if (reply := run.reply) is None:
        return _result(run, ["The run was cancelled.", onward])
    if reply.client_calls:
        said = "The run ended with calls to another client's tools, and has no answer."
        return _result(run, [said, onward], stop_reason=reply.stop_reason)
    texts = [reply.text, _CAVEATS.get(reply.stop_reason, "") + onward]
    return _result(run, texts, output=as_json(reply.content), stop_reason=reply.stop_reason)


def waiting(run: Run, service: PoolService, peer: McpCaller) -> CallToolResult:
    lines = [f"No answer yet: {run.node} is waiting for a person. Show this to the user; do not answer it yourself."]
    for asked in run.interrupts:
        lines += ["", describe(asked), *(f"  {place}" for place in _places(asked, service, peer))]
    next_time = "the user is asked again if it is still open" if peer.can_elicit else "do so once they have answered"
    lines += [
        "",
        f'To get the outcome, call {run.node} with session_id "{run.session_id}" and no prompt; {next_time}. '
        "A prompt in this session, whatever it says, rejects what is waiting.",
    ]
    approvals = [{"id": i.id, "tool": i.tool, "arguments": i.arguments} for i in run.interrupts if i.kind == "approval"]
    return _result(run, ["\n".join(lines)], approvals=approvals)


def _places(asked: Interrupt, service: PoolService, peer: McpCaller) -> list[str]:
    if asked.kind == "approval":
        places = _places_to_approve(asked, service, peer)
    else:
        body = '{"value": "THE REPLY"}' if asked.kind == "question" else '{"approved": true}'
        places = [f"Over REST: POST {peer.rest_url}/interrupts/{asked.id}/answer with {body}"] if peer.rest_url else []
    return places or ["It can be answered from another client of this server."]


def _places_to_approve(asked: Interrupt, service: PoolService, peer: McpCaller) -> list[str]:
    places: list[str] = []
    if peer.rest_url:
        places.append(f"Over REST: POST {peer.rest_url}/approvals/{asked.id}/approve (or /reject)")
    manifest, database = service.manifest.path, service.database_file
    if manifest and database and peer.caller.is_admin:  # the server's paths are no one else's business
        words = ["agentpool", "approvals", "approve", str(manifest.absolute()), asked.id, f"--db=sqlite:///{database}"]
        places.append(f"In a terminal: {shlex.join(words)} (or reject)")
    return places


def _result(run: Run, texts: list[str], **fields: Any) -> CallToolResult:
    return CallToolResult(
        content=[TextContent(text=text) for text in texts if text],
        structured_content={"session_id": run.session_id, "run_id": run.id, "status": run.status, **fields},
        is_error="output" not in fields,
    )


Outcome = CallToolResult | InputRequiredResult


class McpToolCall:
    def __init__(self, service: PoolService, peer: McpCaller, params: CallToolRequestParams) -> None:
        self._service = service
        self._runner = service.runs
        self._peer = peer
        self._params = params
        self._owns = False
        self._dismissed: set[str] = set()
        """The interrupts that the user saw and left open. Asking again at once would trap them in the form."""
        self._too_late: list[str] = []
        """Those that were answered otherwise before this user's answer came."""

    async def serve(self) -> Outcome:
        """Raises `MCPError` for a `requestState` that does not belong to this call."""
        outcome: Outcome = refusal(Unavailable("The client has left."))
        try:
            run = await self._find_run()
            progress = ProgressReporter(run)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(progress.report_to, self._peer)
                tasks.start_soon(self._cancel_on_leaving, tasks.cancel_scope)
                outcome = await self._attend(run, progress)
                tasks.cancel_scope.cancel()
        except* AgentPoolError as errors:
            outcome = refusal(_first(errors))
        except* MCPError as errors:
            raise _first(errors) from None
        if self._too_late and isinstance(outcome, CallToolResult):
            late = f"The user's answer to {', '.join(self._too_late)} did not count: it was no longer open."
            outcome.content.append(TextContent(text=late))
        return outcome

    async def _cancel_on_leaving(self, scope: anyio.CancelScope) -> None:
        await self._peer.left.wait()
        scope.cancel()

    async def _find_run(self) -> Run:
        arguments = validated(McpToolArguments, self._params.arguments or {})
        if self._params.request_state is not None or self._params.input_responses:
            return await self._take_answers(arguments.session_id)
        if arguments.prompt and arguments.prompt.strip():
            self._owns = True
            request = RunRequest(
                node=self._params.name,
                messages=(Message.user(arguments.prompt),),
                caller=self._peer.caller,
                session=arguments.session_id or None,
                origin="mcp",
            )
            return await self._runner.submit(request)
        if arguments.session_id:
            return await self._pick_up(arguments.session_id)
        raise InvalidRequest("Give a prompt, or the session_id of a session whose run you want to pick up.")

    async def _pick_up(self, name: str) -> Run:
        caller = self._peer.caller
        session = await self._service.sessions.get(caller, name)
        if not (run := await current_run(self._runner, caller, session.id)):
            raise NotFound(f"The session {name!r} has no run to pick up. Give a prompt.")
        if run.node != self._params.name:  # its output would not match this tool's schema
            raise InvalidRequest(f"That session's run belongs to {run.node}. Call that tool with this session_id.")
        return run

    async def _take_answers(self, session: str | None) -> Run:
        """The state is just the run's id. It needs no seal or expiry, since the store says who may answer what."""
        caller, replies = self._peer.caller, self._params.input_responses or {}
        foreign = MCPError(INVALID_PARAMS, "The requestState or inputResponses do not belong to this call.")
        try:
            run = await self._runner.get(caller, self._params.request_state or "")
            session_id = (await self._service.sessions.get(caller, session)).id if session else run.session_id
        except NotFound:
            raise foreign from None
        asked = {interrupt.id: interrupt for interrupt in await self._runner.interrupts_of(caller, run.id)}
        if (run.node, run.session_id) != (self._params.name, session_id) or not replies.keys() <= asked.keys():
            raise foreign
        await self._answer({key: answer_in(reply, asked[key]) for key, reply in replies.items()})
        return await self._runner.get(caller, run.id)

    async def _attend(self, run: Run, progress: ProgressReporter) -> Outcome:
        while not run.ending:
            if run.status != "waiting" or not all(asked.is_open for asked in run.interrupts):  # one is about to expire
                await RunFollower(self._runner, run, progress.note, after=run.cursor, owns=self._owns).follow()
            elif not all(map(self._can_ask, run.interrupts)):
                return waiting(run, self._service, self._peer)
            elif self._peer.asks_by_result:
                requests = {asked.id: ElicitRequest(params=form_for(asked)) for asked in run.interrupts}
                return InputRequiredResult(input_requests={**requests}, request_state=run.id)
            else:
                await self._ask_all(run)
            run = await self._runner.get(self._peer.caller, run.id)
        return ended(run)

    def _can_ask(self, asked: Interrupt) -> bool:
        return self._peer.can_elicit and asked.id not in self._dismissed and not objection_to(self._peer.caller, asked)

    async def _ask_all(self, run: Run) -> None:
        """Return when each has been answered or dismissed. One that closes elsewhere is withdrawn here."""
        forms = {asked.id: anyio.CancelScope() for asked in run.interrupts}

        async def ask(asked: Interrupt) -> None:
            with forms[asked.id]:
                await self._answer({asked.id: await self._peer.ask(asked)})

        def withdraw(event: Event, cursor: Cursor) -> None:
            if isinstance(event, InterruptClosed) and event.interrupt.id in forms:
                forms[event.interrupt.id].cancel()

        follower = RunFollower(self._runner, run, withdraw, after=run.cursor, through_waits=True, owns=False)
        async with anyio.create_task_group() as watching:
            watching.start_soon(follower.follow)
            async with anyio.create_task_group() as asking:
                for asked in run.interrupts:
                    asking.start_soon(ask, asked)
            watching.cancel_scope.cancel()

    async def _answer(self, answers: dict[str, Answer | None]) -> None:
        """Store them together, so that allowing a tool for the session does not overrule a rejection beside it."""
        given = {key: answer for key, answer in answers.items() if answer is not None}
        self._dismissed |= answers.keys() - given.keys()
        if given:
            settled = await settle(self._runner, self._peer.caller, given)
            self._too_late += [closed.id for closed in settled.late if closed.answer != given[closed.id]]


def _first(error: Exception) -> Exception:
    match error:
        case ExceptionGroup(exceptions=[Exception() as inner, *_]):
            return _first(inner)
        case _:
            return error
