"""The Vercel AI SDK's UI message stream, under `/vercel/{name}`. A chat is a session, and its `id` is the alias."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from agentpool.errors import NotFound
from agentpool.interrupts import Answer
from agentpool.records import Run
from agentpool.requests import Caller, RunRequest
from agentpool.service import PoolService, RunSegment
from agentpool_server.protocols.vercel.converter import UiMessageConverter
from agentpool_server.protocols.vercel.history import load_messages
from agentpool_server.protocols.vercel.request import UiChatRequest
from agentpool_server.shared.chat_approvals import TextReplyReader
from agentpool_server.shared.chat_turns import SESSION_HEADER, stream_segment
from agentpool_server.shared.streams import EventStream, encode_json
from agentpool_server.shared.web import ClientAddress, ProtocolRoutes, caller_of, example_node, read_body, use_chat_call

PREFIX = "/vercel"


def create_routes(service: PoolService) -> ProtocolRoutes:
    chats = UiChatEndpoints(service)
    routes = [
        Route(PREFIX + "/{name}", chats.send, methods=["POST"]),
        Route(PREFIX + "/{name}/{chat_id:path}/stream", chats.resume),
        Route(PREFIX + "/{name}/{chat_id:path}/messages", chats.messages),
        Route(PREFIX + "/{name}/{chat_id:path}/cancel", chats.cancel, methods=["POST"]),
    ]
    return ProtocolRoutes(
        prefixes=(PREFIX,), routes=routes, error=_error, coded_error=_error, addresses=partial(_addresses, service)
    )


class UiChatEndpoints:
    """A chat that does not exist yet is empty and idle, since a page chooses its id before the first message."""

    def __init__(self, service: PoolService) -> None:
        self._service = service
        self._runner = service.runs

    async def send(self, request: Request) -> Response:
        caller, node = self._caller_and_node(request)
        body = await read_body(request, UiChatRequest)
        run_request, continued = body.run_request(node, caller), body.continued
        has_results = continued is body.messages[-1] and bool(run_request.latest)
        if continued and continued.answers and not has_results:
            segment = await self._answer(run_request, continued.answers)
        else:
            segment = await self._start(run_request, may_reply=len(body.messages) > 1 or body.message is not None)
        run, events = segment.run, None
        if segment.after is None and not segment.start.unanswered:  # someone else answered first
            events = segment.replay(await self._service.sessions.messages(caller, run.session_id, run_id=run.id))
        converter = UiMessageConverter(segment, caller, continued)
        return stream_segment(self._runner, segment, converter, _headers(run), events)

    async def resume(self, request: Request) -> Response:
        """Replay the reply that is being written from its start, and follow it."""
        caller, _ = self._caller_and_node(request)
        if not (active := await self._active_runs(caller, request.path_params["chat_id"])):
            return Response(status_code=204, headers={"cache-control": "no-store"})
        run = active[0]
        converter = UiMessageConverter(RunSegment.first(run), caller)
        return EventStream(self._runner, run, converter, owns=False, headers=_headers(run))

    async def messages(self, request: Request) -> Response:
        caller, _ = self._caller_and_node(request)
        try:
            messages = await load_messages(self._service, caller, request.path_params["chat_id"])
        except NotFound:
            messages = []
        return Response(encode_json(messages), headers={"cache-control": "no-store"}, media_type="application/json")

    async def cancel(self, request: Request) -> Response:
        """The SDK's `stop()` only disconnects, as a reload does. A run that waits for an answer is left waiting."""
        caller, _ = self._caller_and_node(request)
        for run in reversed(await self._active_runs(caller, request.path_params["chat_id"])):
            await self._runner.cancel(caller, run.id)
        return Response(status_code=204)

    def _caller_and_node(self, request: Request) -> tuple[Caller, str]:
        caller = caller_of(request)
        return caller, self._service.nodes_for(caller)[request.path_params["name"]].name

    async def _start(self, request: RunRequest, *, may_reply: bool) -> RunSegment:
        """Answer the question that the message replies to, or submit a new run."""
        if may_reply:  # a chat's first message cannot, and so costs no query
            reader = TextReplyReader(self._service, request.caller, request.session)
            if reply := await reader.read_question_reply(request.messages):
                return await reply.submit(self._runner, request.caller)
        return RunSegment.first(await self._runner.submit(request))

    async def _answer(self, request: RunRequest, answers: dict[str, Answer]) -> RunSegment:
        """Raises `NotFound` for an approval that is not the chat's."""
        caller = request.caller
        session = await self._service.sessions.get(caller, request.session) if request.session else None
        asked = [await self._runner.interrupt(caller, interrupt_id) for interrupt_id in answers]
        if foreign := next((i for i in asked if session and i.session_id != session.id), None):
            raise NotFound(f"This chat has no approval {foreign.id!r}.")
        return await self._runner.answer_open(caller, answers)

    async def _active_runs(self, caller: Caller, chat_id: str) -> list[Run]:
        with suppress(NotFound):
            return [run for run in await self._runner.unfinished(caller, chat_id) if run.status != "waiting"]
        return []


def _headers(run: Run) -> dict[str, str]:
    return {"x-vercel-ai-ui-message-stream": "v1", SESSION_HEADER: run.session_id}


def _error(status: int, message: str, code: str | None = None) -> Response:
    """The SDK makes the body the `message` of the chat's error, so it is plain text."""
    text = f"{message} ({code})" if code else message
    return PlainTextResponse(text, status, {"x-content-type-options": "nosniff"})


def _addresses(service: PoolService, base_url: str) -> list[ClientAddress]:
    url = f"{base_url}{PREFIX}/{example_node(service)}"
    return [ClientAddress("Vercel AI SDK", url, use_chat_call(url))]
