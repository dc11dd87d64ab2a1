"""`StoredAgentService`: saves and deletes users' agents, and keeps this process's nodes in sync with the store."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime

from pydantic import ValidationError
from sqlalchemy import Connection

from agentpool.automation import scheduler
from agentpool.automation.definitions import check_author, check_definition, load_agents
from agentpool.automation.firings import clear_target, is_paused
from agentpool.automation.polling import poll_forever
from agentpool.automation.targets import TargetKey, TriggerTarget
from agentpool.cancellation import in_background
from agentpool.errors import Conflict, Failure, Forbidden, InvalidRequest, NotFound, Unavailable
from agentpool.ids import stable_id
from agentpool.manifest.stored_agents import AgentDefinition, AgentStatus
from agentpool.messages import now
from agentpool.nodes.node import HostContext, HostLookup
from agentpool.requests import Caller
from agentpool.runs import transitions
from agentpool.store import audit, shared_timestamps, stored_agents
from agentpool.store.database import Database
from agentpool.store.shared_timestamps import TimestampKey
from agentpool.store.stored_agents import StoredAgent, Version

REFRESH_INTERVAL = 60
"""Seconds between reads of the store if no change is reported."""
REPLICA_TIMEOUT = 2
"""Seconds for which a change waits until the other processes serve it. Bounded, since one may have died."""
REPLICA_POLL_INTERVAL = 0.02


@dataclass(frozen=True, slots=True)
class SavedAgent:
    """A stored agent. Its webhooks are secrets: `agent` holds none, and `missing` names those that it lacks.

    `revision` changes with each save, and when the agent is paused or resumed.
    """

    agent: AgentDefinition
    schedule_label: str | None
    missing: list[str]
    owner: str
    created_at: datetime
    updated_at: datetime
    revision: str


class StoredAgentService:
    """Saves, changes and deletes stored agents.

    Only an agent's creator and its workspace's admins have access. Others get `Forbidden` or `NotFound`.
    """

    def __init__(self, database: Database, hosts: HostLookup) -> None:
        self._database = database
        self._hosts = hosts
        self._version: Version = stored_agents.EMPTY
        self._records: list[StoredAgent] = []
        self._lock = asyncio.Lock()

    async def load(self) -> None:
        """Build the stored agents. Call this before the pool accepts its first run."""
        await self._retire_names(self._hosts())
        self._hosts().stored.catch_up = self._refresh
        await self._refresh()

    @asynccontextmanager
    async def reloading(self, host: HostContext) -> AsyncGenerator[None]:
        """Build the agents again for a reloaded host, which becomes the current one inside this block."""
        async with self._lock:
            with suppress(Unavailable):  # a reload works during an outage; the next one, or a start, makes up for this
                await self._retire_names(host)
            await load_agents(host, self._records)
            host.stored.catch_up = self._refresh
            yield

    @asynccontextmanager
    async def following(self) -> AsyncGenerator[None]:
        """Load what other processes store while inside this block. Each of their writes costs one small query."""
        changed, previous = asyncio.Event(), self._database.on_change

        def on_change() -> None:
            previous()
            changed.set()

        async def poll() -> float:
            await self._refresh()
            return REFRESH_INTERVAL

        self._database.on_change = on_change
        async with in_background(poll_forever("read the stored agents", poll, changed)):
            yield

    async def get(self, caller: Caller, name: str) -> SavedAgent:
        return _without_secrets(await self._owned_record(caller, name))

    async def statuses(self, caller: Caller, names: list[str]) -> dict[str, AgentStatus]:
        """The status of each of these nodes that is a stored agent."""
        stored = self._hosts().stored
        records = [entry.record for name in names if (entry := stored.find(caller.workspace, name))]

        def read(connection: Connection) -> dict[str, AgentStatus]:
            return {record.name: _current_status(connection, record) for record in records}

        return await self._database.read(read) if records else {}

    def owns(self, caller: Caller, name: str) -> bool:
        """Whether this is a stored agent whose definition the caller may read and change."""
        entry = self._hosts().stored.find(caller.workspace, name)
        return bool(entry and caller.may_see(entry.record.owner.workspace, entry.record.owner.user))

    async def create(self, caller: Caller, definition: AgentDefinition) -> SavedAgent:
        """Raises `InvalidRequest`, `Forbidden`, or `Conflict` if the name is taken or the workspace is full."""
        check_author(self._hosts().manifest, caller)
        return await self._save(caller, None, caller, definition)

    async def replace(
        self, caller: Caller, name: str, definition: AgentDefinition, *, revision: str | None = None
    ) -> SavedAgent:
        """Replace a definition. A webhook that is left out keeps its URL.

        Raises as `create` does, and `Conflict` if a `revision` is given and is no longer the agent's.
        """
        old = await self._owned_record(caller, name)
        if revision not in (None, _revision_of(old)):
            raise Conflict(f"{name} has been changed, paused or resumed since you read it. Read it again.")
        if definition.name != name:
            raise InvalidRequest(f"name: must stay {name}. To rename an agent, create another and delete this one.")
        check_author(self._hosts().manifest, caller)
        kept = {key: channel.webhook or _stored_webhook(old, key) for key, channel in definition.channels()}
        owner = caller if caller.user == old.owner.user else old.owner
        return await self._save(caller, old, owner, definition.with_webhooks(kept))

    async def set_status(self, caller: Caller, name: str, status: AgentStatus) -> SavedAgent:
        """Raises as `create` does. Stopping an agent skips the checks, so that a faulty one can be stopped too."""
        old = await self._owned_record(caller, name)
        definition = _parse_definition(old).model_copy(update={"status": status})
        if status == "draft" or (status == "paused" and not old.is_draft):
            return await self._save(caller, old, old.owner, definition, check=False)
        return await self.replace(caller, name, definition)

    async def delete(self, caller: Caller, name: str) -> None:
        """Delete an agent. Its sessions stay, and its queued and waiting runs fail."""
        old, host = await self._owned_record(caller, name), self._hosts()
        owner = TriggerTarget.of(host, host.registry[name]).caller if name in host.registry else None

        def delete(connection: Connection) -> None:
            _check_unchanged(connection, old)
            delete_agent(connection, caller, old, replaced_in=owner and owner.workspace)

        await self._commit(self._database.sync(delete))

    async def _retire_names(self, host: HostContext) -> None:
        """Let each of the manifest's nodes that has a deleted agent's name start without that agent's history."""

        def retire(connection: Connection, deleted: TimestampKey) -> None:
            if shared_timestamps.get(connection, deleted):  # or else another process was first
                _clear_name(connection, TargetKey(deleted.workspace, deleted.node))

        for deleted in await self._database.read(shared_timestamps.keys, "deleted"):
            if deleted.node in host.registry:
                await self._database.write(retire, deleted)

    async def _owned_record(self, caller: Caller, name: str) -> StoredAgent:
        def read(connection: Connection) -> StoredAgent | None:
            record = stored_agents.get(connection, caller.workspace, name)
            return record and replace(
                record, definition={**record.definition, "status": _current_status(connection, record)}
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
        self, caller: Caller, old: StoredAgent | None, owner: Caller, definition: AgentDefinition, *, check: bool = True
    ) -> SavedAgent:
        host, name, key = self._hosts(), definition.name, TargetKey(owner.workspace, definition.name)
        if name in host.registry:
            raise Conflict(f"name: {name} is taken by one of the manifest's nodes.")
        if check:
            await check_definition(host, definition, owner)
        limit, time = host.manifest.stored_agents.max_per_workspace, now()
        owner = replace(owner, prompt_version=None)  # meant for one request, it would fail every scheduled run
        record = StoredAgent(name, owner, definition.model_dump(mode="json"), old.created_at if old else time, time)

        def save(connection: Connection) -> None:
            if old:
                _check_unchanged(connection, old)
            elif stored_agents.get(connection, owner.workspace, name):
                raise Conflict(f"name: the workspace already has an agent named {name}.")
            elif stored_agents.count(connection, owner.workspace) >= limit:
                raise Conflict(f"The workspace has its {limit} stored agents. Delete one first.")
            else:  # a deleted agent, or a node that the manifest once had, may have had this name
                _clear_name(connection, key)
            shared_timestamps.lock_node(connection, *key)
            stored_agents.put(connection, record)
            action, details = "agent.updated" if old else "agent.created", {"status": definition.status}
            audit.record(connection, action, caller, name, user=owner.user, details=details)
            scheduler.set_schedule(connection, key, definition.trigger, time)
            if definition.status == "paused":
                shared_timestamps.advance(connection, key.timestamp("pause"), time, owner.user)
            else:
                scheduler.end_pause(connection, key, time)

        await self._commit(self._database.sync(save))
        return _without_secrets(record)

    async def _commit(self, writing: Awaitable[None]) -> None:
        """A process is not notified of its own writes, so it refreshes here, even if the caller is cancelled."""

        async def commit() -> None:
            await writing
            self._database.on_change()  # wakes the followers of the runs that the change has ended
            await self._refresh()

        await asyncio.shield(commit())
        # The caller's next request may reach any replica. Waiting here saves every request a read of the store.
        with suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(REPLICA_TIMEOUT):
                while not await self._database.read(stored_agents.is_served_by_all):  # noqa: ASYNC110
                    await asyncio.sleep(REPLICA_POLL_INTERVAL)

    async def _refresh(self) -> None:
        async with self._lock:
            if changed := await self._database.read(stored_agents.changed_since, self._version):
                await load_agents(self._hosts(), changed[1])
                self._version, self._records = changed
                with suppress(Unavailable):  # without the confirmation, the saving process only waits longer
                    await self._database.write(
                        stored_agents.confirm_version, self._hosts().runner.process_id, self._version
                    )


