"""Push notifications: a client's webhook is sent its task whenever the task's state changes.

For each subscription, one process follows the run's log from a stored position and puts notifications into the outbox.
If that process dies, another takes the subscription over.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any

from a2a.compat.v0_3.conversions import to_compat_task
from a2a.types import StreamResponse, Task, TaskPushNotificationConfig, TaskStatus
from google.protobuf.json_format import MessageToDict
from pydantic import BaseModel

from agentpool.errors import InvalidRequest, NotFound, Unavailable
from agentpool.events import Event, RunResumed, RunStarted, RunWaiting
from agentpool.ids import stable_id
from agentpool.messages import now
from agentpool.records import Cursor, Run
from agentpool.requests import Caller
from agentpool.service import OutboxMessage, PoolService, PushAddress, WebhookRequest
from agentpool.urls import UrlScreen
from agentpool_server.protocols.a2a.converter import prompt_history, to_task, waiting_status, working_status
from agentpool_server.protocols.a2a.messages import A2aCall
from agentpool_server.protocols.a2a.push_notes import POSITION_NOTE, PROCESS_NOTE, SUBSCRIPTION_NOTE, TAKEOVER_INTERVAL
from agentpool_server.shared.consumers import RunFollower

MAX_PER_TASK = 10
RETRY_FOR = timedelta(minutes=2)


class PushSubscription(BaseModel):
    """A client's webhook for one task. It is stored as a secret note, so keep the field names."""

    id: str
    task_id: str
    owner: Caller
    legacy: bool
    url: str
    token: str
    scheme: str
    credentials: str

    @property
    def key(self) -> str:
        return f"{self.task_id} {self.id} {self.owner.user}"

    @property
    def version(self) -> str:
        """Distinguishes this subscription from one that replaces it under the same key."""
        return stable_id(self.model_dump(mode="json"))

    @property
    def headers(self) -> dict[str, str]:
        authorization = self.credentials and f"{self.scheme or 'Bearer'} {self.credentials}"
        headers = {"x-a2a-notification-token": self.token, "authorization": authorization}
        return {name: value.strip() for name, value in headers.items() if value}

    def to_config(self) -> TaskPushNotificationConfig:
        """The subscription as its owner may read it, without the credentials."""
        authentication = {"scheme": self.scheme} if self.scheme else None
        return TaskPushNotificationConfig(
            id=self.id, task_id=self.task_id, url=self.url, token=self.token, authentication=authentication
        )

    def body(self, task: Task) -> dict[str, Any]:
        if self.legacy:
            return to_compat_task(task).model_dump(mode="json", by_alias=True, exclude_none=True)
        return MessageToDict(StreamResponse(task=task))


