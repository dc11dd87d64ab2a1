import asyncio
from contextlib import aclosing

import anyio

from agentpool.ids import new_id
from agentpool.requests import Caller
from agentpool.store.database import NEW_INTERRUPTS
from tests.support.daemon import DEADLINE
from tests.support.runs import LOCAL, outcome_of, submit
from tests.support.upstream import Call, script


def test_ids_sort_in_the_order_in_which_they_were_made():
    ids = [new_id("msg") for _ in range(50)]
    assert ids == sorted(ids)


async def test_a_caller_sees_its_own_new_runs_in_any_process_even_after_a_deletion(open_pool):
    pool, other, ann = await open_pool(), await open_pool(), Caller("ann")
    with anyio.fail_after(DEADLINE):
        async with aclosing(pool.service.runs.bus.follow_new_runs(ann)) as arrivals:
            assert await anext(arrivals) == []
            for taker in (pool, other, pool):
                run = await submit(taker, "hi", caller=ann)
                assert [found.id for found in await anext(arrivals)] == [run.id]
                await outcome_of(taker, run)
                await taker.service.sessions.delete(ann, run.session_id)
            await submit(pool, "not hers", caller=LOCAL)
            run = await submit(pool, "hers", caller=ann)
            assert [found.id for found in await anext(arrivals)] == [run.id]


async def test_a_follower_of_interrupts_that_is_cancelled_as_it_is_woken_stops(open_pool):
    pool = await open_pool(db="memory")
    await outcome_of(pool, await submit(pool, script(Call("refund", order_id=7))))
    bus = pool.service.runs.bus
    wait, waiting = bus._wait, asyncio.Event()
    bus._wait = lambda changed: waiting.set() or wait(changed)

    async def follow():
        async for _ in bus.follow_open_interrupts(LOCAL, 10):
            pass

    following = asyncio.create_task(follow())
    with anyio.fail_after(DEADLINE):
        await waiting.wait()
        waiting.clear()
        bus.wake(NEW_INTERRUPTS)
        following.cancel()
        following.add_done_callback(lambda _: waiting.set())
        await waiting.wait()
    assert following.cancelled()
