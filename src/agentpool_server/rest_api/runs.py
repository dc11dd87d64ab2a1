"""The routes for runs: starting, streaming, steering and cancelling them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, fields, replace
from datetime import datetime
from typing import Any, Literal, Self, TypeVar

from pydantic import AwareDatetime, BaseModel, Field, field_validator
from starlette.responses import Response

from agentpool.errors import Failure, NotFound, Unavailable
from agentpool.events import Event
from agentpool.interrupts import Interrupt
from agentpool.messages import File, Message, Usage, as_text
from agentpool.records import Cursor, Page, Run, RunStatus
from agentpool.requests import RunOptions, RunRequest
from agentpool.service import Runner, Trace
from agentpool_server.rest_api.operations import (
    Alias,
    Breakpoints,
    Json,
    Paging,
    RestBody,
    RestCall,
    RestQuery,
    Wait,
    public,
    respond,
)
from agentpool_server.rest_api.sessions import SessionFilter, session_id_for
from agentpool_server.shared.consumers import CANCELLED, ProtocolEventConsumerMixin
from agentpool_server.shared.sessions import wait_until_stopped
from agentpool_server.shared.streams import (
    KEEP_ALIVE_COMMENT,
    EventConverter,
    EventStream,
    StreamedResponse,
    Write,
    sse_frame,
)
from agentpool_server.shared.web import while_connected

MAX_STREAMED_INTERRUPTS = 200


View = TypeVar("View", bound="RunView")


class Upload(RestBody):
    media_type: str = Field(pattern=r"^[A-Za-z0-9.+-]+/[A-Za-z0-9.+_-]+$")
    data: bytes
    name: str | None = None


class MessageInput(RestBody):
    input: Json = Field(json_schema_extra={"not": {"type": "null"}})
    """Text, or any other JSON value."""
    files: list[Upload] = Field(default=[])

    @field_validator("input")
    @classmethod
    def _not_null(cls, value: Any) -> Any:
        if value is None:
            raise ValueError("Give text or a JSON value other than null")
        return value

    def to_message(self) -> Message:
        files = (File(upload.media_type, upload.data, name=upload.name) for upload in self.files)
        return Message.user(*filter(None, [as_text(self.input)]), *files)


class Prompt(MessageInput):
    session_id: Alias | None = None
    """A session's id or alias. An unknown alias is created, and so is a new session if this is left out."""
    replace_from: str | None = Field(default=None, min_length=1)
    """The id of one of the user's messages in the session. The input replaces it and all later messages."""
    breakpoints: Breakpoints = Field(default=[])
    prompt_version: str | None = Field(default=None, min_length=1)
    """One of the agent's versions, in place of its default or its split. `X-Prompt-Version` does the same."""


class Invocation(Prompt):
    wait: Wait = True
    context: bool = False
    """Add the steps, tool calls and their results to a run that has ended or waits."""


class InSession(Paging):
    session_id: str | None = None
    """A session's id or alias."""


class RunFilter(SessionFilter, InSession):
    status: RunStatus | None = None
    q: str | None = Field(default=None, min_length=1, max_length=200, pattern=r"^[^\x00]*$")
    """A phrase in the input or the answer."""
    since: AwareDatetime | None = None
    """Only runs from this time on."""
    until: AwareDatetime | None = None
    """Only runs from before this time."""


class EventQuery(RestQuery):
    after: str | None = None
    """The `id` of the last event that you have."""


class EventHeaders(BaseModel):
    last_event_id: str | None = Field(default=None, alias="Last-Event-ID", description="Takes the place of `after`.")


class SteeringHeaders(BaseModel):
    idempotency_key: Alias | None = Field(
        default=None, alias="Idempotency-Key", description="A repeat with this key adds no second message."
    )


class InvokeHeaders(BaseModel):
    idempotency_key: Alias | None = Field(
        default=None, alias="Idempotency-Key", description="A repeat with this key gets the first request's run."
    )
    client: Literal["rest", "studio"] = Field(
        default="rest", alias="X-Agentpool-Client", description="The `origin` of an invoked run."
    )


@dataclass(frozen=True, slots=True)
class StreamCut:
    """The server could not go on with this stream. The run is stored: reconnect with the last event's id."""

    message: str
    type: Literal["stream_cut"] = "stream_cut"


@dataclass(frozen=True, slots=True)
class InterruptsOpen:
    """The current first page of `GET /interrupts`."""

    items: list[Interrupt]
    next: str | None
    type: Literal["interrupts_open"] = "interrupts_open"


@dataclass(frozen=True, slots=True, kw_only=True)
class ApprovalView(Interrupt):
    """`arguments` are the model's, and `answer.arguments` the approver's. `context` is the messages that led to it."""

    context: list[Message]

    @classmethod
    async def of(cls, call: RestCall, approvals: Sequence[Interrupt]) -> list[Self]:
        contexts = await call.service.approvals.contexts(call.caller, approvals) if approvals else []
        return [
            cls(**{field.name: getattr(approval, field.name) for field in fields(approval)}, context=context)
            for approval, context in zip(approvals, contexts, strict=True)
        ]


