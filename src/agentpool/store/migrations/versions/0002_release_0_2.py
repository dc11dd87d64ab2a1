"""From release 0.1.0 to release 0.2.0. From this revision on, a batch of events may hold a `DeltaSeries`."""

import json
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from itertools import accumulate, groupby
from typing import Any
from urllib.parse import unquote

import sqlalchemy as sa
from alembic import op

from agentpool.store.migrations import run_steps

revision = "0002"
down_revision = "0001"

_NUMBER = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_TOKENS = ("input_tokens", "output_tokens", "cached_tokens")
_COUNTS = ("requests", *_TOKENS, "cost", "unpriced_requests", "estimated_requests")
_NAMES = ("user", "key", "agent", "model")
_DAY = 86_400_000_000
_PAGE_SIZE = 4_000_000
_ADDRESS_COLUMNS = ("workspace", "node", "source", "name", "session_id", "subscription", "version")


def upgrade() -> None:
    run_steps(
        (_create_account_tables, _create_session_tables, _create_knowledge_tables, _create_ledger_tables),
        (_split_firing_keys, _split_outbox_addresses, _split_timestamp_keys),
        (_alter_interrupts, _add_wait_ids_to_events, _add_wait_ids_to_responses),
        (_alter_sessions,),
        (_alter_messages,),
        (_alter_runs,),
        (_charge_responses,),
        (_charge_remainders, _add_daily_totals),
    )


def _create_account_tables() -> None:
    op.create_table(
        "api_keys",
        _number(),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        sa.Column("digest", sa.Text, nullable=False, unique=True),
        *_required(sa.Text, "workspace", "user", "roles", "maker_budgets", "created_by"),
        *_optional(sa.Text, "agents", "budget"),
        *_required(sa.Boolean, "can_approve", "can_name_end_users"),
        *_required(sa.BigInteger, "created_at"),
        *_optional(sa.BigInteger, "expires_at", "last_used_at", "revoked_at"),
        sa.Index("api_keys_of_user", "workspace", "user"),
        sa.Index("api_keys_revoked", "revoked_at", sqlite_where=sa.text("revoked_at IS NOT NULL")),
    )
    op.create_table(
        "audit",
        _number(),
        *_required(sa.BigInteger, "at"),
        *_required(sa.Text, "action", "target", "details"),
        *_optional(sa.Text, "workspace", "actor", "key_id", "user", "content", "note"),
        sa.Index("audit_of_user", "workspace", "user"),
        sa.Index("audit_of_target", "target"),
        sa.Index("audit_by_time", "at"),
    )
    op.create_table(
        "connected_accounts",
        _number(),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        *_required(sa.Text, "workspace", "user", "server_id", "server"),
        *_optional(sa.Text, "code_hash"),
        *_optional(sa.BigInteger, "connected_at", "expires_at"),
        sa.Index("connected_accounts_of_user", "workspace", "user", "server_id"),
        sa.Index("connected_accounts_by_expiry", "expires_at"),
    )
    op.create_table(
        "oauth_records",
        sa.Column("account", sa.Text, _references("connected_accounts.id"), primary_key=True),
        *_key(sa.Text, "key"),
        *_required(sa.LargeBinary, "value"),
        *_optional(sa.BigInteger, "expires_at"),
    )
    op.create_table(
        "memories",
        _number(),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        *_required(sa.Text, "workspace", "user", "text"),
        *_required(sa.BigInteger, "created_at"),
        sa.Index("memories_of_user", "workspace", "user", "number"),
    )


