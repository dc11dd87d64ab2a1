"""Push notifications. Each webhook has a stored place in its run's log, from which its letters go to the outbox."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from typing import Any

from a2a.compat.v0_3.conversions import to_compat_task
from a2a.types import StreamResponse, Task, TaskPushNotificationConfig
from google.protobuf.json_format import MessageToDict
from pydantic import BaseModel

from agentpool.errors import InvalidRequest, NotFound, Unavailable
from agentpool.events import Event, RunResumed, RunStarted, RunWaiting
from agentpool.messages import now
from agentpool.records import Cursor, Run
from agentpool.requests import Caller
from agentpool.service import OutboxMessage, PoolService, WebhookRequest, digest
from agentpool.urls import UrlScreen
from agentpool_server.protocols.a2a import converter
from agentpool_server.protocols.a2a.routes import A2aCall
from agentpool_server.shared.consumers import RunFollower

WEBHOOKS = "a2a.push"
PLACES = "a2a.push.place"
"""How far each webhook has been told. One that has had its task's ending has no place."""
TELLERS = "a2a.push.teller"
"""The process that tells each webhook. Another takes over once that one is gone."""
ADOPT_EVERY = 5

MAX_PER_TASK = 10
PATIENCE = timedelta(minutes=2)


class PushSubscription(BaseModel):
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
        """Tells it from a webhook that has taken its place."""
        return digest(self.model_dump(mode="json"))

    @property
    def headers(self) -> dict[str, str]:
        authorization = self.credentials and f"{self.scheme or 'Bearer'} {self.credentials}"
        headers = {"x-a2a-notification-token": self.token, "authorization": authorization}
        return {name: value.strip() for name, value in headers.items() if value}

    def shown(self) -> TaskPushNotificationConfig:
        """What its owner gets back: all but the credentials."""
        authentication = {"scheme": self.scheme} if self.scheme else None
        return TaskPushNotificationConfig(
            id=self.id, task_id=self.task_id, url=self.url, token=self.token, authentication=authentication
        )

    def body(self, task: Task) -> dict[str, Any]:
        if self.legacy:
            return to_compat_task(task).model_dump(mode="json", by_alias=True, exclude_none=True)
        return MessageToDict(StreamResponse(task=task))


