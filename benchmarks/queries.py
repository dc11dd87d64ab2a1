"""Time every list, filter, search and statistic on a large database, and weigh a slow reply's events.

Exits 1 if a limit is passed. A time is the median of several requests to a daemon, as its client sees it.
"""

from __future__ import annotations

import asyncio
import json
import math
import random
import sqlite3
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import psycopg
import stores
from alembic import command
from alembic.config import Config
from connection import BadReply, Connection, fetch
from harness import HERE, Server, drive, mock, parser_for, print_table, serve_command, serving
from load_client import Load, cpu_seconds
from sqlalchemy import MetaData, NullPool, create_engine

sys.path.append(str(HERE.parent))

import agentpool.store.postgres  # noqa: F401  It makes the migrations' partial indexes partial on PostgreSQL.
from agentpool.store import migrations
from agentpool.store.location import database_at
from agentpool.store.search import index_backlog
from tests.support.postgres import Postgres

LIMIT_MS = 100
EVENTS_LIMIT_KB = 15
MIGRATION_LIMIT_S = 60
REPEATS = 5
AGENTS = ["busy", "other1", "other3", "other5", "other7", "idle"]
KEYS = {
    "admin": "a-key-for-the-benchmark-admin",
    "heavy": "a-key-for-the-heavy-user",
    "light": "a-key-for-the-light-user",
}
RELEASED = HERE.parent / "tests" / "compatibility" / "databases" / "0.1.0.db"
VOCABULARY = [f"{first}{number}x" for number in range(800) for first in "abcdefghijklmnopqrstuvwxy"]
"""Drawn by Zipf's law, so the first is in nearly every message."""


class Query(NamedTuple):
    name: str
    path: str
    user: str = "admin"
    finds: bool | None = True
    """Whether the page must have items. None for an answer that is no page."""


def search(name: str, phrase: str, user: str = "admin", finds: bool = True) -> Query:
    return Query(f"Search: {name}", f"sessions?q={quote(phrase)}", user, finds)


def all_queries(session: str) -> list[Query]:
    return [
        Query("Sessions", "sessions"),
        Query("Sessions of a user with few", "sessions", "light"),
        Query("Sessions of an agent with none", "sessions?agent=idle", finds=False),
        Query("Messages of a session", f"sessions/{session}/messages"),
        Query("Summary of a session", f"sessions/{session}/summary", finds=None),
        Query("Runs", "runs"),
        Query("Runs of a user with few", "runs", "light"),
        Query("Runs of a session", f"runs?session_id={session}"),
        Query("Runs of an agent with none", "runs?agent=idle", finds=False),
        Query("Runs with a rare status", "runs?status=failed"),
        Query("Runs with an unused status, of a user", "runs?status=cancelled", "heavy", finds=False),
        Query("Runs of an agent with an unused status", "runs?agent=busy&status=cancelled", finds=False),
        Query("Runs before a date", "runs?until=2020-01-01T00:00:00Z", finds=False),
        Query("Runs with a phrase that none has", "runs?q=nowhere", finds=False),
        Query("Runs with an emoji that none has", f"runs?q={quote('🙂')}", finds=False),
        Query("Runs with a common word and a missing sign", f"runs?q={quote(f'{VOCABULARY[0]}!')}", finds=False),
        Query("Approvals", "approvals", finds=None),
        Query("Feedback", "feedback", finds=None),
        Query("Totals of feedback", "feedback/totals", finds=None),
        Query("Executions of an agent", "agents/busy/executions", finds=None),
        Query("Statistics of an agent with half of the runs", "agents/busy/statistics", finds=None),
        Query("The same, for the user with most runs", "agents/busy/statistics", "heavy", finds=None),
        search("no match", "nowhere", finds=False),
        search("a rare word", VOCABULARY[-1]),
        search("a word in one message of 200", VOCABULARY[500]),
        search("a word in one message of 100", VOCABULARY[250]),
        search("the most common word", VOCABULARY[0]),
        search("the same, for a user with few", VOCABULARY[0], "light"),
        search("two common words", " ".join(VOCABULARY[:2])),
        search("a common word and a missing one", f"{VOCABULARY[0]} nowhere", finds=False),
        search("an emoji that none has", "🙂", finds=False),
        Query("Search: a common word, of an agent with none", f"sessions?q={VOCABULARY[0]}&agent=idle", finds=False),
        search("one letter", "A"),
        search("Greek capitals", "ΟΔΟΣ"),
        search("Chinese", "退款"),
    ]


