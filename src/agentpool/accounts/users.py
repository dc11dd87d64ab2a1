"""`UserService`: exports and erases all that the store holds of one user."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any, NamedTuple

from sqlalchemy import Connection

from agentpool.accounts.connected import ConnectedAccountService
from agentpool.accounts.keys import MAX_STALENESS
from agentpool.automation.stored_agents import delete_agent
from agentpool.errors import Forbidden, NotFound, Unavailable
from agentpool.manifest import Manifest
from agentpool.requests import Caller
from agentpool.store import api_keys, audit, locks, stored_agents, user_data
from agentpool.store.database import Database
from agentpool.store.user_data import USER_TABLES, DataOwner

ROWS_PER_BATCH = 100


class ExportBatch(NamedTuple):
    """Some rows of one table. A table's batches are consecutive, and none is empty unless it is the only one."""

    table: str
    rows: list[dict[str, Any]]


class UserService:
    """Acts on the users of the caller's workspace. `store.user_data` says what their data is."""

    def __init__(
        self, database: Database, manifest: Callable[[], Manifest], accounts: ConnectedAccountService | None = None
    ) -> None:
        """Without `accounts`, erasure deletes a user's tokens but does not ask their issuers to revoke them."""
        self._accounts = accounts
        self._database = database
        self._manifest = manifest

    async def export(self, caller: Caller, user: str) -> AsyncIterator[ExportBatch]:
        """Raises `NotFound` unless the caller is that user, or is an admin and the store has data of the user."""
        owner = DataOwner(caller.workspace, user)
        if user != caller.user:
            await self._check_known(caller, owner)
            await self._database.write(audit.record, "user.exported", caller, user, user=user)
        return self._batches(owner)

    async def erase(self, caller: Caller, user: str) -> None:
        """Revoke the user's stored keys, stop their runs and delete their text. After a failure, call it again.

        Raises:
            Forbidden: The caller is no admin.
            NotFound: The store has no data of the user.
        """
        if not caller.is_admin:
            raise Forbidden("Only an admin may erase a user.")
        owner = DataOwner(caller.workspace, user)
        await self._check_known(caller, owner)
        await asyncio.shield(self._erase(caller, owner))  # a client that gives up must not leave it half done

    async def _check_known(self, caller: Caller, owner: DataOwner) -> None:
        if not (caller.is_admin and await self._database.read(user_data.is_known, owner)):
            raise NotFound(f"There is no data of the user {owner.user!r} in the workspace {owner.workspace!r}.")

    async def _batches(self, owner: DataOwner) -> AsyncIterator[ExportBatch]:
        for source in (each for each in USER_TABLES if each.exported):
            keys, is_empty = await self._database.read(user_data.keys_of_rows, source, owner), True
            for start in range(0, len(keys), ROWS_PER_BATCH):
                if rows := await self._database.read(
                    user_data.exported_rows, source, keys[start : start + ROWS_PER_BATCH]
                ):
                    is_empty = False
                    yield ExportBatch(source.table.name, rows)
            if is_empty:
                yield ExportBatch(source.table.name, [])

    async def _erase(self, caller: Caller, owner: DataOwner) -> None:
        if await self._database.sync(_begin_erasure, caller, owner):
            await asyncio.sleep(MAX_STALENESS)  # until no process accepts the keys
        while await self._database.write(user_data.delete_some_sessions, owner):
            self._database.on_change()  # stops their runs
        if self._accounts:
            await self._accounts.disconnect_all(caller, owner.user)
        await self._database.sync(_finish_erasure, caller, owner, self._manifest())
        self._database.on_change()
        try:
            await user_data.purge_deleted(self._database)
        except Unavailable as error:
            raise Unavailable(
                f"The user's rows are deleted, but their text may remain in the file. Erase again. {error}"
            ) from error


def _begin_erasure(connection: Connection, caller: Caller, owner: DataOwner) -> bool:
    """Returns whether the user had a key to revoke."""
    locks.lock(connection, "keys", owner.workspace)
    # This entry also keeps the user known, so that an erasure that was interrupted can be repeated.
    audit.record(connection, "user.erasure_started", caller, owner.user, user=owner.user)
    for key in (keys := api_keys.active(connection, owner.workspace, owner.user)):
        api_keys.revoke(connection, caller, key)
    user_data.delete_copies(connection, owner)
    return bool(keys)


def _finish_erasure(connection: Connection, caller: Caller, owner: DataOwner, manifest: Manifest) -> None:
    for agent in stored_agents.created_by(connection, owner.workspace, owner.user):
        is_replaced = agent.name in manifest.node_configs
        delete_agent(
            connection, caller, agent, replaced_in=manifest.server.local_user.workspace if is_replaced else None
        )
    user_data.erase(connection, owner)
    audit.record(connection, "user.erased", caller, owner.user, user=owner.user)
