"""Limits on runs: how many may be active or queued, and how often they may be submitted.

The `limits` library is imported only when there is a rate to count.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import Connection

from agentpool import open_files
from agentpool.errors import ManifestError, TooManyRequests, Unavailable
from agentpool.extras import install_advice
from agentpool.manifest import Manifest
from agentpool.manifest.settings import LimitsConfig
from agentpool.records import Run, Session
from agentpool.requests import RunRequest
from agentpool.store import runs, sessions

if TYPE_CHECKING:
    from limits.aio.storage import Storage

logger = logging.getLogger(__name__)

RETRY_AFTER = 5
"""The seconds in `Retry-After` for a full queue. A guess, since no one knows when a run will end."""
REDIS_TIMEOUT = 5
STARTS_PER_ITERATION = 32
EXEMPT_ORIGINS = ("python", "cli", "eval")
"""The origins that do not come through a server."""


@dataclass(frozen=True, slots=True)
class RunCapacity:
    """The limits on active and queued runs, for one process. Runs are counted inside the caller's transaction."""

    limits: LimitsConfig
    process_id: str
    load: int
    """Upper bound on this process's active runs. Below the limit, the count query is skipped."""

    @property
    def max_active(self) -> int:
        """`limits.concurrent_runs`, or fewer if the process may not open enough files."""
        return open_files.max_runs(self.limits.concurrent_runs, self.limits.queued_runs)

    def admits(self, connection: Connection, session: Session) -> bool:
        """Whether one more run of this session's owner may start."""
        is_full = self.load >= self.max_active and self._free_slots(connection) <= 0
        return not is_full and self._free_user_slots(connection, session) > 0

    def startable(self, connection: Connection, queued: Iterable[Run]) -> list[Run]:
        """The queued runs that can start now, oldest first. A user who is at the limit does not delay other users."""
        free = self._free_slots(connection)
        free_by_user: dict[tuple[str, str], int] = {}
        chosen: list[Run] = []
        for run in sorted(queued, key=lambda run: run.created_at):
            if len(chosen) >= free:
                break
            if not (session := sessions.by_id(connection, run.session_id)):
                continue
            if (owner := (session.workspace, session.user)) not in free_by_user:
                free_by_user[owner] = self._free_user_slots(connection, session)
            if free_by_user[owner] > 0 and (due := runs.next_to_start(connection, session.id)) and due.id == run.id:
                free_by_user[owner] -= 1
                chosen.append(run)
        return chosen

    def check_queue(self, connection: Connection, session: Session, unfinished: Sequence[Run]) -> None:
        """Raises `TooManyRequests` unless one more run may be queued behind the session's `unfinished` runs."""
        limits, per_user = self.limits, self.limits.queued_runs_per_user
        if unfinished and sum(run.status == "queued" for run in unfinished) >= limits.queued_runs_per_session:
            whose = "This session's"
        elif per_user is not None and runs.count_of_owner(connection, session, "queued") >= per_user:
            whose = "This user's"
        elif runs.count_queued_for(connection, self.process_id) >= limits.queued_runs:
            whose = "The server's"
        else:
            return
        raise TooManyRequests(f"{whose} queue of runs is full.", RETRY_AFTER)

    def _free_slots(self, connection: Connection) -> int:
        return self.max_active - runs.count_in_process(connection, self.process_id, "running")

    def _free_user_slots(self, connection: Connection, session: Session) -> int:
        cap = self.limits.concurrent_runs_per_user
        return self.limits.concurrent_runs if cap is None else cap - runs.count_of_owner(connection, session, "running")


class StartPacer:
    """Spreads a burst of runs over iterations of the event loop, so that other requests are served in between."""

    def __init__(self) -> None:
        self._started = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def wait(self) -> None:
        loop = asyncio.get_running_loop()
        if not self._started:
            loop.call_soon(self._next_iteration)
        if self._started < STARTS_PER_ITERATION:
            self._started += 1
        else:
            self._waiting.append(admitted := loop.create_future())
            await admitted

    def _next_iteration(self) -> None:
        self._started = min(len(self._waiting), STARTS_PER_ITERATION)
        for _ in range(self._started):
            if not (admitted := self._waiting.popleft()).cancelled():
                admitted.set_result(None)
        if self._started:
            asyncio.get_running_loop().call_soon(self._next_iteration)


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