def fill(path: Path, total: int) -> str:
    """Make a database in the format of 0.1.0, with a session and two messages for each run. Return a session's id."""
    path.write_bytes(RELEASED.read_bytes())
    rng, weights = random.Random(1), list(accumulate(1 / rank for rank in range(1, len(VOCABULARY) + 1)))

    def text(count: int) -> str:
        rare = " οδός 申请退款" if rng.random() < 0.01 else ""
        return " ".join(rng.choices(VOCABULARY, cum_weights=weights, k=count)) + rare

    with closing(sqlite3.connect(path)) as connection, connection:
        connection.create_function("random_text", 1, text)
        session, run = connection.execute("SELECT session_id, id FROM runs WHERE status = 'completed'").fetchone()
        new_session, new_run = "printf('ses_%032x', n)", "printf('run_%032x', n)"
        node = "iif(n % 2, 'other' || (n % 8), 'busy')"
        owner = {"user": "iif(n % 1000, 'heavy', 'light')", "alias": "NULL", "title": "random_text(6)"}
        stores.copy_rows(
            connection,
            "sessions",
            ("id", session),
            total,
            id=new_session,
            node=node,
            updated_at="updated_at + n",
            **owner,
        )
        status = "iif(n % 5000 = 1, 'failed', 'completed')"
        stores.copy_rows(
            connection,
            "runs",
            ("id", run),
            total,
            id=new_run,
            session_id=new_session,
            node=node,
            status=status,
            idempotency_key="NULL",
        )
        (message,) = connection.execute("SELECT id FROM messages WHERE run_id = ? ORDER BY number", [run]).fetchone()
        half = "(n + 1) / 2"
        stores.copy_rows(
            connection,
            "messages",
            ("id", message),
            2 * total,
            session_id=f"printf('ses_%032x', {half})",
            run_id=f"printf('run_%032x', {half})",
            body="json_set(body, '$.parts[0].text', random_text(iif(n % 2, 12, 40)))",
        )
    return f"ses_{1:032x}"


async def upgrade(url: str) -> tuple[float, float]:
    """The seconds that the migration takes, and those of building the search index."""
    began = time.perf_counter()
    async with database_at(url, Path()) as database:
        migrated = time.perf_counter()
        await index_backlog(database, seconds=math.inf)
        return migrated - began, time.perf_counter() - migrated


async def time_query(daemon: Server, asked: Query) -> tuple[float, float]:
    """The milliseconds that the client waits, and the daemon's CPU time."""
    waits, cpu_before = list[float](), 0.0
    with closing(await Connection.open(daemon.port)) as connection:
        for repeat in range(REPEATS + 1):  # the first warms up
            cpu_before = cpu_seconds([daemon.pid]) if repeat == 1 else cpu_before
            began = time.perf_counter()
            connection.send(f"/api/v1/{asked.path}", headers={"authorization": f"Bearer {KEYS[asked.user]}"})
            answer = json.loads(await connection.whole())
            waits.append(time.perf_counter() - began)
            if asked.finds is not None and bool(answer["items"]) != asked.finds:
                raise BadReply(asked, answer)
    return statistics.median(waits[1:]) * 1000, (cpu_seconds([daemon.pid]) - cpu_before) / REPEATS * 1000


def manifest() -> dict[str, Any]:
    keys = [{"key": key, "user": user, "roles": ["admin"] if user == "admin" else []} for user, key in KEYS.items()]
    return {"server": {"auth": {"api_keys": keys}}, "agents": {name: {"model": "scripted"} for name in AGENTS}}


