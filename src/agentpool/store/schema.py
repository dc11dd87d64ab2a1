"""The tables. A change here needs a migration in `migrations/versions`, and a new `REVISION`."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import Discriminator
from sqlalchemy import BigInteger, Boolean, Column, ForeignKey, Index, Integer, MetaData, Table, Text, text

from agentpool.errors import Failure
from agentpool.events import Event
from agentpool.interrupts import Answer
from agentpool.messages import FileChange, Message, Reply, Usage
from agentpool.requests import Caller, RunOptions, RunRequest
from agentpool.store.columns import Json, Timestamp, Words
from agentpool.store.records import Check

REVISION = "0001"

metadata = MetaData()


def _number() -> Column[int]:
    """Orders rows by their arrival. SQLite counts by itself only in a column declared INTEGER."""
    return Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True)


def _owned_by(name: str, table: str, *, primary_key: bool = False) -> Column[str]:
    return Column(name, Text, ForeignKey(f"{table}.id", ondelete="CASCADE"), nullable=False, primary_key=primary_key)


def _only(condition: str) -> dict[str, Any]:
    """For a partial index. `postgres.indexes` carries it over."""
    return {"sqlite_where": text(condition)}


ACTIVE = "status IN ('running', 'waiting')"
UNFINISHED = "ended_at IS NULL"

sessions = Table(
    "sessions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("workspace", Words, nullable=False),
    Column("user", Words, nullable=False),
    Column("alias", Words),
    Column("node", Text),
    Column("title", Words),
    Column("cwd", Words),
    Column("parent_id", Text, ForeignKey("sessions.id", ondelete="CASCADE")),
    Column("forked_from", Text),
    Column("forked_at", Words),
    Column("rewound_to", Words),
    Column("metadata", Json(), nullable=False),
    Column("state", Json()),
    Column("grants", Json(tuple[str, ...]), nullable=False),
    Column("created_at", Timestamp, nullable=False),
    Column("updated_at", Timestamp, nullable=False),
    Index("sessions_alias", "workspace", "user", "alias", unique=True, **_only("alias IS NOT NULL")),
    Index("sessions_recent", "workspace", "updated_at", "id", **_only("parent_id IS NULL")),
    Index("sessions_children", "parent_id", **_only("parent_id IS NOT NULL")),
    Index("sessions_forks", "forked_from", **_only("forked_from IS NOT NULL")),
)

messages = Table(
    "messages",
    metadata,
    _number(),
    _owned_by("session_id", "sessions"),
    Column("id", Words, nullable=False),
    Column("run_id", Text),
    Column("body", Json(Message), nullable=False),
    Index("messages_of_session", "session_id", "number"),
)

runs = Table(
    "runs",
    metadata,
    _number(),
    Column("id", Text, nullable=False, unique=True),
    _owned_by("session_id", "sessions"),
    Column("node", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("origin", Text, nullable=False),
    Column("prompt_version", Text),
    Column("prompt", Words, nullable=False),
    Column("metadata", Json(), nullable=False),
    Column("detached", Boolean, nullable=False),
    Column("request", Json(RunRequest)),  # kept only until the run ends
    Column("options", Json(RunOptions)),  # for a re-run: null if it had none, and kept as long as its journal
    Column("idempotency_key", Text),
    Column("fingerprint", Text),
    Column("usage", Json(Usage), nullable=False),
    Column("reply", Json(Reply)),
    Column("error", Json(Failure)),
    Column("created_at", Timestamp, nullable=False),
    Column("started_at", Timestamp),
    Column("ended_at", Timestamp),
    Column("epoch", Integer, nullable=False),
    Column("position", BigInteger, nullable=False),
    Column("process_id", Text),
    Column("cancel_requested", Boolean, nullable=False),
    Column("recoveries", Integer, nullable=False),
    Index("runs_of_session", "session_id", "number"),
    Index("runs_one_active", "session_id", unique=True, **_only(ACTIVE)),
    Index("runs_unfinished", "session_id", "number", **_only(UNFINISHED)),
    Index("runs_idempotency", "idempotency_key", unique=True, **_only("idempotency_key IS NOT NULL")),
    sqlite_autoincrement=True,  # followers go by the number, so that of a deleted run must not come again
)

events = Table(
    "events",
    metadata,
    _owned_by("run_id", "runs", primary_key=True),
    Column("position", BigInteger, primary_key=True, autoincrement=False),  # that of the batch's last event
    Column("batch", Json(list[Annotated[Event, Discriminator("type")]]), nullable=False),
)

journal = Table(
    "journal",
    metadata,
    _owned_by("run_id", "runs", primary_key=True),
    Column("key", Words, primary_key=True),
    Column("value", Json()),
)

interrupts = Table(
    "interrupts",
    metadata,
    _number(),
    Column("id", Text, nullable=False, unique=True),
    _owned_by("run_id", "runs"),
    Column("session_id", Text, nullable=False),
    Column("asking_session_id", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("node", Text, nullable=False),
    Column("key", Words, nullable=False),
    Column("message", Words, nullable=False),
    Column("tool", Words),
    Column("call_id", Text),
    Column("arguments", Json(), nullable=False),
    Column("preview", Json(tuple[FileChange, ...]), nullable=False),
    Column("approver_role", Words),
    Column("status", Text, nullable=False),
    Column("answer", Json(Answer)),
    Column("answered_by", Words),
    Column("created_at", Timestamp, nullable=False),
    Column("expires_at", Timestamp, nullable=False),
    Index("interrupts_of_run", "run_id", "key", unique=True),
    Index("interrupts_open", "expires_at", **_only("status = 'open'")),
)

notes = Table(
    "notes",
    metadata,
    _number(),
    _owned_by("session_id", "sessions"),
    Column("kind", Text, nullable=False),
    Column("key", Words, nullable=False),
    Column("value", Json()),
    Index("notes_by_key", "kind", "key", "session_id", unique=True),
    Index("notes_of_session", "session_id", "kind"),
)

stored_agents = Table(
    "stored_agents",
    metadata,
    _number(),
    Column("workspace", Words, nullable=False),
    Column("name", Words, nullable=False),
    Column("owner", Json(Caller), nullable=False),
    Column("definition", Json(), nullable=False),
    Column("created_at", Timestamp, nullable=False),
    Column("updated_at", Timestamp, nullable=False),
    Index("stored_agents_by_name", "workspace", "name", unique=True),
    sqlite_autoincrement=True,  # other processes notice a change by a higher number
)

firings = Table(
    "firings",
    metadata,
    _number(),
    Column("id", Text, nullable=False, unique=True),
    Column("post", Words, nullable=False),
    Column("trigger", Text, nullable=False),
    Column("in_turn", Boolean, nullable=False),
    Column("request", Json(RunRequest)),  # kept only until its run is stored
    Column("run_id", Text, ForeignKey("runs.id", ondelete="CASCADE")),
    Column("checks", Json(tuple[Check, ...])),
    Column("created_at", Timestamp, nullable=False),
    Column("due_at", Timestamp, nullable=False),
    Index("firings_of_run", "run_id"),
    Index("firings_open", "number", **_only("checks IS NULL")),
)

outbox = Table(
    "outbox",
    metadata,
    _number(),
    Column("id", Text, nullable=False, unique=True),
    Column("kind", Text, nullable=False),
    Column("address", Words, nullable=False),
    Column("subject", Words, nullable=False),
    Column("run_id", Text, ForeignKey("runs.id", ondelete="CASCADE")),
    Column("body", Json()),  # kept only while it is pending
    Column("status", Text, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("problem", Words),
    Column("due_at", Timestamp, nullable=False),
    Column("expires_at", Timestamp, nullable=False),
    Index("outbox_of_run", "run_id"),
    Index("outbox_pending", "kind", "address", "number", **_only("status = 'pending'")),
)

marks = Table(
    "marks",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("key", Words, primary_key=True),
    Column("at", Timestamp, nullable=False),
    Column("note", Words),
)

feedback = Table(
    "feedback",
    metadata,
    _number(),
    Column("id", Text, nullable=False, unique=True),
    _owned_by("run_id", "runs"),
    Column("user", Words, nullable=False),
    Column("rating", Integer),
    Column("comment", Words),
    Column("correction", Json()),
    Column("created_at", Timestamp, nullable=False),
    Index("feedback_of_run", "run_id", "user", unique=True),
)

processes = Table(
    "processes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("machine", Text, nullable=False),
    Column("pid", Integer, nullable=False),
    Column("seen_at", Timestamp, nullable=False),
)
