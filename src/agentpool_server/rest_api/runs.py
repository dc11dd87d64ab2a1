"""Starting, following and stopping runs."""

from __future__ import annotations

from contextlib import aclosing
from dataclasses import replace

from starlette.responses import Response

from agentpool.errors import NotFound, Unavailable
from agentpool.events import Event
from agentpool.messages import File, Message, as_text
from agentpool.requests import RunOptions, RunRequest
from agentpool.runs.traces import Trace, trace_of
from agentpool.store import Cursor, Page, Run
from agentpool_server.mixins import RunFollower
from agentpool_server.rest_api.inputs import EventHeaders, EventQuery, Invocation, InvokeHeaders, Prompt, RunFilter
from agentpool_server.rest_api.operations import RestCall, respond
from agentpool_server.rest_api.public import public
from agentpool_server.rest_api.sessions import id_of
from agentpool_server.rest_api.views import ListedRun, RunView, StreamCut, listed_run, run_view, run_with_context
from agentpool_server.sse import EventConverter, EventStream, frame
from agentpool_server.web import while_connected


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
    return EventStream(call.pool.runner, run, EventFrames(), owns=False, headers=ids)


async def list_runs(call: RestCall, query: RunFilter) -> Page[ListedRun]:
    """List runs, the newest first."""
    page = await call.pool.runner.recent(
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
    return run_view(await call.pool.runner.get(call.caller, run_id))


async def get_context(call: RestCall, run_id: str) -> Trace:
    """Get a run's steps, messages, tool calls and their results, with those of its members and subagents."""
    return await trace_of(call.pool.runner, await call.pool.runner.get(call.caller, run_id))


async def stream_events(call: RestCall, run_id: str, query: EventQuery, headers: EventHeaders) -> Response:
    """Stream a run's events, through any waits, to its ending.

    A client that already has the ending gets 204, which makes an EventSource stop.
    """
    runner = call.pool.runner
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
    return await outcome_of(call, await call.pool.runner.cancel(call.caller, run_id), wait=True, through_waits=True)


async def outcome_of(
    call: RestCall, run: Run, *, wait: bool, through_waits: bool = False, context: bool = False
) -> Response:
    """The run, with 200 once it has ended and 202 before."""
    if wait:
        run = await while_connected(call.request.receive, _at_rest(call, run, through_waits))
    view = run_view(run)
    if context and run.status not in ("queued", "running"):
        view = run_with_context(run, await trace_of(call.pool.runner, run))
    return respond(200 if run.ending else 202, view)


async def _at_rest(call: RestCall, run: Run, through_waits: bool) -> Run:
    runner = call.pool.runner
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
    call.pool.debugger.check_breakpoints(call.caller, name, prompt.breakpoints)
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
    return await call.pool.runner.submit(request)