def copy_unmigrated(path: Path, url: str) -> None:
    """Give an empty PostgreSQL database the tables of 0.1.0, with the rows of such a file."""
    with create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=NullPool).begin() as connection:
        config = Config(attributes={"connection": connection, "version_table": migrations.version.name})
        config.set_main_option("script_location", str(migrations.FOLDER))
        command.upgrade(config, "0001")
        (metadata := MetaData()).reflect(connection, only=lambda name, _: name != migrations.version.name)
    with closing(sqlite3.connect(path)) as source, psycopg.connect(url, autocommit=True) as target:
        for table in metadata.sorted_tables:
            columns = ", ".join(f'"{column.name}"' for column in table.c)
            with target.cursor().copy(f"COPY {table.name} ({columns}) FROM STDIN".encode()) as copy:
                for row in source.execute(f"SELECT {columns} FROM {table.name}"):
                    copy.write_row(row)
            if "number" in table.c:
                last = f"SELECT setval(pg_get_serial_sequence(%s, 'number'), max(number)) FROM {table.name}"
                target.execute(last.encode(), [table.name])
    vacuum(url)


def vacuum(url: str) -> None:
    """As autovacuum soon would."""
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("VACUUM ANALYZE")


def report_queries(agentpool: str, folder: Path, total: int, on_postgres: bool) -> Iterator[str]:
    session, url = fill(folder / "large.db", total), f"sqlite:///{folder / 'large.db'}"
    (folder / "queries.yml").write_text(json.dumps(manifest()))
    with ExitStack() as stack:
        if on_postgres:
            url = stack.enter_context(Postgres(shared_buffers="512MB", fsync="on")).new_database()
            copy_unmigrated(folder / "large.db", url)
        migration, indexing = asyncio.run(upgrade(url))
        print_table(
            (f"Upgrading {total:,} runs", "Measured", "Limit"),
            ("The migration", f"{migration:.1f} s", f"{MIGRATION_LIMIT_S} s"),
            ("Indexing for search, afterwards", f"{indexing:.1f} s", ""),
        )
        if migration > MIGRATION_LIMIT_S:
            yield "the migration"
        if on_postgres:
            vacuum(url)
        daemon = stack.enter_context(
            serving([agentpool, "serve", str(folder / "queries.yml"), "--protocol", "rest", "--db", url])
        )
        asyncio.run(fetch(daemon.port, "/readiness"))
        times = {asked.name: asyncio.run(time_query(daemon, asked)) for asked in all_queries(session)}
    rows = ((name, f"{waited:.0f}", f"{cpu:.0f}") for name, (waited, cpu) in times.items())
    print_table((f"With {total:,} runs", "ms", "The daemon's CPU, ms"), *rows)
    yield from (name for name, (waited, _) in times.items() if waited > LIMIT_MS)


def report_events(agentpool: str, folder: Path) -> Iterator[str]:
    """The pages of the events table and its index, for replies of 200 tokens that stream side by side."""
    load = Load(0, tokens=200, delay_ms=50, requests=40, concurrency=40)
    serve = serve_command(agentpool, HERE / "bench.yml", folder / "events.db", "openai")
    with (
        mock("upstream") as upstream,
        serving(serve, {"BENCH_UPSTREAM": f"http://127.0.0.1:{upstream.port}/v1"}) as daemon,
    ):
        drive("slow replies", load, daemon)
    with closing(sqlite3.connect(folder / "events.db")) as connection:
        (pages,), (page_size,) = (
            connection.execute(f"PRAGMA {name}").fetchone() for name in ("page_count", "page_size")
        )
        connection.executescript("DELETE FROM events; VACUUM")
        kb_each = (pages - connection.execute("PRAGMA page_count").fetchone()[0]) * page_size / load.requests / 1000
    print_table(
        ("On disk", "Measured", "Limit"),
        ("The events of a reply of 200 tokens, 50 ms apart", f"{kb_each:.1f} KB", f"{EVENTS_LIMIT_KB} KB"),
    )
    if kb_each > EVENTS_LIMIT_KB:
        yield "the events of a slow reply"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--runs", type=int, default=200_000, help="how many runs the database holds; 20,000 or more")
    parser.add_argument("--postgres", action="store_true", help="time the upgrade and the queries on PostgreSQL")
    parser.add_argument("--only", choices=("queries", "events"))
    args = parser.parse_args()
    over: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        if args.only != "events":
            over += report_queries(args.agentpool, Path(scratch), args.runs, args.postgres)
        if args.only != "queries":
            over += report_events(args.agentpool, Path(scratch))
    if over:
        raise SystemExit(f"Over the limit: {'; '.join(over)}")


if __name__ == "__main__":
    main()
