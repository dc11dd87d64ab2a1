"""What a browser fetches without a credential. None of it says anything of the pool's agents or sessions."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from agentpool.pool import AgentPool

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


async def shell(pool: AgentPool, request: Request) -> Response:
    auth = pool.manifest.server.auth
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

    return Environment(loader=PackageLoader("agentpool_server.studio"), autoescape=True)


@cache
def _assets() -> dict[str, tuple[bytes, str, str]]:
    """Read together, so that an upgrade under a running daemon cannot mix two versions."""
    contents = {path: path.read_bytes() for path in ASSETS.rglob("*") if path.suffix in MEDIA_TYPES}
    return {
        path.relative_to(ASSETS).as_posix(): (data, MEDIA_TYPES[path.suffix], f'"{hashlib.sha256(data).hexdigest()}"')
        for path, data in contents.items()
    }
