"""The Chat Completions API: `POST /v1/chat/completions`."""

from __future__ import annotations

from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response

from agentpool.errors import Failure, Unavailable
from agentpool.requests import RunRequest
from agentpool.service import PoolService, RunSegment
from agentpool_server.protocols.openai.approvals import TextReplyReader, late_notice, without_approvals
from agentpool_server.protocols.openai.chat.converter import StreamedCompletion, WholeCompletion
from agentpool_server.protocols.openai.chat.request import CompletionRequest, conversation_in
from agentpool_server.protocols.openai.errors import OpenAiError, find_model
from agentpool_server.shared.consumers import RunFollower
from agentpool_server.shared.inputs import as_auxiliary, is_auxiliary
from agentpool_server.shared.streams import STREAM_HEADERS, EventStream, encode_json
from agentpool_server.shared.text_approvals import UNCLEAR_REPLY
from agentpool_server.shared.web import caller_of, read_body, while_connected

SESSION_HEADER = "x-session-id"


class CompletionEndpoint:
    def __init__(self, service: PoolService) -> None:
        self._service = service

    async def create(self, request: Request) -> Response:
        body = await read_body(request, CompletionRequest)
        run_request = self._run_request(request, body)
        segment, notice = await self._start(run_request)
        # A client may reuse the last session id that it got, which must not be that of a request for a title.
        headers = {} if run_request.auxiliary else {SESSION_HEADER: segment.run.session_id}
        if body.stream:
            streamed = StreamedCompletion(segment, run_request.caller, body.model, notice, with_usage=body.wants_usage)
            return self._stream(segment, streamed, headers)
        completion = WholeCompletion(segment, run_request.caller, body.model, notice)
        await while_connected(request.receive, self._collect(segment, completion))
        if isinstance(completion.outcome, OpenAiError):
            return completion.outcome.response(headers)
        return Response(encode_json(completion.outcome), headers=headers, media_type="application/json")

    def _run_request(self, request: Request, body: CompletionRequest) -> RunRequest:
        caller = caller_of(request, end_user=body.user)
        run_request = RunRequest(
            node=find_model(self._service, caller, body.model).name,
            messages=tuple(conversation_in(body.messages)),
            caller=caller,
            session=_session_of(request),
            resent=True,
            catches_up=True,
            options=body.options(),
            origin="openai",
        )
        return as_auxiliary(run_request) if is_auxiliary(run_request) else run_request

    async def _start(self, run_request: RunRequest) -> tuple[RunSegment, str]:
        """Answer a waiting run, or submit a new one. Returns the segment, and a notice to put before its text."""
        runner, caller = self._service.runs, run_request.caller
        reader = TextReplyReader(self._service, caller, run_request.session)
        if not run_request.auxiliary and (reply := await reader.read(run_request.messages)):
            segment = await reply.submit(runner, caller)
            return segment, late_notice(segment.late) if reply.answer else UNCLEAR_REPLY
        messages = tuple(without_approvals(run_request.messages))
        return RunSegment.first(await runner.submit(replace(run_request, messages=messages))), ""

    def _stream(self, segment: RunSegment, completion: StreamedCompletion, headers: dict[str, str]) -> Response:
        if after := segment.after:
            runner = self._service.runs
            return EventStream(runner, segment.run, completion, after=after, owns=segment.is_first, headers=headers)
        for event in segment.outcome():
            completion.add(event, segment.run.cursor)
        frames = completion.start() + completion.flush()
        return Response(frames, headers={**STREAM_HEADERS, **headers}, media_type=EventStream.media_type)

    async def _collect(self, segment: RunSegment, completion: WholeCompletion) -> None:
        if (after := segment.after) is None:
            for event in segment.outcome():
                completion.add(event, segment.run.cursor)
            return
        follower = RunFollower(self._service.runs, segment.run, completion.add, after=after, owns=segment.is_first)
        try:
            await follower.follow()
        except Unavailable as error:
            completion.fail(Failure("interrupted", str(error)))


def _session_of(request: Request) -> str | None:
    """Clients encode a non-ASCII header as UTF-8 or as Latin-1. Starlette always decodes it as Latin-1."""
    name = request.headers.get(SESSION_HEADER, "")
    try:
        return name.encode("latin-1").decode() or None
    except UnicodeDecodeError:
        return name
