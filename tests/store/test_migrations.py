"""Upgrades from 0.1.0. Rows that its stored database lacks are added here, in the form that 0.1.0 writes."""

import hashlib
import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from alembic import command
from alembic.config import Config
from sqlalchemy import MetaData, NullPool, create_engine, func, select

from agentpool import AgentPool
from agentpool.requests import Caller
from agentpool.store import migrations, outbox, schema, shared_timestamps
from agentpool.store.outbox import NoticeAddress, PushAddress
from agentpool.store.postgres.copying import copy_pool
from agentpool.store.shared_timestamps import TimestampKey
from tests.automation.pools import ended, executions, me, served
from tests.automation.receiver import receiving
from tests.compatibility.database import FOLDER, manifest_in
from tests.compatibility.test_databases import assert_is_served_and_resumed
from tests.store.databases import Store
from tests.support.daemon import DEADLINE, async_wait_until, child_env

RELEASED = FOLDER / "0.1.0.db"
HOUR = 3600 * 10**6
NOW = time.time_ns() // 1000
STEPS = 8
UPGRADE_UNTIL_KILLED = """
import asyncio, logging, pathlib, signal, sys
from agentpool.store import location, migrations

def kill(record):
    if record.getMessage().startswith(sys.argv[2]):
        signal.raise_signal(signal.SIGKILL)

logging.getLogger(migrations.__name__).addFilter(kill)
asyncio.run(location.database_at(sys.argv[1], pathlib.Path()).__aenter__())
"""


@contextmanager
def connected(store):
    """A transaction that does not migrate, and the tables as they are."""
    engine = create_engine(store.url.replace("postgresql:", "postgresql+psycopg:"), poolclass=NullPool)
    with engine.begin() as connection:
        (metadata := MetaData()).reflect(connection)
        yield connection, metadata


def insert(store, table, *rows):
    with connected(store) as (connection, metadata):
        for row in rows:
            connection.execute(metadata.tables[table].insert(), row)


def released_file(folder):
    path = shutil.copy(RELEASED, folder / "released.db")
    return Store(f"sqlite:///{path}", path)


@pytest.fixture
def released(store, tmp_path):
    """The database that 0.1.0 wrote, as a file or with the same rows in PostgreSQL."""
    file = released_file(tmp_path)
    if store.path:
        return file
    with connected(store) as (connection, _):
        config = Config(attributes={"connection": connection, "version_table": migrations.version.name})
        config.set_main_option("script_location", str(migrations.FOLDER))
        command.upgrade(config, "0001")
    with connected(file) as (source, old), connected(store) as (target, new):
        for table in new.sorted_tables:
            rows = source.execute(select(old.tables[table.name])).mappings().all()
            if rows and table.name != migrations.version.name:
                target.execute(table.insert(), rows)
            if rows and "number" in table.c:
                sequence = func.pg_get_serial_sequence(table.name, "number")
                target.execute(select(func.setval(sequence, max(row["number"] for row in rows))))
    return store


async def migrate(store):
    async with store.open():
        pass


def digest(*parts):
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def message(message_id, kind, address, body):
    state = {"status": "pending", "attempts": 1, "due_at": NOW, "expires_at": NOW + HOUR}
    return {"id": message_id, "kind": kind, "address": address, "subject": "s", "body": json.dumps(body), **state}


def add_second_wait(store):
    """Give the waiting run two more interrupts with one later time. Return the first wait's interrupt."""
    with connected(store) as (connection, metadata):
        (first,) = connection.execute(select(metadata.tables["interrupts"])).mappings()
    later = {name: value for name, value in first.items() if name != "number"} | {"created_at": 1_800_000_000_000_007}
    insert(store, "interrupts", *({**later, "id": name, "key": name} for name in ("int_z", "int_a")))
    return first


def monitor(*triggers, **more):
    agent = {"model": "scripted", "triggers": list(triggers), **more}
    return {"server": {"drain_timeout": 0}, "agents": {"monitor": agent}}


async def test_migrating_gives_the_schema_of_a_new_database(released, new_store):
    new, empty = new_store(), new_store()
    empty.sql("CREATE TABLE agentpool_version (version_num VARCHAR(32) NOT NULL, PRIMARY KEY (version_num))")
    for store in released, new, empty:
        await migrate(store)
    assert released.layout() == new.layout() == empty.layout()
    assert released.sql("SELECT * FROM agentpool_version") == new.sql("SELECT * FROM agentpool_version")


@pytest.mark.slow
def test_all_is_served_and_a_waiting_run_resumes(released, tmp_path, start_daemon):
    assert_is_served_and_resumed(released.url, tmp_path, start_daemon)


