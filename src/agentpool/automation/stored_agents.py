"""The one door to stored agents. It also keeps this process's nodes in step with the store."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime

from pydantic import ValidationError
from sqlalchemy import Connection

from agentpool.automation import scheduler
from agentpool.automation.firings import vacate
from agentpool.automation.loops import keep_doing
from agentpool.automation.stored_nodes import check_author, check_definition, stock_shelf
from agentpool.automation.targets import TriggerTarget, key_of
from agentpool.errors import Conflict, Failure, Forbidden, InvalidRequest, NotFound, Unavailable
from agentpool.manifest.stored_agents import AgentDefinition, AgentStatus
from agentpool.messages import now
from agentpool.nodes.node import HostContext, HostLookup
from agentpool.requests import Caller
from agentpool.runs import transitions
from agentpool.store import shared_timestamps, stored_agents
from agentpool.store.database import Database
from agentpool.store.stored_agents import StoredAgent, Version

LOOK_EVERY = 60
"""Seconds between looks at the store when no news comes."""
PATIENCE = 2
"""Seconds for which a change waits until the other processes serve it. One of them may have died."""
ASK_EVERY = 0.02


@dataclass(frozen=True, slots=True)
class SavedAgent:
    """A stored agent. Its webhooks are secrets: `agent` holds none, and `missing` names those that it lacks."""

    agent: AgentDefinition
    schedule_label: str | None
    missing: list[str]
    owner: str
    created_at: datetime
    updated_at: datetime


class StoredAgentService:
    """An agent's definition is for its creator and the workspace's admins. Others get `Forbidden` or `NotFound`."""

    def __init__(self, database: Database, hosts: HostLookup) -> None:
        self._database = database
        self._hosts = hosts
        self._version: Version = stored_agents.EMPTY
        self._records: list[StoredAgent] = []
        self._changing = asyncio.Lock()

    async def load(self) -> None:
        """Before the pool takes its first run."""
        self._hosts().stored.catch_up = self._refresh
        await self._refresh()

    @asynccontextmanager
    async def handing_over(self, host: HostContext) -> AsyncGenerator[None]:
        """Build the agents anew for a host that becomes the current one inside this block."""
        async with self._changing:
            await stock_shelf(host, self._records)
            host.stored.catch_up = self._refresh
            yield

    @asynccontextmanager
    async def following(self) -> AsyncGenerator[None]:
        """Take up what other processes store. It costs one small query when one of them has written."""
        news, others = asyncio.Event(), self._database.on_change

        def on_change() -> None:
            others()
            news.set()

        async def look() -> float:
            await self._refresh()
            return LOOK_EVERY

        self._database.on_change = on_change
        task = asyncio.create_task(keep_doing("read the stored agents", look, news))
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def get(self, caller: Caller, name: str) -> SavedAgent:
        return _shown(await self._owned(caller, name))

    async def statuses(self, caller: Caller, names: list[str]) -> dict[str, AgentStatus]:
        """Those of these nodes that are stored agents."""
        shelf = self._hosts().stored
        records = [shelved.record for name in names if (shelved := shelf.find(caller.workspace, name))]

        def read(connection: Connection) -> dict[str, AgentStatus]:
            return {record.name: _status_of(connection, record) for record in records}

        return await self._database.read(read) if records else {}

    async def create(self, caller: Caller, definition: AgentDefinition) -> SavedAgent:
        """Raises `InvalidRequest`, `Forbidden`, or `Conflict` if the name is taken or the workspace is full."""
        check_author(self._hosts().manifest, caller)
        return await self._save(None, caller, definition)

    async def replace(self, caller: Caller, name: str, definition: AgentDefinition) -> SavedAgent:
        """A webhook that is left out stays as it is. Raises as `create` does."""
        old = await self._owned(caller, name)
        if definition.name != name:
            raise InvalidRequest(f"name: must stay {name}. To rename an agent, create another and delete this one.")
        check_author(self._hosts().manifest, caller)
        kept = {key: channel.webhook or _webhook_in(old, key) for key, channel in definition.channels()}
        owner = caller if caller.user == old.owner.user else old.owner
        return await self._save(old, owner, definition.with_webhooks(kept))

    async def set_status(self, caller: Caller, name: str, status: AgentStatus) -> SavedAgent:
        """Raises as `create` does. Stopping an agent needs no check, so that a faulty one can be stopped too."""
        old = await self._owned(caller, name)
        definition = _definition_of(old).model_copy(update={"status": status})
        if status == "draft" or (status == "paused" and not old.is_draft):
            return await self._save(old, old.owner, definition, check=False)
        return await self.replace(caller, name, definition)

    async def delete(self, caller: Caller, name: str) -> None:
        """Its sessions stay. Its queued and waiting runs fail."""
        old, host, key = await self._owned(caller, name), self._hosts(), key_of(name, caller.workspace)
        is_taken_over = name in host.registry and TriggerTarget.of(host, host.registry[name]).key == key

        def delete(connection: Connection) -> None:
            _check_unchanged(connection, old)
            stored_agents.remove(connection, caller.workspace, name)
            if not is_taken_over:
                vacate(connection, key)
            if name not in host.registry:
                _end_runs(connection, caller.workspace, name)

        await self._commit(self._database.sync(delete))

    async def _owned(self, caller: Caller, name: str) -> StoredAgent:
        def read(connection: Connection) -> StoredAgent | None:
            record = stored_agents.get(connection, caller.workspace, name)
            return record and replace(
                record, definition={**record.definition, "status": _status_of(connection, record)}
            )

        record = await self._database.read(read) if caller.agents is None or name in caller.agents else None
        if record and caller.may_see(record.owner.workspace, record.owner.user):
            return record
        if record and not record.is_draft:
            raise Forbidden(f"The definition of {name} is for its creator and for admins.")
        if name in self._hosts().registry and name in self._hosts().nodes_for(caller):
            raise Conflict(f"{name} is not a stored agent. It is defined in the manifest or in code.")
        raise NotFound(f"There is no stored agent {name!r}.")

    async def _save(
        self, old: StoredAgent | None, owner: Caller, definition: AgentDefinition, *, check: bool = True
    ) -> SavedAgent:
        host, name, key = self._hosts(), definition.name, key_of(definition.name, owner.workspace)
        if name in host.registry:
            raise Conflict(f"name: {name} is taken by one of the manifest's nodes.")
        if check:
            await check_definition(host, definition, owner)
        room, time = host.manifest.stored_agents.max_per_workspace, now()
        owner = replace(owner, prompt_version=None)  # it belongs to one request, and would fail every scheduled run
        record = StoredAgent(name, owner, definition.model_dump(mode="json"), old.created_at if old else time, time)

        def save(connection: Connection) -> None:
            if old:
                _check_unchanged(connection, old)
            elif stored_agents.get(connection, owner.workspace, name):
                raise Conflict(f"name: the workspace already has an agent named {name}.")
            elif stored_agents.count(connection, owner.workspace) >= room:
                raise Conflict(f"The workspace has its {room} stored agents. Delete one first.")
            else:  # a deleted agent, or a node that the manifest once had, may have had this name
                vacate(connection, key)
                _end_runs(connection, owner.workspace, name)
                stored_agents.retire_name(connection, owner.workspace, name)
            stored_agents.put(connection, record)
            scheduler.set_schedule(connection, key, definition.trigger, time)
            if definition.status == "paused":
                shared_timestamps.advance(connection, "pause", key, time, owner.user)
            else:
                scheduler.end_pause(connection, key, time)

        await self._commit(self._database.sync(save))
        return _shown(record)

    async def _commit(self, writing: Awaitable[None]) -> None:
        """A process is not told of its own writes, so this one must look even if the caller has left."""

        async def commit() -> None:
            await writing
            self._database.on_change()  # for those who follow the runs that it has ended
            await self._refresh()

        await asyncio.shield(commit())
        # The caller's next request may reach any replica. Waiting here spares every request a look at the store.
        with suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(PATIENCE):
                while not await self._database.read(stored_agents.is_served_by_all):  # noqa: ASYNC110
                    await asyncio.sleep(ASK_EVERY)

    async def _refresh(self) -> None:
        async with self._changing:
            if changed := await self._database.read(stored_agents.changed_since, self._version):
                await stock_shelf(self._hosts(), changed[1])
                self._version, self._records = changed
                with suppress(Unavailable):  # it only keeps the process that saved from waiting
                    await self._database.write(stored_agents.confirm, self._hosts().runner.process_id, self._version)


def _end_runs(connection: Connection, workspace: str, name: str) -> None:
    deleted = Failure("misconfigured", f"The agent {name} was deleted.")
    for run in stored_agents.idle_runs(connection, workspace, name):
        if run.status == "waiting":
            transitions.abandon(connection, run.id, deleted)
        else:
            transitions.fail(connection, run, deleted)


def _status_of(connection: Connection, record: StoredAgent) -> AgentStatus:
    """The scheduler's own pause decides, since its triggers can be paused and resumed without a new definition."""
    if record.is_draft:
        return "draft"
    return (
        "paused"
        if shared_timestamps.get(connection, "pause", key_of(record.name, record.owner.workspace))
        else "active"
    )


def _webhook_in(record: StoredAgent, key: str) -> str | None:
    channel = record.definition.get(key)
    return channel["webhook"] if channel else None


def _check_unchanged(connection: Connection, old: StoredAgent) -> None:
    current = stored_agents.get(connection, old.owner.workspace, old.name)
    if current is None or current.updated_at != old.updated_at:
        raise Conflict(f"{old.name} was changed or deleted at the same moment. Read it again.")


def _definition_of(record: StoredAgent) -> AgentDefinition:
    try:
        return AgentDefinition.model_validate(record.definition)
    except ValidationError as error:
        field = error.errors()[0]["loc"][0]
        raise Conflict(f"The {field} of {record.name} is not valid on this server. Replace or delete it.") from None


def _shown(record: StoredAgent) -> SavedAgent:
    definition = _definition_of(record)
    return SavedAgent(
        agent=definition.with_webhooks({}),
        schedule_label=definition.schedule_label,
        missing=definition.missing,
        owner=record.owner.user,
        created_at=record.created_at,
        updated_at=record.updated_at,
    )
