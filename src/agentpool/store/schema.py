"""The tables, and column types that every database stores alike.

A change to a table needs a migration in `migrations/versions`, and a new `REVISION`.
"""

from __future__ import annotations

import json
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError
from sqlalchemy import (
    DDL,
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Dialect,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    and_,
    event,
    false,
    text,
)

from agentpool.budgets import KeyBudget
from agentpool.decoding import well_formed
from agentpool.errors import Failure, InvalidRequest
from agentpool.interrupts import Answer
from agentpool.messages import FileChange, Message, Reply, Usage, as_json
from agentpool.records import AlertCheck
from agentpool.requests import Caller, RunOptions, RunRequest
from agentpool.store.event_batches import StoredBatch

REVISION = "0002"

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)


class TimestampColumn(TypeDecorator[datetime]):
    """Microseconds since 1970."""

    impl = BigInteger
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> int | None:
        return None if value is None else (value - EPOCH) // MICROSECOND

    def process_result_value(self, value: int | None, dialect: Dialect) -> datetime | None:
        return None if value is None else EPOCH + value * MICROSECOND


class TextColumn(TypeDecorator[str]):
    """Text from a client. Lone surrogates and NUL, which a database refuses, are replaced."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return None if value is None else well_formed(value).replace("\0", "\ufffd")


@cache
def _adapter_for(shape: Any) -> TypeAdapter[Any]:
    """Built once, although SQLAlchemy copies a column's type for each connection's engine."""
    return TypeAdapter(shape)


class JsonColumn(TypeDecorator[Any]):
    """A value of the given Python type, as JSON text."""

    impl = Text
    cache_ok = True

    def __init__(self, shape: Any = Any) -> None:
        super().__init__()
        self.shape = shape

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return _adapter_for(self.shape)

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        if value is None:
            return None
        try:
            return self._adapter.dump_json(value).decode()
        except PydanticSerializationError:  # a lone surrogate must not make the whole write fail
            text = json.dumps(as_json(value), ensure_ascii=False)
        try:
            self.process_result_value(text, dialect)
        except ValidationError:
            raise InvalidRequest("The data cannot be stored: it is nested too deeply, or is not JSON.") from None
        return text

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        if value is None:
            return None
        try:
            return self._adapter.validate_json(value)
        except ValidationError:  # pydantic writes deeper nesting than its own parser reads
            return self._adapter.validate_python(json.loads(value))


def matching(table: Table, /, **values: Any) -> ColumnElement[bool]:
    """The condition that each named column has the given value."""
    return and_(*(table.c[name] == value for name, value in values.items()))


def _number_column() -> Column[int]:
    """A primary key in insertion order. SQLite generates it only for a column declared INTEGER."""
    return Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True)


def _foreign_key(name: str, table: str, *, primary_key: bool = False) -> Column[str]:
    return Column(name, Text, ForeignKey(f"{table}.id", ondelete="CASCADE"), nullable=False, primary_key=primary_key)


def _partial(condition: str) -> dict[str, Any]:
    """The options of a partial index. `store.postgres` applies the condition to PostgreSQL too."""
    return {"sqlite_where": text(condition)}


def _add_full_text_index(table: Table, index: str, *, postgresql: list[str], fts5_options: str = "") -> None:
    """Create an index of the table's `terms` together with the table. The terms of a row must never be updated."""
    sqlite = [
        f"CREATE VIRTUAL TABLE {index}"
        f" USING fts5(terms, content={table.name}, content_rowid=number, tokenize=ascii{fts5_options})",
        f"CREATE TRIGGER {index}_insert AFTER INSERT ON {table.name} BEGIN"
        f" INSERT INTO {index} (rowid, terms) VALUES (new.number, new.terms); END",
        f"CREATE TRIGGER {index}_delete AFTER DELETE ON {table.name} BEGIN"
        f" INSERT INTO {index} ({index}, rowid, terms) VALUES ('delete', old.number, old.terms); END",
    ]
    for dialect, statements in ("sqlite", sqlite), ("postgresql", postgresql):
        for statement in statements:
            event.listen(table, "after_create", DDL(statement).execute_if(dialect=dialect))


