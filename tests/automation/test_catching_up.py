"""Ticks and changes are caught up after the daemon was down, but not after the trigger was disabled."""

from datetime import timedelta

import pytest

from agentpool import AgentPool
from agentpool.manifest import parse_manifest
from agentpool.manifest.stored_agents import AgentDefinition
from agentpool.messages import now
from agentpool.store import shared_timestamps
from tests.automation.pools import FREQUENT, ended, executions, manifest, me, served
from tests.support.daemon import async_wait_until

NEW_YEAR, MIDSUMMER = "0 0 1 1 *", "0 0 24 6 *"
CLOCK = {"triggers": [{"schedule": FREQUENT, "prompt": "Tick."}]}


@pytest.fixture
def years_ago(monkeypatch):
    """Call it with a number of years to set the clock of schedules back, and with 0 to return."""

    def set_back(years):
        for module in ("stored_agents", "scheduler", "triggers"):
            monkeypatch.setattr(f"agentpool.automation.{module}.now", lambda: now() - timedelta(days=366 * years))

    return set_back


def yearly(cron=NEW_YEAR, status="active"):
    return AgentDefinition(name="monitor", status=status, schedule={"cron": cron, "prompt": "Check."})


async def has_scanned(pool, since):
    def saved_at(connection):
        return [shared_timestamps.get(connection, key).at for key in shared_timestamps.keys(connection, "watch")]

    return any(time > since for time in await pool.get_context().storage.read(saved_at))


async def runs_after_a_restart(source, db):
    started = now()
    async with served(source, db) as pool:
        await ended(pool, len(await executions(pool, "clock")) + 2, "clock")  # so every schedule has had its turn
        if any(trigger.type == "file" and trigger.enabled for trigger in pool["monitor"].agentpool_automation.triggers):
            await async_wait_until(lambda: has_scanned(pool, started))
        return len(await executions(pool))


@pytest.mark.sample(size=2)
@pytest.mark.parametrize(
    ("meanwhile", "runs"),
    [(yearly(status="draft"), 0), (yearly(status="paused"), 0), (yearly(MIDSUMMER), 0), (yearly(), 1)],
)
async def test_a_stored_agent_catches_up_only_on_ticks_at_which_it_was_active(upstream, db, years_ago, meanwhile, runs):
    source = manifest(upstream, clock=CLOCK)
    async with AgentPool(source, db=db) as pool:
        years_ago(2)
        await pool.service.stored_agents.create(me(pool), yearly())
        await pool.service.stored_agents.replace(me(pool), "monitor", meanwhile)
        years_ago(0)
        await pool.service.stored_agents.replace(me(pool), "monitor", yearly())
    assert await runs_after_a_restart(source, db) == runs


@pytest.mark.sample(size=2)
@pytest.mark.parametrize(
    ("meanwhile", "runs"), [({"enabled": False}, 0), ({"schedule": MIDSUMMER}, 0), ({"prompt": "Look."}, 1)]
)
async def test_a_manifests_trigger_catches_up_only_on_ticks_at_which_it_was_enabled(
    upstream, tmp_path, years_ago, meanwhile, runs
):
    def source(**changes):
        trigger = {"schedule": NEW_YEAR, "prompt": "Check.", **changes}
        return manifest(upstream, clock=CLOCK, monitor={"triggers": [trigger]})

    db = f"sqlite:///{tmp_path}/a.db"
    years_ago(2)
    assert [await runs_after_a_restart(each, db) for each in (source(), source(**meanwhile))] == [0, 0]
    years_ago(0)
    assert await runs_after_a_restart(source(), db) == runs


@pytest.mark.parametrize("was_on", [True, False])
async def test_files_that_change_while_no_daemon_runs_fire_once_unless_the_trigger_was_off(upstream, tmp_path, was_on):
    def source(enabled=True):
        trigger = {"type": "file", "paths": ["inbox"], "debounce": 0, "enabled": enabled}
        return parse_manifest(manifest(upstream, clock=CLOCK, monitor={"triggers": [trigger]}), tmp_path)

    db, inbox = f"sqlite:///{tmp_path}/a.db", tmp_path / "inbox"
    inbox.mkdir()
    for name in ("kept", "edited", "removed"):
        (inbox / name).write_text("old")
    assert [await runs_after_a_restart(each, db) for each in (source(), source(was_on))] == [0, 0]
    (inbox / "kept").chmod(0o600)
    (inbox / "edited").write_text("edited")
    (inbox / "removed").unlink()
    (inbox / "new").touch()
    changes = ["inbox/edited was modified", "inbox/new was added", "inbox/removed was deleted"] * was_on
    if was_on:
        async with served(source(), db) as pool:
            assert [each.prompt for each in await ended(pool, 3)] == [f"The file {each}." for each in changes]
    assert await runs_after_a_restart(source(), db) == len(changes)
