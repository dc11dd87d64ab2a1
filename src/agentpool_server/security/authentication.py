"""Authentication: finds the credentials in a request and maps them to a `Caller`.

A browser session splits its credential into two XOR shares, each useless alone. One is an HttpOnly cookie; the page
stores the other and sends it as a header. Another site cannot send that header, and a server on another port of this
host, which does receive the cookie, learns nothing from it. The server stores nothing, so a browser session works on
every replica and across restarts.
"""

from __future__ import annotations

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
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import Message, Scope, Send

from agentpool.accounts.keys import SECRET_PREFIX, KeyVerifier
from agentpool.build.extensions import import_sign_in
from agentpool.errors import Forbidden, TooManyRequests, Unavailable
from agentpool.manifest import Manifest, redact
from agentpool.manifest.settings import AuthConfig
from agentpool.requests import END_USER_PREFIX, Caller
from agentpool.runs.limits import RateMeter, RateQuota
from agentpool.threads import run_in_thread

logger = logging.getLogger(__name__)


KEY_HEADERS = ("x-api-key", "api-key")
BROWSER_SHARE_HEADER = "x-agentpool-sign-in"
SUBPROTOCOL = "bearer"
"""Browsers cannot set WebSocket headers, so they offer this subprotocol followed by the credential."""

MAX_KNOWN_CREDENTIALS = 10_000
STRONG_CREDENTIAL_LENGTH = 32
"""A key or a JWT's shared secret of this length counts as one that cannot be guessed. Stored keys are longer."""
RECHECK_INTERVAL = 10
"""Seconds between checks of an open connection's JWT, or of a credential that a custom function accepted."""
STORED_KEY_RECHECK_INTERVAL = 0.5

INVALID_TOKEN = 'Bearer realm="agentpool", error="invalid_token"'


class Unauthenticated(HTTPException):
    def __init__(self, message: str, challenge: str = 'Bearer realm="agentpool"') -> None:
        super().__init__(401, message, {"www-authenticate": challenge})


class Authenticator:
    """Applies the current manifest's `server.auth`. Raises `ManifestError` if its custom function is invalid."""

    def __init__(self, manifest: Callable[[], Manifest], stored_keys: KeyVerifier) -> None:
        self._manifest = manifest
        self._stored_keys = stored_keys
        self._config: AuthConfig | None = None
        self._keys: list[tuple[bytes, Caller]] = []
        self._tokens = self._custom = None
        self._applied_manifest: Manifest | None = None
        self._failures = RateMeter()
        self._accepted: OrderedDict[tuple[str, bytes], None] = OrderedDict()
        """The most recent addresses and credentials that worked, which the limit on failures does not lock out."""
        self._apply_manifest()

    @property
    def config(self) -> AuthConfig | None:
        """The current settings. The object's identity changes only when a reload changes them."""
        return self._manifest().server.auth

    async def authenticate(self, connection: HTTPConnection) -> Caller:
        """Return the request's caller, and count a wrong credential against its address.

        An address over the failure limit can use only credentials that cannot be guessed, or that have already worked
        from it. It may be a proxy's, behind which one stranger would otherwise lock everyone out.

        Raises:
            Unauthenticated, TooManyRequests: The request has no valid credential.
            Unavailable: The credential cannot be checked.
        """
        credentials = credentials_in(connection)
        address = connection.client.host if connection.client else ""
        quota = RateQuota(
            self._manifest().server.rate_limits.failed_auth, (address,), "wrong credentials from this address"
        )
        attempt = (address, _digest("\n".join(credentials)))
        try:
            if credentials and attempt not in self._accepted:
                await self._failures.check(quota)
        except TooManyRequests:
            # Without the connection the custom function, which may check a password, is not asked.
            strong = [credential for credential in credentials if self._is_strong(credential)]
            if not (strong and (caller := await self.identify(strong, None))):
                raise
            return caller
        if caller := await self.identify(credentials, connection):
            self._accepted[attempt] = None
            self._accepted.move_to_end(attempt)
            if len(self._accepted) > MAX_KNOWN_CREDENTIALS:
                self._accepted.popitem(last=False)
            return caller
        if not credentials:
            raise Unauthenticated("This server needs a credential. Send it as `Authorization: Bearer CREDENTIAL`.")
        await self._failures.count(quota)
        raise Unauthenticated("The credential is wrong or has expired.", INVALID_TOKEN)

    def next_check_time(self, connection: HTTPConnection, checked_at: float) -> float:
        """Return when a connection that was valid at `checked_at` needs another check, barring a reload."""
        if self.config and any(each.startswith(SECRET_PREFIX) for each in credentials_in(connection)):
            return checked_at + STORED_KEY_RECHECK_INTERVAL
        if not (self._tokens or self._custom):
            return math.inf
        expiries = map(self._tokens.expiry_of, credentials_in(connection)) if self._tokens else ()
        return min([checked_at + RECHECK_INTERVAL, *(expiry for expiry in expiries if expiry > checked_at)])

    async def identify(self, credentials: Sequence[str], connection: HTTPConnection | None) -> Caller | None:
        """Return the caller of the first valid credential, without counting failures.

        Raises:
            Unauthenticated: A token is correctly signed, but its claims are unusable; or the user's name is reserved.
            Unavailable: The credential cannot be checked.
        """
        self._apply_manifest()
        for credential in credentials or [""]:
            if caller := await self._identify_one(credential, connection):
                if caller.user.startswith(END_USER_PREFIX):  # from a token or the custom function
                    raise Unauthenticated(f"A user's name may not start with '{END_USER_PREFIX}'.", INVALID_TOKEN)
                return caller
        return None

    def _is_strong(self, credential: str) -> bool:
        """A JWT, which has three parts, is as easy to guess as the shared secret that signs it."""
        secret = self.config.jwt.secret if self.config and self.config.jwt else None
        guessed = secret if secret and credential.count(".") >= 2 else credential
        return min(len(credential), len(guessed)) >= STRONG_CREDENTIAL_LENGTH

    def _apply_manifest(self) -> None:
        manifest = self._manifest()
        if manifest is self._applied_manifest or (config := manifest.server.auth) is None:
            return
        self._custom = import_sign_in(manifest)  # reloaded, since its file may have changed
        self._keys = [(_digest(key), caller) for key, caller in config.key_callers.items()]
        if config.jwt is None:
            self._tokens = None
        elif not self._config or config.jwt != self._config.jwt:  # otherwise keep the fetched signing keys
            from agentpool_server.security.tokens import JwtVerifier  # slow to import

            self._tokens = JwtVerifier(config.jwt)
        self._config, self._applied_manifest = config, manifest

    async def _identify_one(self, credential: str, connection: HTTPConnection | None) -> Caller | None:
        digest = _digest(credential)
        if owners := [caller for known, caller in self._keys if hmac.compare_digest(known, digest)]:
            return owners[0]
        if self._config and self._config.stored_keys and (key := await self._stored_keys.verify(credential)):
            return key.caller
        try:
            if self._tokens and (caller := await self._tokens.identify(credential)):
                return caller
        except Forbidden as error:
            if caller := await self._call_custom(credential, connection):
                return caller
            raise Unauthenticated(str(error), INVALID_TOKEN) from None
        return await self._call_custom(credential, connection)

    async def _call_custom(self, credential: str, connection: HTTPConnection | None) -> Caller | None:
        if (custom := self._custom) is None or connection is None:
            return None
        try:
            found = await run_in_thread("server.auth.custom", partial(custom, credential, connection))
            found = await found if inspect.isawaitable(found) else found
            if found is None or isinstance(found, Caller):
                return found
            problem = f"it must return a Caller or None, not {type(found).__name__}"
        except Exception as error:  # user code, whose message may contain the credential
            frame = traceback.extract_tb(error.__traceback__)[-1]
            message = redact(str(error), {*self._manifest().secrets, *credentials_in(connection)})
            problem = f"{type(error).__name__} at {frame.filename}:{frame.lineno}: {message}"
        logger.error("server.auth.custom failed: %s", problem)
        raise Unavailable("The credential cannot be checked. The server's log has the details.")


