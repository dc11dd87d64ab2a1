"""The two pages of a user's sign-in to an MCP server: the agent's link, and the authorization server's way back."""

from __future__ import annotations

from contextlib import suppress
from html import escape
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.routing import Route

from agentpool.errors import AgentPoolError
from agentpool.ids import stable_id
from agentpool.requests import Caller
from agentpool.service import SIGN_IN_PATH, PoolService
from agentpool_server.shared.web import optional_caller_of, public_url, status_of

_COOKIE_LIFETIME = 3600
_HEADERS = {
    "cache-control": "no-store",
    "referrer-policy": "no-referrer",
    "content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'",
}
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>{title}</title>
<style>
body {{ font: 1rem/1.5 system-ui, sans-serif; max-width: 32rem; margin: 15vh auto; padding: 0 1rem }}
code {{ font-size: 2rem; user-select: all }}
p {{ overflow-wrap: anywhere }}
</style>
<h1>{title}</h1>
{body}
</html>
"""


def sign_in_routes(service: PoolService) -> list[Route]:
    """These need no credential, since a user of Slack or of a site's own chat has none."""

    async def start(request: Request) -> Response:
        base, wants_json = public_url(service, request), "application/json" in request.headers.get("accept", "")
        try:
            visitor = await _visitor(request)
            started = await service.connected_accounts.start_sign_in(request.path_params["id"], visitor, base)
        except AgentPoolError as error:
            if wants_json:
                raise
            return _failure(error)
        url = started.url
        response = JSONResponse({"url": url}, headers=_HEADERS) if wants_json else RedirectResponse(url, 302, _HEADERS)
        path, is_https = urlsplit(base).path + SIGN_IN_PATH, base.startswith("https:")
        name = _cookie_name(started.state)
        response.set_cookie(name, started.cookie, _COOKIE_LIFETIME, path=path, secure=is_https, httponly=True)
        return response

    async def finish(request: Request) -> Response:
        url = f"{public_url(service, request)}{SIGN_IN_PATH}/{request.path_params['issuer']}/callback"
        cookie = request.cookies.get(_cookie_name(request.query_params.get("state", "")), "")
        try:
            done = await service.connected_accounts.finish_sign_in(f"{url}?{request.url.query}", cookie)
        except AgentPoolError as error:
            return _failure(error)
        if done.code is None:
            return _page(f"You are signed in to {done.server}", "<p>You can close this page. The agent goes on.</p>")
        return _page(
            "Send this code to the agent",
            f"<p><code>{done.code}</code></p><p>Reply with it in your conversation, to let the user "
            f"<b>{escape(done.user)}</b> work in your account at {escape(done.server)}.</p>"
            "<p><b>If someone else sent you the link, close this page.</b> The code would give them your account.</p>",
        )

    return [Route(f"{SIGN_IN_PATH}/{{id}}", start), Route(f"{SIGN_IN_PATH}/{{issuer}}/callback", finish)]


async def _visitor(request: Request) -> Caller | None:
    """The request's caller. A credential that cannot be checked counts as none, since the page works without one."""
    with suppress(AgentPoolError):
        return await optional_caller_of(request)
    return None


def _cookie_name(state: str) -> str:
    """One for each sign-in, so that a browser can have several under way."""
    return f"agentpool_sign_in_{stable_id(state)[:16]}"


def _failure(error: AgentPoolError) -> Response:
    return _page("You are not signed in", f"<p>{escape(str(error))}</p>", status_of(error))


def _page(title: str, body: str, status: int = 200) -> Response:
    return HTMLResponse(_PAGE.format(title=escape(title), body=body), status, _HEADERS)
