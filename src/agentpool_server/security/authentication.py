"""From a credential to a caller.

Where clients put their credentials.

A browser's sign-in: its credential, split in two halves of which neither says anything alone.

One half is a cookie that no script can read. The page keeps the other, and sends it as a header. Another site cannot
send that header, and a server on another port of this host, which does get the cookie, learns nothing from it. Nothing
is stored here, so a sign-in holds on every replica and across restarts.
"""

from __future__ import annotations

import asyncio
import base64
import hashlib
import hmac
import inspect
import logging
import math
import secrets
import traceback
from collections import OrderedDict
from collections.abc import Callable, Sequence

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import Message, Scope, Send

from agentpool.build.extensions import SignIn, sign_in_of
from agentpool.errors import Forbidden, Unavailable
from agentpool.manifest import Manifest, redact
from agentpool.manifest.settings import AuthConfig
from agentpool.requests import Caller
from agentpool.runs.rate_limits import RateMeter, RateQuota

logger = logging.getLogger(__name__)

HEADER = "x-agentpool-sign-in"


def cookie_name(connection: HTTPConnection) -> str:
    """Daemons on one host share a cookie jar."""
    port = connection.headers.get("host", "").rpartition(":")[2]
    return f"agentpool_{port}" if port.isascii() and port.isdigit() else "agentpool"


def split(credential: str) -> tuple[str, str]:
    """The cookie's half, and the page's."""
    data = credential.encode()
    pad = secrets.token_bytes(len(data))
    return _encoded(_xor(data, pad)), _encoded(pad)


def joined(connection: HTTPConnection) -> str:
    """The credential of a request that has both halves, or else nothing."""
    if not (pad := connection.headers.get(HEADER)):
        return ""
    try:
        return _xor(_decoded(connection.cookies.get(cookie_name(connection), "")), _decoded(pad)).decode()
    except ValueError:
        return ""


def _xor(left: bytes, right: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(left, right, strict=True))


