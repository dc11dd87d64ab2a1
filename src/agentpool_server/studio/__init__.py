"""Studio, under `/studio`: one page whose ES modules call the REST API."""

from __future__ import annotations

from functools import partial

from starlette.responses import Response
from starlette.routing import Route

from agentpool.pool import AgentPool
from agentpool_server.studio import pages, sign_in
from agentpool_server.web import ClientAddress, ProtocolRoutes

PREFIX = "/studio"


def create_routes(pool: AgentPool) -> ProtocolRoutes:
    return ProtocolRoutes(
        prefixes=(PREFIX,),
        routes=[
            Route(f"{PREFIX}/sign-in", sign_in.sign_in, methods=["POST"]),
            Route(f"{PREFIX}/sign-out", sign_in.sign_out, methods=["POST"]),
        ],
        open_routes=[
            Route("/", pages.welcome),
            Route(PREFIX, pages.enter),
            Route(f"{PREFIX}/", partial(pages.shell, pool)),
            Route(f"{PREFIX}/assets/{{name:path}}", pages.asset),
        ],
        error=_error,
        addresses=lambda url: [ClientAddress("Studio", url + PREFIX, "Open it in a browser.")],
    )


def _error(status: int, detail: str) -> Response:
    return pages.render("error.html", status, detail=detail)
