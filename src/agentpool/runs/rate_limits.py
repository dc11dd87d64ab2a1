"""Rate limits. The `limits` library is imported only when there is something to count."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from agentpool.errors import ManifestError, TooManyRequests, Unavailable
from agentpool.extras import install_advice
from agentpool.manifest import Manifest
from agentpool.requests import RunRequest

if TYPE_CHECKING:
    from limits.aio.storage import Storage

logger = logging.getLogger(__name__)

REDIS_TIMEOUT = 5
EXEMPT_ORIGINS = ("python", "cli", "eval")
"""The origins that do not come through a server."""


class RateQuota(NamedTuple):
    rate: str
    key: tuple[str, ...]
    what: str
    """What is counted, as in "Too many …"."""


class RateMeter:
    """Counts against quotas in fixed windows. A window opens with its first count."""

    def __init__(self, storage: Storage | None = None) -> None:
        self._storage = storage

    async def count(self, *quotas: RateQuota) -> None:
        """Charge each quota once. If one is used up, raises `TooManyRequests` and charges none."""
        await self.check(*quotas)
        await self._enforce(quotas, charge=True)

    async def check(self, *quotas: RateQuota) -> None:
        """Raises like `count`, but charges nothing."""
        if self._storage:
            await self._enforce(quotas, charge=False)

    async def _enforce(self, quotas: Iterable[RateQuota], *, charge: bool) -> None:
        from limits import parse
        from limits.aio.storage import MemoryStorage
        from limits.aio.strategies import FixedWindowRateLimiter

        self._storage = self._storage or MemoryStorage()
        limiter = FixedWindowRateLimiter(self._storage)
        for quota in quotas:
            # The library joins a key's parts with slashes, which names may hold too.
            rate, key = parse(quota.rate), ascii(quota.key)
            if not await (limiter.hit if charge else limiter.test)(rate, key):
                wait = math.ceil((await limiter.get_window_stats(rate, key)).reset_time - time.time())
                raise TooManyRequests(f"Too many {quota.what}: the limit is {quota.rate}.", max(wait, 1))


class RateLimiter:
    """Applies the manifest's `server.rate_limits` to submitted runs."""

    def __init__(self) -> None:
        self._meter = RateMeter()
        self._storage_errors: tuple[type[Exception], ...] = ()

    @asynccontextmanager
    async def connected(self, manifest: Manifest) -> AsyncGenerator[None]:
        """Connect to Redis, if the manifest names it. Raises `ManifestError` if it cannot be used."""
        if (url := manifest.server.rate_limits.storage) == "memory":
            yield
            return
        loc = ("server", "rate_limits", "storage")
        try:
            from limits.aio.storage import RedisStorage
            from redis import RedisError
            from redis.asyncio import BlockingConnectionPool

            timeouts = dict.fromkeys(("timeout", "socket_timeout", "socket_connect_timeout"), REDIS_TIMEOUT)
            connections: Any = BlockingConnectionPool.from_url(url, **timeouts)  # pyright: ignore[reportUnknownMemberType]
        except ImportError:
            raise ManifestError([manifest.problem(loc, f"Redis {install_advice('redis')}")]) from None
        except ValueError:
            raise ManifestError([manifest.problem(loc, "this is no valid Redis URL")]) from None
        storage = RedisStorage(url, implementation="redispy", key_prefix="agentpool", connection_pool=connections)
        self._meter, self._storage_errors = RateMeter(storage), (RedisError,)
        try:
            yield
        finally:
            await connections.aclose()

    async def count(self, manifest: Manifest, request: RunRequest, *, stored: bool = False) -> None:
        """Count one run. `stored` is for a stored agent, whose name is unique only within its workspace.

        Raises:
            TooManyRequests: A limit is used up.
            Unavailable: Redis failed.
        """
        config, caller = manifest.server.rate_limits, request.caller
        quotas: list[RateQuota] = []
        if config.per_user:
            quotas.append(RateQuota(config.per_user, ("user", caller.workspace, caller.user), "runs for one user"))
        if config.per_agent:
            agent = (caller.workspace, request.node) if stored else (request.node,)
            quotas.append(RateQuota(config.per_agent, ("agent", *agent), f"runs of {request.node}"))
        if not quotas or request.origin in EXEMPT_ORIGINS:
            return
        try:
            await self._meter.count(*quotas)
        except self._storage_errors as error:
            logger.error("Cannot count runs in Redis: %s", error)
            raise Unavailable("The rate limits cannot be checked at the moment. Try again soon.") from None
