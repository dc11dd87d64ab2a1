"""The OpenAI-compatible API. Each endpoint has a subpackage; the modules beside them are what they share."""

from __future__ import annotations

from functools import partial

from starlette.routing import Route

from agentpool.service import PoolService
from agentpool_server.protocols.openai.chat.endpoint import CompletionEndpoint
from agentpool_server.protocols.openai.errors import naming_fields, refusal
from agentpool_server.protocols.openai.models import ModelEndpoints
from agentpool_server.protocols.openai.responses.conversations import ConversationEndpoints
from agentpool_server.protocols.openai.responses.endpoints import ResponseEndpoints
from agentpool_server.shared.web import ClientAddress, ProtocolRoutes, curl, example_node


def create_routes(service: PoolService) -> ProtocolRoutes:
    catalogue = ModelEndpoints(service)
    routes = [
        Route("/v1/chat/completions", naming_fields(CompletionEndpoint(service).create), methods=["POST"]),
        Route("/v1/models", catalogue.list),
        Route("/v1/models/{name:path}", naming_fields(catalogue.retrieve)),
        *ResponseEndpoints(service).routes(),
        *ConversationEndpoints(service).routes(),
    ]
    return ProtocolRoutes(prefixes=("/v1",), routes=routes, error=refusal, addresses=partial(_addresses, service))


def _addresses(service: PoolService, base_url: str) -> list[ClientAddress]:
    body = {"model": example_node(service), "messages": [{"role": "user", "content": "Hello"}]}
    return [ClientAddress("OpenAI", f"{base_url}/v1", curl(f"{base_url}/v1/chat/completions", body))]
