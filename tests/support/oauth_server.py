"""A real MCP server and authorization server on loopback, both from the MCP SDK, and a browser to sign in with.

The authorization server asks nothing: a browser names its person in the header `X-Person`. The tool `whoami` gives that
name, and only `carol` is offered the tool `audit`.
"""

import html
import re
import secrets
import threading
import time
from contextvars import ContextVar

import httpx2
import uvicorn
from mcp.server import MCPServer
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    AuthorizeError,
    RefreshToken,
    construct_redirect_uri,
)
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.shared.auth import OAuthToken

from tests.support.daemon import DEADLINE, free_port, wait_until

_person = ContextVar("person")


class Issuer:
    def __init__(self):
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}
        self.issued, self.refreshes = [], []

    def tokens_of(self, person):
        return [token for token in (*self.access.values(), *self.refresh.values()) if token.subject == person]

    def forget(self, person, *, refresh=True):
        for token in self.tokens_of(person):
            self.access.pop(token.token, None)
            if refresh:
                self.refresh.pop(token.token, None)

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        self.clients[client_info.client_id] = client_info

    async def authorize(self, client, params):
        if not (person := _person.get()):
            raise AuthorizeError("access_denied")
        fields = params.model_dump(exclude={"state", "scopes"}) | {"client_id": client.client_id, "subject": person}
        code = secrets.token_hex(16)
        self.codes[code] = AuthorizationCode(
            code=code, scopes=params.scopes or [], expires_at=time.time() + 300, **fields
        )
        return construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state)

    async def load_authorization_code(self, client, authorization_code):
        return self.codes.get(authorization_code)

    async def exchange_authorization_code(self, client, authorization_code):
        return self._issue(self.codes.pop(authorization_code.code))

    async def load_refresh_token(self, client, refresh_token):
        return self.refresh.get(refresh_token)

    async def exchange_refresh_token(self, client, refresh_token, scopes):
        self.refreshes.append(refresh_token.subject)
        return self._issue(self.refresh.pop(refresh_token.token))

    async def load_access_token(self, token):
        return self.access.get(token)

    async def revoke_token(self, token):
        self.forget(token.subject)

    def _issue(self, grant):
        fields = grant.model_dump(include={"client_id", "scopes", "resource", "subject"})
        access, refresh = secrets.token_hex(16), secrets.token_hex(16)
        self.access[access] = AccessToken(token=access, **fields)
        self.refresh[refresh] = RefreshToken(token=refresh, **fields)
        self.issued += [access, refresh]
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600, scope=" ".join(grant.scopes))


class _Crm(MCPServer):
    async def list_tools(self):
        return [tool for tool in await super().list_tools() if tool.name != "audit" or _subject() == "carol"]


def _subject():
    return get_access_token().subject


class OAuthMcpServer:
    """With `lists_openly`, only a tool's call needs a token."""

    def __init__(self, *, lists_openly=False):
        port = free_port()
        self.origin = f"http://127.0.0.1:{port}"
        self.url = f"{self.origin}/mcp"
        self.issuer, self.calls, self._lists_openly = Issuer(), [], lists_openly
        self.issuer.access["guest"] = AccessToken(token="guest", client_id="guest", scopes=["crm"], subject="guest")
        settings = AuthSettings(
            issuer_url=self.origin,
            resource_server_url=self.url,
            validate_token_resource=False,
            required_scopes=["crm"],
            client_registration_options=ClientRegistrationOptions(enabled=True, default_scopes=["crm"]),
            revocation_options=RevocationOptions(enabled=True),
        )
        server = _Crm("crm", auth_server_provider=self.issuer, auth=settings, log_level="ERROR")

        @server.tool()
        def whoami() -> str:
            self.calls.append(_subject())
            return f"you are {_subject()}"

        @server.tool()
        def audit() -> str:
            return "audited"

        self._app = server.streamable_http_app()
        config = uvicorn.Config(self._serve, port=port, log_config=None, interface="asgi3", timeout_graceful_shutdown=1)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, daemon=True)

    def __enter__(self):
        self._thread.start()
        wait_until(lambda: self._server.started)
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join(DEADLINE)

    async def _serve(self, scope, receive, send):
        headers = dict(scope.get("headers", ()))
        _person.set(headers.get(b"x-person", b"").decode())
        if self._lists_openly and scope.get("path") == "/mcp" and headers.get(b"mcp-method") != b"tools/call":
            scope["headers"] = list(({b"authorization": b"Bearer guest"} | headers).items())
        await self._app(scope, receive, send)


def browser(person):
    return httpx2.AsyncClient(headers={"X-Person": person}, follow_redirects=True, timeout=DEADLINE)


async def sign_in(link, person, **headers):
    """Open a link in a new browser, and return the last page. `headers` go with the first request."""
    async with browser(person) as client:
        return await client.get(link, headers=headers)


def code_on(page):
    return html.unescape(re.search("<code>(.+?)</code>", page.text)[1])
