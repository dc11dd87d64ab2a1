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
from agentpool_server.protocols.vercel.messages import load_messages
from agentpool_server.protocols.vercel.request import UiChatRequest
from agentpool_server.shared.addresses import ClientAddress, example_node, use_chat_call
from agentpool_server.shared.chat_approvals import TextReplyReader
from agentpool_server.shared.sessions import cancel_all, interrupt_in
from agentpool_server.shared.streams import EventStream, SegmentEvents
from agentpool_server.shared.web import (
    NO_STORE,
    SESSION_HEADER,
    ProtocolRoutes,
    caller_of,
    json_response,
    read_chat_body,
)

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
        body = await read_chat_body(request, UiChatRequest)
        run_request, continued = body.run_request(node, caller), body.continued
        has_results = continued is body.messages[-1] and bool(run_request.latest)
        if continued and continued.answers and not has_results:
            segment = await self._answer(run_request, continued.answers)
        else:
            segment = await self._start(run_request, may_reply=len(body.messages) > 1 or body.message is not None)
        # If someone else answered first, the page still needs the calls and results that followed.
        events = SegmentEvents(self._service, caller, segment, segment.is_first, replays=not segment.start.unanswered)
        return await events.stream(UiMessageConverter(segment, caller, continued), _headers(segment.run))

    async def resume(self, request: Request) -> Response:
        """Replay the reply that is being written from its start, and follow it."""
        caller, _ = self._caller_and_node(request)
        if not (active := await self._active_runs(caller, request.path_params["chat_id"])):
            return Response(status_code=204, headers=NO_STORE)
        run = active[0]
        converter = UiMessageConverter(RunSegment.first(run), caller)
        return EventStream(self._runner, run, converter, owns=False, headers=_headers(run))

    async def messages(self, request: Request) -> Response:
        caller, _ = self._caller_and_node(request)
        try:
            messages = await load_messages(self._service, caller, request.path_params["chat_id"])
        except NotFound:
            messages = []
        return json_response(messages, NO_STORE)

    async def cancel(self, request: Request) -> Response:
        """The SDK's `stop()` only disconnects, as a reload does. A run that waits for an answer is left waiting."""
        caller, _ = self._caller_and_node(request)
        await cancel_all(self._runner, caller, await self._active_runs(caller, request.path_params["chat_id"]))
        return Response(status_code=204)

    def _caller_and_node(self, request: Request) -> tuple[Caller, str]:
        caller = caller_of(request)
        return caller, self._service.nodes_for(caller)[request.path_params["name"]].name

    async def _start(self, request: RunRequest, *, may_reply: bool) -> RunSegment:
        """Answer the question that the message replies to, or submit a new run."""
        if may_reply:  # a chat's first message replies to nothing, and so costs no query
            reader = TextReplyReader(self._service, request.caller, request.session)
            if reply := await reader.read_question_reply(request.messages):
                return await reply.submit(self._runner, request.caller)
        return RunSegment.first(await self._runner.submit(request))

    async def _answer(self, request: RunRequest, answers: dict[str, Answer]) -> RunSegment:
        """Raises `NotFound` for an approval that is not the chat's."""
        caller = request.caller
        session_id = request.session and (await self._service.sessions.get(caller, request.session)).id
        for interrupt_id in answers:
            await interrupt_in(self._runner, caller, session_id, interrupt_id)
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