UNFINISHED = "ended_at IS NULL"
ACTIVE = "status IN ('queued', 'running')"
NOT_INDEXED = "is_indexed = FALSE"
HAS_GRANTS = "grants <> '[]'"
SEARCH_VECTOR = "array_to_tsvector(string_to_array(btrim(terms), ' '))"

# The last columns of an index, which let a list be filtered, and totals be summed, without reading the table.
_SESSION_FILTERS = "updated_at", "id", "node", "cwd"
_RUN_FILTERS = "status", "origin", "created_at", "ended_at"

metadata = MetaData()

sessions = Table(
    "sessions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("workspace", TextColumn, nullable=False),
    Column("user", TextColumn, nullable=False),
    Column("alias", TextColumn),
    Column("node", Text),
    Column("title", TextColumn),
    Column("cwd", TextColumn),
    Column("parent_id", Text, ForeignKey("sessions.id", ondelete="CASCADE")),
    Column("forked_from", Text),
    Column("forked_at", TextColumn),
    Column("rewound_to", TextColumn),
    Column("metadata", JsonColumn(), nullable=False),
    Column("state", JsonColumn()),
    Column("grants", JsonColumn(tuple[str, ...]), nullable=False),
    Column("created_at", TimestampColumn, nullable=False),
    Column("updated_at", TimestampColumn, nullable=False),
    Column("unseen_runs", JsonColumn(tuple[str, ...]), nullable=False, server_default="[]"),
    Column("is_indexed", Boolean, nullable=False, server_default=false()),  # its title and alias, for search
    Index("sessions_alias", "workspace", "user", "alias", unique=True, **_partial("alias IS NOT NULL")),
    Index("sessions_recent", "workspace", *_SESSION_FILTERS, **_partial("parent_id IS NULL")),
    Index("sessions_of_user", "workspace", "user", *_SESSION_FILTERS, **_partial("parent_id IS NULL")),
    Index("sessions_to_index", "updated_at", **_partial(NOT_INDEXED)),
    Index("sessions_with_grants", "workspace", **_partial(HAS_GRANTS)),
    Index("sessions_children", "parent_id", **_partial("parent_id IS NOT NULL")),
    Index("sessions_forks", "forked_from", **_partial("forked_from IS NOT NULL")),
)

messages = Table(
    "messages",
    metadata,
    _number_column(),
    _foreign_key("session_id", "sessions"),
    Column("id", TextColumn, nullable=False),
    Column("run_id", Text),
    Column("body", JsonColumn(Message), nullable=False),
    Column("replaced_by", Text),  # the run of the edit
    Column("kind", Text),
    Column("is_indexed", Boolean, nullable=False, server_default=false()),  # for search
    Index("messages_to_index", "number", **_partial(NOT_INDEXED)),
    Index("messages_of_session", "session_id", "number"),
    Index("messages_of_run", "run_id", "session_id"),
    Index("messages_by_kind", "session_id", "kind", "number", **_partial("kind IS NOT NULL")),
)

search_entries = Table(
    "search_entries",
    metadata,
    _number_column(),
    Column("session_id", Text, nullable=False),  # not a foreign key, or indexing would wait for the session's lock
    Column("message_number", messages.c.number.type, ForeignKey("messages.number", ondelete="CASCADE")),
    Column("named_session_id", Text, ForeignKey("sessions.id", ondelete="CASCADE")),  # set for a title and alias
    Column("terms", Text, nullable=False),
    Index("search_entries_of_session", "session_id"),
    Index("search_entries_of_message", "message_number", **_partial("message_number IS NOT NULL")),
    Index("search_entries_of_name", "named_session_id", **_partial("named_session_id IS NOT NULL")),
)

_add_full_text_index(
    search_entries,
    "search_index",
    fts5_options=", columnsize=0",
    postgresql=[f"CREATE INDEX search_index ON search_entries USING gin ({SEARCH_VECTOR})"],
)