def _create_session_tables() -> None:
    """A running pool fills `search_entries` by itself."""
    op.create_table(
        "steering",
        _number(),
        sa.Column("run_id", sa.Text, _references("runs.id"), nullable=False),
        *_required(sa.Text, "id"),
        *_optional(sa.Text, "key", "message"),
        *_required(sa.Boolean, "needs_hooks"),
        sa.Index("steering_of_run", "run_id"),
    )
    op.create_table(
        "files",
        _number(),
        sa.Column("session_id", sa.Text, _references("sessions.id"), nullable=False),
        *_required(sa.Text, "id", "name", "media_type"),
        *_required(sa.BigInteger, "size"),
        *_required(sa.LargeBinary, "data"),
        sa.Index("files_of_session", "session_id", "id", unique=True),
        sa.Index("files_by_id", "id"),
    )
    op.create_table(
        "model_requests",
        _number(),
        sa.Column("run_id", sa.Text, _references("runs.id"), nullable=False),
        *_required(sa.Text, "body"),
        sa.Index("model_requests_of_run", "run_id"),
    )
    op.create_table(
        "request_contents",
        *_key(sa.Text, "scope", "digest"),
        sa.Column("session_id", sa.Text, _references("sessions.id")),
        *_required(sa.Text, "body"),
        sa.Index("request_contents_of_session", "session_id"),
    )
    op.create_table(
        "channel_tasks",
        _number(),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        sa.Column("run_id", sa.Text, _references("runs.id")),
        *_required(sa.Text, "channel", "status"),
        *_optional(sa.Text, "queue", "state", "workspace", "user", "interrupt_id", "process_id"),
        *_required(sa.BigInteger, "created_at"),
        sa.Index("channel_tasks_of_run", "run_id"),
        sa.Index("channel_tasks_ready", "number", sqlite_where=sa.text("status = 'ready'")),
    )
    op.create_table(
        "search_entries",
        _number(),
        *_required(sa.Text, "session_id"),
        sa.Column("message_number", _NUMBER, _references("messages.number")),
        sa.Column("named_session_id", sa.Text, _references("sessions.id")),
        *_required(sa.Text, "terms"),
        sa.Index("search_entries_of_session", "session_id"),
        sa.Index("search_entries_of_message", "message_number", sqlite_where=sa.text("message_number IS NOT NULL")),
        sa.Index("search_entries_of_name", "named_session_id", sqlite_where=sa.text("named_session_id IS NOT NULL")),
    )
    if _is_postgres():
        vector = "array_to_tsvector(string_to_array(btrim(terms), ' '))"
        op.execute(f"CREATE INDEX search_index ON search_entries USING gin ({vector})")
    else:
        _create_fts5_index("search_index", "search_entries", ", columnsize=0")


def _create_knowledge_tables() -> None:
    op.create_table(
        "knowledge_bases",
        *_key(sa.Text, "name"),
        *_optional(sa.Text, "indexer"),
        *_required(sa.BigInteger, "chunks", "length"),
    )
    op.create_table(
        "knowledge_files",
        _number(),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        *_required(sa.Text, "base", "source"),
        *_optional(sa.Text, "stamp", "digest", "reason", "warning"),
        *_required(sa.Integer, "chunks"),
        sa.Index("knowledge_files_of_base", "base", "number"),
    )
    op.create_table(
        "knowledge_chunks",
        _number(),
        *_required(sa.Text, "base", "digest"),
        sa.Column("file_id", sa.Text, _references("knowledge_files.id"), nullable=False),
        *_optional(sa.Integer, "page"),
        *_optional(sa.Text, "section"),
        *_required(sa.Text, "text", "terms"),
        sa.Index("knowledge_chunks_of_file", "file_id", "digest", unique=True),
        sa.Index("knowledge_chunks_of_base", "base", "number"),
        sqlite_autoincrement=True,
    )
    op.create_table("knowledge_terms", *_key(sa.Text, "base", "term"), *_required(sa.Integer, "chunks"))
    op.create_table(
        "knowledge_vectors",
        _number(),
        sa.Column("chunk", sa.BigInteger, _references("knowledge_chunks.number"), nullable=False),
        *_required(sa.Text, "base", "space"),
        *_required(sa.LargeBinary, "vector"),
        sa.Index("knowledge_vectors_of_chunk", "chunk", "space", unique=True),
        sa.Index("knowledge_vectors_in_space", "space", "number"),
        sqlite_autoincrement=True,
    )
    if _is_postgres():
        op.execute(
            "ALTER TABLE knowledge_chunks ADD lexemes tsvector GENERATED ALWAYS AS (to_tsvector('simple', terms))"
            " STORED, ALTER lexemes SET STORAGE MAIN"
        )
        op.execute("CREATE INDEX knowledge_index ON knowledge_chunks USING gin (lexemes)")
    else:
        _create_fts5_index("knowledge_index", "knowledge_chunks")