class PushNotifications:
    """Stores subscriptions and follows their runs. A subscription is visible only to the user who created it."""

    def __init__(self, service: PoolService) -> None:
        self._runner = service.runs
        self._notes = service.notes
        self._secrets = service.secret_notes
        self._screen = UrlScreen(service.manifest.server.allow_private_urls)
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._unreadable: set[str] = set()
        """The keys of subscriptions that another key encrypted, which are tried again only after a restart."""
        self._outbox = service.outbox

    @asynccontextmanager
    async def lifespan(self) -> AsyncGenerator[None]:
        await self._take_over_orphans()
        takeovers = asyncio.create_task(self._take_over_periodically())
        try:
            yield
        finally:
            for task in (tasks := [takeovers, *self._followers.values()]):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def validate(self, config: TaskPushNotificationConfig) -> None:
        """Raises `InvalidRequest` for a webhook that cannot or must not be called."""
        texts = (config.id, config.token, config.authentication.scheme, config.authentication.credentials)
        if not all(text.isascii() and text.isprintable() and len(text) <= 8192 for text in texts):
            raise InvalidRequest("A webhook's id, token and authentication must each be a line of printable ASCII.")
        await self._screen.check(config.url)

    async def subscribe(
        self, call: A2aCall, run: Run, config: TaskPushNotificationConfig, position: int
    ) -> PushSubscription:
        """Store a validated webhook, and notify it of the changes after a position in the run's log."""
        subscription = PushSubscription(
            id=config.id or run.id,
            task_id=run.id,
            owner=call.caller,
            legacy=call.legacy,
            url=config.url,
            token=config.token,
            scheme=config.authentication.scheme,
            credentials=config.authentication.credentials,
        )
        existing = await self.subscriptions(call.caller, run)
        if subscription in existing:
            return subscription
        if sum(other.id != subscription.id for other in existing) >= MAX_PER_TASK:
            raise InvalidRequest(f"A task can have at most {MAX_PER_TASK} webhooks.")
        session_id, key = run.session_id, subscription.key
        await self._notes.put(session_id, PROCESS_NOTE, key, self._runner.process_id)
        await self._notes.put(session_id, POSITION_NOTE, key, position)
        await self._secrets.put(session_id, SUBSCRIPTION_NOTE, key, subscription.model_dump(mode="json"))
        self._start_following(session_id, subscription, position)
        return subscription

    async def subscriptions(self, caller: Caller, run: Run) -> list[PushSubscription]:
        stored = await self._secrets.find(caller, SUBSCRIPTION_NOTE, run.session_id)
        in_session = map(PushSubscription.model_validate, stored)
        return [s for s in in_session if (s.task_id, s.owner.user) == (run.id, caller.user)]

    async def unsubscribe(self, run: Run, subscription: PushSubscription) -> None:
        self._stop_following(subscription)
        for kind in (SUBSCRIPTION_NOTE, POSITION_NOTE, PROCESS_NOTE):
            await self._notes.put(run.session_id, kind, subscription.key, None)

    async def _take_over_periodically(self) -> None:
        while True:
            await asyncio.sleep(TAKEOVER_INTERVAL)
            with suppress(NotFound, Unavailable):
                await self._take_over_orphans()

    async def _take_over_orphans(self) -> None:
        """Follow the unfinished subscriptions that no living process follows."""
        positions = await self._notes.find(None, POSITION_NOTE)
        unfinished = [note for note in positions if not (note.key in self._followers or note.key in self._unreadable)]
        if not unfinished:
            return
        processes = {note.key: note.value for note in await self._notes.find(None, PROCESS_NOTE)}
        others = await self._runner.living_processes() - {self._runner.process_id}
        for session_id, key, _ in unfinished:
            if processes.get(key) not in others:
                await self._take_over(session_id, key, processes.get(key))

    async def _take_over(self, session_id: str, key: str, dead_process: str | None) -> None:
        me = self._runner.process_id
        owner = await self._notes.update(session_id, PROCESS_NOTE, key, lambda old: me if old == dead_process else old)
        if owner != me:
            return
        subscription = await self._load(session_id, key)
        positions = await self._notes.find(None, POSITION_NOTE, key=key)
        if subscription and positions and key not in self._followers:
            self._start_following(session_id, subscription, positions[0].value)
        elif not subscription:
            self._unreadable.add(key)

    async def _load(self, session_id: str, key: str) -> PushSubscription | None:
        stored = await self._secrets.find(None, SUBSCRIPTION_NOTE, session_id, key)
        return PushSubscription.model_validate(stored[0]) if stored else None

    def _start_following(self, session_id: str, subscription: PushSubscription, position: int) -> None:
        def forget(follower: asyncio.Task[None]) -> None:
            if self._followers.get(subscription.key) is follower:
                del self._followers[subscription.key]

        self._stop_following(subscription)
        self._unreadable.discard(subscription.key)
        self._followers[subscription.key] = asyncio.create_task(self._follow(session_id, subscription, position))
        self._followers[subscription.key].add_done_callback(forget)

    def _stop_following(self, subscription: PushSubscription) -> None:
        if follower := self._followers.get(subscription.key):
            follower.cancel()

    async def _follow(self, session_id: str, subscription: PushSubscription, position: int) -> None:
        async def on_event(event: Event, cursor: Cursor) -> None:
            if isinstance(event, RunStarted | RunResumed | RunWaiting):
                asked = event.interrupts if isinstance(event, RunWaiting) else ()
                status = waiting_status(run, subscription.owner, asked) if asked else working_status(run)
                await self._notify(run, subscription, status, cursor.position)
                await self._notes.put(session_id, POSITION_NOTE, subscription.key, cursor.position)

        with suppress(NotFound, Unavailable):  # it was deleted, or the next process continues from the stored position
            run = await self._runner.get(subscription.owner, subscription.task_id)
            after = Cursor(run.id, position)
            await RunFollower(self._runner, run, on_event, after=after, through_waits=True, owns=False).follow()
            ended = await self._runner.get(subscription.owner, run.id)
            await self._notify(ended, subscription)
            for kind in (POSITION_NOTE, PROCESS_NOTE):
                await self._notes.put(session_id, kind, subscription.key, None)

    async def _notify(
        self, run: Run, subscription: PushSubscription, status: TaskStatus | None = None, position: int | None = None
    ) -> None:
        session_id, task = run.session_id, to_task(run, subscription.owner, status)
        task.history.extend(prompt_history(run))
        if await self._load(session_id, subscription.key) != subscription:
            raise NotFound("Another process has deleted or replaced the webhook.")
        message = OutboxMessage(
            id=stable_id(subscription.version, position),
            address=PushAddress(session_id=session_id, subscription=subscription.key, version=subscription.version),
            subject=f"task {task.id}",
            run_id=task.id,
            body=subscription.body(task),
            expires_at=now() + RETRY_FOR,
        )
        await self._outbox.enqueue(message)

    async def build_request(self, address: PushAddress, message: OutboxMessage) -> WebhookRequest | None:
        """The request for a queued notification, or None if its subscription has been deleted or replaced."""
        subscription = await self._load(address.session_id, address.subscription)
        if subscription is None or subscription.version != address.version:
            return None
        return WebhookRequest(subscription.url, message.body, self._screen, subscription.headers)
