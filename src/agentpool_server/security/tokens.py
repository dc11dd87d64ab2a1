"""JSON Web Tokens."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from typing import Any, cast

import jwt
from pydantic import BaseModel, Field, ValidationError, field_validator

from agentpool.errors import Forbidden, Unavailable
from agentpool.manifest.settings import JwtConfig
from agentpool.requests import Caller

logger = logging.getLogger(__name__)

KEYS_LAST = 300
COOL_DOWN = 5
"""Seconds between two fetches, however many tokens name a key that is not known."""

EARLY_LEEWAY = 30
"""Seconds by which `nbf` may lie ahead, since a provider whose clock is fast issues such tokens."""


class JwtVerifier:
    def __init__(self, config: JwtConfig) -> None:
        self._config = config
        self._published = _PublishedKeys(config.jwks_url) if config.jwks_url else None

    async def identify(self, token: str) -> Caller | None:
        """Raises `Unavailable` if the provider's keys cannot be had, and `Forbidden` if the claims name no caller."""
        try:
            header = jwt.get_unverified_header(token)
        except (jwt.PyJWTError, RecursionError):
            return None
        if header.get("alg") not in self._config.algorithms:
            return None
        for key in await self._published.named(header.get("kid")) if self._published else [self._config.secret]:
            if caller := await asyncio.to_thread(self._verify, token, key):
                return caller
        return None

    def expiry_of(self, token: str) -> float:
        """When `identify` stops accepting a token. The signature is not checked."""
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
            if int(claims.get("nbf", 0)) > time.time() + max(config.leeway, EARLY_LEEWAY):
                raise jwt.ImmatureSignatureError
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError) as error:  # TypeError: another kind of key
            logger.debug("A token was refused: %s", type(error).__name__)
            return None
        return self._caller_in(claims)

    def _caller_in(self, claims: dict[str, Any]) -> Caller:
        """A claim that the manifest names never falls back to a default that grants more."""
        names = self._config.claims
        found = {field: value for field, name in names if (value := _claim(claims, name)) is not None}
        for field in ("user", *sorted({"workspace", "agents"} & names.model_fields_set)):
            if field not in found:
                raise Forbidden(f"The token lacks the claim '{getattr(names, field)}'.")
        found.setdefault("can_approve", "can_approve" not in names.model_fields_set)
        try:
            who = _Identity.model_validate(found)
        except ValidationError as error:
            field = str(error.errors()[0]["loc"][0])
            raise Forbidden(f"The token's claim '{getattr(names, field)}' cannot be read as `{field}`.") from None
        return Caller(who.user, who.workspace, who.roles, who.agents, who.can_approve)


class _Identity(BaseModel, coerce_numbers_to_str=True):
    user: str = Field(min_length=1)
    workspace: str = Field(default="default", min_length=1)
    roles: tuple[str, ...] = ()
    agents: tuple[str, ...] | None = None
    can_approve: bool = True

    @field_validator("roles", "agents", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        """Names also come as words, or as the keys of a map, as Zitadel's roles do."""
        if isinstance(value, dict):
            return [name for name, held in cast("dict[str, Any]", value).items() if held not in (False, None)]
        return value.split() if isinstance(value, str) else value


def _claim(claims: Any, name: str) -> Any:
    """A claim's own name may hold dots, as a URL does."""
    if not isinstance(claims, dict):
        return None
    known = cast("dict[str, Any]", claims)
    if name in known:
        return known[name]
    outer = max((key for key in known if name.startswith(f"{key}.")), key=len, default=None)
    return None if outer is None else _claim(known[outer], name.removeprefix(f"{outer}."))


class _PublishedKeys:
    """A provider's key set. While the provider is down, the last one stays in use."""

    def __init__(self, url: str) -> None:
        self._client = jwt.PyJWKClient(url, cache_jwk_set=False, timeout=5)
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at = self._tried_at = -math.inf
        self._fetching = asyncio.Lock()

    async def named(self, key_id: str | None) -> list[Any]:
        known = self._matching(key_id)
        if known and (time.monotonic() < self._fetched_at + KEYS_LAST or self._fetching.locked()):
            return known
        async with self._fetching:
            if time.monotonic() >= self._tried_at + COOL_DOWN:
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
