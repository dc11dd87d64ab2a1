"""Starting, following and stopping runs.

Streams that outlast a run: all that happens in a session, and what is waiting for an answer.

Approvals, and the other things that runs wait for.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace

from starlette.responses import Response

from agentpool.errors import InvalidRequest, NotFound, Unavailable
from agentpool.events import Event
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import File, Message, as_text
from agentpool.records import Cursor, Page, Run
from agentpool.requests import RunOptions, RunRequest
from agentpool.service import Runner, Trace, trace_of
from agentpool_server.rest_api.inputs import (
    Approval,
    ApprovalFilter,
    EventHeaders,
    EventQuery,
    InterruptAnswer,
    InterruptFilter,
    Invocation,
    InvokeHeaders,
    Prompt,
    Rejection,
    RunFilter,
)
from agentpool_server.rest_api.operations import RestCall, respond
from agentpool_server.rest_api.sessions import id_of
from agentpool_server.rest_api.views import (
    InterruptsOpen,
    ListedRun,
    RunView,
    StreamCut,
    listed_run,
    public,
    run_view,
    run_with_context,
)
from agentpool_server.shared.consumers import ProtocolEventConsumerMixin, RunFollower
from agentpool_server.shared.streams import COMMENT, EventConverter, EventStream, StreamedResponse, Write, frame
from agentpool_server.shared.web import while_connected


class EventFrames(EventConverter):
    def convert(self, event: Event, cursor: Cursor) -> bytes:
        return frame(public(event), event=event.type, id=str(cursor))

    def cut(self, reason: str) -> bytes:
        cut = StreamCut(reason)
        return frame(cut, event=cut.type)


async def invoke(call: RestCall, name: str, body: Invocation, headers: InvokeHeaders) -> Response:
    """Run an agent or team.

    The run goes on if you leave, and resumes after a crash. One that failed or was cancelled is a 200 too.
    """
    return await outcome_of(call, await _submit(call, name, body, headers), wait=body.wait, context=body.context)


async def invoke_stream(call: RestCall, name: str, body: Prompt, headers: InvokeHeaders) -> Response:
    """Run an agent or team, and stream its events until it ends or waits."""
    run = await _submit(call, name, body, headers)
    ids = {"x-run-id": run.id, "x-session-id": run.session_id}
    return EventStream(call.service.runs, run, EventFrames(), owns=False, headers=ids)


async def list_runs(call: RestCall, query: RunFilter) -> Page[ListedRun]:
    """List runs, the newest first."""
    page = await call.service.runs.recent(
        call.caller,
        session_id=await id_of(call, query.session_id),
        node=query.agent,
        status=query.status,
        after=query.after,
        limit=query.limit,
    )
    return Page([listed_run(run) for run in page.items], page.next)


async def get_run(call: RestCall, run_id: str) -> RunView:
    """Get a run as it stands."""
    return run_view(await call.service.runs.get(call.caller, run_id))


async def get_context(call: RestCall, run_id: str) -> Trace:
    """Get a run's steps, messages, tool calls and their results, with those of its members and subagents."""
    return await trace_of(call.service.runs, await call.service.runs.get(call.caller, run_id))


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
    return EventStream(runner, run, EventFrames(), after=after, through_waits=True, owns=False)


async def cancel_run(call: RestCall, run_id: str) -> Response:
    """Cancel a run, and answer once it has stopped.

    A run that has already ended stays as it is.
    """
    return await outcome_of(call, await call.service.runs.cancel(call.caller, run_id), wait=True, through_waits=True)


async def outcome_of(
    call: RestCall, run: Run, *, wait: bool, through_waits: bool = False, context: bool = False
) -> Response:
    """The run, with 200 once it has ended and 202 before."""
    if wait:
        run = await while_connected(call.request.receive, _at_rest(call, run, through_waits))
    view = run_view(run)
    if context and run.status not in ("queued", "running"):
        view = run_with_context(run, await trace_of(call.service.runs, run))
    return respond(200 if run.ending else 202, view)


async def _at_rest(call: RestCall, run: Run, through_waits: bool) -> Run:
    runner = call.service.runs
    try:
        # A loop, since someone else may answer a wait before the run is read again.
        while not run.ending and (through_waits or run.status != "waiting"):
            await RunFollower(runner, run, after=run.cursor, through_waits=through_waits, owns=False).follow()
            run = await runner.get(call.caller, run.id)
    except NotFound:  # deleted with its session
        return replace(run, status="cancelled", interrupts=())
    except Unavailable:  # this server is stopping; the run is stored, and the caller needs its id
        return run
    return run


