"""A backup of a live database, and its restore."""

import asyncio
import stat
from contextlib import closing

import pytest

from agentpool.errors import InvalidRequest, Unavailable
from agentpool.store.backup import back_up
from tests.accounts.clients import MANIFEST, REFUND, Shop
from tests.manual.examples import examples, serving, sh
from tests.rest_api.client import Api
from tests.store.databases import sql
from tests.support import shop as tools


async def test_a_waiting_approval_runs_once_from_a_backup_taken_during_writes(shop, open_pool, config):
    waiting, made = await shop.ann.invoke(REFUND, 202), await shop.new_key("ann")
    copy = config.with_name("backup.db")
    backing_up = asyncio.to_thread(back_up, shop.pool.service.database_file, copy)
    await asyncio.gather(*(shop.bob.invoke("Hello") for _ in range(5)), backing_up)
    assert [path.name for path in copy.parent.glob("*backup.db*")] == ["backup.db"]
    assert stat.S_IMODE(copy.stat().st_mode) == 0o600
    assert (sql(copy, "PRAGMA integrity_check"), sql(copy, "SELECT * FROM processes")) == ([("ok",)], [])

    ann = Shop(await open_pool(db=f"sqlite:///{copy}")).client(made["key"])
    approve = f"/approvals/{waiting['approvals'][0]['id']}/approve"
    assert (await ann.post(approve))["output"] == "refunded order 7"
    await ann.post(approve, 409)
    assert tools.ledger(config.parent) == ["refund 7"]
    with pytest.raises(InvalidRequest, match="is or was in use"):
        back_up(shop.pool.service.database_file, copy, overwrite=True)


async def test_a_backup_destroys_nothing(shop, tmp_path):
    live, old, foreign = shop.pool.service.database_file, tmp_path / "old.db", tmp_path / "foreign.db"
    old.write_text("an earlier backup")
    sql(foreign, "CREATE TABLE other (a)")
    for source, target, overwrite, problem in [
        (live, live, True, "the database itself"),
        (live, live.with_name(f"{live.name}-wal"), True, "the database itself"),
        (live, tmp_path, True, "is a folder"),
        (live, old, False, "--overwrite"),
        (live, tmp_path / "missing" / "new.db", False, "No such file"),
        (foreign, old, True, "not a database of agentpool"),
    ]:
        with pytest.raises((InvalidRequest, Unavailable), match=problem):
            back_up(source, target, overwrite=overwrite)
    assert old.read_text() == "an earlier backup"
    back_up(live, old, overwrite=True)
    assert sql(old, "SELECT count(*) FROM sessions") == [(0,)]


@pytest.mark.soak
@pytest.mark.parametrize("on_postgres", [False, True], ids=["sqlite", "postgres"])
def test_the_manuals_recipe_restores_a_waiting_approval(start_daemon, request, on_postgres):
    variables, database = {}, ()
    if on_postgres:
        server = request.getfixturevalue("postgres")
        variables = {"DATABASE_URL": server.new_database(), "EMPTY_DATABASE_URL": server.new_database()}
        database = "--db", variables["DATABASE_URL"]
    live = start_daemon(MANIFEST, *database)
    with closing(Api(live, {"x-api-key": "ann-key"})) as api:
        waiting = api.invoke(REFUND, 202)
        *_, backup, restore, dump_and_restore = examples("operation", "sh")
        if not on_postgres:
            sh(backup, live.folder)
            api.send("DELETE", f"/sessions/{waiting['session_id']}", 204)
            live.kill()
    recipe = dump_and_restore if on_postgres else restore
    with serving(recipe, live.folder, **variables) as restored, closing(Api(restored, {"x-api-key": "ann-key"})) as api:
        approve = f"/approvals/{waiting['approvals'][0]['id']}/approve"
        assert api.post(approve)["output"] == "refunded order 7"
        api.post(approve, 409)
        assert api.invoke("And then?", session_id=waiting["session_id"])["status"] == "completed"
    assert tools.ledger(live.folder) == ["refund 7"]