def _create_fts5_index(index: str, table: str, options: str = "") -> None:
    op.execute(
        f"CREATE VIRTUAL TABLE {index}"
        f" USING fts5(terms, content={table}, content_rowid=number, tokenize=ascii{options})"
    )
    op.execute(
        f"CREATE TRIGGER {index}_insert AFTER INSERT ON {table} BEGIN"
        f" INSERT INTO {index} (rowid, terms) VALUES (new.number, new.terms); END"
    )
    op.execute(
        f"CREATE TRIGGER {index}_delete AFTER DELETE ON {table} BEGIN"
        f" INSERT INTO {index} ({index}, rowid, terms) VALUES ('delete', old.number, old.terms); END"
    )


def _create_ledger_tables() -> None:
    op.create_table(
        "ledger",
        _number(),
        *_required(sa.BigInteger, "at", *_COUNTS),
        *_optional(sa.Text, "run_id"),
        *_required(sa.Text, "workspace", *_NAMES),
        sa.Index("ledger_by_time", "workspace", "at"),
    )
    op.create_table(
        "daily_usage",
        *_key(sa.Text, "workspace"),
        *_key(sa.BigInteger, "day"),
        *_key(sa.Text, *_NAMES),
        *_key(sa.BigInteger, "writer"),
        *_required(sa.BigInteger, *_COUNTS),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "daily_spend",
        *_key(sa.Text, "workspace", "scope", "name"),
        *_key(sa.BigInteger, "day", "writer"),
        *_required(sa.BigInteger, "cost"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "reservations",
        *_key(sa.Text, "workspace", "scope", "name", "id"),
        *_required(sa.Text, "process_id"),
        *_optional(sa.BigInteger, "amount"),
        sa.Index("reservations_by_id", "id"),
    )


def _split_firing_keys() -> None:
    _add_text_columns("firings", "workspace", "node")
    _rewrite("firings", "number", "post", lambda post: _split_node(post)[1])
    with op.batch_alter_table("firings") as table:
        table.drop_column("post")
        table.alter_column("workspace", nullable=False)
        table.alter_column("node", nullable=False)


def _split_outbox_addresses() -> None:
    def split(kind_and_address: str) -> dict[str, Any]:
        kind, address = kind_and_address.split(" ", 1)
        if kind == "notice":
            rest, columns = _split_node(address)
            columns["source"], columns["name"] = rest.split(" ", 1)
        else:
            columns = dict[str, str](zip(("session_id", "version", "subscription"), address.split(" ", 2), strict=True))
        return {name: columns.get(name) for name in _ADDRESS_COLUMNS}

    _add_text_columns("outbox", *_ADDRESS_COLUMNS)
    _rewrite("outbox", "number", "kind || ' ' || address", split)
    op.drop_index("outbox_pending", "outbox")
    with op.batch_alter_table("outbox") as table:
        table.drop_column("address")
    op.create_index("outbox_pending", "outbox", ["number"], sqlite_where=sa.text("status = 'pending'"))


def _split_timestamp_keys() -> None:
    key_columns = ("kind", "workspace", "node", "name", "variant")
    table = op.create_table(
        "shared_timestamps", *_key(sa.Text, *key_columns), *_required(sa.BigInteger, "at"), *_optional(sa.Text, "note")
    )
    # The kind "shelf" is left out: it describes processes of the old release, which must have stopped by now.
    rows = [
        {**dict.fromkeys(key_columns, ""), "kind": kind, "at": at, "note": note, **_split_timestamp_key(kind, key)}
        for kind, key, at, note in _rows("SELECT kind, key, at, note FROM marks WHERE kind != 'shelf'")
    ]
    op.bulk_insert(table, rows)
    op.drop_table("marks")


def _split_timestamp_key(kind: str, key: str) -> dict[str, str]:
    if kind == "pace":
        return {"kind": "rate_limit", "name": key}
    rest, columns = _split_node(key)
    if kind == "cooldown":  # "{state} alert {id}", where the id may hold spaces
        columns["variant"], _, columns["name"] = rest.split(" ", 2)
    else:  # "{trigger} {variant}", "{trigger}" or nothing
        columns["name"], _, columns["variant"] = rest.partition(" ")
    return columns


def _split_node(key: str) -> tuple[str, dict[str, str]]:
    """Split a key that ends with "{node} {percent-encoded workspace}" into its start and those two columns."""
    *rest, node, workspace = key.rsplit(" ", 2)
    return "".join(rest), {"node": node, "workspace": unquote(workspace).replace("\0", "\ufffd")}


def _alter_interrupts() -> None:
    """The interrupts of one wait have the same run and time. The id of the first becomes the wait's id."""
    _add_text_columns("interrupts", "wait_id", "parameters", "requested_by", "reason", "rule", "grant")
    op.add_column("interrupts", sa.Column("answered_at", sa.BigInteger))
    op.create_index("interrupts_open_in_order", "interrupts", ["number"], sqlite_where=sa.text("status = 'open'"))
    op.execute(
        """
        UPDATE interrupts SET
            wait_id = (
                SELECT peer.id FROM interrupts AS peer
                WHERE peer.run_id = interrupts.run_id AND peer.created_at = interrupts.created_at
                ORDER BY peer.number LIMIT 1
            ),
            requested_by = (SELECT "user" FROM sessions WHERE sessions.id = interrupts.session_id),
            "grant" = CASE WHEN kind = 'approval' THEN node || ':' || tool || COALESCE('@' || approver_role, '') END
        """
    )
    with op.batch_alter_table("interrupts") as table:
        table.alter_column("wait_id", nullable=False)
    op.create_index("interrupts_of_session", "interrupts", ["session_id"])


def _add_wait_ids_to_events() -> None:
    """Events hold copies of interrupts, which a client reads when it resumes a stream."""
    wait_ids = {row.id: row.wait_id for row in _rows("SELECT id, wait_id FROM interrupts")}

    def add_ids(batch: str) -> dict[str, Any]:
        events = json.loads(batch)
        for event in events:
            for interrupt in [event["interrupt"]] if "interrupt" in event else event.get("interrupts", ()):
                interrupt["wait_id"] = wait_ids.get(interrupt["id"], interrupt["id"])
        return {"batch": json.dumps(events)}

    holding_interrupts = "run_id IN (SELECT run_id FROM interrupts) AND batch LIKE '%asking_session_id%'"
    _rewrite("events", "run_id, position", "batch", add_ids, holding_interrupts)


def _add_wait_ids_to_responses() -> None:
    """The note of an OpenAI response names the wait that it follows by id instead of by time, in a `start` object."""
    wait_ids = {
        (run_id, datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=created_at)): wait_id
        for run_id, created_at, wait_id in _rows("SELECT run_id, created_at, wait_id FROM interrupts")
    }

    def add_start(value: str) -> dict[str, Any]:
        note = json.loads(value)
        run_id, since = note.pop("run_id"), note.pop("since", None)
        wait_id = since and wait_ids.get((run_id, datetime.fromisoformat(since)))
        start = {"run_id": run_id, "position": note.pop("after", 0), "wait_id": wait_id}
        start |= {"unanswered": note.pop("unanswered", []), "usage": note.pop("reported", {})}
        return {"value": json.dumps({**note, "start": start})}

    _rewrite("notes", "number", "value", add_start, "kind = 'responses.response'")


