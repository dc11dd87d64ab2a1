"""Which database a manifest uses."""

from __future__ import annotations

import os
from pathlib import Path

from sqlalchemy import make_url
from sqlalchemy.exc import ArgumentError

from agentpool.errors import InvalidRequest
from agentpool.manifest import Manifest
from agentpool.store.database import Database

MEMORY = "memory"


def database_for(manifest: Manifest, url: str | None = None) -> Database:
    """The first of `url`, `AGENTPOOL_DB`, `storage.url` and a file beside the manifest.

    A relative path starts where it was written: in the working directory, or in the manifest's folder.
    """
    if given := url or os.environ.get("AGENTPOOL_DB"):
        return Database(_sqlite_path(given, Path.cwd()))
    if written := manifest.environment.get("AGENTPOOL_DB") or manifest.storage.url:
        return Database(_sqlite_path(written, manifest.folder))
    return Database(manifest.path and manifest.folder / ".agentpool" / f"{manifest.path.stem}.db")


def _sqlite_path(url: str, folder: Path) -> Path | None:
    if url == MEMORY:
        return None
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        raise InvalidRequest(f"The database must be `{MEMORY}` or a URL such as sqlite:///agents.db.") from None
    if parsed.get_backend_name() != "sqlite":
        raise InvalidRequest(f"{parsed.get_backend_name()} databases are not supported; use sqlite:///agents.db.")
    if parsed.host:
        raise InvalidRequest(f"A SQLite URL has three slashes before its path, as in sqlite:///{parsed.host}.")
    if parsed.database in (None, "", ":memory:"):
        return None
    return (folder / Path(parsed.database).expanduser()).absolute()
