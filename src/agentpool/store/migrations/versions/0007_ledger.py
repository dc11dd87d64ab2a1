"""The ledger with its daily totals, filled from the runs so far, and the reservations of budgets."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_TOKENS = ("input_tokens", "output_tokens", "cached_tokens")
_COUNTS = ("requests", *_TOKENS, "cost", "unpriced_requests", "estimated_requests")
_NAMES = ("user", "key", "agent", "model")
_DAY = 86_400_000_000


def upgrade() -> None:
    _create_tables()
    _add_responses()
    _add_remainders()
    _add_totals()


def _create_tables() -> None:
    def counts() -> list[sa.Column[int]]:
        return [sa.Column(name, sa.BigInteger(), nullable=False) for name in _COUNTS]

    def keys(*names: str) -> list[sa.Column[str]]:
        return [sa.Column(name, sa.Text(), primary_key=True) for name in names]

    def number_key(name: str) -> sa.Column[int]:
        return sa.Column(name, sa.BigInteger(), primary_key=True)

    op.create_table(
        "ledger",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("at", sa.BigInteger(), nullable=False),
        sa.Column("run_id", sa.Text()),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("workspace", *_NAMES)),
        *counts(),
    )
    op.create_index("ledger_by_time", "ledger", ["workspace", "at"])
    op.create_table(
        "daily_usage",
        *keys("workspace"),
        number_key("day"),
        *keys(*_NAMES),
        number_key("writer"),
        *counts(),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "daily_spend",
        *keys("workspace", "scope", "name"),
        number_key("day"),
        number_key("writer"),
        sa.Column("cost", sa.BigInteger(), nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "reservations",
        *keys("workspace", "scope", "name", "id"),
        sa.Column("process_id", sa.Text(), nullable=False),
        sa.Column("amount", sa.BigInteger()),
    )
    op.create_index("reservations_by_id", "reservations", ["id"])


def _add_responses() -> None:
    """A row for each stored response, under the member or subagent that asked for it. Forks' copies have no run."""
    body = _json("messages.body")
    node, model, usage = _field(body, "node"), _field(body, "model"), _json("usage")
    op.execute(
        f"""
        WITH responses AS MATERIALIZED (
            SELECT run_id, {node} AS node, {model} AS model, {_field(body, "usage")} AS usage
            FROM messages WHERE run_id IS NOT NULL AND body LIKE '%"usage":%"requests":%'
        ), counted AS MATERIALIZED (
            SELECT run_id, node, model, {_counts(usage)} FROM responses WHERE usage IS NOT NULL
        )
        {_insert()}
        SELECT runs.created_at, runs.id, workspace, sessions."user", '', coalesce(counted.node, runs.node),
            coalesce(model, ''), requests, {", ".join(_TOKENS)}, coalesce(cost, 0),
            CASE WHEN cost IS NULL THEN requests ELSE 0 END, 0
        FROM counted JOIN runs ON runs.id = counted.run_id JOIN sessions ON sessions.id = runs.session_id
        WHERE requests > 0 OR cost > 0
        """
    )


def _add_remainders() -> None:
    """A row for what a run used beyond its stored responses: summaries, and messages that were cleared."""
    names = ("requests", *_TOKENS, "cost")
    sums = ", ".join(f"sum({name}) AS {name}" for name in (*names, "unpriced_requests"))
    rest = ", ".join(f"totals.{name} - coalesce(listed.{name}, 0) AS {name}" for name in names)
    positive = ", ".join(f"CASE WHEN {name} > 0 THEN {name} ELSE 0 END" for name in names)
    op.execute(
        f"""
        WITH totals AS MATERIALIZED (
            SELECT id, session_id, node, created_at, {_counts(_json("usage"))} FROM runs
        ), rest AS (
            SELECT totals.id, session_id, node, created_at, {rest}
            FROM totals LEFT JOIN (SELECT run_id, {sums} FROM ledger GROUP BY run_id) AS listed ON run_id = totals.id
        )
        {_insert()}
        SELECT rest.created_at, rest.id, workspace, sessions."user", '', rest.node, '', {positive},
            CASE WHEN cost IS NULL THEN requests ELSE 0 END, 0
        FROM rest JOIN sessions ON sessions.id = rest.session_id
        WHERE requests > 0 OR cost > 1000
        """
    )  # a smaller difference in cost comes from rounding


def _add_totals() -> None:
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


def _insert() -> str:
    return f"INSERT INTO ledger (at, run_id, workspace, {_quoted((*_NAMES, *_COUNTS))})"


def _counts(usage: str) -> str:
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
