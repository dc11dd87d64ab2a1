"""JSON Web Tokens."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from typing import Any, cast

import jwt
from pydantic import BaseModel, Field, ValidationError, field_validator

from agentpool.errors import Unavailable
from agentpool.manifest.access import JwtConfig
from agentpool.requests import Caller

logger = logging.getLogger(__name__)

KEYS_LAST = 300
COOL_DOWN = 5
"""Seconds between two fetches, however many tokens name a key that is not known."""


class Tokens:
    def __init__(self, config: JwtConfig) -> None:
        self._config = config
        self._published = _PublishedKeys(config.jwks_url) if config.jwks_url else None

    async def identify(self, token: str) -> Caller | None:
        """Raises `Unavailable` if the provider's keys cannot be had."""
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
                options={"require": ["exp", "iss", "aud"], "verify_iat": False},
            )
            found = {field: value for field, name in config.claims if (value := _claim(claims, name)) is not None}
            who = _Identity.model_validate(found)
        except (jwt.PyJWTError, ValidationError, TypeError, OverflowError) as error:  # TypeError: another kind of key
            logger.debug("A token was refused: %s", type(error).__name__)
            return None
        return Caller(who.user, who.workspace, who.roles, who.agents, who.can_approve)


class _Identity(BaseModel):
    user: str = Field(min_length=1)
    workspace: str = Field(default="default", min_length=1)
    roles: tuple[str, ...] = ()
    agents: tuple[str, ...] | None = None
    can_approve: bool = True

    @field_validator("roles", "agents", mode="before")
    @classmethod
    def _words_are_a_list(cls, value: Any) -> Any:
        return value.split() if isinstance(value, str) else value


def _claim(claims: Any, name: str) -> Any:
    """A claim's own name may hold dots, as a URL does."""
    if not isinstance(claims, dict):
        return None
    known = cast("dict[str, Any]", claims)
    outer, dot, inner = name.partition(".")
    return known.get(name) if name in known or not dot else _claim(known.get(outer), inner)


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
