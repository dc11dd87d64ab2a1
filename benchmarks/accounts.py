"""Measure what a stored key adds to a request, and how long erasure and backup take on a large SQLite file."""

from __future__ import annotations

import asyncio
import os
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

from harness import print_table
from starlette.requests import HTTPConnection

from agentpool import AgentPool, Caller
from agentpool.service import KeyRequest
from agentpool.store.backup import back_up
from agentpool_server.security.authentication import Authenticator

MANIFEST = {"agents": {"desk": {"model": "scripted"}}, "server": {"auth": {"api_keys": [{"key": "k", "user": "ann"}]}}}
REQUESTS = 50_000
MEGABYTES = 250


async def microseconds_to_authenticate(pool: AgentPool, key: str) -> float:
    authenticator = Authenticator(lambda: pool.manifest, pool.service.keys.verifier)
    scope = {"type": "http", "headers": [(b"x-api-key", key.encode())], "client": ("127.0.0.1", 1)}
    started = time.process_time()
    for _ in range(REQUESTS):
        await authenticator.authenticate(HTTPConnection(scope))
    return (time.process_time() - started) / REQUESTS * 1e6


def fill(path: Path, session_id: str) -> None:
    """Rows of 2 kB, which stand for other users' data."""
    rows = ((session_id, str(number), f'"{os.urandom(1000).hex()}"') for number in range(MEGABYTES * 500))
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executemany("INSERT INTO notes (session_id, kind, key, value) VALUES (?, 'filler', ?, ?)", rows)


async def measure(path: Path) -> list[tuple[str, str]]:
    async with AgentPool(MANIFEST, db=f"sqlite:///{path}") as pool:
        service, admin = pool.service, pool.service.local_caller
        issued = await service.keys.create(admin, KeyRequest(user="bob"))
        rows = [
            (f"CPU to authenticate {name}", f"{await microseconds_to_authenticate(pool, key):.0f} µs")
            for name, key in (("a key of the manifest", "k"), ("a stored key", issued.key))
        ]
        await service.sessions.create(Caller("ann"))
        filled = await service.sessions.create(Caller("bob"))
    fill(path, filled.id)
    async with AgentPool(MANIFEST, db=f"sqlite:///{path}") as pool:
        for name, work in (
            ("Erase a user from", pool.service.users.erase(admin, "ann")),
            ("Back up", asyncio.to_thread(back_up, path, path.with_name("backup.db"))),
        ):
            started, cpu = time.perf_counter(), time.process_time()
            await work
            taken = f"{time.perf_counter() - started:.1f} s, of which CPU {time.process_time() - cpu:.1f} s"
            rows.append((f"{name} {MEGABYTES} MB", taken))
        return rows


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        print_table(("Figure", "Measured"), *asyncio.run(measure(Path(scratch, "pool.db"))))


if __name__ == "__main__":
    main()
