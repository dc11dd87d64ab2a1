"""OpenCode's server API, under `/opencode`: for its terminal UI, `opencode run` and its SDK."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agentpool.errors import NotFound
from agentpool.service import PoolService
from agentpool_server.protocols.opencode import catalogue, prompts, sessions
from agentpool_server.protocols.opencode.feed import OpenCodeFeed, OpenCodeFeeds
from agentpool_server.protocols.opencode.request import Handler, OpenCodeRequest, OpenCodeRoutes
from agentpool_server.shared.addresses import ClientAddress
from agentpool_server.shared.web import ProtocolRoutes

PREFIX = "/opencode"

_ERROR_NAMES = {400: "BadRequest", 403: "ForbiddenError", 404: "NotFoundError", 409: "ConflictError"}

_routes = OpenCodeRoutes({**catalogue.routes, **sessions.routes, **prompts.routes})


def create_routes(service: PoolService) -> ProtocolRoutes:
    feeds = OpenCodeFeeds()

    def route(path: str, handler: Handler, *methods: str) -> Route:
        async def endpoint(http: Request) -> Response:
            result = await handler(OpenCodeRequest(service, feeds, http))
            return result if isinstance(result, Response) else JSONResponse(result)

        return Route(PREFIX + path, endpoint, methods=methods)

    def addresses(url: str) -> list[ClientAddress]:
        return [ClientAddress("OpenCode", url + PREFIX, f"opencode attach {url}{PREFIX}")]

    routes = [route(path, handler, method) for (method, path), handler in _routes.items()]
    routes.append(route("/{rest:path}", _unsupported, "GET", "POST", "PUT", "PATCH", "DELETE"))
    return ProtocolRoutes(prefixes=(PREFIX,), routes=routes, error=_error, addresses=addresses)


@_routes.on("GET", "/event")
@_routes.on("GET", "/global/event")
async def events(request: OpenCodeRequest) -> OpenCodeFeed:
    is_global = request.http.url.path.endswith("/global/event")
    return OpenCodeFeed(
        request.service, request.feeds, request.caller, await request.default_directory(), is_global=is_global
    )


async def _unsupported(request: OpenCodeRequest) -> None:
    raise NotFound(f"agentpool does not offer {request.http.method} /{request.http.path_params['rest']}.")


def _error(status: int, message: str) -> Response:
    return JSONResponse({"name": _ERROR_NAMES.get(status, "UnknownError"), "data": {"message": message}}, status)
