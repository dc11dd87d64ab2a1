"""Delivery to webhooks, with retries. A message is stored first, and then sent by whichever process leases it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import httpx2
from sqlalchemy import Connection

from agentpool.automation.polling import IDLE_INTERVAL, poll_forever
from agentpool.errors import InvalidRequest, NotFound, Unavailable
from agentpool.ids import stable_id
from agentpool.messages import now
from agentpool.network import connection_problem, status_problem
from agentpool.store import outbox, shared_timestamps
from agentpool.store.database import Database
from agentpool.store.outbox import OutboxAddress, OutboxMessage
from agentpool.store.shared_timestamps import TimestampKey
from agentpool.urls import UrlScreen

logger = logging.getLogger(__name__)

AddressT = TypeVar("AddressT", bound=OutboxAddress)

TIMEOUT = 15
LEASE = timedelta(seconds=TIMEOUT + 10)
"""A message is sent again if its sender has recorded no result within this time."""
RETRY_DELAYS = (1, 4, 15, 60, 300, 900)
"""Seconds before each retry. The last repeats."""
MAX_RETRY_AFTER = 3600
MAX_CONCURRENT = 200
FLUSH_INTERVAL = 0.05


@dataclass(frozen=True, slots=True)
class WebhookRequest:
    """The HTTP request that delivers a message."""

    url: str
    body: Any
    screen: UrlScreen
    headers: Mapping[str, str] = field(default_factory=dict[str, str])
    min_interval: float = 0
    """Seconds that the receiver requires between two requests to this URL."""
    on_sent: Callable[[Connection], None] | None = None
    """Runs in the transaction that records the delivery."""


RequestBuilder = Callable[[AddressT, OutboxMessage], Awaitable[WebhookRequest | None]]
"""Returns None for a message that is no longer wanted. Raises `NotFound` if a retry may find the address."""


@dataclass(frozen=True, slots=True)
class _SendResult:
    problem: str | None = None
    final: bool = False
    """Whether a retry is pointless."""
    retry_after: float = 0
    """Seconds for which the receiver accepts no more requests."""


class Outbox:
    """Sends stored messages. One arrives twice only if its sender dies, or the response is lost, after delivery."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._builders: dict[str, RequestBuilder[Any]] = {}
        self._wakeup = asyncio.Event()
        self._sending: dict[str, asyncio.Task[None]] = {}

    def register(self, address_type: type[AddressT], build_request: RequestBuilder[AddressT]) -> None:
        """Deliver the messages with this type of address. Those of other types are left to other processes."""
        self._builders[address_type.kind] = build_request

    async def enqueue(self, message: OutboxMessage) -> None:
        await self._database.write(outbox.insert, message)
        self.wake()

    def wake(self) -> None:
        self._wakeup.set()

    async def flush(self, address_type: type[OutboxAddress], seconds: float) -> None:
        """Wait until each message with this type of address has been tried, but no longer than `seconds`."""
        self.wake()
        with suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(seconds):
                while await self._database.read(outbox.has_untried, address_type.kind):  # noqa: ASYNC110
                    await asyncio.sleep(FLUSH_INTERVAL)

    @asynccontextmanager
    async def running(self) -> AsyncGenerator[None]:
        polling = asyncio.create_task(poll_forever("read the outbox", self._poll, self._wakeup))
        try:
            yield
        finally:
            polling.cancel()
            # Let requests finish, since one that is cut off would be sent again.
            await asyncio.wait([polling, *self._sending.values()], timeout=LEASE.total_seconds())
            for task in self._sending.values():
                task.cancel()

    async def _poll(self) -> float:
        for message in await self._database.read(outbox.next_to_send, list(self._builders), 2 * MAX_CONCURRENT):
            if (due_in := (message.due_at - now()).total_seconds()) > 0:
                return min(due_in, IDLE_INTERVAL)
            if message.id not in self._sending and len(self._sending) < MAX_CONCURRENT:
                self._sending[message.id] = asyncio.create_task(self._deliver(message))
        return IDLE_INTERVAL

    async def _deliver(self, message: OutboxMessage) -> None:
        try:
            await self._attempt(message)
            self.wake()
        except Exception as error:  # the message is still pending, so a later poll finds it
            if not isinstance(error, Unavailable):
                logger.exception("Cannot tell a webhook about %s", message.subject)
        finally:
            del self._sending[message.id]

    async def _attempt(self, message: OutboxMessage) -> None:
        try:
            request = await self._builders[message.address.kind](message.address, message)
            result = _SendResult("It is no longer wanted.", final=True)
        except NotFound as error:
            request, result = None, _SendResult(str(error))
        if not (leased := await self._database.write(_lease, message, request)):
            return
        if request:
            result = await _send(request, message.id)
        recorded = await self._database.sync(_record_result, leased, request, result)
        if recorded and recorded.status == "failed" and (request or not result.final):
            logger.warning("Gave up telling a webhook about %s. %s", message.subject, result.problem)


