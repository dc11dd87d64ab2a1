"""Columns for what 0001 kept in key strings and equal timestamps.

In 0001, a key that belongs to a node ends with "{node} {percent-encoded workspace}".
"""

import json
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import unquote

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _add_wait_ids()
    _add_wait_ids_to_events()
    _add_wait_ids_to_responses()
    _split_firing_keys()
    _split_outbox_addresses()
    _split_timestamp_keys()


def _add_wait_ids() -> None:
    """The interrupts of one wait have the same run and time. The id of the first becomes the wait's id."""
    op.add_column("interrupts", sa.Column("wait_id", sa.Text()))
    op.execute(
        "UPDATE interrupts SET wait_id = (SELECT peer.id FROM interrupts AS peer"
        " WHERE peer.run_id = interrupts.run_id AND peer.created_at = interrupts.created_at"
        " ORDER BY peer.number LIMIT 1)"
    )
    with op.batch_alter_table("interrupts") as table:
        table.alter_column("wait_id", nullable=False)


def _add_wait_ids_to_events() -> None:
    """Events hold copies of interrupts, which a client reads when it resumes a stream."""
    wait_ids = {row.id: row.wait_id for row in _rows("SELECT id, wait_id FROM interrupts")}
    holding_interrupts = "run_id IN (SELECT run_id FROM interrupts) AND batch LIKE '%asking_session_id%'"
    for run_id, position, batch in _rows(f"SELECT run_id, position, batch FROM events WHERE {holding_interrupts}"):
        events = json.loads(batch)
        for event in events:
            for interrupt in [event["interrupt"]] if "interrupt" in event else event.get("interrupts", ()):
                interrupt["wait_id"] = wait_ids.get(interrupt["id"], interrupt["id"])
        _update("events", {"run_id": run_id, "position": position}, batch=json.dumps(events))


def _add_wait_ids_to_responses() -> None:
    """The note of an OpenAI response names the wait that it follows by id instead of by time, in a `start` object."""
    wait_ids = {
        (run_id, datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=created_at)): wait_id
        for run_id, created_at, wait_id in _rows("SELECT run_id, created_at, wait_id FROM interrupts")
    }
    # A note may hold attachments, so they are read one at a time.
    for (number,) in _rows("SELECT number FROM notes WHERE kind = 'responses.response'"):
        note = json.loads(_rows(f"SELECT value FROM notes WHERE number = {number}")[0].value)
        run_id, since = note.pop("run_id"), note.pop("since", None)
        wait_id = since and wait_ids.get((run_id, datetime.fromisoformat(since)))
        start = {"run_id": run_id, "position": note.pop("after", 0), "wait_id": wait_id}
        start |= {"unanswered": note.pop("unanswered", []), "usage": note.pop("reported", {})}
        _update("notes", {"number": number}, value=json.dumps({**note, "start": start}))


def _split_firing_keys() -> None:
    _add_text_columns("firings", "workspace", "node")
    for (key,) in _rows("SELECT DISTINCT post FROM firings"):
        _update("firings", {"post": key}, **_split_node(key)[1])
    with op.batch_alter_table("firings") as table:
        table.drop_column("post")
        table.alter_column("workspace", nullable=False)
        table.alter_column("node", nullable=False)


def _split_outbox_addresses() -> None:
    _add_text_columns("outbox", "workspace", "node", "source", "name", "session_id", "subscription", "version")
    for number, kind, address in _rows("SELECT number, kind, address FROM outbox"):
        if kind == "notice":
            rest, columns = _split_node(address)
            columns["source"], columns["name"] = rest.split(" ", 1)
        else:
            columns = dict(zip(("session_id", "version", "subscription"), address.split(" ", 2), strict=True))
        _update("outbox", {"number": number}, **columns)
    op.drop_index("outbox_pending", "outbox")
    with op.batch_alter_table("outbox") as table:
        table.drop_column("address")
    op.create_index("outbox_pending", "outbox", ["number"], sqlite_where=sa.text("status = 'pending'"))


def _split_timestamp_keys() -> None:
    key_columns = ("kind", "workspace", "node", "name", "variant")
    table = op.create_table(
        "shared_timestamps",
        *(sa.Column(name, sa.Text(), primary_key=True) for name in key_columns),
        sa.Column("at", sa.BigInteger(), nullable=False),
        sa.Column("note", sa.Text()),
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
    """Return what comes before a key's node, and the columns for the node and its workspace."""
    *rest, node, workspace = key.rsplit(" ", 2)
    return "".join(rest), {"node": node, "workspace": unquote(workspace).replace("\0", "\ufffd")}


def _add_text_columns(table: str, *names: str) -> None:
    for name in names:
        op.add_column(table, sa.Column(name, sa.Text()))


def _rows(query: str) -> list[sa.Row[*tuple[Any, ...]]]:
    return list(op.get_bind().execute(sa.text(query)))


def _update(name: str, where: dict[str, Any], /, **values: str) -> None:
    table = sa.table(name, *map(sa.column, {**where, **values}))
    op.execute(table.update().where(*(table.c[column] == value for column, value in where.items())).values(values))
