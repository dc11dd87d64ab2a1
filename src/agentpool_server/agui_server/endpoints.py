"""Running a thread, and reloading it."""

from __future__ import annotations

from ag_ui import core as ag
from starlette.requests import Request
from starlette.responses import Response

from agentpool.errors import NotFound
from agentpool.pool import AgentPool
from agentpool.requests import Caller
from agentpool_server.agui_server.converter import AguiConverter
from agentpool_server.agui_server.request import read_request
from agentpool_server.agui_server.thread import AguiThread, require_cancelled
from agentpool_server.agui_server.wire import dump, frames, run_started, write_state
from agentpool_server.sse import EventStream, encode
from agentpool_server.streams import HEADERS
from agentpool_server.web import caller_of, read_body


class AguiEndpoints:
    def __init__(self, pool: AgentPool) -> None:
        self._pool = pool

    async def run(self, request: Request) -> Response:
        runner, caller = self._pool.runner, caller_of(request)
        node = self._pool.nodes_for(caller)[request.path_params["name"]]
        asked = await read_body(request, ag.RunAgentInput)
        wanted = read_request(asked, node.name, caller)
        thread = await self._find(caller, asked.thread_id)
        stored_state = thread.session.state if thread else None
        state = stored_state if wanted.options.state is None else wanted.options.state
        if thread is None:
            for entry in asked.resume or ():
                require_cancelled(entry)
        elif asked.resume and (resumed := await thread.resume(asked.resume, wanted)):
            run, after = resumed
            converter = AguiConverter(asked, run, state if after else stored_state)
            return EventStream(runner, run, converter, after=after, owns=False)
        # Repeating the message that a waiting run began with must not reject what the run asks.
        if not wanted.latest or (thread and await thread.is_waiting() and not await thread.lacks_message_of(wanted)):
            return Response(await _snapshots(asked, thread), headers=HEADERS, media_type=EventStream.media_type)
        run = await runner.submit(wanted)
        return EventStream(runner, run, AguiConverter(asked, run, state))

    async def reload(self, request: Request) -> Response:
        caller, thread_id = caller_of(request), request.path_params["thread_id"]
        _ = self._pool.nodes_for(caller)[request.path_params["name"]]
        thread = AguiThread(self._pool, caller, await self._pool.sessions.get(caller, thread_id))
        body = {
            "threadId": thread_id,
            # Before the messages, which then hold every call that is asked about.
            "interrupts": [dump(interrupt) for interrupt in await thread.interrupts()],
            "messages": [dump(message) for message in await thread.messages()],
            "state": write_state(thread.session.state),
            "error": await thread.failure(),
        }
        return Response(encode(body), headers={"cache-control": "no-store"}, media_type="application/json")

    async def _find(self, caller: Caller, thread_id: str) -> AguiThread | None:
        try:
            return AguiThread(self._pool, caller, await self._pool.sessions.get(caller, thread_id))
        except NotFound:
            return None


async def _snapshots(asked: ag.RunAgentInput, thread: AguiThread | None) -> bytes:
    """The answer to a run with nothing new: the thread as it stands."""
    interrupts = await thread.interrupts() if thread else []
    stored = await thread.messages() if thread else []
    # A snapshot replaces all that the client holds, and its instructions are not in the transcript.
    kept = [message for message in asked.messages if not stored or message.role in ("system", "developer")]
    events: list[ag.BaseEvent] = [ag.MessagesSnapshotEvent(messages=[*kept, *stored])]
    if thread and thread.session.state is not None:
        events.append(ag.StateSnapshotEvent(snapshot=thread.session.state))
    if thread and (failure := await thread.failure()):
        return frames(run_started(asked), *events, ag.RunErrorEvent(message=failure.message, code=failure.code))
    outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts) if interrupts else ag.RunFinishedSuccessOutcome()
    finished = ag.RunFinishedEvent(thread_id=asked.thread_id, run_id=asked.run_id, outcome=outcome)
    return frames(run_started(asked), *events, finished)
