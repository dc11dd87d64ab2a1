"""Submitting, following and cancelling runs, with pools on one database file in place of processes."""

import asyncio
from contextlib import aclosing

import anyio
import pytest

from agentpool import MessageNode, events
from agentpool.bus import TAIL_LENGTH
from agentpool.errors import Conflict
from tests.support import shop
from tests.support.daemon import async_wait_until
from tests.support.runs import LOCAL, events_of, outcome_of, records_of, submit, text_in
from tests.support.upstream import Call, Hold, Say, script


class Counter(MessageNode[str, str]):
    async def process(self, turn):
        for number in range(int(turn.input.text)):
            turn.transcript.add_text(f"{number} ")
            if number % 500 == 0:
                await turn.run.log.sync()
        return "counted"


async def test_messages_to_one_session_run_in_order_across_pools(open_pool, upstream):
    one, two = await open_pool(), await open_pool()
    prompts = [script(hold := Hold("a", then="b")), script(Say("c")), script(Say("d"))]
    submitted = [await submit(pool, prompt, session="s") for pool, prompt in zip((one, two, one), prompts, strict=True)]
    assert [run.status for run in submitted] == ["running", "queued", "queued"]
    upstream.release(hold)
    await outcome_of(two, submitted[-1])
    said = [message.text for message in await two.service.sessions.messages(LOCAL, "s")]
    assert said == [prompts[0], "ab", prompts[1], "c", prompts[2], "d"]


async def test_a_run_is_followed_and_cancelled_from_another_pool(open_pool, upstream):
    owner, other = await open_pool(), await open_pool()
    run = await submit(owner, script(hold := Hold("so far")))
    await events_of(other, run, until=events.TextDelta)
    await other.service.runs.cancel(LOCAL, run.id)
    assert await records_of(other, run) == await records_of(owner, run)
    assert (await outcome_of(other, run)).type == "run_cancelled"
    await async_wait_until(lambda: upstream.hung_up(hold))


async def test_a_reader_that_stalls_holds_up_no_one_and_loses_nothing(open_pool):
    pool = await open_pool(Counter("count"))
    count = TAIL_LENGTH * 5
    run = await submit(pool, str(count), node="count")
    async with aclosing(pool.service.runs.follow(run)) as batches:
        seen = await anext(batches)
        quick = await records_of(pool, run)
        seen += [record async for batch in batches for record in batch]
    assert seen == quick
    assert text_in(record.event for record in seen) == "".join(f"{number} " for number in range(count))


async def test_a_stream_resumes_from_any_cursor(pool):
    run = await submit(pool, script(Call("find_order", order_id=1), Say("one two three")))
    records = await records_of(pool, run)
    for index, record in enumerate(records):
        assert await records_of(pool, run, record.cursor) == records[index + 1 :]


async def test_an_idempotency_key_gives_the_first_run_and_only_for_the_same_request(pool):
    first, again = [await submit(pool, "hi", idempotency_key="k") for _ in range(2)]
    assert first.id == again.id
    with pytest.raises(Conflict):
        await submit(pool, "something else", idempotency_key="k")


async def test_deleting_a_session_stops_its_run(pool, upstream):
    run = await submit(pool, script(hold := Hold("so far")), session="s")
    await events_of(pool, run, until=events.TextDelta)
    await pool.service.sessions.delete(LOCAL, "s")
    assert (await outcome_of(pool, run)).type == "run_cancelled"
    await async_wait_until(lambda: upstream.hung_up(hold))


@pytest.mark.parametrize("error", [BaseException, SystemExit, asyncio.CancelledError])
async def test_whatever_a_node_raises_fails_its_run_and_frees_the_session(open_pool, error):
    class Odd(MessageNode):
        async def process(self, turn):
            raise error

    pool = await open_pool(Odd("odd"))
    assert (await outcome_of(pool, await submit(pool, "hi", node="odd", session="s"))).error.code == "internal"
    assert (await pool["desk"].run(script(Say("fine")), session_id="s")).content == "fine"


async def test_runs_are_counted_and_found_by_their_last_change(pool):
    await outcome_of(pool, await submit(pool, "first"))
    await outcome_of(pool, later := await submit(pool, "second"))
    changed = await pool.service.runs.recent(LOCAL, changed_since=later.started_at)
    assert [run.id for run in changed.items] == [later.id]
    assert [await pool.service.runs.count(LOCAL, node=node) for node in ("desk", "judge")] == [2, 0]


async def test_leaving_a_stream_cancels_the_run_and_hangs_up_on_the_model(pool, upstream):
    hold = Hold("so far")
    async with aclosing(pool["desk"].run_stream(script(hold), session_id="s")) as stream:
        async for event in stream:
            if isinstance(event, events.TextDelta):
                break
    await async_wait_until(lambda: upstream.hung_up(hold))
    assert (await pool["desk"].run(script(Say("next")), session_id="s")).content == "next"
    assert [run.status for run in (await pool.service.runs.recent(LOCAL)).items] == ["completed", "cancelled"]


@pytest.mark.parametrize("tool", ["slow", "slow_async"])
async def test_cancelling_during_a_tool_leaves_a_session_that_works(pool, config, tool):
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: pool["desk"].run(script(Call(tool)), session_id="s"))
        await async_wait_until(lambda: shop.ledger(config.parent))
        group.cancel_scope.cancel()
    assert (await pool["desk"].run(script(Say("next")), session_id="s")).content == "next"
    assert shop.ledger(config.parent) == ["started slow"]
    shop.release(config.parent)
