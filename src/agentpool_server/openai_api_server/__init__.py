"""The OpenAI-compatible API. Each endpoint has a subpackage; the modules beside them are what they share."""

from __future__ import annotations

from functools import partial

from starlette.routing import Route

from agentpool.pool import AgentPool
from agentpool_server.openai_api_server.catalogue import Catalogue
from agentpool_server.openai_api_server.chat.completions import Completions
from agentpool_server.openai_api_server.errors import naming_fields, refusal
from agentpool_server.openai_api_server.responses.conversations import Conversations
from agentpool_server.openai_api_server.responses.endpoints import Responses
from agentpool_server.web import Address, Front, curl, example_node


def create_front(pool: AgentPool) -> Front:
    catalogue = Catalogue(pool)
    routes = [
        Route("/v1/chat/completions", naming_fields(Completions(pool).create), methods=["POST"]),
        Route("/v1/models", catalogue.list),
        Route("/v1/models/{name:path}", naming_fields(catalogue.retrieve)),
        *Responses(pool).routes(),
        *Conversations(pool).routes(),
    ]
    return Front(prefixes=("/v1",), routes=routes, error=refusal, addresses=partial(_addresses, pool))


def _addresses(pool: AgentPool, base_url: str) -> list[Address]:
    body = {"model": example_node(pool), "messages": [{"role": "user", "content": "Hello"}]}
    return [Address("OpenAI", f"{base_url}/v1", curl(f"{base_url}/v1/chat/completions", body))]