@dataclass(frozen=True, slots=True, kw_only=True)
class PendingApproval(ApprovalView):
    """An approval that its run waits for."""


@dataclass(frozen=True, slots=True)
class RunView:
    """`output` is text or the agent's structured answer, and null unless the run completed.

    `speaker` is the node that gave it, which after a handoff is not `agent`. `files` came with it: download each
    from `/files/{id}`. `interrupts` is all that the run waits for: `approvals`, questions, sign-ins and breakpoints.
    """

    run_id: str
    session_id: str
    agent: str
    status: RunStatus
    output: Any
    usage: Usage
    error: Failure | None
    approvals: list[PendingApproval]
    prompt_version: str | None
    speaker: str | None
    files: tuple[File, ...]
    interrupts: tuple[Interrupt, ...]


@dataclass(frozen=True, slots=True)
class RunWithContext(RunView):
    context: Trace


@dataclass(frozen=True, slots=True)
class ListedRun(RunView):
    """`origin` is the protocol or command that the run came through.

    `author` is who sent its input, if that is not the session's own user.
    """

    prompt: str
    origin: str
    author: str | None
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None


async def invoke(call: RestCall, name: str, body: Invocation, headers: InvokeHeaders) -> Response:
    """Run an agent or team.

    The run goes on if you leave, and resumes after a crash. One that failed or was cancelled is a 200 too, unless a
    spent budget refused its first model request.
    """
    run = await _submit(call, name, body, headers)
    if body.wait:
        run = await _wait_for_run(call, run)
    if run.error and run.error.code == "budget_exceeded" and not run.usage.requests:  # spent while it waited its turn
        await call.service.usage.check_unspent(call.caller)
    return await run_response(call, run, wait=False, context=body.context)


async def invoke_stream(call: RestCall, name: str, body: Prompt, headers: InvokeHeaders) -> Response:
    """Run an agent or team, and stream its events until it ends or waits."""
    run = await _submit(call, name, body, headers)
    ids = {"x-run-id": run.id, "x-session-id": run.session_id}
    return EventStream(call.service.runs, run, RestEventConverter(), owns=False, headers=ids)


async def list_runs(call: RestCall, query: RunFilter) -> Page[ListedRun]:
    """List runs, the newest first."""
    page = await call.service.runs.recent(
        call.caller,
        session_id=await session_id_for(call, query.session_id),
        node=query.agent,
        status=query.status,
        phrase=query.q,
        since=query.since,
        until=query.until,
        after=query.after,
        limit=query.limit,
    )
    return Page([await listed_run(call, run) for run in page.items], page.next)


async def get_run(call: RestCall, run_id: str) -> RunView:
    """Get a run's current status and output."""
    return await _run_view(call, await call.service.runs.get(call.caller, run_id), RunView)


async def get_context(call: RestCall, run_id: str) -> Trace:
    """Get a run's steps, messages, tool calls and their results, with those of its members and subagents."""
    return await call.service.runs.trace(await call.service.runs.get(call.caller, run_id))


async def stream_events(call: RestCall, run_id: str, query: EventQuery, headers: EventHeaders) -> Response:
    """Stream a run's events, through any waits, to its ending.

    A client that already has the ending gets 204, which makes an EventSource stop.
    """
    runner = call.service.runs
    run = await runner.get(call.caller, run_id)
    last = headers.last_event_id or query.after
    after = Cursor.parse(last) if last else None
    async with aclosing(runner.follow(run, after)) as batches:
        if run.ending and not await anext(batches, None):
            return respond(204)
    return EventStream(runner, run, RestEventConverter(), after=after, through_waits=True, owns=False)


async def steer_run(call: RestCall, run_id: str, body: MessageInput, headers: SteeringHeaders) -> RunView:
    """Send a message to a run that has not ended.

    The model sees it at its next request, once. A run that was about to end takes another turn.
    """
    run = await call.service.runs.steer(call.caller, run_id, body.to_message(), key=headers.idempotency_key)
    return await _run_view(call, run, RunView)


async def cancel_run(call: RestCall, run_id: str) -> Response:
    """Cancel a run, and answer once it has stopped.

    A run that has already ended stays as it is.
    """
    return await run_response(call, await call.service.runs.cancel(call.caller, run_id), wait=True, through_waits=True)


async def stream_session(call: RestCall, name: str) -> Response:
    """Stream a session's unfinished runs from their start, and all later ones, whichever client starts them.

    Once the response has begun, nothing is missed. It never ends. If it breaks, connect and read the messages again.
    """
    session = await call.service.sessions.get(call.caller, name)

    async def follow(write: Write) -> None:
        await (await _SessionFollower(call.service.runs, write).start_event_consumer(session.id))

    return _EndlessStream(follow)


