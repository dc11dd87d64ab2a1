"""Posts to webhooks. A letter is stored first, and then sent by whichever process takes it."""

from __future__ import annotations

import asyncio
import hashlib
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2
from sqlalchemy import Connection

from agentpool.automation.loops import IDLE, keep_doing
from agentpool.errors import InvalidRequest, NotFound, Unavailable
from agentpool.messages import now
from agentpool.network import connection_problem, status_problem
from agentpool.store import outbox, shared_timestamps
from agentpool.store.database import Database
from agentpool.store.outbox import OutboxMessage
from agentpool.urls import UrlScreen

logger = logging.getLogger(__name__)

TIMEOUT = 15
LEASE = timedelta(seconds=TIMEOUT + 10)
"""A letter whose sender has said nothing for this long is sent again."""
PAUSES = (1, 4, 15, 60, 300, 900)
"""The seconds before each further try. The last repeats."""
LONGEST_HOLD = 3600
AT_ONCE = 200


@dataclass(frozen=True, slots=True)
class WebhookRequest:
    """A letter as it goes over the wire."""

    url: str
    body: Any
    screen: UrlScreen
    headers: Mapping[str, str] = field(default_factory=dict[str, str])
    gap: float = 0
    """The seconds that the receiver wants between two posts to this URL."""
    on_sent: Callable[[Connection], None] | None = None
    """Runs in the transaction that records the delivery."""


Packer = Callable[[OutboxMessage], Awaitable[WebhookRequest | None]]
"""Gives None for a letter that is no longer wanted. Raises `NotFound` if a later try may find the address."""


@dataclass(frozen=True, slots=True)
class _Result:
    problem: str | None = None
    final: bool = False
    hold: float = 0
    """The seconds for which the receiver wants no more posts."""


def digest(*parts: object) -> str:
    """An id that every process arrives at."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Outbox:
    """A letter arrives once, unless its sender dies, or the answer is lost, after the receiver has it."""

    def __init__(self, database: Database) -> None:
        self.packers: dict[str, Packer] = {}
        """By the kind of letter. This process leaves the other kinds alone."""
        self._database = database
        self._news = asyncio.Event()
        self._sending: dict[str, asyncio.Task[None]] = {}

    async def post(self, letter: OutboxMessage) -> None:
        await self._database.write(outbox.post, letter)
        self.wake()

    def wake(self) -> None:
        self._news.set()

    @asynccontextmanager
    async def running(self) -> AsyncGenerator[None]:
        looking = asyncio.create_task(keep_doing("look into the outbox", self._round, self._news))
        try:
            yield
        finally:
            looking.cancel()
            # A post that was cut off would be sent again.
            await asyncio.wait([looking, *self._sending.values()], timeout=LEASE.total_seconds())
            for task in self._sending.values():
                task.cancel()

    async def _round(self) -> float:
        for letter in await self._database.read(outbox.foremost, list(self.packers), 2 * AT_ONCE):
            if (early := (letter.due_at - now()).total_seconds()) > 0:
                return min(early, IDLE)
            if letter.id not in self._sending and len(self._sending) < AT_ONCE:
                self._sending[letter.id] = asyncio.create_task(self._deliver(letter))
        return IDLE

    async def _deliver(self, letter: OutboxMessage) -> None:
        try:
            await self._attempt(letter)
            self.wake()
        except Exception as error:  # it is still pending, and a later round finds it
            if not isinstance(error, Unavailable):
                logger.exception("Cannot tell a webhook about %s", letter.subject)
        finally:
            del self._sending[letter.id]

    async def _attempt(self, letter: OutboxMessage) -> None:
        try:
            parcel, result = await self.packers[letter.kind](letter), _Result("It is no longer wanted.", final=True)
        except NotFound as error:
            parcel, result = None, _Result(str(error))
        url = digest(parcel and parcel.url)
        if not (taken := await self._database.write(_take, letter, url, parcel.gap if parcel else 0)):
            return
        if parcel:
            result = await _send(parcel, letter.id)
        left = await self._database.sync(_record, taken, url, result, parcel)
        if left and left.status == "failed" and (parcel or not result.final):
            logger.warning("Gave up telling a webhook about %s. %s", letter.subject, result.problem)


def _take(connection: Connection, letter: OutboxMessage, url: str, gap: float) -> OutboxMessage | None:
    if (pace := shared_timestamps.get(connection, "pace", url)) and pace.at > now():
        outbox.change(connection, letter, due_at=pace.at)
        return None
    taken = outbox.change(connection, letter, attempts=letter.attempts + 1, due_at=now() + LEASE)
    if taken and gap:
        shared_timestamps.advance(connection, "pace", url, now() + timedelta(seconds=gap))
    return taken


def _record(
    connection: Connection, letter: OutboxMessage, url: str, result: _Result, parcel: WebhookRequest | None
) -> OutboxMessage | None:
    if result.hold:
        shared_timestamps.advance(connection, "pace", url, now() + timedelta(seconds=result.hold))
    again = now() + timedelta(seconds=max(result.hold, PAUSES[min(letter.attempts, len(PAUSES)) - 1]))
    if result.problem and not result.final and again < letter.expires_at:
        return outbox.change(connection, letter, due_at=again, problem=result.problem)
    status = "failed" if result.problem else "sent"
    finished = outbox.change(connection, letter, status=status, problem=result.problem, body=None)
    if finished and status == "sent" and parcel and parcel.on_sent:
        parcel.on_sent(connection)
    return finished


async def _send(parcel: WebhookRequest, letter_id: str) -> _Result:
    headers = {**parcel.headers, "webhook-id": letter_id}
    try:
        async with (
            asyncio.timeout(TIMEOUT),
            parcel.screen.client() as client,
            client.stream("POST", parcel.url, json=parcel.body, headers=headers) as response,
        ):
            pass  # the body, which may be of any size, stays unread
    except (httpx2.HTTPError, TimeoutError) as error:
        return _Result(f"It could not be reached ({connection_problem(error) or type(error).__name__}).")
    except httpx2.InvalidURL:
        return _Result("Its URL is not valid.", final=True)
    except InvalidRequest as error:
        return _Result(str(error), final=True)
    if response.is_success:
        return _Result(hold=_hold_of(response))
    passing = response.is_server_error or response.status_code in (407, 408, 429)
    problem = f"It answered {response.status_code}."
    if meaning := status_problem(response.status_code):  # without the new address, which may be as secret as the old
        problem += f" That means that {meaning}."
    return _Result(problem, not passing, _hold_of(response))


def _hold_of(response: httpx2.Response) -> float:
    headers, seconds = response.headers, 0.0
    used_up = headers.get("x-ratelimit-remaining") == "0"  # Discord's warning that the next post would get 429
    asked = headers.get("retry-after") or (used_up and headers.get("x-ratelimit-reset-after")) or "0"
    try:
        seconds = float(asked)
    except ValueError:
        with suppress(ValueError, TypeError, OverflowError):
            seconds = (parsedate_to_datetime(asked) - now()).total_seconds()
    return min(seconds, LONGEST_HOLD) if seconds > 0 else 0
