"""AG-UI, under `/agui/{name}`. A run is one POST that is answered with events, and a thread is a session."""

from __future__ import annotations

from functools import partial
from http import HTTPStatus

from ag_ui import core as ag
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agentpool.errors import NotFound
from agentpool.service import PoolService
from agentpool_server.protocols.agui.converter import AguiConverter
from agentpool_server.protocols.agui.messages import dump, frames, read_request, run_started, write_state
from agentpool_server.protocols.agui.thread import AguiThread, require_cancelled
from agentpool_server.shared.streams import STREAM_HEADERS, EventStream, encode_json
from agentpool_server.shared.web import ClientAddress, ProtocolRoutes, caller_of, curl_command, example_node, read_body


def create_routes(service: PoolService) -> ProtocolRoutes:
    def addresses(base_url: str) -> list[ClientAddress]:
        url = f"{base_url}/agui/{example_node(service)}"
        body = {"threadId": "t1", "runId": "r1", "messages": [{"id": "m1", "role": "user", "content": "Hello"}]}
        return [ClientAddress("AG-UI", url, curl_command(url, body))]

    routes = [
        Route("/agui/{name}", partial(_run, service), methods=["POST"]),
        Route("/agui/{name}/threads/{thread_id:path}", partial(_get_thread, service)),
    ]
    return ProtocolRoutes(prefixes=("/agui",), routes=routes, error=_error_response, addresses=addresses)


def _error_response(status: int, message: str) -> Response:
    return JSONResponse(dump(ag.RunErrorEvent(message=message, code=HTTPStatus(status).name.lower())), status)


async def _run(service: PoolService, request: Request) -> Response:
    """Resume the thread's waiting run, start a new run, or send a snapshot if the request has nothing new."""
    runner, caller = service.runs, caller_of(request)
    node = service.nodes_for(caller)[request.path_params["name"]]
    body = await read_body(request, ag.RunAgentInput)
    run_request = read_request(body, node.name, caller)
    try:
        thread = await AguiThread.load(service, caller, body.thread_id)
    except NotFound:
        thread = None
    stored_state = thread.session.state if thread else None
    state = stored_state if run_request.options.state is None else run_request.options.state
    if thread is None:
        for entry in body.resume or ():
            require_cancelled(entry)
    elif body.resume and (resumed := await thread.resume(body.resume, run_request)):
        run, after = resumed
        converter = AguiConverter(body, run, state if after else stored_state)
        return EventStream(runner, run, converter, after=after, owns=False)
    # Repeating the message that started a waiting run must not reject that run's interrupts.
    if not run_request.latest or (thread and await thread.is_waiting() and not await thread.is_new(run_request)):
        return Response(await _snapshot_run(body, thread), headers=STREAM_HEADERS, media_type=EventStream.media_type)
    run = await runner.submit(run_request)
    return EventStream(runner, run, AguiConverter(body, run, state))


async def _get_thread(service: PoolService, request: Request) -> Response:
    caller, thread_id = caller_of(request), request.path_params["thread_id"]
    _ = service.nodes_for(caller)[request.path_params["name"]]  # raises for a node that the caller cannot see
    thread = await AguiThread.load(service, caller, thread_id)
    body = {
        "threadId": thread_id,
        # Read before the messages, so that those contain the tool call of every interrupt.
        "interrupts": [dump(interrupt) for interrupt in await thread.interrupts()],
        "messages": [dump(message) for message in await thread.messages()],
        "state": write_state(thread.session.state),
        "error": await thread.last_failure(),
    }
    return Response(encode_json(body), headers={"cache-control": "no-store"}, media_type="application/json")


async def _snapshot_run(body: ag.RunAgentInput, thread: AguiThread | None) -> bytes:
    """A whole AG-UI run that only reports the thread's messages, state and outcome."""
    interrupts = await thread.interrupts() if thread else []
    stored = await thread.messages() if thread else []
    # A snapshot replaces all of the client's messages, and its instructions are not in the transcript.
    kept = [message for message in body.messages if not stored or message.role in ("system", "developer")]
    events: list[ag.BaseEvent] = [run_started(body), ag.MessagesSnapshotEvent(messages=[*kept, *stored])]
    if thread and thread.session.state is not None:
        events.append(ag.StateSnapshotEvent(snapshot=thread.session.state))
    if thread and (failure := await thread.last_failure()):
        return frames(*events, ag.RunErrorEvent(message=failure.message, code=failure.code))
    outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts) if interrupts else ag.RunFinishedSuccessOutcome()
    return frames(*events, ag.RunFinishedEvent(thread_id=body.thread_id, run_id=body.run_id, outcome=outcome))