def credentials_in(connection: HTTPConnection) -> list[str]:
    """Return every credential in the request, since some clients fill one header with a placeholder."""
    headers = connection.headers
    found = [
        _parse_authorization(headers.get("authorization", "")),
        *(headers.get(name, "").strip() for name in KEY_HEADERS),
        *_bearer_subprotocols(connection.scope)[1:],
        _browser_credential(connection),
    ]
    return list(dict.fromkeys(filter(None, found)))


def accept_bearer_subprotocol(scope: Scope, send: Send) -> tuple[Scope, Send]:
    """Hide the credential from the route and select `bearer`. A browser disconnects if no subprotocol is selected."""
    if not (pair := _bearer_subprotocols(scope)):
        return scope, send

    async def send_with_subprotocol(message: Message) -> None:
        if message["type"] == "websocket.accept" and not message.get("subprotocol"):
            message = {**message, "subprotocol": SUBPROTOCOL}
        await send(message)

    others = [name for name in scope["subprotocols"] if name not in pair]
    return {**scope, "subprotocols": others}, send_with_subprotocol


def cookie_name(connection: HTTPConnection) -> str:
    """Return the browser session's cookie name. It includes the port, since cookies are shared across ports."""
    port = connection.headers.get("host", "").rpartition(":")[2]
    return f"agentpool_{port}" if port.isascii() and port.isdigit() else "agentpool"


def split_credential(credential: str) -> tuple[str, str]:
    """Split a credential into the cookie's share and the page's share."""
    data = credential.encode()
    pad = secrets.token_bytes(len(data))
    return _encode_share(_xor(data, pad)), _encode_share(pad)


def _browser_credential(connection: HTTPConnection) -> str:
    """Rebuild a browser session's credential, or return an empty string if a share is missing."""
    if not (pad := connection.headers.get(BROWSER_SHARE_HEADER)):
        return ""
    try:
        return _xor(_decode_share(connection.cookies.get(cookie_name(connection), "")), _decode_share(pad)).decode()
    except ValueError:
        return ""


def _bearer_subprotocols(scope: Scope) -> list[str]:
    offered: list[str] = scope.get("subprotocols") or []
    return offered[offered.index(SUBPROTOCOL) :][:2] if SUBPROTOCOL in offered else []


def _parse_authorization(header: str) -> str:
    scheme, _, value = header.strip().partition(" ")
    if scheme.lower() != "basic":
        return value.strip() if scheme.lower() == "bearer" else ""
    try:
        return base64.b64decode(value).decode().partition(":")[2]
    except ValueError:
        return ""


def _xor(left: bytes, right: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(left, right, strict=True))


def _encode_share(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def _decode_share(text: str) -> bytes:
    return base64.urlsafe_b64decode(f"{text}==")


def _digest(credential: str) -> bytes:
    """Hash a credential to a fixed length, so that comparison time does not reveal a key's length."""
    return hashlib.sha256(credential.encode()).digest()
