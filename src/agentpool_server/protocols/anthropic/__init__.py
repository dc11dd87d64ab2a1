"""Anthropic's Messages API: `/v1/messages`, its token count, and the list of models."""

from __future__ import annotations

from functools import partial
from typing import Any

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agentpool.errors import InvalidRequest
from agentpool.messages import now
from agentpool.requests import RunRequest
from agentpool.service import AnyNode, PoolService
from agentpool_server.protocols.anthropic.converter import StreamedAnthropicReply, WholeAnthropicReply, rejection
from agentpool_server.protocols.anthropic.request import MessagesRequest, in_claude_codes_session
from agentpool_server.shared.addresses import ClientAddress, curl_command, example_node
from agentpool_server.shared.chat import serve_chat_turn, session_in
from agentpool_server.shared.inputs import as_auxiliary, is_auxiliary
from agentpool_server.shared.web import ProtocolRoutes, caller_of, is_for_anthropic, read_chat_body, read_query


def create_routes(service: PoolService) -> ProtocolRoutes:
    messages, models = MessagesEndpoints(service), AnthropicModelEndpoints(service)
    return ProtocolRoutes(
        prefixes=("/v1",),
        routes=[
            Route("/v1/messages", messages.create, methods=["POST"]),
            Route("/v1/messages/count_tokens", messages.count_tokens, methods=["POST"]),
            Route("/v1/models", models.list),
            Route("/v1/models/{name:path}", models.retrieve),
        ],
        error=rejection,
        coded_error=rejection,
        is_own=is_for_anthropic,
        addresses=partial(_addresses, service),
    )


class MessagesEndpoints:
    def __init__(self, service: PoolService) -> None:
        self._service = service

    async def create(self, request: Request) -> Response:
        body = await read_chat_body(request, MessagesRequest)
        run_request = self._run_request(request, body)
        reply = StreamedAnthropicReply if body.stream else WholeAnthropicReply
        return await serve_chat_turn(
            self._service,
            request,
            run_request,
            lambda segment, notice: reply(segment, run_request.caller, body, notice),
        )

    async def count_tokens(self, request: Request) -> Response:
        run_request = self._run_request(request, await read_chat_body(request, MessagesRequest))
        return JSONResponse({"input_tokens": self._service.runs.estimate_tokens(run_request)})

    def _run_request(self, request: Request, body: MessagesRequest) -> RunRequest:
        caller = caller_of(request, end_user=body.metadata and body.metadata.user_id)
        run_request = RunRequest(
            node=self._service.nodes_for(caller)[body.model].name,
            messages=tuple(body.conversation()),
            caller=caller,
            session=session_in(request),
            resent=True,
            catches_up=True,
            options=body.options(),
            origin="anthropic",
        )
        return as_auxiliary(run_request) if is_auxiliary(run_request) else in_claude_codes_session(request, run_request)


class ModelPageQuery(BaseModel):
    limit: int = Field(default=1000, ge=1, le=1000)
    after_id: str | None = None
    before_id: str | None = None


class AnthropicModelEndpoints:
    """`/v1/models`, which lists the pool's nodes as models."""

    def __init__(self, service: PoolService) -> None:
        self._service = service
        self._created_at = f"{now():%Y-%m-%dT%H:%M:%SZ}"

    async def list(self, request: Request) -> Response:
        query, nodes = read_query(request, ModelPageQuery), self._service.nodes_for(caller_of(request))
        names = [*nodes]
        if unknown := next((name for name in (query.after_id, query.before_id) if name and name not in names), None):
            raise InvalidRequest(f"There is no model {unknown!r} to page from.")
        start = names.index(query.after_id) + 1 if query.after_id else 0
        names = names[start : names.index(query.before_id) if query.before_id else None]
        page = names[-query.limit :] if query.before_id else names[: query.limit]
        ends = {"first_id": page[0] if page else None, "last_id": page[-1] if page else None}
        return JSONResponse({"data": [self._entry(nodes[n]) for n in page], "has_more": len(page) < len(names), **ends})

    async def retrieve(self, request: Request) -> Response:
        return JSONResponse(self._entry(self._service.nodes_for(caller_of(request))[request.path_params["name"]]))

    def _entry(self, node: AnyNode) -> dict[str, Any]:
        labels = {"display_name": node.display_name or node.name, "description": node.description}
        return {"type": "model", "id": node.name, "created_at": self._created_at, "lifecycle": "active", **labels}


def _addresses(service: PoolService, base_url: str) -> list[ClientAddress]:
    body = {"model": example_node(service), "max_tokens": 1024, "messages": [{"role": "user", "content": "Hello"}]}
    return [ClientAddress("Anthropic", base_url, curl_command(f"{base_url}/v1/messages", body))]