@pytest.mark.sample("new_store")
async def test_each_step_is_logged_and_a_later_start_logs_nothing(released, caplog):
    for _ in range(2):
        await migrate(released)
    first, *steps = (record.message for record in caplog.records if record.name == migrations.__name__)
    assert first.startswith(f"Migrating the database to format {schema.REVISION}.")
    assert [step.partition(" is done")[0] for step in steps] == [
        f"Migration step {number} of {STEPS}" for number in range(1, STEPS + 1)
    ]


@pytest.mark.soak
def test_a_file_is_migrated_before_workers_start(tmp_path, start_daemon):
    daemon = start_daemon(
        manifest_in(tmp_path), "--workers", 2, "--protocol", "rest", "--db", released_file(tmp_path).url
    )
    assert "Migrating the database" in daemon.log.splitlines()[0]


@pytest.mark.soak
def test_a_kill_during_the_migration_changes_nothing(released, tmp_path, start_daemon):
    def contents():
        with connected(released) as (connection, metadata):
            return {name: set(connection.execute(select(table))) for name, table in metadata.tables.items()}

    with connected(released) as (connection, metadata):
        runs = metadata.tables["runs"]
        run = dict(connection.execute(select(runs).where(runs.c.status == "completed")).mappings().one())
        del run["number"]
        # More than SQLite's cache holds, so that changed pages have reached the disk by the time of a kill.
        connection.execute(runs.insert(), [run | {"id": f"copy_{n}", "prompt": "x" * 2000} for n in range(3000)])
    if released.path:
        released.sql("PRAGMA journal_mode = WAL")  # as in a file that a daemon has used
    before = contents(), released.layout()
    for step in 1, STEPS // 2, STEPS:
        command = [sys.executable, "-c", UPGRADE_UNTIL_KILLED, released.url, f"Migration step {step} of"]
        assert subprocess.run(command, env=child_env(), timeout=DEADLINE).returncode == -signal.SIGKILL
        assert (contents(), released.layout()) == before

    released.sql("DELETE FROM runs WHERE id LIKE 'copy%'")
    assert_is_served_and_resumed(released.url, tmp_path, start_daemon)


@pytest.mark.slow
def test_a_file_is_copied_to_postgresql_without_being_migrated_itself(postgres, tmp_path, start_daemon):
    file, target = released_file(tmp_path), Store(postgres.new_database())
    insert(file, "marks", {"kind": "pause", "key": "desk default", "at": NOW})
    assert copy_pool(file.path, target.open())["shared_timestamps"] == 1
    assert file.sql("SELECT * FROM agentpool_version UNION ALL SELECT kind FROM marks WHERE kind = 'pause'") == [
        ("0001",),
        ("pause",),
    ]
    assert_is_served_and_resumed(target.url, tmp_path, start_daemon)


@pytest.mark.sample("new_store")
async def test_interrupts_with_equal_times_become_one_wait(released):
    first = add_second_wait(released)
    async with AgentPool(db=released.url) as pool:
        waiting = (await pool.service.runs.bus.events_so_far(first["run_id"]))[-1]
    stored = released.sql("SELECT id, wait_id FROM interrupts ORDER BY number")
    assert stored == [(first["id"], first["id"]), ("int_z", "int_z"), ("int_a", "int_z")]
    assert [interrupt.wait_id for interrupt in waiting.interrupts] == [first["id"]]


@pytest.mark.sample("new_store")
async def test_a_response_names_the_wait_that_it_follows(released):
    first = add_second_wait(released)
    run_id, kept = first["run_id"], {"id": "resp_1", "echo": {"model": "é"}, "followers": 1}
    old = {
        "first": {"after": 0, "since": None, "unanswered": [], "reported": {"requests": 0}},
        "later": {"after": None, "since": "2027-01-15T08:00:00.000007Z", "unanswered": ["int_a"], "reported": {}},
    }
    row = {"session_id": first["session_id"], "kind": "responses.response"}
    for key, fields in old.items():
        insert(released, "notes", {**row, "key": key, "value": json.dumps({**kept, "run_id": run_id, **fields})})
    async with AgentPool(db=released.url) as pool:
        notes = await pool.service.notes.find(None, "responses.response")
    assert [note.value.pop("start") for note in notes] == [
        {"run_id": run_id, "position": 0, "wait_id": None, "unanswered": [], "usage": {"requests": 0}},
        {"run_id": run_id, "position": None, "wait_id": "int_z", "unanswered": ["int_a"], "usage": {}},
    ]
    assert [note.value for note in notes] == [kept, kept]


