"""Studio, under `/studio`: a single page whose ES modules call the REST API.

The page and its assets need no credential, and reveal nothing about the pool's agents or sessions.
"""

from __future__ import annotations

import base64
import hashlib
import json
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from agentpool.errors import InvalidRequest
from agentpool.service import PoolService
from agentpool_server.security import authentication
from agentpool_server.security.authentication import credentials_in
from agentpool_server.shared.addresses import ClientAddress
from agentpool_server.shared.web import ProtocolRoutes

if TYPE_CHECKING:
    from jinja2 import Environment

PREFIX = "/studio"
SIGN_IN_SECONDS = 7 * 24 * 3600
MAX_COOKIE_LENGTH = 4000

ASSETS = Path(__file__).with_name("assets")
MEDIA_TYPES = {".js": "text/javascript", ".mjs": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
IMPORT_MAP = json.dumps({"imports": {"preact": "./assets/vendor/preact/preact.mjs"}})
"""Preact's hooks import it by name. A browser takes an import map only inline, so the policy names its hash."""
_IMPORT_MAP_HASH = base64.b64encode(hashlib.sha256(IMPORT_MAP.encode()).digest()).decode()
CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; script-src 'self' 'sha256-{_IMPORT_MAP_HASH}'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
HEADERS = {
    "content-security-policy": CONTENT_SECURITY_POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-cache",
}


def create_routes(service: PoolService) -> ProtocolRoutes:
    return ProtocolRoutes(
        prefixes=(PREFIX,),
        routes=[
            Route(f"{PREFIX}/sign-in", _sign_in, methods=["POST"]),
            Route(f"{PREFIX}/sign-out", _sign_out, methods=["POST"]),
        ],
        open_routes=[
            Route("/", _redirect_browser),
            Route(PREFIX, _redirect),
            Route(f"{PREFIX}/", partial(_page, service)),
            Route(f"{PREFIX}/inbox/{{interrupt_id}}", _redirect_to_interrupt),
            Route(f"{PREFIX}/assets/{{name:path}}", _asset),
        ],
        error=_error,
        addresses=lambda url: [ClientAddress("Studio", url + PREFIX, "Open it in a browser.")],
    )


async def _redirect_browser(request: Request) -> Response:
    if "text/html" not in request.headers.get("accept", ""):
        raise HTTPException(404)
    return await _redirect(request)


async def _redirect(request: Request) -> Response:
    # Relative, like every address in Studio, so that it works under a proxy's prefix.
    return RedirectResponse("studio/")


async def _redirect_to_interrupt(request: Request) -> Response:
    """The address in an approval's notice."""
    return RedirectResponse(f"../#/inbox/{quote(request.path_params['interrupt_id'], safe='')}")


async def _page(service: PoolService, request: Request) -> Response:
    auth = service.manifest.server.auth
    # A custom authentication function may accept the browser without a sign-in, as by a proxy's header.
    sign_in = "never" if auth is None else "maybe" if auth.custom else "always"
    return _render("shell.html", sign_in=sign_in, import_map=IMPORT_MAP, assets=f"assets/{_assets_version()}")


async def _asset(request: Request) -> Response:
    """Under the present version, a browser may keep an asset for good. Another version is another replica's."""
    version, _, name = request.path_params["name"].partition("/")
    if not (found := _assets().get(request.path_params["name"]) or _assets().get(name)):
        raise HTTPException(404)
    content, media_type, etag = found
    headers = {**HEADERS, "etag": etag}
    if version == _assets_version():
        headers["cache-control"] = "public, max-age=31536000, immutable"
    if request.headers.get("if-none-match") == etag:
        return Response(status_code=304, headers=headers)
    return Response(content, media_type=media_type, headers=headers)


async def _sign_in(request: Request) -> Response:
    """Split a checked credential into a cookie and a half that the page keeps. Neither works alone."""
    if not (credentials := credentials_in(request)):
        raise InvalidRequest("Send the credential as `Authorization: Bearer CREDENTIAL`.")
    cookie, half = authentication.split_credential(credentials[0])
    if len(cookie) > MAX_COOKIE_LENGTH:
        raise InvalidRequest("This credential is too long for a browser's cookie.")
    response = JSONResponse({"half": half}, headers={"cache-control": "no-store"})
    # Behind a proxy, only the page's origin shows that the browser uses TLS.
    secure = request.headers.get("origin", str(request.url)).startswith("https:")
    response.set_cookie(
        authentication.cookie_name(request), cookie, SIGN_IN_SECONDS, secure=secure, httponly=True, samesite="strict"
    )
    return response


async def _sign_out(request: Request) -> Response:
    response = Response(status_code=204)
    response.delete_cookie(authentication.cookie_name(request), httponly=True, samesite="strict")
    return response


def _error(status: int, detail: str) -> Response:
    return _render("error.html", status, detail=detail)


def _render(template: str, status: int = 200, **values: object) -> Response:
    return HTMLResponse(_templates().get_template(template).render(status=status, **values), status, HEADERS)


@cache
def _templates() -> Environment:
    from jinja2 import Environment, PackageLoader  # slow to import

    return Environment(loader=PackageLoader("agentpool_server.protocols.studio"), autoescape=True)


@cache
def _assets_version() -> str:
    etags = sorted(f"{name} {etag}" for name, (_, _, etag) in _assets().items())
    return hashlib.sha256("".join(etags).encode()).hexdigest()[:16]


@cache
def _assets() -> dict[str, tuple[bytes, str, str]]:
    """The content, media type and ETag of each asset. All are read at once, so that an upgrade cannot mix versions."""
    contents = {path: path.read_bytes() for path in ASSETS.rglob("*") if path.suffix in MEDIA_TYPES}
    return {
        path.relative_to(ASSETS).as_posix(): (data, MEDIA_TYPES[path.suffix], f'"{hashlib.sha256(data).hexdigest()}"')
        for path, data in contents.items()
    }