async def _submit(call: RestCall, name: str, prompt: Prompt, headers: InvokeHeaders) -> Run:
    call.service.debugger.check_breakpoints(call.caller, name, prompt.breakpoints)
    files = (File(upload.media_type, upload.data, name=upload.name) for upload in prompt.files)
    request = RunRequest(
        node=name,
        messages=(Message.user(*filter(None, [as_text(prompt.input)]), *files),),
        data=None if isinstance(prompt.input, str) else prompt.input,
        caller=call.caller,
        session=prompt.session_id,
        detached=True,
        options=RunOptions(prompt_version=prompt.prompt_version),
        origin="rest",
        breakpoints=tuple(prompt.breakpoints),
        idempotency_key=headers.idempotency_key,
    )
    return await call.service.runs.submit(request)


MOST_LISTED = 200


async def stream_session(call: RestCall, name: str) -> Response:
    """Stream a session's unfinished runs from their start, and all later ones, whichever client starts them.

    Once the response has begun, nothing is missed. It never ends. If it breaks, connect and read the messages again.
    """
    session = await call.service.sessions.get(call.caller, name)

    async def follow(write: Write) -> None:
        await (await _SessionFollower(call.service.runs, write).start_event_consumer(session.id))

    return _Feed(follow)


async def stream_interrupts(call: RestCall) -> Response:
    """Stream the list of open interrupts: now, and whenever it changes."""

    async def follow(write: Write) -> None:
        async with aclosing(call.service.runs.bus.waits(call.caller, MOST_LISTED)) as pages:
            async for page in pages:
                listed = InterruptsOpen(page.items, page.next)
                await write(frame(public(listed), event=listed.type))

    return _Feed(follow)


class _SessionFollower(ProtocolEventConsumerMixin):
    joins_deltas = True

    def __init__(self, runner: Runner, write: Write) -> None:
        super().__init__(runner)
        self._write = write
        self._converter = EventFrames()
        self._frames: list[bytes] = []

    async def _before_consumer_loop(self, session_id: str) -> None:
        await self._write(COMMENT)

    async def _handle_event(self, session_id: str, event: Event, cursor: Cursor) -> None:
        self._frames.append(self._converter.convert(event, cursor))

    async def _after_event_batch(self, session_id: str) -> None:
        frames, self._frames = self._frames, []
        await self._write(b"".join(frames))


class _Feed(StreamedResponse):
    """A client that has its headers is already being followed."""

    def __init__(self, follow: Callable[[Write], Awaitable[None]]) -> None:
        super().__init__()
        self._follow = follow

    async def produce(self) -> bytes:
        try:
            await self._follow(self.write)
        except Unavailable as error:
            if not self.begun:
                raise
            return EventFrames().cut(str(error))
        return b""


async def list_approvals(call: RestCall, query: ApprovalFilter) -> Page[Interrupt]:
    """List the open approvals, the oldest first."""
    return await list_interrupts(call, InterruptFilter(kind="approval", **query.model_dump()))


async def get_approval(call: RestCall, approval_id: str) -> Interrupt:
    """Get an approval, with its answer if it has one."""
    asked = await call.service.runs.interrupt(call.caller, approval_id)
    if asked.kind != "approval":
        raise NotFound(f"{asked.id} is a {asked.kind}, not an approval. It is listed under /interrupts.")
    return asked


async def approve(call: RestCall, approval_id: str, body: Approval) -> Response:
    """Let a tool run, and get the run as `invoke` gives it."""
    answer = Answer(approved=True, **body.model_dump(exclude={"wait"}))
    return await _answer(call, await get_approval(call, approval_id), answer, body.wait)


async def reject(call: RestCall, approval_id: str, body: Rejection) -> Response:
    """Refuse a tool, and get the run as `invoke` gives it."""
    answer = Answer(approved=False, note=body.reason)
    return await _answer(call, await get_approval(call, approval_id), answer, body.wait)


async def list_interrupts(call: RestCall, query: InterruptFilter) -> Page[Interrupt]:
    """List the open approvals, questions and breakpoints, the oldest first."""
    session_id = await id_of(call, query.session_id)
    return await call.service.runs.open_interrupts(
        call.caller, kind=query.kind, session_id=session_id, after=query.after, limit=query.limit
    )


async def answer_interrupt(call: RestCall, interrupt_id: str, body: InterruptAnswer) -> Response:
    """Answer an interrupt of any kind, and get the run as `invoke` gives it."""
    asked = await call.service.runs.interrupt(call.caller, interrupt_id)
    if asked.kind == "approval" and body.approved is None:
        raise InvalidRequest("approved: An approval needs true or false.")
    answer = Answer(approved=body.approved is not False, **body.model_dump(exclude={"approved", "wait"}))
    return await _answer(call, asked, answer, body.wait)


async def _answer(call: RestCall, asked: Interrupt, answer: Answer, wait: bool) -> Response:
    runner = call.service.runs
    try:
        await runner.get(call.caller, asked.run_id)
    except NotFound:  # the caller has the approver's role, and the run is someone else's
        await runner.decide(call.caller, {asked.id: answer})
        return respond(204)
    answered = await runner.answer(call.caller, {asked.id: answer})
    return await outcome_of(call, answered.run, wait=wait)
