"""The REST API, under `/api/v1`."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agentpool.service import PoolService
from agentpool_server.rest_api.openapi import document_of, with_contracts, with_security
from agentpool_server.rest_api.operations import PREFIX, problem, routes_of
from agentpool_server.rest_api.table import OPERATIONS, own_routes
from agentpool_server.shared.web import ClientAddress, ProtocolRoutes, caller_of, curl, example_node


def create_routes(service: PoolService) -> ProtocolRoutes:
    async def openapi(request: Request) -> Response:
        servers = [{"url": request.scope.get("root_path") or "/"}]
        document = with_contracts(document_of(OPERATIONS), service.nodes_for(caller_of(request)).values())
        if service.manifest.server.auth:
            document = with_security(document)
        return JSONResponse({**document, "servers": servers})

    def addresses(url: str) -> list[ClientAddress]:
        invoke = f"{url}{PREFIX}/agents/{example_node(service)}/invoke"
        return [ClientAddress("REST", url + PREFIX, curl(invoke, {"input": "Hello"}))]

    guarded, signed = (routes_of((op for op in OPERATIONS if op.is_open is flag), service) for flag in (False, True))
    routes = [*guarded, Route(f"{PREFIX}/openapi.json", openapi), *own_routes(service)]
    return ProtocolRoutes(prefixes=(PREFIX,), routes=routes, open_routes=signed, error=problem, addresses=addresses)
