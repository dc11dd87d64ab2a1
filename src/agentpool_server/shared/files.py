"""The route that serves the files of tools and agents, and the links to it for protocols that have no file parts."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from urllib.parse import quote

from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from agentpool.messages import UNKNOWN_TYPE, File, Reply
from agentpool.service import PoolService
from agentpool_server.shared.web import caller_of, public_url

FILES_PREFIX = "/files"
BROWSER_CHALLENGE = 'Basic realm="agentpool files", charset="UTF-8"'
"""Makes a browser that follows a link ask for a password, which is the user's key."""

MAX_INLINE_SIZE = 2**19
"""The most bytes of files in one message. Many clients refuse an event or a WebSocket message of over 1 MiB."""

_ACTIVE_TYPE = re.compile(r"html|[/+]xml|xsl|script|css|multipart", re.IGNORECASE)
_MARKDOWN = re.compile(r"[\\`*\[\]<>&|~$]")
_DOWNLOAD_HEADERS = {
    "content-security-policy": "sandbox; default-src 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "private, no-store",
}

_base_url: ContextVar[Callable[[], str]] = ContextVar("base_url", default=str)


def files_route(service: PoolService) -> Route:
    async def download(request: Request) -> Response:
        return _download_response(await service.files.get(caller_of(request), request.path_params["id"]))

    return Route(FILES_PREFIX + "/{id}", download)


def remember_base_url(app: ASGIApp, service: PoolService) -> ASGIApp:
    """Middleware that lets `file_url` use the address by which the current request's client reaches the daemon."""

    async def middleware(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            _base_url.set(partial(_public_url, service, scope))
        await app(scope, receive, send)

    return middleware


def inline_limit() -> float:
    """How many bytes of files to send as data. On stdio there is no route to link to, and so no limit."""
    return MAX_INLINE_SIZE if _base_url.get()() else math.inf


def file_url(file: File) -> str:
    return file.url or f"{_base_url.get()()}{FILES_PREFIX}/{file.id}"


def with_links(text: str, files: Sequence[File]) -> str:
    """The text, followed by a Markdown link to each file that a tool or an agent gave."""
    links = "\n\n".join(_link(file) for file in files if file.id or file.url)
    return f"{text}\n\n{links}" if text and links else text or links


def links_after(reply: Reply) -> str:
    """What to add to an answer whose text has been streamed."""
    return with_links(reply.text, reply.files).removeprefix(reply.text) if reply.files else ""


def _public_url(service: PoolService, scope: Scope) -> str:
    return re.sub("^ws", "http", public_url(service, HTTPConnection(scope)))


def _link(file: File) -> str:
    label = _MARKDOWN.sub(r"\\\g<0>", " ".join((file.name or file.media_type).split()))
    return f"[{label}]({quote(file_url(file), safe='%/:?&=#@+,;[]')})"


def _download_response(file: File) -> Response:
    """A browser saves the file, and neither shows nor runs it. HTML, SVG and scripts lose their media type too."""
    name = file.name or "file"
    plain = re.sub(r"[^\w. -]", "_", name, flags=re.ASCII)
    headers = {
        "content-type": UNKNOWN_TYPE if _ACTIVE_TYPE.search(file.media_type) else file.media_type,
        "content-disposition": f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}",
    }
    return Response(file.data, headers=headers | _DOWNLOAD_HEADERS)
