"""Opens what a command needs from a manifest's path: the manifest, its database or a running pool."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from agentpool.observability.logs import register_secrets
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
    register_secrets(manifest.secrets)
    for warning in manifest.warnings:
        console.print_note(str(warning))
    return manifest


def build_pool(config: Path, db: str | None) -> AgentPool:
    with process.starting_up():
        manifest = read_manifest(config)  # first, so that errors are reported before the slow import
        from agentpool.pool import AgentPool

        return AgentPool(manifest, db=db)


def in_pool(config: Path, db: str | None, work: Callable[[AgentPool], Awaitable[T]]) -> T:
    """Start the pool and run `work`. User code's prints go to stderr, to keep stdout for results."""

    async def run_in_pool() -> T:
        async with pool:
            return await work(pool)

    with redirect_stdout(sys.stderr):
        pool = build_pool(config, db)
        return process.run(run_in_pool())


def in_store(
    config: Path | Manifest, db: str | None, work: Callable[[Database, Caller], Awaitable[T]], *, create: bool = False
) -> T:
    """Open only the database and run `work` as the local admin. This needs no API key and starts no MCP server.

    A SQLite file that is missing is made only with `create`.
    """
    with process.starting_up():
        from agentpool.requests import Caller
        from agentpool.store.location import database_for
        from agentpool.store.sqlite import SqliteDatabase

    manifest = read_manifest(config, allow_unset=True) if isinstance(config, Path) else config
    local = manifest.server.local_user
    database = database_for(manifest, db)
    if database.path and not create and _is_missing(database.path):
        console.print_note(f"There is no database at {database.path} yet.")
        database = SqliteDatabase(None)  # an empty one in memory, so that no file is created

    async def run_in_store() -> T:
        async with database:
            return await work(database, Caller(local.user, local.workspace, ("admin", *local.roles)))

    return process.run(run_in_store())


def in_workspaces(
    config: Path, db: str | None, only: str | None, work: Callable[[Database, Caller], Awaitable[list[T]]]
) -> list[tuple[str, T]]:
    """Run `work` as `in_store` does, in every workspace or in `only` one. Returns (workspace, item) pairs."""

    async def in_each(database: Database, local: Caller) -> list[tuple[str, T]]:
        from agentpool.store import sessions

        names = [name for name in await database.read(sessions.workspace_names) if only in (None, name)]
        return [(name, item) for name in names for item in await work(database, replace(local, workspace=name))]

    return in_store(config, db, in_each)


async def read_all_pages(read: Callable[[str | None], Awaitable[Page[T]]]) -> list[T]:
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
