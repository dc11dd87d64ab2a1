"""AG-UI: a run is one POST that is answered with events, and a thread is a session."""

from __future__ import annotations

from functools import partial
from http import HTTPStatus

from ag_ui import core as ag
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agentpool.service import PoolService
from agentpool_server.protocols.agui.endpoints import AguiEndpoints
from agentpool_server.protocols.agui.messages import dump
from agentpool_server.shared.web import ClientAddress, ProtocolRoutes, curl, example_node


def create_routes(service: PoolService) -> ProtocolRoutes:
    endpoints = AguiEndpoints(service)
    routes = [
        Route("/agui/{name}", endpoints.run, methods=["POST"]),
        Route("/agui/{name}/threads/{thread_id:path}", endpoints.reload),
    ]
    return ProtocolRoutes(prefixes=("/agui",), routes=routes, error=_refusal, addresses=partial(_addresses, service))


def _refusal(status: int, message: str) -> Response:
    return JSONResponse(dump(ag.RunErrorEvent(message=message, code=HTTPStatus(status).name.lower())), status)


def _addresses(service: PoolService, base_url: str) -> list[ClientAddress]:
    url = f"{base_url}/agui/{example_node(service)}"
    body = {"threadId": "t1", "runId": "r1", "messages": [{"id": "m1", "role": "user", "content": "Hello"}]}
    return [ClientAddress("AG-UI", url, curl(url, body))]
