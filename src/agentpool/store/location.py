"""Chooses the database for a manifest or a URL."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from agentpool.errors import InvalidRequest
from agentpool.extras import install_advice
from agentpool.manifest import Manifest
from agentpool.store.database import Database
from agentpool.store.sqlite import SqliteDatabase

MEMORY = "memory"


def database_for(manifest: Manifest, url: str | None = None) -> Database:
    """The first of `url`, `AGENTPOOL_DB`, `storage.url` and a file beside the manifest.

    A relative path starts where it was written: in the working directory, or in the manifest's folder.
    """
    if given := url or os.environ.get("AGENTPOOL_DB"):
        return database_at(given, Path.cwd())
    if written := manifest.environment.get("AGENTPOOL_DB") or manifest.storage.url:
        return database_at(written, manifest.folder)
    return SqliteDatabase(manifest.path and manifest.folder / ".agentpool" / f"{manifest.path.stem}.db")


def database_at(url: str, folder: Path) -> Database:
    """The database that a URL names, not yet opened. A relative path starts in `folder`."""
    if url == MEMORY:
        return SqliteDatabase(None)
    if url.partition("://")[0].partition("+")[0] in ("postgresql", "postgres"):
        return _postgres(url)
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        raise InvalidRequest(f"The database must be `{MEMORY}` or a URL such as sqlite:///agents.db.") from None
    match parsed.get_backend_name():
        case "sqlite":
            return SqliteDatabase(_sqlite_path(parsed, folder))
        case other:
            raise InvalidRequest(f"{other} databases are not supported; use sqlite:///agents.db or postgresql://….")


def _postgres(url: str) -> Database:
    if not (find_spec("psycopg") and find_spec("dbos")):
        raise InvalidRequest(f"PostgreSQL {install_advice('postgres')}")
    from agentpool.store.postgres import PostgresDatabase, connections

    return PostgresDatabase(connections.parse_url(url))


def _sqlite_path(parsed: URL, folder: Path) -> Path | None:
    if parsed.host:
        raise InvalidRequest(f"A SQLite URL has three slashes before its path, as in sqlite:///{parsed.host}.")
    if parsed.database in (None, "", ":memory:"):
        return None
    return (folder / Path(parsed.database).expanduser()).absolute()