def _rate_limit_key(request: WebhookRequest) -> TimestampKey:
    return TimestampKey("rate_limit", name=stable_id(request.url))


def _delay_requests(connection: Connection, request: WebhookRequest, seconds: float) -> None:
    if seconds:
        shared_timestamps.advance(connection, _rate_limit_key(request), now() + timedelta(seconds=seconds))


def _lease(connection: Connection, message: OutboxMessage, request: WebhookRequest | None) -> OutboxMessage | None:
    """Reserve a message for one attempt. None if another process has, or if the URL's rate limit postpones it."""
    if request and (limit := shared_timestamps.get(connection, _rate_limit_key(request))) and limit.at > now():
        outbox.update(connection, message, due_at=limit.at)
        return None
    leased = outbox.update(connection, message, attempts=message.attempts + 1, due_at=now() + LEASE)
    if leased and request:
        _delay_requests(connection, request, request.min_interval)
    return leased


def _record_result(
    connection: Connection, message: OutboxMessage, request: WebhookRequest | None, result: _SendResult
) -> OutboxMessage | None:
    if request:
        _delay_requests(connection, request, result.retry_after)
    backoff = RETRY_DELAYS[min(message.attempts, len(RETRY_DELAYS)) - 1]
    retry_at = now() + timedelta(seconds=max(result.retry_after, backoff))
    if result.problem and not result.final and retry_at < message.expires_at:
        return outbox.update(connection, message, due_at=retry_at, problem=result.problem)
    status = "failed" if result.problem else "sent"
    finished = outbox.update(connection, message, status=status, problem=result.problem, body=None)
    if finished and status == "sent" and request and request.on_sent:
        request.on_sent(connection)
    return finished


async def _send(request: WebhookRequest, message_id: str) -> _SendResult:
    headers = {**request.headers, "webhook-id": message_id}
    try:
        async with (
            asyncio.timeout(TIMEOUT),
            request.screen.client() as client,
            client.stream("POST", request.url, json=request.body, headers=headers) as response,
        ):
            pass  # the body may be of any size, so it stays unread
    except (httpx2.HTTPError, TimeoutError) as error:
        return _SendResult(f"It could not be reached ({connection_problem(error) or type(error).__name__}).")
    except httpx2.InvalidURL:
        return _SendResult("Its URL is not valid.", final=True)
    except InvalidRequest as error:
        return _SendResult(str(error), final=True)
    if response.is_success:
        return _SendResult(retry_after=_retry_after(response))
    is_transient = response.is_server_error or response.status_code in (407, 408, 429)
    problem = f"It answered {response.status_code}."
    if meaning := status_problem(response.status_code):  # omits a redirect's target, which may be a secret too
        problem += f" That means that {meaning}."
    return _SendResult(problem, not is_transient, _retry_after(response))


def _retry_after(response: httpx2.Response) -> float:
    headers, seconds = response.headers, 0.0
    exhausted = headers.get("x-ratelimit-remaining") == "0"  # Discord's warning that the next request would get 429
    value = headers.get("retry-after") or (exhausted and headers.get("x-ratelimit-reset-after")) or "0"
    try:
        seconds = float(value)
    except ValueError:
        with suppress(ValueError, TypeError, OverflowError):
            seconds = (parsedate_to_datetime(value) - now()).total_seconds()
    return min(seconds, MAX_RETRY_AFTER) if seconds > 0 else 0