class PushNotifications:
    """A webhook is seen only by the user who set it."""

    def __init__(self, service: PoolService) -> None:
        self._runner = service.runs
        self._notes = service.notes
        self._screen = UrlScreen(service.manifest.server.allow_private_urls)
        self._deliveries: dict[str, asyncio.Task[None]] = {}
        self._outbox = service.outbox
        self._outbox.packers[WEBHOOKS] = self._pack

    @asynccontextmanager
    async def delivering(self) -> AsyncGenerator[None]:
        await self._adopt()
        adopting = asyncio.create_task(self._keep_adopting())
        try:
            yield
        finally:
            for delivery in (deliveries := [adopting, *self._deliveries.values()]):
                delivery.cancel()
            await asyncio.gather(*deliveries, return_exceptions=True)

    async def check(self, config: TaskPushNotificationConfig) -> None:
        """Raises `InvalidRequest` for a webhook that could not be told."""
        texts = (config.id, config.token, config.authentication.scheme, config.authentication.credentials)
        if not all(text.isascii() and text.isprintable() and len(text) <= 8192 for text in texts):
            raise InvalidRequest("A webhook's id, token and authentication must each be a line of printable ASCII.")
        await self._screen.check(config.url)

    async def put(self, call: A2aCall, run: Run, config: TaskPushNotificationConfig, position: int) -> PushSubscription:
        """Store a webhook that has been checked, and tell it of the changes after a position in the run's log."""
        webhook = PushSubscription(
            id=config.id or run.id,
            task_id=run.id,
            owner=call.caller,
            legacy=call.legacy,
            url=config.url,
            token=config.token,
            scheme=config.authentication.scheme,
            credentials=config.authentication.credentials,
        )
        existing = await self.of(call.caller, run)
        if webhook in existing:
            return webhook
        if sum(other.id != webhook.id for other in existing) >= MAX_PER_TASK:
            raise InvalidRequest(f"A task can have at most {MAX_PER_TASK} webhooks.")
        await self._notes.put(run.session_id, TELLERS, webhook.key, self._runner.process_id)
        await self._notes.put(run.session_id, PLACES, webhook.key, position)
        await self._notes.put(run.session_id, WEBHOOKS, webhook.key, webhook.model_dump(mode="json"))
        self._start(run.session_id, webhook, position)
        return webhook

    async def of(self, caller: Caller, run: Run) -> list[PushSubscription]:
        notes = await self._notes.find(caller, WEBHOOKS, session_id=run.session_id)
        webhooks = (PushSubscription.model_validate(note.value) for note in notes)
        return [webhook for webhook in webhooks if (webhook.task_id, webhook.owner.user) == (run.id, caller.user)]

    async def delete(self, run: Run, webhook: PushSubscription) -> None:
        self._stop(webhook)
        for kind in (WEBHOOKS, PLACES, TELLERS):
            await self._notes.put(run.session_id, kind, webhook.key, None)

    async def _keep_adopting(self) -> None:
        while True:
            await asyncio.sleep(ADOPT_EVERY)
            with suppress(NotFound, Unavailable):
                await self._adopt()

    async def _adopt(self) -> None:
        """Go on with the webhooks that no living process tells."""
        places = [place for place in await self._notes.find(None, PLACES) if place.key not in self._deliveries]
        if not places:
            return
        tellers = {note.key: note.value for note in await self._notes.find(None, TELLERS)}
        others = await self._runner.living_processes() - {self._runner.process_id}
        for session_id, key, _ in places:
            if tellers.get(key) not in others:
                await self._take_over(session_id, key, tellers.get(key))

    async def _take_over(self, session_id: str, key: str, gone: str | None) -> None:
        me = self._runner.process_id
        if await self._notes.update(session_id, TELLERS, key, lambda teller: me if teller == gone else teller) != me:
            return
        webhook = await self._stored(session_id, key)
        places = await self._notes.find(None, PLACES, key=key)
        if webhook and places and key not in self._deliveries:
            self._start(session_id, webhook, places[0].value)

    async def _stored(self, session_id: str, key: str) -> PushSubscription | None:
        notes = await self._notes.find(None, WEBHOOKS, session_id=session_id, key=key)
        return PushSubscription.model_validate(notes[0].value) if notes else None

    def _start(self, session_id: str, webhook: PushSubscription, position: int) -> None:
        def forget(delivery: asyncio.Task[None]) -> None:
            if self._deliveries.get(webhook.key) is delivery:
                del self._deliveries[webhook.key]

        self._stop(webhook)
        self._deliveries[webhook.key] = asyncio.create_task(self._deliver(session_id, webhook, position))
        self._deliveries[webhook.key].add_done_callback(forget)

    def _stop(self, webhook: PushSubscription) -> None:
        if delivery := self._deliveries.get(webhook.key):
            delivery.cancel()

    async def _deliver(self, session_id: str, webhook: PushSubscription, position: int) -> None:
        async def on_event(event: Event, cursor: Cursor) -> None:
            if isinstance(event, RunStarted | RunResumed | RunWaiting):
                status = converter.stopped(run, event) if isinstance(event, RunWaiting) else converter.working(run)
                await self._notify(session_id, webhook, converter.task_of(run, status), cursor.position)
                await self._notes.put(session_id, PLACES, webhook.key, cursor.position)

        with suppress(NotFound, Unavailable):  # the webhook was deleted, or whoever adopts it goes on from its place
            run = await self._runner.get(webhook.owner, webhook.task_id)
            after = Cursor(run.id, position)
            await RunFollower(self._runner, run, on_event, after=after, through_waits=True, owns=False).follow()
            ended = await self._runner.get(webhook.owner, run.id)
            await self._notify(session_id, webhook, converter.task_of(ended), None)
            for kind in (PLACES, TELLERS):
                await self._notes.put(session_id, kind, webhook.key, None)

    async def _notify(self, session_id: str, webhook: PushSubscription, task: Task, position: int | None) -> None:
        if await self._stored(session_id, webhook.key) != webhook:
            raise NotFound("Another process has deleted or replaced the webhook.")
        letter = OutboxMessage(
            id=digest(webhook.version, position),
            kind=WEBHOOKS,
            address=f"{session_id} {webhook.version} {webhook.key}",
            subject=f"task {task.id}",
            run_id=task.id,
            body=webhook.body(task),
            expires_at=now() + PATIENCE,
        )
        await self._outbox.post(letter)

    async def _pack(self, letter: OutboxMessage) -> WebhookRequest | None:
        session_id, version, key = letter.address.split(" ", 2)
        webhook = await self._stored(session_id, key)
        if webhook is None or webhook.version != version:
            return None
        return WebhookRequest(webhook.url, letter.body, self._screen, webhook.headers)