def _alter_sessions() -> None:
    op.add_column("sessions", sa.Column("unseen_runs", sa.Text, nullable=False, server_default="[]"))
    op.add_column("sessions", sa.Column("is_indexed", sa.Boolean, nullable=False, server_default=sa.false()))
    op.drop_index("sessions_recent", "sessions")
    recent, top_level = ["updated_at", "id", "node", "cwd"], sa.text("parent_id IS NULL")
    op.create_index("sessions_recent", "sessions", ["workspace", *recent], sqlite_where=top_level)
    op.create_index("sessions_of_user", "sessions", ["workspace", "user", *recent], sqlite_where=top_level)
    op.create_index("sessions_to_index", "sessions", ["updated_at"], sqlite_where=sa.text("is_indexed = FALSE"))
    op.create_index("sessions_with_grants", "sessions", ["workspace"], sqlite_where=sa.text("grants <> '[]'"))


def _alter_messages() -> None:
    _add_text_columns("messages", "replaced_by", "kind")
    op.add_column("messages", sa.Column("is_indexed", sa.Boolean, nullable=False, server_default=sa.false()))
    # A message's JSON begins with its role, and ends with the id that it summarizes or with null.
    op.execute("""UPDATE messages SET kind = 'summary' WHERE body LIKE '%"summarizes"%"}'""")
    op.execute("""UPDATE messages SET kind = 'imported' WHERE run_id IS NULL AND substr(body, 1, 16) LIKE '%"user"%'""")
    op.create_index("messages_of_run", "messages", ["run_id", "session_id"])
    has_kind = sa.text("kind IS NOT NULL")
    op.create_index("messages_by_kind", "messages", ["session_id", "kind", "number"], sqlite_where=has_kind)
    op.create_index("messages_to_index", "messages", ["number"], sqlite_where=sa.text("is_indexed = FALSE"))


