"""From a manifest's path to as much as a command needs of it."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from agentpool.observability.logs import hide
from agentpool_server.cli import console, process

if TYPE_CHECKING:
    from agentpool.manifest import Manifest
    from agentpool.pool import AgentPool
    from agentpool.records import Page
    from agentpool.requests import Caller
    from agentpool.store.database import Database

T = TypeVar("T")


def read_manifest(config: Path, *, allow_unset: bool = False) -> Manifest:
    """Load a manifest and print its warnings."""
    from agentpool.manifest import load_manifest

    manifest = load_manifest(config, allow_unset=allow_unset)
    hide(manifest.secrets)
    for warning in manifest.warnings:
        console.note(str(warning))
    return manifest


def build_pool(config: Path, db: str | None) -> AgentPool:
    with process.starting_up():
        manifest = read_manifest(config)  # first, so that a mistake is reported without the wait for the runtime
        from agentpool.pool import AgentPool

        return AgentPool(manifest, db=db)


def in_pool(config: Path, db: str | None, work: Callable[[AgentPool], Awaitable[T]]) -> T:
    """Work with the manifest's running pool. What the user's code prints goes to stderr, since it is no result."""

    async def started() -> T:
        async with pool:
            return await work(pool)

    with redirect_stdout(sys.stderr):
        pool = build_pool(config, db)
        return process.run(started())


def in_store(config: Path, db: str | None, work: Callable[[Database, Caller], Awaitable[T]]) -> T:
    """Work on the manifest's database alone, as its local user. This needs no key and starts no MCP server."""
    with process.starting_up():
        from agentpool.requests import Caller
        from agentpool.store.location import database_for
        from agentpool.store.sqlite import SqliteDatabase

    manifest = read_manifest(config, allow_unset=True)
    local = manifest.server.local_user
    database = database_for(manifest, db)
    if database.path and _is_missing(database.path):
        console.note(f"There is no database at {database.path} yet.")
        database = SqliteDatabase(None)  # as empty, and it leaves no file behind

    async def opened() -> T:
        async with database:
            return await work(database, Caller(local.user, local.workspace, ("admin", *local.roles)))

    return process.run(opened())


def in_workspaces(
    config: Path, db: str | None, only: str | None, work: Callable[[Database, Caller], Awaitable[list[T]]]
) -> list[tuple[str, T]]:
    """As `in_store`, in each workspace or in `only` one. Each result comes with its workspace."""

    async def in_each(database: Database, local: Caller) -> list[tuple[str, T]]:
        from agentpool.store import workspaces

        names = [name for name in await database.read(workspaces.names) if only in (None, name)]
        return [(name, item) for name in names for item in await work(database, replace(local, workspace=name))]

    return in_store(config, db, in_each)


async def every_page(read: Callable[[str | None], Awaitable[Page[T]]]) -> list[T]:
    page = await read(None)
    items = [*page.items]
    while page.next:
        page = await read(page.next)
        items += page.items
    return items


def _is_missing(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:  # opening the database reports the other errors
        return isinstance(error, FileNotFoundError)
    return False
