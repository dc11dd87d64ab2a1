"""The OpenAI-compatible API. Chat Completions and Responses each have a subpackage, and share the other modules."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agentpool.service import AnyNode, PoolService
from agentpool_server.protocols.openai.chat import create_completion
from agentpool_server.protocols.openai.errors import find_model, rejection, with_error_params
from agentpool_server.protocols.openai.responses import ResponseEndpoints
from agentpool_server.protocols.openai.responses.conversations import ConversationEndpoints
from agentpool_server.shared.addresses import ClientAddress, curl_command, example_node
from agentpool_server.shared.web import ProtocolRoutes, caller_of, is_for_anthropic


def create_routes(service: PoolService) -> ProtocolRoutes:
    models = ModelEndpoints(service)
    routes = [
        Route("/v1/chat/completions", with_error_params(partial(create_completion, service)), methods=["POST"]),
        Route("/v1/models", models.list),
        Route("/v1/models/{name:path}", with_error_params(models.retrieve)),
        *ResponseEndpoints(service).routes(),
        *ConversationEndpoints(service).routes(),
    ]
    return ProtocolRoutes(
        prefixes=("/v1",),
        routes=routes,
        error=rejection,
        coded_error=rejection,
        is_own=lambda scope: not is_for_anthropic(scope),
        addresses=partial(_addresses, service),
    )


class ModelEndpoints:
    """`/v1/models`, which lists the pool's nodes as models."""

    def __init__(self, service: PoolService) -> None:
        self._service = service
        self._created = int(time.time())

    async def list(self, request: Request) -> Response:
        nodes = self._service.nodes_for(caller_of(request)).values()
        return JSONResponse({"object": "list", "data": [self._entry(node) for node in nodes]})

    async def retrieve(self, request: Request) -> Response:
        return JSONResponse(self._entry(find_model(self._service, caller_of(request), request.path_params["name"])))

    def _entry(self, node: AnyNode) -> dict[str, Any]:
        name = node.name
        labels = {"name": node.display_name or name, "description": node.description}  # chat UIs read these
        return {"id": name, "object": "model", "created": self._created, "owned_by": "agentpool", **labels}


def _addresses(service: PoolService, base_url: str) -> list[ClientAddress]:
    body = {"model": example_node(service), "messages": [{"role": "user", "content": "Hello"}]}
    return [ClientAddress("OpenAI", f"{base_url}/v1", curl_command(f"{base_url}/v1/chat/completions", body))]