def _alter_runs() -> None:
    op.drop_index("runs_one_active", "runs")
    for name in "workspace", "user":
        op.add_column("runs", sa.Column(name, sa.Text, nullable=False, server_default=""))
    op.execute(
        'UPDATE runs SET workspace = sessions.workspace, "user" = sessions."user"'
        " FROM sessions WHERE sessions.id = runs.session_id"
    )
    filters = ["status", "origin", "created_at", "ended_at"]
    op.create_index("runs_of_workspace", "runs", ["workspace", "number", *filters])
    op.create_index("runs_of_user", "runs", ["workspace", "user", "number", "node", *filters, "started_at"])
    op.create_index("runs_of_node", "runs", ["workspace", "node", "number", "user", *filters, "started_at"])
    op.create_index("runs_one_running", "runs", ["session_id"], unique=True, sqlite_where=sa.text("status = 'running'"))
    is_active = sa.text("status IN ('queued', 'running')")
    op.create_index("runs_active", "runs", ["process_id", "status"], sqlite_where=is_active)


def _charge_responses() -> None:
    """Add a ledger row for each stored response, under the node that asked for it. A fork's copies have no run."""
    body = _json("messages.body")
    node, model, usage = _field(body, "node"), _field(body, "model"), _json("usage")
    op.execute(
        f"""
        WITH responses AS MATERIALIZED (
            SELECT run_id, {node} AS node, {model} AS model, {_field(body, "usage")} AS usage
            FROM messages WHERE run_id IS NOT NULL AND body LIKE '%"usage":%"requests":%'
        ), counted AS MATERIALIZED (
            SELECT run_id, node, model, {_usage_columns(usage)} FROM responses WHERE usage IS NOT NULL
        )
        {_insert_into_ledger()}
        SELECT runs.created_at, runs.id, workspace, "user", '', coalesce(counted.node, runs.node),
            coalesce(model, ''), requests, {", ".join(_TOKENS)}, coalesce(cost, 0),
            CASE WHEN cost IS NULL THEN requests ELSE 0 END, 0
        FROM counted JOIN runs ON runs.id = counted.run_id
        WHERE requests > 0 OR cost > 0
        """
    )


def _charge_remainders() -> None:
    """Add a ledger row for what a run used beyond its stored responses: summaries, and messages that were cleared."""
    names = ("requests", *_TOKENS, "cost")
    sums = ", ".join(f"sum({name}) AS {name}" for name in (*names, "unpriced_requests"))
    rest = ", ".join(f"totals.{name} - coalesce(listed.{name}, 0) AS {name}" for name in names)
    positive = ", ".join(f"CASE WHEN {name} > 0 THEN {name} ELSE 0 END" for name in names)
    op.execute(
        f"""
        WITH totals AS MATERIALIZED (
            SELECT id, workspace, "user", node, created_at, {_usage_columns(_json("usage"))} FROM runs
        ), rest AS (
            SELECT totals.id, workspace, "user", node, created_at, {rest}
            FROM totals LEFT JOIN (SELECT run_id, {sums} FROM ledger GROUP BY run_id) AS listed ON run_id = totals.id
        )
        {_insert_into_ledger()}
        SELECT created_at, id, workspace, "user", '', node, '', {positive},
            CASE WHEN cost IS NULL THEN requests ELSE 0 END, 0
        FROM rest
        WHERE requests > 0 OR cost > 1000
        """
    )  # a smaller difference in cost comes from rounding


