"""Studio, under `/studio`: one page whose ES modules call the REST API.

What a browser fetches without a credential. None of it says anything of the pool's agents or sessions.

Turns a credential, which the guard has checked, into a browser's sign-in.
"""

from __future__ import annotations

import hashlib
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from agentpool.errors import InvalidRequest
from agentpool.service import PoolService
from agentpool_server.security import authentication
from agentpool_server.security.authentication import credentials_in
from agentpool_server.shared.web import ClientAddress, ProtocolRoutes

if TYPE_CHECKING:
    from jinja2 import Environment

ASSETS = Path(__file__).with_name("assets")
MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
HEADERS = {
    "content-security-policy": POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-cache",
}


async def welcome(request: Request) -> Response:
    if "text/html" not in request.headers.get("accept", ""):
        raise HTTPException(404)
    return await enter(request)


async def enter(request: Request) -> Response:
    # Relative, like every address in Studio, so that it works under a proxy's prefix.
    return RedirectResponse("studio/")


async def shell(service: PoolService, request: Request) -> Response:
    auth = service.manifest.server.auth
    # A custom function may know the browser already, say by a proxy's header.
    return render("shell.html", sign_in="never" if auth is None else "maybe" if auth.custom else "always")


async def asset(request: Request) -> Response:
    if not (found := _assets().get(request.path_params["name"])):
        raise HTTPException(404)
    content, media_type, tag = found
    if request.headers.get("if-none-match") == tag:
        return Response(status_code=304, headers={**HEADERS, "etag": tag})
    return Response(content, media_type=media_type, headers={**HEADERS, "etag": tag})


def render(template: str, status: int = 200, **values: object) -> Response:
    return HTMLResponse(_templates().get_template(template).render(status=status, **values), status, HEADERS)


@cache
def _templates() -> Environment:
    from jinja2 import Environment, PackageLoader

    return Environment(loader=PackageLoader("agentpool_server.protocols.studio"), autoescape=True)


@cache
def _assets() -> dict[str, tuple[bytes, str, str]]:
    """Read together, so that an upgrade under a running daemon cannot mix two versions."""
    contents = {path: path.read_bytes() for path in ASSETS.rglob("*") if path.suffix in MEDIA_TYPES}
    return {
        path.relative_to(ASSETS).as_posix(): (data, MEDIA_TYPES[path.suffix], f'"{hashlib.sha256(data).hexdigest()}"')
        for path, data in contents.items()
    }


LASTS = 7 * 24 * 3600
LONGEST_COOKIE = 4000


async def sign_in(request: Request) -> Response:
    if not (credentials := credentials_in(request)):
        raise InvalidRequest("Send the credential as `Authorization: Bearer CREDENTIAL`.")
    cookie, half = authentication.split(credentials[0])
    if len(cookie) > LONGEST_COOKIE:
        raise InvalidRequest("This credential is too long for a browser's cookie.")
    response = JSONResponse({"half": half}, headers={"cache-control": "no-store"})
    # Behind a proxy, only the page's origin tells that the browser speaks TLS.
    secure = request.headers.get("origin", str(request.url)).startswith("https:")
    response.set_cookie(
        authentication.cookie_name(request), cookie, LASTS, secure=secure, httponly=True, samesite="strict"
    )
    return response


async def sign_out(request: Request) -> Response:
    response = Response(status_code=204)
    response.delete_cookie(authentication.cookie_name(request), httponly=True, samesite="strict")
    return response


PREFIX = "/studio"


def create_routes(service: PoolService) -> ProtocolRoutes:
    return ProtocolRoutes(
        prefixes=(PREFIX,),
        routes=[
            Route(f"{PREFIX}/sign-in", sign_in, methods=["POST"]),
            Route(f"{PREFIX}/sign-out", sign_out, methods=["POST"]),
        ],
        open_routes=[
            Route("/", welcome),
            Route(PREFIX, enter),
            Route(f"{PREFIX}/", partial(shell, service)),
            Route(f"{PREFIX}/assets/{{name:path}}", asset),
        ],
        error=_error,
        addresses=lambda url: [ClientAddress("Studio", url + PREFIX, "Open it in a browser.")],
    )


def _error(status: int, detail: str) -> Response:
    return render("error.html", status, detail=detail)
