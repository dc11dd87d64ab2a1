"""Verification of JSON Web Tokens, and the mapping from their claims to a `Caller`."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from datetime import UTC, datetime
from typing import Any, cast

import jwt
from pydantic import BaseModel, Field, ValidationError, field_validator

from agentpool.errors import Forbidden, Unavailable
from agentpool.manifest.settings import JwtConfig
from agentpool.requests import Caller

logger = logging.getLogger(__name__)

KEY_SET_TTL = 300
MIN_FETCH_INTERVAL = 5
"""Minimum seconds between fetches of the key set, however many tokens have an unknown key id."""

NOT_BEFORE_LEEWAY = 30
"""Seconds by which `nbf` may be in the future, to allow for a provider whose clock runs fast."""

_LATEST_EXPIRY = 2**35  # in the year 3058; a token may name a time that no date can hold


class JwtVerifier:
    def __init__(self, config: JwtConfig) -> None:
        self._config = config
        self._jwks = _JwksCache(config.jwks_url) if config.jwks_url else None

    async def identify(self, token: str) -> Caller | None:
        """Return the token's caller, or None if the token is invalid.

        Raises:
            Forbidden: The token is valid, but its claims do not describe a caller.
            Unavailable: The provider's keys cannot be fetched.
        """
        try:
            header = jwt.get_unverified_header(token)
        except (jwt.PyJWTError, RecursionError):
            return None
        if header.get("alg") not in self._config.algorithms:
            return None
        for key in await self._jwks.keys_for(header.get("kid")) if self._jwks else [self._config.secret]:
            if caller := await asyncio.to_thread(self._verify, token, key):
                return caller
        return None

    def expiry_of(self, token: str) -> float:
        """Return the time at which `identify` stops accepting a token. The signature is not checked."""
        try:
            return int(jwt.decode(token, options={"verify_signature": False})["exp"]) + self._config.leeway
        except (jwt.PyJWTError, KeyError, ValueError, TypeError, OverflowError, RecursionError):
            return math.inf

    def _verify(self, token: str, key: Any) -> Caller | None:
        config = self._config
        try:
            claims = jwt.decode(
                token,
                key,
                algorithms=config.algorithms,
                issuer=config.issuer,
                audience=config.audience,
                leeway=config.leeway,
                options={
                    "require": ["exp", "iss", "aud"],
                    "verify_iat": False,
                    "verify_nbf": False,
                    "verify_sub": False,
                },
            )
            if int(claims.get("nbf", 0)) > time.time() + max(config.leeway, NOT_BEFORE_LEEWAY):
                raise jwt.ImmatureSignatureError
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError) as error:  # TypeError: wrong key type
            logger.debug("A token was refused: %s", type(error).__name__)
            return None
        return self._caller_from(claims)

    def _caller_from(self, claims: dict[str, Any]) -> Caller:
        """Build the caller. A claim that the manifest configures never falls back to a more permissive default."""
        names = self._config.claims
        found = {field: value for field, name in names if (value := _claim(claims, name)) is not None}
        for field in ("user", *sorted({"workspace", "agents"} & names.model_fields_set)):
            if field not in found:
                raise Forbidden(f"The token lacks the claim '{getattr(names, field)}'.")
        found.setdefault("can_approve", "can_approve" not in names.model_fields_set)
        try:
            parsed = _CallerClaims.model_validate(found)
        except ValidationError as error:
            field = str(error.errors()[0]["loc"][0])
            raise Forbidden(f"The token's claim '{getattr(names, field)}' cannot be read as `{field}`.") from None
        expiry = datetime.fromtimestamp(min(int(claims["exp"]), _LATEST_EXPIRY), UTC)
        return Caller(**dict(parsed), roles_expire_at=expiry)


class _CallerClaims(BaseModel, coerce_numbers_to_str=True):
    user: str = Field(min_length=1)
    workspace: str = Field(default="default", min_length=1)
    roles: tuple[str, ...] = ()
    agents: tuple[str, ...] | None = None
    can_approve: bool = True

    @field_validator("roles", "agents", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        """Also accept space-separated names, and the keys of a map, which is how Zitadel sends roles."""
        if isinstance(value, dict):
            return [name for name, granted in cast("dict[str, Any]", value).items() if granted not in (False, None)]
        return value.split() if isinstance(value, str) else value


def _claim(claims: Any, name: str) -> Any:
    """Look up a dotted path. A claim's own name may contain dots, as a URL does."""
    if not isinstance(claims, dict):
        return None
    known = cast("dict[str, Any]", claims)
    if name in known:
        return known[name]
    outer = max((key for key in known if name.startswith(f"{key}.")), key=len, default=None)
    return None if outer is None else _claim(known[outer], name.removeprefix(f"{outer}."))


class _JwksCache:
    """A provider's signing keys. While the provider is down, the last fetched set stays in use."""

    def __init__(self, url: str) -> None:
        self._client = jwt.PyJWKClient(url, cache_jwk_set=False, timeout=5)
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at = self._tried_at = -math.inf
        self._fetching = asyncio.Lock()

    async def keys_for(self, key_id: str | None) -> list[Any]:
        known = self._matching(key_id)
        if known and (time.monotonic() < self._fetched_at + KEY_SET_TTL or self._fetching.locked()):
            return known
        async with self._fetching:
            if time.monotonic() >= self._tried_at + MIN_FETCH_INTERVAL:
                await self._fetch()
        if not self._keys:
            raise Unavailable("The identity provider's keys cannot be fetched. Try again in a moment.")
        return self._matching(key_id)

    def _matching(self, key_id: str | None) -> list[Any]:
        return [key.key for key in self._keys if key_id in (None, key.key_id) and key.public_key_use in (None, "sig")]

    async def _fetch(self) -> None:
        try:
            self._keys = (await asyncio.to_thread(self._client.get_jwk_set)).keys
            self._fetched_at = time.monotonic()
        except (jwt.PyJWTError, ValueError, OSError) as error:
            logger.warning("Cannot fetch the keys at server.auth.jwt.jwks_url: %s", type(error).__name__)
        self._tried_at = time.monotonic()