async def stream_interrupts(call: RestCall) -> Response:
    """Stream the list of open interrupts: now, and whenever it changes."""

    async def follow(write: Write) -> None:
        pages = call.service.runs.bus.follow_open_interrupts(call.caller, MAX_STREAMED_INTERRUPTS)
        async with aclosing(pages):
            async for page in pages:
                listed = InterruptsOpen(page.items, page.next)
                await write(sse_frame(public(listed), event=listed.type))

    return _EndlessStream(follow)


async def run_response(
    call: RestCall, run: Run, *, wait: bool, through_waits: bool = False, context: bool = False
) -> Response:
    """The run, with 200 if it has ended and 202 otherwise. With `wait`, first wait until it ends or pauses."""
    if wait:
        run = await _wait_for_run(call, run, through_waits=through_waits)
    if context and run.status not in ("queued", "running"):
        view = await _run_view(call, run, RunWithContext, context=await call.service.runs.trace(run))
    else:
        view = await _run_view(call, run, RunView)
    return respond(200 if run.ending else 202, view)


async def listed_run(call: RestCall, run: Run) -> ListedRun:
    times = {"created_at": run.created_at, "started_at": run.started_at, "ended_at": run.ended_at}
    return await _run_view(call, run, ListedRun, prompt=run.prompt, origin=run.origin, author=run.author, **times)


async def _run_view(call: RestCall, run: Run, kind: type[View], **own_fields: Any) -> View:
    """The run as `RunView`, or as a subclass with `own_fields`."""
    return kind(
        run_id=run.id,
        session_id=run.session_id,
        agent=run.node,
        status=run.status,
        output=run.reply and run.reply.content,
        usage=run.usage,
        error=CANCELLED if run.status == "cancelled" else run.error,
        approvals=await PendingApproval.of(call, [asked for asked in run.interrupts if asked.kind == "approval"]),
        prompt_version=run.prompt_version,
        speaker=run.reply and run.reply.name,
        files=run.reply.files if run.reply else (),
        interrupts=run.interrupts,
        **own_fields,
    )


async def _wait_for_run(call: RestCall, run: Run, *, through_waits: bool = False) -> Run:
    waiting = wait_until_stopped(call.service.runs, call.caller, run, through_waits=through_waits)
    try:
        return await while_connected(call.request.receive, waiting)
    except NotFound:  # deleted with its session
        return replace(run, status="cancelled", interrupts=())
    except Unavailable:  # this server is stopping; the run is stored, and the caller needs its id
        return run


async def _submit(call: RestCall, name: str, prompt: Prompt, headers: InvokeHeaders) -> Run:
    call.service.debugger.check_breakpoints(call.caller, name, prompt.breakpoints)
    request = RunRequest(
        node=name,
        messages=(prompt.to_message(),),
        data=None if isinstance(prompt.input, str) else prompt.input,
        caller=call.caller,
        session=prompt.session_id,
        replace_from=prompt.replace_from,
        detached=True,
        options=RunOptions(prompt_version=prompt.prompt_version),
        origin=headers.client,
        breakpoints=tuple(prompt.breakpoints),
        idempotency_key=headers.idempotency_key,
    )
    return await call.service.runs.submit(request)


class RestEventConverter(EventConverter):
    """Writes each event as a server-sent event, with its cursor as the id."""

    def convert(self, event: Event, cursor: Cursor) -> bytes:
        return sse_frame(public(event), event=event.type, id=str(cursor))

    def error_frame(self, reason: str) -> bytes:
        cut = StreamCut(reason)
        return sse_frame(cut, event=cut.type)


class _SessionFollower(ProtocolEventConsumerMixin):
    joins_deltas = True

    def __init__(self, runner: Runner, write: Write) -> None:
        super().__init__(runner)
        self._write = write
        self._converter = RestEventConverter()
        self._frames: list[bytes] = []

    async def _before_consumer_loop(self, session_id: str) -> None:
        await self._write(KEEP_ALIVE_COMMENT)

    async def _handle_event(self, session_id: str, event: Event, cursor: Cursor) -> None:
        self._frames.append(self._converter.convert(event, cursor))

    async def _after_event_batch(self, session_id: str) -> None:
        frames, self._frames = self._frames, []
        await self._write(b"".join(frames))


class _EndlessStream(StreamedResponse):
    """A stream that outlasts runs. It sends its headers only after subscribing, so the client misses nothing."""

    def __init__(self, follow: Callable[[Write], Awaitable[None]]) -> None:
        super().__init__()
        self._follow = follow

    async def produce(self) -> bytes:
        try:
            await self._follow(self.write)
        except Unavailable as error:
            if not self.headers_sent:
                raise
            return RestEventConverter().error_frame(str(error))
        return b""