runs = Table(
    "runs",
    metadata,
    _number_column(),
    Column("id", Text, nullable=False, unique=True),
    _foreign_key("session_id", "sessions"),
    Column("node", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("origin", Text, nullable=False),
    Column("prompt_version", Text),
    Column("prompt", TextColumn, nullable=False),
    Column("metadata", JsonColumn(), nullable=False),
    Column("detached", Boolean, nullable=False),
    Column("request", JsonColumn(RunRequest)),  # kept only until the run ends
    Column("options", JsonColumn(RunOptions)),  # for a re-run: null if it had none, and empty once pruned
    Column("idempotency_key", Text),
    Column("fingerprint", Text),
    Column("usage", JsonColumn(Usage), nullable=False),
    Column("reply", JsonColumn(Reply)),
    Column("error", JsonColumn(Failure)),
    Column("created_at", TimestampColumn, nullable=False),
    Column("started_at", TimestampColumn),
    Column("ended_at", TimestampColumn),
    Column("epoch", Integer, nullable=False),
    Column("position", BigInteger, nullable=False),
    Column("process_id", Text),
    Column("cancel_requested", Boolean, nullable=False),
    Column("recoveries", Integer, nullable=False),
    Column("workspace", TextColumn, nullable=False, server_default=""),  # these two repeat the session's owner
    Column("user", TextColumn, nullable=False, server_default=""),
    Index("runs_of_session", "session_id", "number"),
    Index("runs_of_workspace", "workspace", "number", *_RUN_FILTERS),
    Index("runs_of_user", "workspace", "user", "number", "node", *_RUN_FILTERS, "started_at"),
    Index("runs_of_node", "workspace", "node", "number", "user", *_RUN_FILTERS, "started_at"),
    Index("runs_one_running", "session_id", unique=True, **_partial("status = 'running'")),
    Index("runs_unfinished", "session_id", "number", **_partial(UNFINISHED)),
    Index("runs_active", "process_id", "status", **_partial(ACTIVE)),  # any number of runs may be waiting
    Index("runs_idempotency", "idempotency_key", unique=True, **_partial("idempotency_key IS NOT NULL")),
    sqlite_autoincrement=True,  # followers track the last number they saw, so a deleted run's must not be reused
)

events = Table(
    "events",
    metadata,
    _foreign_key("run_id", "runs", primary_key=True),
    Column("position", BigInteger, primary_key=True, autoincrement=False),  # the position of the batch's last event
    Column("batch", JsonColumn(StoredBatch), nullable=False),
)

journal = Table(
    "journal",
    metadata,
    _foreign_key("run_id", "runs", primary_key=True),
    Column("key", TextColumn, primary_key=True),
    Column("value", JsonColumn()),
)

model_requests = Table(
    "model_requests",
    metadata,
    _number_column(),
    _foreign_key("run_id", "runs"),
    Column("body", Text, nullable=False),
    Index("model_requests_of_run", "run_id"),
)

request_contents = Table(
    "request_contents",
    metadata,
    Column("scope", Text, primary_key=True),  # the session's id, or empty for all sessions
    Column("digest", Text, primary_key=True),
    Column("session_id", Text, ForeignKey("sessions.id", ondelete="CASCADE")),
    Column("body", Text, nullable=False),
    Index("request_contents_of_session", "session_id"),
)

interrupts = Table(
    "interrupts",
    metadata,
    _number_column(),
    Column("id", Text, nullable=False, unique=True),
    _foreign_key("run_id", "runs"),
    Column("session_id", Text, nullable=False),
    Column("asking_session_id", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("node", Text, nullable=False),
    Column("key", TextColumn, nullable=False),
    Column("message", TextColumn, nullable=False),
    Column("tool", TextColumn),
    Column("call_id", Text),
    Column("arguments", JsonColumn(), nullable=False),
    Column("preview", JsonColumn(tuple[FileChange, ...]), nullable=False),
    Column("approver_role", TextColumn),
    Column("status", Text, nullable=False),
    Column("answer", JsonColumn(Answer)),
    Column("answered_by", TextColumn),
    Column("created_at", TimestampColumn, nullable=False),
    Column("expires_at", TimestampColumn, nullable=False),
    Column("wait_id", Text, nullable=False, default=""),
    Column("parameters", JsonColumn()),
    Column("requested_by", TextColumn),
    Column("reason", TextColumn),
    Column("rule", TextColumn),
    Column("grant", TextColumn),
    Column("answered_at", TimestampColumn),
    Index("interrupts_of_run", "run_id", "key", unique=True),
    Index("interrupts_of_session", "session_id"),
    Index("interrupts_open", "expires_at", **_partial("status = 'open'")),
    Index("interrupts_open_in_order", "number", **_partial("status = 'open'")),
)

steering = Table(
    "steering",
    metadata,
    _number_column(),
    _foreign_key("run_id", "runs"),
    Column("id", TextColumn, nullable=False),  # the message's
    Column("key", TextColumn),  # the client's, by which a repeat is known
    Column("message", JsonColumn(Message)),  # kept only until it is in a transcript
    Column("needs_hooks", Boolean, nullable=False),
    Index("steering_of_run", "run_id"),
)

notes = Table(
    "notes",
    metadata,
    _number_column(),
    _foreign_key("session_id", "sessions"),
    Column("kind", Text, nullable=False),
    Column("key", TextColumn, nullable=False),
    Column("value", JsonColumn()),
    Index("notes_by_key", "kind", "key", "session_id", unique=True),
    Index("notes_of_session", "session_id", "kind"),
)

stored_agents = Table(
    "stored_agents",
    metadata,
    _number_column(),
    Column("workspace", TextColumn, nullable=False),
    Column("name", TextColumn, nullable=False),
    Column("owner", JsonColumn(Caller), nullable=False),
    Column("definition", JsonColumn(), nullable=False),
    Column("created_at", TimestampColumn, nullable=False),
    Column("updated_at", TimestampColumn, nullable=False),
    Index("stored_agents_by_name", "workspace", "name", unique=True),
    sqlite_autoincrement=True,  # other processes detect a change by the higher number
)

firings = Table(
    "firings",
    metadata,
    _number_column(),
    Column("id", Text, nullable=False, unique=True),
    Column("workspace", TextColumn, nullable=False),
    Column("node", Text, nullable=False),
    Column("trigger", Text, nullable=False),
    Column("in_turn", Boolean, nullable=False),
    Column("request", JsonColumn(RunRequest)),  # kept only until its run is stored
    Column("run_id", Text, ForeignKey("runs.id", ondelete="CASCADE")),
    Column("checks", JsonColumn(tuple[AlertCheck, ...])),
    Column("created_at", TimestampColumn, nullable=False),
    Column("due_at", TimestampColumn, nullable=False),
    Index("firings_of_run", "run_id"),
    Index("firings_open", "number", **_partial("checks IS NULL")),
)

outbox = Table(
    "outbox",
    metadata,
    _number_column(),
    Column("id", Text, nullable=False, unique=True),
    Column("kind", Text, nullable=False),  # the type of address
    Column("workspace", TextColumn),  # these four hold a NoticeAddress
    Column("node", Text),
    Column("source", Text),
    Column("name", TextColumn),
    Column("session_id", Text),  # these three hold a PushAddress
    Column("subscription", TextColumn),
    Column("version", Text),
    Column("subject", TextColumn, nullable=False),
    Column("run_id", Text, ForeignKey("runs.id", ondelete="CASCADE")),
    Column("body", JsonColumn()),  # kept only while it is pending
    Column("status", Text, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("problem", TextColumn),
    Column("due_at", TimestampColumn, nullable=False),
    Column("expires_at", TimestampColumn, nullable=False),
    Index("outbox_of_run", "run_id"),
    Index("outbox_pending", "number", **_partial("status = 'pending'")),
)

channel_tasks = Table(
    "channel_tasks",
    metadata,
    _number_column(),
    Column("id", Text, nullable=False, unique=True),
    Column("channel", Text, nullable=False),
    Column("queue", Text),
    Column("state", JsonColumn()),
    Column("workspace", TextColumn),
    Column("user", TextColumn),
    Column("run_id", Text, ForeignKey("runs.id", ondelete="CASCADE")),
    Column("status", Text, nullable=False),  # ready, waiting or done
    Column("interrupt_id", Text),  # what it waits for
    Column("process_id", Text),
    Column("created_at", TimestampColumn, nullable=False),
    Index("channel_tasks_of_run", "run_id"),
    Index("channel_tasks_ready", "number", **_partial("status = 'ready'")),
)

shared_timestamps = Table(
    "shared_timestamps",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("workspace", TextColumn, primary_key=True),
    Column("node", Text, primary_key=True),
    Column("name", TextColumn, primary_key=True),
    Column("variant", TextColumn, primary_key=True),
    Column("at", TimestampColumn, nullable=False),
    Column("note", TextColumn),
)

feedback = Table(
    "feedback",
    metadata,
    _number_column(),
    Column("id", TextColumn, nullable=False, unique=True),
    _foreign_key("run_id", "runs"),
    Column("user", TextColumn, nullable=False),
    Column("rating", Integer),
    Column("comment", TextColumn),
    Column("correction", JsonColumn()),
    Column("created_at", TimestampColumn, nullable=False),
    Index("feedback_of_run", "run_id", "user", unique=True),
)

processes = Table(
    "processes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("machine", Text, nullable=False),
    Column("pid", Integer, nullable=False),
    Column("seen_at", TimestampColumn, nullable=False),
)

api_keys = Table(
    "api_keys",
    metadata,
    _number_column(),
    Column("id", TextColumn, nullable=False, unique=True),
    Column("digest", Text, nullable=False, unique=True),  # the secret's SHA-256
    Column("workspace", TextColumn, nullable=False),
    Column("user", TextColumn, nullable=False),
    Column("roles", JsonColumn(tuple[str, ...]), nullable=False),
    Column("agents", JsonColumn(tuple[str, ...])),
    Column("can_approve", Boolean, nullable=False),
    Column("can_name_end_users", Boolean, nullable=False),
    Column("budget", Text),
    Column("maker_budgets", JsonColumn(tuple[KeyBudget, ...]), nullable=False),
    Column("created_by", TextColumn, nullable=False),
    Column("created_at", TimestampColumn, nullable=False),
    Column("expires_at", TimestampColumn),
    Column("last_used_at", TimestampColumn),
    Column("revoked_at", TimestampColumn),  # the row stays, since processes notice a revocation by their count
    Index("api_keys_of_user", "workspace", "user"),
    Index("api_keys_revoked", "revoked_at", **_partial("revoked_at IS NOT NULL")),
)

audit = Table(
    "audit",
    metadata,
    _number_column(),
    Column("at", TimestampColumn, nullable=False),
    Column("workspace", TextColumn),  # null for an act on the whole pool
    Column("actor", TextColumn),  # null for the daemon itself
    Column("key_id", TextColumn),
    Column("action", TextColumn, nullable=False),
    Column("target", TextColumn, nullable=False),
    Column("user", TextColumn),  # the owner of the target
    Column("details", JsonColumn(), nullable=False),
    Column("content", JsonColumn()),  # the owner's text, until they are erased
    Column("note", TextColumn),  # the actor's text, until they or the owner are erased
    Index("audit_of_user", "workspace", "user"),
    Index("audit_of_target", "target"),
    Index("audit_by_time", "at"),
)

USAGE_COUNTS = (
    "requests",
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "cost",
    "unpriced_requests",
    "estimated_requests",
)
"""`cost`, like every amount of money in the store, is in billionths of a dollar."""

ledger = Table(
    "ledger",
    metadata,
    _number_column(),
    Column("at", TimestampColumn, nullable=False),
    Column("run_id", Text),  # no foreign key, since the row outlives the run
    *(Column(name, TextColumn, nullable=False) for name in ("workspace", "user", "key", "agent", "model")),
    *(Column(name, BigInteger, nullable=False) for name in USAGE_COUNTS),
    Index("ledger_by_time", "workspace", "at"),
)

daily_usage = Table(
    "daily_usage",
    metadata,
    Column("workspace", TextColumn, primary_key=True),
    Column("day", BigInteger, primary_key=True),  # days since 1970
    *(Column(name, TextColumn, primary_key=True) for name in ("user", "key", "agent", "model")),
    Column("writer", BigInteger, primary_key=True),
    *(Column(name, BigInteger, nullable=False) for name in USAGE_COUNTS),
    sqlite_with_rowid=False,
)

daily_spend = Table(
    "daily_spend",
    metadata,
    *(Column(name, TextColumn, primary_key=True) for name in ("workspace", "scope", "name")),
    Column("day", BigInteger, primary_key=True),
    Column("writer", BigInteger, primary_key=True),
    Column("cost", BigInteger, nullable=False),
    sqlite_with_rowid=False,
)

reservations = Table(
    "reservations",
    metadata,
    *(Column(name, TextColumn, primary_key=True) for name in ("workspace", "scope", "name", "id")),
    Column("process_id", Text, nullable=False),
    Column("amount", BigInteger),  # null if the budget does not cover the request
    Index("reservations_by_id", "id"),
)

files = Table(
    "files",
    metadata,
    _number_column(),
    _foreign_key("session_id", "sessions"),
    Column("id", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("media_type", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),
    Index("files_of_session", "session_id", "id", unique=True),
    Index("files_by_id", "id"),
)

memories = Table(
    "memories",
    metadata,
    _number_column(),
    Column("id", TextColumn, nullable=False, unique=True),
    Column("workspace", TextColumn, nullable=False),
    Column("user", TextColumn, nullable=False),
    Column("text", TextColumn, nullable=False),
    Column("created_at", TimestampColumn, nullable=False),
    Index("memories_of_user", "workspace", "user", "number"),
)

connected_accounts = Table(
    "connected_accounts",
    metadata,
    _number_column(),
    Column("id", TextColumn, nullable=False, unique=True),
    Column("workspace", TextColumn, nullable=False),
    Column("user", TextColumn, nullable=False),
    Column("server_id", Text, nullable=False),
    Column("server", TextColumn, nullable=False),
    Column("code_hash", Text),
    Column("connected_at", TimestampColumn),
    Column("expires_at", TimestampColumn),  # of an account that is still pending
    Index("connected_accounts_of_user", "workspace", "user", "server_id"),
    Index("connected_accounts_by_expiry", "expires_at"),
)

oauth_records = Table(
    "oauth_records",
    metadata,
    Column("account", Text, ForeignKey("connected_accounts.id", ondelete="CASCADE"), primary_key=True),
    Column("key", Text, primary_key=True),
    Column("value", LargeBinary, nullable=False),  # encrypted
    Column("expires_at", TimestampColumn),
)

knowledge_bases = Table(
    "knowledge_bases",
    metadata,
    Column("name", Text, primary_key=True),
    Column("indexer", Text),  # the id of the process that is indexing it
    Column("chunks", BigInteger, nullable=False),
    Column("length", BigInteger, nullable=False),  # the number of terms in all chunks
)

knowledge_files = Table(
    "knowledge_files",
    metadata,
    _number_column(),
    Column("id", Text, nullable=False, unique=True),
    Column("base", Text, nullable=False),
    Column("source", TextColumn, nullable=False),
    Column("stamp", Text),
    Column("digest", Text),
    Column("chunks", Integer, nullable=False),
    Column("reason", TextColumn),
    Column("warning", TextColumn),
    Index("knowledge_files_of_base", "base", "number"),
)

knowledge_chunks = Table(
    "knowledge_chunks",
    metadata,
    _number_column(),
    Column("base", Text, nullable=False),
    _foreign_key("file_id", "knowledge_files"),
    Column("digest", Text, nullable=False),
    Column("page", Integer),
    Column("section", TextColumn),
    Column("text", TextColumn, nullable=False),
    Column("terms", Text, nullable=False),
    Index("knowledge_chunks_of_file", "file_id", "digest", unique=True),
    Index("knowledge_chunks_of_base", "base", "number"),
    sqlite_autoincrement=True,  # processes keep vectors in memory by this number
)

_add_full_text_index(
    knowledge_chunks,
    "knowledge_index",
    postgresql=[
        "ALTER TABLE knowledge_chunks ADD lexemes tsvector GENERATED ALWAYS AS (to_tsvector('simple', terms)) STORED,"
        " ALTER lexemes SET STORAGE MAIN",
        "CREATE INDEX knowledge_index ON knowledge_chunks USING gin (lexemes)",
    ],
)

knowledge_terms = Table(
    "knowledge_terms",
    metadata,
    Column("base", Text, primary_key=True),
    Column("term", Text, primary_key=True),
    Column("chunks", Integer, nullable=False),  # how many have the term
)

knowledge_vectors = Table(
    "knowledge_vectors",
    metadata,
    _number_column(),
    Column("chunk", BigInteger, ForeignKey("knowledge_chunks.number", ondelete="CASCADE"), nullable=False),
    Column("base", Text, nullable=False),
    Column("space", Text, nullable=False),
    Column("vector", LargeBinary, nullable=False),
    Index("knowledge_vectors_of_chunk", "chunk", "space", unique=True),
    Index("knowledge_vectors_in_space", "space", "number"),
    sqlite_autoincrement=True,  # processes load the vectors above the last number that they saw
)
