import asyncio
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from agentpool import AgentPool
from agentpool.automation import scheduler
from agentpool.automation.firings import Fired
from agentpool.automation.targets import all_targets
from agentpool.manifest.triggers import TimeTriggerConfig
from agentpool.messages import now
from tests.automation.pools import ALWAYS_BOTH, FREQUENT, ended, executions, manifest, me, served, skipped
from tests.support.daemon import async_wait_until
from tests.support.upstream import Hold, script

NEW_YORK = ZoneInfo("America/New_York")
SPRING, AUTUMN = datetime(2027, 3, 14, tzinfo=UTC), datetime(2027, 11, 7, tzinfo=UTC)
NEW_YEAR = "0 0 1 1 *"


def monitor(upstream, schedule=FREQUENT, prompt="Check.", **more):
    return manifest(upstream, monitor={"triggers": [{"schedule": schedule, "prompt": prompt, **more}]})


def only_target(pool):
    (target,) = all_targets(pool.get_context()).values()
    return target, *target.triggers.values()


@pytest.mark.sample()
@pytest.mark.slow
@pytest.mark.parametrize(
    ("night", "schedule"),
    [
        pytest.param(SPRING, "30 2 * * *", id="skipped-hour"),
        pytest.param(AUTUMN, "30 1 * * *", id="repeated-hour"),
        pytest.param(SPRING, "30 1 * * *", id="before-the-skipped-hour", marks=pytest.mark.soak),
        pytest.param(AUTUMN, "30 2 * * *", id="after-the-repeated-hour", marks=pytest.mark.soak),
    ],
)
async def test_three_replicas_fire_a_daily_job_once_a_day_when_the_clocks_change(upstream, schedule, night):
    def three_days(connection, target, trigger):
        clock, fired = night - timedelta(days=1), []
        while (clock := clock + timedelta(minutes=25)) < night + timedelta(days=2):
            for skew in (0, -40, 40):  # each begins anew every time, so also in the middle of the odd hour
                time = clock + timedelta(seconds=skew)
                after = scheduler.handled_until(connection, target.key, trigger, time)
                if tick := scheduler.last_tick(trigger, after - timedelta(hours=skew > 0), time):
                    event = scheduler.tick_event(target, trigger, tick)
                    fired += [tick] * bool(scheduler.claim_tick(connection, event, trigger, tick, time))
        return fired

    async with AgentPool(monitor(upstream, schedule, timezone=NEW_YORK.key, overlap="allow"), db="memory") as pool:
        fired = await pool.get_context().storage.write(three_days, *only_target(pool))
    assert [tick.astimezone(NEW_YORK).day for tick in fired] == [night.day - 1, night.day, night.day + 1]


def test_the_last_tick_of_a_long_outage_is_found_at_once():
    trigger, end = TimeTriggerConfig(schedule="* * * * * *", prompt="x"), datetime(2027, 1, 1, tzinfo=UTC)
    assert scheduler.last_tick(trigger, end - timedelta(days=3650), end) == end


async def test_replicas_share_the_ticks_and_a_pause(upstream, db):
    source = monitor(upstream, overlap="allow", template="{{ prompt }} {{ time }}")
    async with AsyncExitStack() as stack:
        one, other, _ = [await stack.enter_async_context(served(source, db)) for _ in range(3)]
        prompts = [each.prompt for each in await ended(other, 3)]
        assert len(set(prompts)) == len(prompts) and prompts[0].startswith("Check. 20")
        await one.service.triggers.pause(me(one), "monitor")
        first = await skipped(other, "paused")
        count = len(await executions(other))

        async def skipped_again():
            return (await skipped(other, "paused")).skipped_at > first.skipped_at

        await async_wait_until(skipped_again)
        statistics = await other.service.triggers.statistics(me(other), "monitor")
        assert (statistics.runs, statistics.paused, statistics.next_run) == (count, True, None)
        await other.service.triggers.resume(me(other), "monitor")
        await ended(one, count + 1)


@ALWAYS_BOTH
async def test_of_replicas_that_claim_a_tick_at_the_same_moment_one_gets_it(upstream, db):
    source, start = monitor(upstream, overlap="allow"), now()
    async with AgentPool(source, db=db) as one, AgentPool(source, db=db) as other:
        (target, trigger), stores = only_target(one), [pool.get_context().storage for pool in (one, other)]
        for tick in (start + timedelta(seconds=seconds) for seconds in range(20)):
            claim = scheduler.claim_tick, scheduler.tick_event(target, trigger, tick), trigger, tick, tick
            assert (await asyncio.gather(*(store.write(*claim) for store in stores))).count(None) == 1


@pytest.mark.parametrize("skip_missed", [False, True])
async def test_missed_ticks_start_one_run_unless_they_are_skipped(upstream, tmp_path, skip_missed):
    source, db = monitor(upstream, NEW_YEAR, skip_missed=skip_missed), f"sqlite:///{tmp_path}/a.db"
    async with AgentPool(source, db=db) as pool:
        (target, trigger), long_ago = only_target(pool), now() - timedelta(days=2000)
        await pool.get_context().storage.write(scheduler.handled_until, target.key, trigger, long_ago)
    async with served(source, db) as pool:
        await (skipped(pool, "no daemon") if skip_missed else ended(pool, 1))
        assert len(await executions(pool)) == (0 if skip_missed else 1)


async def test_a_tick_is_skipped_while_the_last_run_is_unfinished(upstream):
    async with served(monitor(upstream, prompt=script(hold := Hold()))) as pool:
        await skipped(pool, "unfinished")
        assert len(await executions(pool)) == 1
        upstream.release(hold)
        await ended(pool, 2)


async def test_a_tick_whose_process_died_before_its_run_began_is_run_by_another(upstream, db, monkeypatch):
    monkeypatch.setattr("agentpool.automation.firings.LEASE", timedelta(0))
    source = monitor(upstream, NEW_YEAR)
    async with AgentPool(source, db=db) as pool:
        (target, trigger), tick = only_target(pool), now()
        event = scheduler.tick_event(target, trigger, tick)
        assert not isinstance(
            await pool.get_context().storage.write(scheduler.claim_tick, event, trigger, tick, tick), Fired
        )
    async with served(source, db) as pool:
        assert [each.output for each in await ended(pool, 1)] == ["desk says: Check."]


async def test_triggers_follow_a_reload_and_fire_only_in_a_daemon(upstream):
    async with AgentPool(monitor(upstream), db="memory") as unserved, served(manifest(upstream, monitor={})) as pool:
        await pool.reload(monitor(upstream, prompt="old"))
        await ended(pool, 1)
        await pool.reload(monitor(upstream, prompt="new"))

        async def latest():
            prompts = [each.prompt for each in await executions(pool)]
            return prompts.count("new") > 1 and prompts

        assert (await async_wait_until(latest))[:2] == ["new", "new"]
        assert await executions(unserved) == []
