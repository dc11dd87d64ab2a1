"""The one door to triggers, executions and alerts."""

from __future__ import annotations

import asyncio
import json
import secrets
from collections.abc import AsyncGenerator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from agentpool.automation import alerts, executions, schedules
from agentpool.automation.deliveries import WebhookChallenge, read_delivery
from agentpool.automation.executions import Execution, Statistics, TriggerState
from agentpool.automation.firings import Fired, FiringService, TriggerEvent
from agentpool.automation.outbox import Outbox
from agentpool.automation.owners import lapse_of
from agentpool.automation.posts import TriggerTarget, posts_in
from agentpool.automation.scheduler import TriggerScheduler
from agentpool.automation.signatures import delivery_of
from agentpool.errors import Conflict, Forbidden, InvalidRequest, NotFound
from agentpool.messages import now
from agentpool.nodes.host import HostLookup
from agentpool.requests import Caller
from agentpool.runs import Runner
from agentpool.store import Database, Page, Run, marks

MANUAL = "manual"
HANDSHAKE = "It is a handshake of the sender, not an event."


class TriggerService:
    """A method that takes a `Caller` raises `NotFound` for a node that this caller may not use."""

    def __init__(self, database: Database, runner: Runner, hosts: HostLookup, outbox: Outbox) -> None:
        self._database = database
        self._runner = runner
        self._hosts = hosts
        self._firings = FiringService(database, runner, hosts, outbox)
        outbox.packers[alerts.NOTICE] = partial(alerts.pack, hosts)

    @asynccontextmanager
    async def running(self) -> AsyncGenerator[None]:
        """Fire triggers and check alerts. Only a network daemon does."""
        scheduler = TriggerScheduler(self._database, self._hosts, self._firings)
        tasks = [asyncio.create_task(scheduler.serve()), asyncio.create_task(self._firings.serve())]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def fire(
        self, caller: Caller, name: str, *, trigger: str | None = None, input: Any = None, key: str | None = None
    ) -> Run:
        """Start a run of the caller's own, whose alerts are checked. Without `input`, it is a time trigger's.

        A repeat with the same `key` gets the first run. Raises as `Runner.submit` does, and `Forbidden`.
        """
        post = self._managed(caller, name)
        if trigger is not None and trigger not in post.triggers:
            raise InvalidRequest(
                f"trigger: {name} has no trigger {trigger!r}. It has: {', '.join(post.triggers) or 'none'}."
            )
        timed = next((t for n, t in post.triggers.items() if t.type == "time" and trigger in (None, n)), None)
        cause = schedules.cause_at(post, timed, now()) if timed else TriggerEvent(post, trigger or MANUAL, "", None)
        if input is not None:
            cause = replace(cause, input=input, mistake=None)
        elif timed is None:
            raise InvalidRequest("input: Give one, since there is no time trigger to take the prompt from.")
        occasion = json.dumps([MANUAL, caller.workspace, caller.user, key or secrets.token_hex()])
        cause = replace(cause, occasion=occasion, overlap="allow", by=caller)
        fired = await self._firings.request(cause)
        # Without a run, a request with the same key is starting it at this moment.
        return await (self._runner.get(caller, fired.run_id) if fired.run_id else self._runner.submit(cause.request()))

    async def receive(
        self, name: str, trigger: str, headers: Mapping[str, str], body: bytes
    ) -> Fired | WebhookChallenge:
        """Fire a webhook trigger. A repeat of a request fires nothing, and gets the first one's run.

        A sender's handshake is acknowledged and fires nothing.

        Raises:
            NotFound: There is no such trigger, or it is not enabled.
            Forbidden: The signature is wrong.
            InvalidRequest, TooManyRequests, Unavailable: The run was not accepted.
        """
        posts = (post for post in posts_in(self._hosts()).values() if post.node.name == name)
        hooks = [(post, t) for post in posts if (t := post.triggers.get(trigger)) and t.enabled and t.type == "webhook"]
        for post, hook in hooks:
            if delivery_id := delivery_of(hook, headers, body):
                delivery = read_delivery(hook, headers, body)
                if delivery.is_handshake:
                    return delivery.challenge or Fired("skipped", reason=HANDSHAKE)
                default = delivery.text if delivery.payload is None else delivery.payload
                variables = {"body": delivery.text, "payload": delivery.payload}
                cause = TriggerEvent.of(post, hook, delivery.event_id or delivery_id, default, variables)
                return await self._firings.request(cause)
        if hooks:
            raise Forbidden("The signature is missing, wrong or too old.")
        raise NotFound(f"There is no webhook trigger {trigger!r} of {name!r}.")

    async def pause(self, caller: Caller, name: str) -> None:
        """Keep a node's triggers from firing, in all processes, until `resume`. Raises `Forbidden` or `Conflict`."""
        if not (post := self._managed(caller, name)).triggers:
            raise Conflict(f"{name} has no triggers to pause.")
        await self._database.sync(marks.advance, "pause", post.key, now(), caller.user)

    async def resume(self, caller: Caller, name: str) -> None:
        """Nothing is made up for. Raises `Forbidden`."""
        await self._database.sync(schedules.end_pause, self._managed(caller, name).key, now())

    async def states(self, caller: Caller, name: str) -> list[TriggerState]:
        """Raises `Forbidden`."""
        post = self._managed(caller, name)
        return await self._database.read(executions.trigger_states, post, lapse_of(self._hosts(), post.caller))

    async def executions(
        self, caller: Caller, name: str, *, triggered: bool = False, after: str | None = None, limit: int = 50
    ) -> Page[Execution]:
        """A node's runs that the caller may see, the newest first."""
        node = self._post(caller, name).node.name
        return await self._database.read(executions.recent, caller, node, triggered=triggered, after=after, limit=limit)

    async def statistics(self, caller: Caller, name: str) -> Statistics:
        """Of a node's runs that the caller may see."""
        post = self._post(caller, name)
        return await self._database.read(executions.statistics, caller, post, lapse_of(self._hosts(), post.caller))

    def _post(self, caller: Caller, name: str) -> TriggerTarget:
        host = self._hosts()
        return TriggerTarget.of(host, host.nodes_for(caller)[name])

    def _managed(self, caller: Caller, name: str) -> TriggerTarget:
        """Whoever may only talk to a node must not set off or silence its alerts."""
        post = self._post(caller, name)
        if post.node.automation and not caller.may_see(post.caller.workspace, post.caller.user):
            raise Forbidden(f"The triggers of {name} are for their owner, and the admins of the owner's workspace.")
        return post
