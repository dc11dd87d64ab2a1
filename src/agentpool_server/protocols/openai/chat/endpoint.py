"""`POST /v1/chat/completions`."""

from __future__ import annotations

from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response

from agentpool.errors import Failure, Unavailable
from agentpool.requests import RunRequest
from agentpool.service import PoolService
from agentpool_server.protocols.openai.chat.approvals import ChatApprovals, ChatSegment, without_approvals
from agentpool_server.protocols.openai.chat.converter import StreamedCompletion, WholeCompletion
from agentpool_server.protocols.openai.chat.request import CompletionRequest, conversation_in
from agentpool_server.protocols.openai.errors import OpenAiError
from agentpool_server.protocols.openai.models import node_for
from agentpool_server.shared.consumers import RunFollower
from agentpool_server.shared.inputs import as_auxiliary, is_auxiliary
from agentpool_server.shared.streams import HEADERS, EventStream, encode
from agentpool_server.shared.web import caller_of, read_body, while_connected

SESSION_HEADER = "x-session-id"


class CompletionEndpoint:
    def __init__(self, service: PoolService) -> None:
        self._service = service

    async def create(self, request: Request) -> Response:
        body = await read_body(request, CompletionRequest)
        asked = self._read(request, body)
        stretch = await self._begin(asked)
        # A client that keeps the last id it was given must not be led into the session of a request for a title.
        headers = {} if asked.auxiliary else {SESSION_HEADER: stretch.run.session_id}
        if body.stream:
            return self._stream(stretch, StreamedCompletion(stretch, body.model, with_usage=body.wants_usage), headers)
        completion = WholeCompletion(stretch, body.model)
        await while_connected(request.receive, self._collect(stretch, completion))
        if isinstance(completion.outcome, OpenAiError):
            return completion.outcome.response(headers)
        return Response(encode(completion.outcome), headers=headers, media_type="application/json")

    def _read(self, request: Request, body: CompletionRequest) -> RunRequest:
        caller = caller_of(request)
        asked = RunRequest(
            node=node_for(self._service, caller, body.model).name,
            messages=tuple(conversation_in(body.messages)),
            caller=caller,
            session=_session_of(request),
            resent=True,
            options=body.options(),
            origin="openai",
        )
        return as_auxiliary(asked) if is_auxiliary(asked) else asked

    async def _begin(self, asked: RunRequest) -> ChatSegment:
        approvals = ChatApprovals(self._service, asked.caller, asked.session)
        if not asked.auxiliary and (answered := await approvals.answer(asked.messages)):
            return answered
        return ChatSegment(
            await self._service.runs.submit(replace(asked, messages=tuple(without_approvals(asked.messages))))
        )

    def _stream(self, stretch: ChatSegment, completion: StreamedCompletion, headers: dict[str, str]) -> Response:
        if not stretch.past:
            run, after = stretch.run, stretch.after
            return EventStream(self._service.runs, run, completion, after=after, owns=after is None, headers=headers)
        for event in stretch.past:
            completion.take(event, stretch.run.cursor)
        frames = completion.start() + completion.flush()
        return Response(frames, headers={**HEADERS, **headers}, media_type=EventStream.media_type)

    async def _collect(self, stretch: ChatSegment, completion: WholeCompletion) -> None:
        run, after = stretch.run, stretch.after
        for event in stretch.past:
            completion.take(event, run.cursor)
        if not stretch.past:
            try:
                await RunFollower(self._service.runs, run, completion.take, after=after, owns=after is None).follow()
            except Unavailable as error:
                completion.fail(Failure("interrupted", str(error)))


def _session_of(request: Request) -> str | None:
    """Clients write a header that is not ASCII in UTF-8 or in Latin-1, and Starlette has read it as the latter."""
    name = request.headers.get(SESSION_HEADER, "")
    try:
        return name.encode("latin-1").decode() or None
    except UnicodeDecodeError:
        return name