def delete_agent(connection: Connection, caller: Caller, agent: StoredAgent, *, replaced_in: str | None) -> None:
    """Delete an agent. If a manifest's node has taken its name, `replaced_in` is the workspace of its triggers."""
    key = TargetKey(caller.workspace, agent.name)
    stored_agents.remove(connection, *key)
    if replaced_in != key.workspace:
        clear_target(connection, key)
    if replaced_in is None:
        _fail_idle_runs(connection, *key)
        shared_timestamps.put(connection, key.timestamp("deleted"), now())
    audit.record(connection, "agent.deleted", caller, agent.name, user=agent.owner.user)


def _clear_name(connection: Connection, key: TargetKey) -> None:
    """Leave the next agent of this name none of the last one's triggers, runs, sessions or grants."""
    clear_target(connection, key)
    _fail_idle_runs(connection, *key)
    stored_agents.retire_name(connection, *key)


def _fail_idle_runs(connection: Connection, workspace: str, name: str) -> None:
    deleted = Failure("misconfigured", f"The agent {name} was deleted.")
    for run in stored_agents.idle_runs(connection, workspace, name):
        if run.status == "waiting":
            transitions.abandon(connection, run.id, deleted)
        else:
            transitions.fail(connection, run, deleted)


def _current_status(connection: Connection, record: StoredAgent) -> AgentStatus:
    """The stored pause decides, since triggers can be paused and resumed without a new definition."""
    if record.is_draft:
        return "draft"
    return "paused" if is_paused(connection, TargetKey(record.owner.workspace, record.name)) else "active"


def _stored_webhook(record: StoredAgent, key: str) -> str | None:
    channel = record.definition.get(key)
    return channel["webhook"] if channel else None


def _check_unchanged(connection: Connection, old: StoredAgent) -> None:
    current = stored_agents.get(connection, old.owner.workspace, old.name)
    if current is None or current.updated_at != old.updated_at:
        raise Conflict(f"{old.name} was changed or deleted at the same moment. Read it again.")


def _parse_definition(record: StoredAgent) -> AgentDefinition:
    try:
        return AgentDefinition.model_validate(record.definition)
    except ValidationError as error:
        field = error.errors()[0]["loc"][0]
        raise Conflict(f"The {field} of {record.name} is not valid on this server. Replace or delete it.") from None


def _revision_of(record: StoredAgent) -> str:
    return stable_id(record.updated_at.isoformat(), record.definition.get("status"))


def _without_secrets(record: StoredAgent) -> SavedAgent:
    definition = _parse_definition(record)
    return SavedAgent(
        agent=definition.with_webhooks({}),
        schedule_label=definition.schedule_label,
        missing=definition.missing,
        owner=record.owner.user,
        created_at=record.created_at,
        updated_at=record.updated_at,
        revision=_revision_of(record),
    )
