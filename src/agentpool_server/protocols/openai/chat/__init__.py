"""The Chat Completions API: `POST /v1/chat/completions`."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response

from agentpool.requests import RunRequest
from agentpool.service import PoolService, RunSegment
from agentpool_server.protocols.openai.chat.converter import StreamedCompletion, WholeCompletion
from agentpool_server.protocols.openai.chat.request import CompletionRequest
from agentpool_server.protocols.openai.errors import find_model
from agentpool_server.shared.chat import serve_chat_turn, session_in
from agentpool_server.shared.inputs import as_auxiliary, is_auxiliary
from agentpool_server.shared.web import caller_of, read_chat_body


async def create_completion(service: PoolService, request: Request) -> Response:
    body = await read_chat_body(request, CompletionRequest)
    caller = caller_of(request, end_user=body.user)
    run_request = RunRequest(
        node=find_model(service, caller, body.model).name,
        messages=tuple(body.conversation()),
        caller=caller,
        session=session_in(request),
        resent=True,
        catches_up=True,
        options=body.options(),
        origin="openai",
    )

    def converter_for(segment: RunSegment, notice: str) -> WholeCompletion | StreamedCompletion:
        if body.stream:
            return StreamedCompletion(segment, caller, body.model, notice, with_usage=body.wants_usage)
        return WholeCompletion(segment, caller, body.model, notice)

    if is_auxiliary(run_request):
        run_request = as_auxiliary(run_request)
    return await serve_chat_turn(service, request, run_request, converter_for)
