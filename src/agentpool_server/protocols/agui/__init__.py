"""AG-UI, under `/agui/{name}`. A run is one POST that is answered with events, and a thread is a session."""

from __future__ import annotations

from functools import partial
from http import HTTPStatus

from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agentpool.service import PoolService
from agentpool_server.shared.addresses import ClientAddress, curl_command, example_node
from agentpool_server.shared.lazy import Handler, lazy_handler
from agentpool_server.shared.web import ProtocolRoutes


def create_routes(service: PoolService) -> ProtocolRoutes:
    def addresses(base_url: str) -> list[ClientAddress]:
        url = f"{base_url}/agui/{example_node(service)}"
        body = {"threadId": "t1", "runId": "r1", "messages": [{"id": "m1", "role": "user", "content": "Hello"}]}
        return [ClientAddress("AG-UI", url, curl_command(url, body))]

    def load_run() -> Handler:
        from agentpool_server.protocols.agui.endpoints import serve_run

        return partial(serve_run, service)

    def load_thread() -> Handler:
        from agentpool_server.protocols.agui.endpoints import serve_thread

        return partial(serve_thread, service)

    routes = [
        Route("/agui/{name}", lazy_handler(load_run), methods=["POST"]),
        Route("/agui/{name}/threads/{thread_id:path}", lazy_handler(load_thread)),
    ]
    return ProtocolRoutes(
        prefixes=("/agui",), routes=routes, error=_error_response, coded_error=_error_response, addresses=addresses
    )


def _error_response(status: int, message: str, code: str | None = None) -> Response:
    return JSONResponse(
        {"type": "RUN_ERROR", "message": message, "code": code or HTTPStatus(status).name.lower()}, status
    )