def _add_daily_totals() -> None:
    names, sums = _quoted(_NAMES), ", ".join(f"sum({name})" for name in _COUNTS)
    op.execute(
        f"INSERT INTO daily_usage (workspace, day, {names}, writer, {_quoted(_COUNTS)})"
        f" SELECT workspace, at / {_DAY}, {names}, 0, {sums} FROM ledger GROUP BY workspace, at / {_DAY}, {names}"
    )
    for scope in ("user", "workspace"):
        op.execute(
            "INSERT INTO daily_spend (workspace, scope, name, day, writer, cost)"
            f" SELECT workspace, '{scope}', \"{scope}\", day, 0, sum(cost) FROM daily_usage WHERE cost > 0"
            f' GROUP BY workspace, "{scope}", day'
        )


def _insert_into_ledger() -> str:
    return f"INSERT INTO ledger (at, run_id, workspace, {_quoted((*_NAMES, *_COUNTS))})"


def _usage_columns(usage: str) -> str:
    """The columns for the JSON of a usage. The cost is in billionths of a dollar, and null if it is unknown."""
    whole = [f"coalesce(CAST({_field(usage, name)} AS BIGINT), 0) AS {name}" for name in ("requests", *_TOKENS)]
    cost = f"CAST(round(CAST({_field(usage, 'cost')} AS DOUBLE PRECISION) * 1e9) AS BIGINT) AS cost"
    return ", ".join([*whole, cost])


def _json(column: str) -> str:
    """PostgreSQL reads no field of JSON that has an escaped NUL anywhere."""
    return rf"CAST(replace({column}, '\u0000', '\u0020') AS json)" if _is_postgres() else column


def _field(json: str, name: str) -> str:
    return f"({json} ->> '{name}')" if _is_postgres() else f"json_extract({json}, '$.{name}')"


def _quoted(names: tuple[str, ...]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def _is_postgres() -> bool:
    return op.get_bind().dialect.name == "postgresql"


def _number() -> sa.Column[int]:
    return sa.Column("number", _NUMBER, primary_key=True)


def _references(column: str) -> sa.ForeignKey:
    return sa.ForeignKey(column, ondelete="CASCADE")


def _key(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, primary_key=True) for name in names]


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names]


def _add_text_columns(table: str, *names: str) -> None:
    for name in names:
        op.add_column(table, sa.Column(name, sa.Text))


def _rows(query: str) -> list[sa.Row[*tuple[Any, ...]]]:
    return list(op.get_bind().execute(sa.text(query)))


def _rewrite(table: str, key: str, source: str, convert: Callable[[str], dict[str, Any]], where: str = "TRUE") -> None:
    """Give each row the values that `convert` makes of its `source`. Rows may be large, so pages are cut by size."""
    names = key.split(", ")
    sizes = _rows(f"SELECT {key}, length({source}) FROM {table} WHERE {where} ORDER BY {key}")
    totals = accumulate(row[-1] for row in sizes)
    for _, group in groupby(sizes, lambda _: next(totals) // _PAGE_SIZE):
        page = [tuple(row[:-1]) for row in group]
        in_page = sa.tuple_(*map(sa.column, names)).between(sa.tuple_(*page[0]), sa.tuple_(*page[-1]))
        query = sa.select(sa.text(f"{key}, {source} FROM {table}")).where(sa.text(where), in_page)
        rows = [dict(zip(names, row, strict=False)) | convert(row[-1]) for row in op.get_bind().execute(query)]
        changes = ", ".join(f"{name} = :{name}" for name in rows[0] if name not in names)
        same_key = " AND ".join(f"{name} = :{name}" for name in names)
        op.get_bind().execute(sa.text(f"UPDATE {table} SET {changes} WHERE {same_key}"), rows)
