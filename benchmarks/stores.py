"""Fills a daemon's SQLite file with copies of what a real run stored, which is far quicker than running them."""

from __future__ import annotations

import sqlite3
import time
from contextlib import closing
from datetime import date
from pathlib import Path


def add_sessions(database: Path, total: int) -> None:
    """Copy a session, with its run, messages and events, until there are `total`."""
    with closing(sqlite3.connect(database)) as connection, connection:
        session, run, stored = connection.execute("SELECT session_id, id, count(*) OVER () FROM runs").fetchone()
        copies = total - stored
        copy_rows(connection, "sessions", ("id", session), copies, id="id || n", updated_at="updated_at - n")
        copy_rows(connection, "runs", ("id", run), copies, id="id || n", session_id="session_id || n")
        copy_rows(connection, "messages", ("run_id", run), copies, session_id="session_id || n", run_id="run_id || n")
        copy_rows(connection, "events", ("run_id", run), copies, run_id="run_id || n")


def add_waiting_runs(database: Path, total: int) -> None:
    """Copy a run that waits, with its session and its approval, until there are `total`."""
    with closing(sqlite3.connect(database)) as connection, connection:
        waiting = "SELECT session_id, id, count(*) OVER () FROM runs WHERE status = 'waiting'"
        session, run, stored = connection.execute(waiting).fetchone()
        copies, renamed = total - stored, {"id": "id || n", "session_id": "session_id || n"}
        copy_rows(connection, "sessions", ("id", session), copies, id="id || n", updated_at="updated_at - n")
        copy_rows(connection, "runs", ("id", run), copies, **renamed)
        copy_rows(connection, "interrupts", ("run_id", run), copies, run_id="run_id || n", **renamed)


def wait_until_indexed(database: Path) -> None:
    """Wait until the daemon has added the copied rows to its search index, or that work would be measured too."""
    behind = " UNION ALL ".join(f"SELECT 1 FROM {table} WHERE is_indexed = FALSE" for table in ("messages", "sessions"))
    with closing(sqlite3.connect(database)) as connection:
        while connection.execute(f"{behind} LIMIT 1").fetchall():
            time.sleep(1)


def lengthen_session(database: Path, alias: str, total: int) -> None:
    """Repeat a session's only exchange until it has `total` messages."""
    with closing(sqlite3.connect(database)) as connection, connection:
        (session,) = connection.execute("SELECT id FROM sessions WHERE alias = ?", [alias]).fetchone()
        renamed = {"id": "id || n", "body": "replace(body, id, id || n)"}
        copy_rows(connection, "messages", ("session_id", session), total // 2 - 1, **renamed)


def copy_rows(connection: sqlite3.Connection, table: str, key: tuple[str, str], times: int, **changed: str) -> None:
    """`changed` gives SQL for the columns that differ in copy `n`."""
    columns = [str(name) for _, name, *_ in connection.execute(f"PRAGMA table_info({table})") if name != "number"]
    connection.execute(
        f"WITH RECURSIVE copies(n) AS (VALUES (1) UNION ALL SELECT n + 1 FROM copies LIMIT ?), "
        f"originals AS MATERIALIZED (SELECT * FROM {table} WHERE {key[0]} = ? ORDER BY rowid) "
        f"INSERT INTO {table} ({', '.join(columns)}) "
        f"SELECT {', '.join(changed.get(name, name) for name in columns)} FROM copies CROSS JOIN originals",
        [times, key[1]],
    )


def add_ledger(database: Path, rows: int, users: int, first_day: date = date(2026, 1, 1)) -> None:
    """Add a ledger for 31 days, in which every user asks five agents on every day, with its daily totals."""
    day = 86_400 * 10**6
    start = (first_day - date(1970, 1, 1)).days * day
    names = 'workspace, "user", "key", agent, model'
    counts = [
        "requests",
        "input_tokens",
        "output_tokens",
        "cached_tokens",
        "cost",
        "unpriced_requests",
        "estimated_requests",
    ]
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute(
            "WITH RECURSIVE numbers(n) AS (VALUES (0) UNION ALL SELECT n + 1 FROM numbers LIMIT :rows) "
            f"INSERT INTO ledger (at, run_id, {names}, {', '.join(counts)}) "
            "SELECT :start + n * :step, 'run_' || n, 'default', 'user' || (n % :users), 'key_' || (n % :users), "
            "'agent' || (n / :users % 5), 'model' || (n / :users % 5 % 3), 1, 900, 100, 0, 195000, 0, 0 FROM numbers",
            {"rows": rows, "users": users, "start": start, "step": 31 * day // rows},
        )
        connection.execute(
            f"INSERT INTO daily_usage (day, writer, {names}, {', '.join(counts)}) "
            f"SELECT at / :day, 0, {names}, {', '.join(f'sum({name})' for name in counts)} FROM ledger "
            f"WHERE at < :start + 31 * :day GROUP BY at / :day, {names}",
            {"start": start, "day": day},
        )
