"""From a credential to a caller."""

from __future__ import annotations

import asyncio
import hashlib
import hmac
import inspect
import logging
import math
import traceback
from collections import OrderedDict
from collections.abc import Callable, Sequence

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from agentpool.errors import Forbidden, Unavailable
from agentpool.manifest import Manifest, redact
from agentpool.manifest.access import AuthConfig
from agentpool.requests import Caller
from agentpool.runs.rates import RateMeter, RateQuota
from agentpool.sign_in import SignIn, sign_in_of
from agentpool_server.security.credentials import credentials_in

logger = logging.getLogger(__name__)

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