def _encoded(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def _decoded(text: str) -> bytes:
    return base64.urlsafe_b64decode(f"{text}==")


KEY_HEADERS = ("x-api-key", "api-key")
SUBPROTOCOL = "bearer"
"""A browser cannot give a WebSocket headers. It offers this subprotocol, and its credential as the next."""


def credentials_in(connection: HTTPConnection) -> list[str]:
    """All that the request holds, since some clients fill one place with a stand-in."""
    headers = connection.headers
    found = [
        _authorization(headers.get("authorization", "")),
        *(headers.get(name, "").strip() for name in KEY_HEADERS),
        *_offered_pair(connection.scope)[1:],
        joined(connection),
    ]
    return list(dict.fromkeys(filter(None, found)))


def settle_subprotocol(scope: Scope, send: Send) -> Send:
    """Hide the pair from the route, and agree to its first half: a browser hangs up unless one is chosen."""
    if not (pair := _offered_pair(scope)):
        return send
    scope["subprotocols"] = [name for name in scope["subprotocols"] if name not in pair]

    async def agreeing(message: Message) -> None:
        if message["type"] == "websocket.accept" and not message.get("subprotocol"):
            message = {**message, "subprotocol": SUBPROTOCOL}
        await send(message)

    return agreeing


def _offered_pair(scope: Scope) -> list[str]:
    offered: list[str] = scope.get("subprotocols") or []
    return offered[offered.index(SUBPROTOCOL) :][:2] if SUBPROTOCOL in offered else []


def _authorization(header: str) -> str:
    scheme, _, value = header.strip().partition(" ")
    if scheme.lower() != "basic":
        return value.strip() if scheme.lower() == "bearer" else ""
    try:
        return base64.b64decode(value).decode().partition(":")[2]
    except ValueError:
        return ""


MAX_REMEMBERED = 10_000
RECHECK_INTERVAL = 10
"""Seconds after which an open connection's token, or what a custom function accepted, is checked again."""

INVALID_TOKEN = 'Bearer realm="agentpool", error="invalid_token"'


class Unauthenticated(HTTPException):
    def __init__(self, message: str, challenge: str = 'Bearer realm="agentpool"') -> None:
        super().__init__(401, message, {"www-authenticate": challenge})


class Authenticator:
    """Follows the `server.auth` of the manifest in use. Raises `ManifestError` for a faulty custom function."""

    def __init__(self, manifest: Callable[[], Manifest]) -> None:
        self._manifest = manifest
        self._config: AuthConfig | None = None
        self._keys: list[tuple[bytes, Caller]] = []
        self._tokens = self._custom = None
        self._followed: Manifest | None = None
        self._failures = RateMeter()
        self._accepted: OrderedDict[tuple[str, bytes], None] = OrderedDict()
        self._keep_up()

    @property
    def config(self) -> AuthConfig | None:
        """It is another object only after a reload that changed it."""
        return self._manifest().server.auth

    async def caller_of(self, connection: HTTPConnection) -> Caller:
        """An address with too many failures gets no more guesses, but keeps the credentials that have worked from it.

        Raises:
            Unauthenticated, TooManyRequests: There is no valid credential.
            Unavailable: It cannot be checked.
        """
        credentials = credentials_in(connection)
        address = connection.client.host if connection.client else ""
        quota = RateQuota(
            self._manifest().server.rate_limits.failed_auth, (address,), "wrong credentials from this address"
        )
        offered = (address, _digest("\n".join(credentials)))
        if credentials and offered not in self._accepted:
            await self._failures.check(quota)
        if caller := await self.bearer_of(credentials, connection):
            self._remember(offered)
            return caller
        if not credentials:
            raise Unauthenticated("This server needs a credential. Send it as `Authorization: Bearer CREDENTIAL`.")
        await self._failures.count(quota)
        raise Unauthenticated("The credential is wrong or has expired.", INVALID_TOKEN)

    def next_check(self, credentials: Sequence[str], checked_at: float) -> float:
        """When credentials that were valid then have to be checked again, if `server.auth` stays the same."""
        if not (self._tokens or self._custom):
            return math.inf
        expiries = map(self._tokens.expiry_of, credentials) if self._tokens else ()
        return min([checked_at + RECHECK_INTERVAL, *(expiry for expiry in expiries if expiry > checked_at)])

    async def bearer_of(self, credentials: Sequence[str], connection: HTTPConnection) -> Caller | None:
        """Counts no failure. Raises `Unavailable`, or `Unauthenticated` for a genuine token with unfit claims."""
        self._keep_up()
        for credential in credentials or [""]:
            if caller := await self._identify(credential, connection):
                return caller
        return None

    def _keep_up(self) -> None:
        manifest = self._manifest()
        if manifest is self._followed or (config := manifest.server.auth) is None:
            return
        self._custom = sign_in_of(manifest)  # whose file may have changed
        self._keys = [
            (_digest(entry.key), Caller(entry.user, entry.workspace, entry.roles, entry.agents, entry.can_approve))
            for entry in config.api_keys
        ]
        if config.jwt is None:
            self._tokens = None
        elif not self._config or config.jwt != self._config.jwt:  # or else the keys that were fetched stay
            from agentpool_server.security.tokens import JwtVerifier  # slow to import

            self._tokens = JwtVerifier(config.jwt)
        self._config, self._followed = config, manifest

    def _remember(self, offered: tuple[str, bytes]) -> None:
        self._accepted[offered] = None
        self._accepted.move_to_end(offered)
        if len(self._accepted) > MAX_REMEMBERED:
            self._accepted.popitem(last=False)

    async def _identify(self, credential: str, connection: HTTPConnection) -> Caller | None:
        digest = _digest(credential)
        if holders := [caller for known, caller in self._keys if hmac.compare_digest(known, digest)]:
            return holders[0]
        try:
            if self._tokens and (caller := await self._tokens.identify(credential)):
                return caller
        except Forbidden as error:
            if self._custom and (caller := await self._ask(self._custom, credential, connection)):
                return caller
            raise Unauthenticated(str(error), INVALID_TOKEN) from None
        return await self._ask(self._custom, credential, connection) if self._custom else None

    async def _ask(self, custom: SignIn, credential: str, connection: HTTPConnection) -> Caller | None:
        try:
            found = await asyncio.to_thread(custom, credential, connection)
            found = await found if inspect.isawaitable(found) else found
            if found is None or isinstance(found, Caller):
                return found
            problem = f"it must return a Caller or None, not {type(found).__name__}"
        except Exception as error:  # the user's code, whose message may well quote the credential
            frame = traceback.extract_tb(error.__traceback__)[-1]
            said = redact(str(error), {*self._manifest().secrets, *credentials_in(connection)})
            problem = f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {said}"
        logger.error("server.auth.custom failed: %s", problem)
        raise Unavailable("The credential cannot be checked. The server's log has the details.")


def _digest(credential: str) -> bytes:
    """Of one length, so that comparing tells nothing of a key's."""
    return hashlib.sha256(credential.encode()).digest()
