"""`/v1/responses`."""

from __future__ import annotations

from pydantic import BaseModel, NonNegativeInt
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agentpool.errors import Failure, Unavailable
from agentpool.pool import AgentPool
from agentpool.store import Cursor
from agentpool_server.mixins import RunFollower
from agentpool_server.openai_api_server.chat.completions import SESSION_HEADER
from agentpool_server.openai_api_server.errors import OpenAiError, naming_fields
from agentpool_server.openai_api_server.responses.converter import ResponseConverter, resource
from agentpool_server.openai_api_server.responses.intake import ResponseStarter
from agentpool_server.openai_api_server.responses.items import as_response, page_of
from agentpool_server.openai_api_server.responses.references import resolved
from agentpool_server.openai_api_server.responses.request import ResponseRequest
from agentpool_server.openai_api_server.responses.stretch import NOTE, ResponseState
from agentpool_server.sse import EventStream
from agentpool_server.streams import HEADERS
from agentpool_server.web import InvalidBody, caller_of, read_body, read_query, while_connected


class RetrievalQuery(BaseModel):
    stream: bool = False
    starting_after: NonNegativeInt | None = None


class ResponseEndpoints:
    def __init__(self, pool: AgentPool) -> None:
        self._pool = pool

    def routes(self) -> list[Route]:
        # With the prefix in the path, `compact` and the other endpoints that we lack are a 404 and not a 405.
        one = "/v1/responses/resp_{key}"
        return [
            Route("/v1/responses", naming_fields(self.create), methods=["POST"]),
            Route(one, naming_fields(self.retrieve)),
            Route(one, self.delete, methods=["DELETE"]),
            Route(f"{one}/cancel", self.cancel, methods=["POST"]),
            Route(f"{one}/input_items", naming_fields(self.input_items)),
        ]

    async def create(self, request: Request) -> Response:
        body = await read_body(request, ResponseRequest)
        body.input = await resolved(self._pool, caller_of(request), body.input)
        view = await ResponseStarter(
            self._pool, caller_of(request), body, request.headers.get("user-agent", "")
        ).begin()
        owns = view.stretch.since is None
        if body.stream:
            return await self._stream(request, view, -1, owns=owns)
        if body.background and not view.stopped:
            return as_response(resource(view.stretch, "queued"), _headers(view))
        try:
            told = await while_connected(request.receive, self._tell(request, view, ResponseConverter(view), owns=owns))
        except Unavailable as error:  # not the usual refusal, which the SDKs would repeat
            return OpenAiError.of(Failure("interrupted", str(error))).response(_headers(view))
        return told.error.response(_headers(view)) if told.error else as_response(told.response, _headers(view))

    async def retrieve(self, request: Request) -> Response:
        query = read_query(request, RetrievalQuery)
        view = await self._find(request)
        if query.stream:
            if query.starting_after is not None and view.pruned:
                raise InvalidBody("starting_after: The response's events are no longer kept.", "starting_after")
            return await self._stream(request, view, -1 if query.starting_after is None else query.starting_after)
        if not view.stopped:
            status = "queued" if view.run.status == "queued" else "in_progress"
            return as_response(resource(view.stretch, status), _headers(view))
        return await self._outcome(request, view)

    async def cancel(self, request: Request) -> Response:
        view = await self._find(request)
        await self._stop(request, view)
        return await self._outcome(request, view)

    async def delete(self, request: Request) -> Response:
        view = await self._find(request)
        await self._stop(request, view)
        await self._pool.notes.put(view.run.session_id, NOTE, view.stretch.id, None)
        return as_response({"id": view.stretch.id, "object": "response", "deleted": True})

    async def input_items(self, request: Request) -> Response:
        return page_of((await self._find(request)).stretch.input, request)

    async def _find(self, request: Request) -> ResponseState:
        return await ResponseState.find(self._pool, caller_of(request), f"resp_{request.path_params['key']}")

    async def _stop(self, request: Request, view: ResponseState) -> None:
        if not view.stopped:
            await self._pool.runner.cancel(caller_of(request), view.run.id)

    async def _outcome(self, request: Request, view: ResponseState) -> Response:
        return as_response((await self._tell(request, view, ResponseConverter(view))).response, _headers(view))

    async def _stream(
        self, request: Request, view: ResponseState, starting_after: int, *, owns: bool = False
    ) -> Response:
        converter = ResponseConverter(view, starting_after)
        if after := _start_in_log(view):
            runner = self._pool.runner
            return EventStream(runner, view.rewound, converter, after=after, owns=owns, headers=_headers(view))
        frames = (await self._tell(request, view, converter)).flush()
        return Response(frames, headers={**HEADERS, **_headers(view)}, media_type=EventStream.media_type)

    async def _tell(
        self, request: Request, view: ResponseState, converter: ResponseConverter, *, owns: bool = False
    ) -> ResponseConverter:
        """Give the converter the whole stretch, waiting for its end if need be."""
        run = view.run
        if after := _start_in_log(view):
            await RunFollower(self._pool.runner, view.rewound, converter.take, after=after, owns=owns).follow()
        else:
            transcript = await self._pool.sessions.messages(caller_of(request), run.session_id, run_id=run.id)
            for event in view.retold(transcript):
                converter.take(event, run.cursor)
        return converter


def _start_in_log(view: ResponseState) -> Cursor | None:
    return None if view.stretch.after is None or view.pruned else Cursor(view.run.id, view.stretch.after)


def _headers(view: ResponseState) -> dict[str, str]:
    return {SESSION_HEADER: view.run.session_id}