@pytest.mark.sample("new_store")
async def test_keys_and_addresses_are_split_into_columns(released):
    node, workspace = "monitor", "North é/100%"
    old = "monitor North%20%C3%A9/100%25"
    timestamps = {
        ("tick", f"daily Europe/Oslo 0 9 * * * {old}"): ("tick", workspace, node, "daily", "Europe/Oslo 0 9 * * *"),
        ("skip", f"daily {old}"): ("skip", workspace, node, "daily"),
        ("pause", old): ("pause", workspace, node),
        ("cooldown", f"fired alert error rate-gt-5 {old}"): ("cooldown", workspace, node, "error rate-gt-5", "fired"),
        ("pace", "0f3a"): ("rate_limit", "", "", "0f3a"),
    }
    owner = {"workspace": workspace, "node": node}
    addresses = {
        f"alert error rate-gt-5 {old}": NoticeAddress(**owner, source="alert", name="error rate-gt-5"),
        f"trigger daily {old}": NoticeAddress(**owner, source="trigger", name="daily"),
        "ses_1 0f3a run_1 my hook ann": PushAddress(
            session_id="ses_1", version="0f3a", subscription="run_1 my hook ann"
        ),
    }
    insert(released, "marks", *({"kind": kind, "key": key, "at": NOW, "note": key} for kind, key in timestamps))
    insert(released, "outbox", *(message(key, address.kind, key, {}) for key, address in addresses.items()))
    firing = {"id": "f", "post": old, "trigger": "daily", "in_turn": False, "created_at": NOW, "due_at": NOW}
    insert(released, "firings", firing)
    async with released.open() as database:
        for (_, key), new in timestamps.items():
            assert (await database.read(shared_timestamps.get, TimestampKey(*new))).note == key
        pending = await database.read(outbox.next_to_send, ["notice", "a2a.push"], 10)
    assert {each.id: each.address for each in pending} == addresses
    assert released.sql("SELECT workspace, node FROM firings") == [(workspace, node)]
    assert released.sql("SELECT DISTINCT at FROM shared_timestamps") == [(NOW,)]


@pytest.mark.sample("new_store")
async def test_a_missed_tick_fires_and_a_pending_alert_is_sent(released):
    tick = {"kind": "tick", "key": "time UTC 0 0 1 1 * monitor default", "at": NOW - 9000 * HOUR}
    insert(released, "marks", tick)
    notice = {"event": "alert", "text": "Too many.", "state": "fired", "metric": "errors", "operator": "gt"}
    insert(released, "outbox", message("m", "notice", "alert errors-gt-5 monitor default", notice))
    with receiving() as receiver:
        alert = {"metric": "errors", "operator": "gt", "threshold": 5, "webhook": f"{receiver.url}/hook"}
        output = {"response_schema": {"type": "inline", "fields": {"errors": "float"}}}
        source = monitor({"schedule": "0 0 1 1 *", "prompt": "Check."}, alerts=[alert], output_type=output)
        async with served(source, released.url) as pool:
            assert [each.prompt for each in await ended(pool, 1)] == ["Check."]
            assert (await async_wait_until(lambda: receiver.posts["hook"]))[0].body == notice


@pytest.mark.sample("new_store")
async def test_a_stored_agents_schedule_makes_up_for_its_missed_tick(released, tmp_path):
    ((definition,),) = released.sql("SELECT definition FROM stored_agents")
    schedule = {"cron": "0 0 1 1 *", "timezone": "UTC", "prompt": "Hi", "skip_missed": False, "overlap": "skip"}
    released.sql(
        f"UPDATE stored_agents SET definition = '{json.dumps(json.loads(definition) | {'schedule': schedule})}'"
    )
    insert(released, "marks", {"kind": "tick", "key": "time UTC 0 0 1 1 * greeter default", "at": NOW - 9000 * HOUR})
    async with served(manifest_in(tmp_path), released.url):
        finished = "SELECT prompt FROM runs WHERE node = 'greeter' AND status = 'completed'"
        assert await async_wait_until(lambda: released.sql(finished)) == [("Hi",)]


@pytest.mark.sample("new_store")
async def test_a_pause_holds_and_a_repeated_request_gets_its_first_run(released):
    ((run_id,),) = released.sql("SELECT id FROM runs WHERE status = 'completed'")
    firing_id = digest("monitor default", "time", json.dumps(["manual", "default", "local", "key"]))
    firing = {"id": firing_id, "post": "monitor default", "trigger": "time", "run_id": run_id, "checks": "[]"}
    insert(released, "firings", {**firing, "in_turn": False, "created_at": NOW, "due_at": NOW})
    insert(released, "marks", {"kind": "pause", "key": "monitor default", "at": NOW, "note": "local"})
    async with AgentPool(monitor({"schedule": "0 0 1 1 *", "prompt": "Check."}), db=released.url) as pool:
        assert (await pool.service.triggers.fire(Caller("local", roles=("admin",)), "monitor", key="key")).id == run_id
        assert [state.paused for state in await pool.service.triggers.states(me(pool), "monitor")] == [True]
        assert await executions(pool) == []
