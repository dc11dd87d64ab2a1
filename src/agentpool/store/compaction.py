"""Removes deleted text from a database's files, where it stays until its space is reused."""

from __future__ import annotations

import asyncio
import time

from sqlalchemy import Connection

from agentpool.errors import Unavailable
from agentpool.store.database import Database
from agentpool.store.statements import DRIVER

READER_TIMEOUT = 30
"""Seconds to wait for reads that began before the deletion, and so still need the old pages."""
RETRY_INTERVAL = 0.1

_FULL_TEXT_INDEXES = "SELECT name FROM sqlite_master WHERE sql LIKE 'CREATE VIRTUAL TABLE % USING fts5%'"


async def purge_deleted(database: Database) -> None:
    """Rewrite a SQLite file and empty its write-ahead log. A server's files are left to its administrator.

    Raises:
        Unavailable: Deleted text may remain.
    """
    if database.path is None:
        return
    await database.exclusive(_rewrite)
    deadline = time.monotonic() + READER_TIMEOUT
    while not await database.exclusive(_empty_log):
        if time.monotonic() > deadline:
            raise Unavailable("Another program is reading the database.")
        await asyncio.sleep(RETRY_INTERVAL)


def _rewrite(connection: Connection) -> None:
    # `secure_delete` would not do: it misses earlier deletions, and the copies that moving a row leaves in a page.
    driver = connection.info[DRIVER]
    for (name,) in driver.execute(_FULL_TEXT_INDEXES).fetchall():
        driver.execute(f"INSERT INTO {name}({name}) VALUES ('optimize')")
    driver.execute("VACUUM")


def _empty_log(connection: Connection) -> bool:
    """Returns False soon if the log is in use, since waiting here would hold up all writes."""
    driver = connection.info[DRIVER]
    (timeout,) = driver.execute("PRAGMA busy_timeout").fetchone()
    driver.execute("PRAGMA busy_timeout = 200")
    try:
        [(is_busy, _, _)] = driver.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    finally:
        driver.execute(f"PRAGMA busy_timeout = {timeout}")
    return not is_busy
