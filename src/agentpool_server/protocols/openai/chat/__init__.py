"""The Chat Completions API: `POST /v1/chat/completions`."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from agentpool.requests import RunRequest
from agentpool.service import PoolService
from agentpool_server.protocols.openai.chat.converter import StreamedCompletion, WholeCompletion
from agentpool_server.protocols.openai.chat.request import CompletionRequest, conversation_in
from agentpool_server.protocols.openai.errors import OpenAiError, find_model
from agentpool_server.shared.chat_turns import follow_segment, session_headers, session_in, start_turn, stream_segment
from agentpool_server.shared.inputs import as_auxiliary, is_auxiliary
from agentpool_server.shared.streams import encode_json
from agentpool_server.shared.web import caller_of, read_body, while_connected


class CompletionEndpoint:
    def __init__(self, service: PoolService) -> None:
        self._service = service

    async def create(self, request: Request) -> Response:
        body = await read_body(request, CompletionRequest)
        run_request = self._run_request(request, body)
        segment, notice = await start_turn(self._service, run_request)
        runner, headers = self._service.runs, session_headers(run_request, segment)
        if body.stream:
            streamed = StreamedCompletion(segment, run_request.caller, body.model, notice, with_usage=body.wants_usage)
            return stream_segment(runner, segment, streamed, headers)
        completion = WholeCompletion(segment, run_request.caller, body.model, notice)
        await while_connected(request.receive, follow_segment(runner, segment, completion.add))
        if completion.failure:
            return OpenAiError.from_failure(completion.failure).response(headers)
        return Response(encode_json(completion.body), headers=headers, media_type="application/json")

    def _run_request(self, request: Request, body: CompletionRequest) -> RunRequest:
        caller = caller_of(request, end_user=body.user)
        run_request = RunRequest(
            node=find_model(self._service, caller, body.model).name,
            messages=tuple(conversation_in(body.messages)),
            caller=caller,
            session=session_in(request),
            resent=True,
            catches_up=True,
            options=body.options(),
            origin="openai",
        )
        return as_auxiliary(run_request) if is_auxiliary(run_request) else run_request
