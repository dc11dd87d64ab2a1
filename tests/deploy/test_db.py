"""`agentpool db`"""

import sqlite3
from contextlib import closing

import httpx2
import pytest
from sqlalchemy import Boolean, Integer, LargeBinary

from agentpool import AgentPool
from agentpool.errors import InvalidRequest, Unavailable
from agentpool.store import schema
from agentpool.store.location import database_at
from agentpool.store.postgres.copying import copy_pool
from agentpool.store.schema import TimestampColumn
from agentpool.store.sqlite import SqliteDatabase
from tests.support import shop
from tests.support.daemon import DEADLINE, run_cli, wait_until, write_manifest
from tests.support.postgres import query
from tests.support.upstream import Call, Say, script

pytestmark = pytest.mark.slow

MANIFEST = """
agents:
  desk:
    model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}"}
    tools: [{import_path: shop.refund, requires_confirmation: true}]
"""
AWKWARD = "tab\t line\n back\\slash \\N 'quotes' \"too\" é 🌊"
COPIED = [table for table in schema.metadata.sorted_tables if table is not schema.processes]


def in_file(path, statement, *parameters):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def value_for(column):
    if isinstance(column.type, Boolean):
        return 1
    if isinstance(column.type, TimestampColumn):
        return 2**52
    if isinstance(column.type, LargeBinary):
        return b"\0\xff\\"
    return 41 if isinstance(column.type, Integer) else AWKWARD


@pytest.fixture
async def filled(tmp_path):
    """A file with a row in every table that the schema has. All ids are alike, so the foreign keys hold."""
    path = tmp_path / "pool.db"
    async with SqliteDatabase(path):
        for table in COPIED:
            marks = ", ".join("?" * len(table.columns))
            in_file(path, f"INSERT INTO {table.name} VALUES ({marks})", *map(value_for, table.columns))
    return path


@pytest.fixture
def url(postgres):
    return postgres.new_database()


def copy(path, url):
    return copy_pool(path, database_at(url, path.parent))


def tables_in(url):
    return {name for (name,) in query(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'")}


@pytest.mark.soak
def test_an_approval_that_waits_in_sqlite_is_answered_in_postgres(start_daemon, url):
    daemon = start_daemon(MANIFEST, "--protocol", "rest")
    with httpx2.Client(timeout=DEADLINE, trust_env=False) as http:
        body = {"input": script(Call("refund", order_id=7), Say("done: {result}")), "session_id": "s"}
        run = http.post(f"{daemon.url}/api/v1/agents/desk/invoke", json=body).json()
        early = run_cli("db", "copy", daemon.config, url)
        assert (early.returncode, "is in use" in early.stderr) == (2, True)

        daemon.terminate()
        done = run_cli("db", "copy", daemon.config, url)
        assert done.returncode == 0, done.stderr
        assert ["interrupts", "1"] in [line.split() for line in done.stdout.splitlines()]

        api = start_daemon(daemon.config, "--protocol", "rest", "--db", url).url + "/api/v1"
        http.post(f"{api}/approvals/{run['approvals'][0]['id']}/approve", json={}).raise_for_status()
        assert wait_until(lambda: http.get(f"{api}/runs/{run['run_id']}").json()["output"]) == "done: refunded order 7"
        later = http.post(f"{api}/agents/desk/invoke", json={"input": "Thanks", "session_id": "s"}).json()
    assert (later["status"], later["session_id"]) == ("completed", run["session_id"])
    assert shop.ledger(daemon.folder) == ["refund 7"]


async def test_every_table_arrives_as_it_was(filled, url):
    assert copy(filled, url) == {table.name: 1 for table in COPIED}
    for table in COPIED:
        rows = "SELECT " + ", ".join(f'"{column.name}"' for column in table.columns) + f" FROM {table.name}"
        assert query(url, rows) == in_file(filled, rows)


async def test_numbers_go_on_from_the_highest_that_was_ever_given(filled, url):
    in_file(filled, "UPDATE sqlite_sequence SET seq = 99 WHERE name = 'runs'")  # as after later runs were deleted
    in_file(filled, "DELETE FROM notes")
    copy(filled, url)
    numbered = [table.name for table in COPIED if "number" in table.columns]
    following = {name: query(url, "SELECT nextval(pg_get_serial_sequence(%s, 'number'))", [name]) for name in numbered}
    assert following == {name: [({"runs": 100, "notes": 1}.get(name, 42),)] for name in numbered}


async def test_a_row_that_is_refused_leaves_the_target_untouched(filled, url):
    in_file(filled, "UPDATE journal SET run_id = 'gone'")
    with pytest.raises(Unavailable, match="`journal`, so nothing was copied"):
        copy(filled, url)
    assert tables_in(url) == set()


async def test_a_target_that_has_rows_is_refused(filled, url):
    copy(filled, url)
    with pytest.raises(InvalidRequest, match="is not empty"):
        copy(filled, url)


async def test_a_target_that_a_process_uses_is_refused(filled, url, tmp_path):
    async with AgentPool(write_manifest(tmp_path, MANIFEST), db=url):
        with pytest.raises(InvalidRequest, match="is in use"):
            copy(filled, url)


@pytest.mark.parametrize(
    ("content", "reason"), [(None, "no database at"), (b"", "not a database of agentpool"), (b"x" * 999, "not a data")]
)
def test_a_source_that_holds_no_pool_is_refused(tmp_path, url, content, reason):
    if content is not None:
        (tmp_path / "pool.db").write_bytes(content)
    with pytest.raises((InvalidRequest, Unavailable), match=reason):
        copy(tmp_path / "pool.db", url)
    assert tables_in(url) == set()


async def test_upgrade_makes_the_tables_and_leaves_a_newer_format_alone(tmp_path, filled, url):
    config = write_manifest(tmp_path, MANIFEST)
    done = run_cli("db", "upgrade", config, "--db", url)
    assert done.stdout == f"{url} is up to date, at format {schema.REVISION}.\n"
    assert tables_in(url) >= schema.metadata.tables.keys()
    assert copy(filled, url)["runs"] == 1

    query(url, "UPDATE agentpool_version SET version_num = '9999'")
    refused = run_cli("db", "upgrade", config, "--db", url)
    assert (refused.returncode, "Upgrade agentpool" in refused.stderr) == (1, True)
