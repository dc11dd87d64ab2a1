"""Order, followers and hand-overs, with pools on one file standing in for processes."""

import asyncio
from contextlib import aclosing

import pytest

from agentpool import MessageNode, events
from agentpool.bus import TAIL_LENGTH
from agentpool.errors import Conflict, Unavailable
from agentpool.runs import transitions
from agentpool.store import processes, runs
from agentpool_server.shared.consumers import ConsumerShutdown, ProtocolEventConsumerMixin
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


async def test_a_shutdown_fails_bound_runs_and_hands_detached_ones_to_the_next_daemon(open_pool, upstream):
    old, new = await open_pool(), await open_pool()
    hold = Hold("half", then=" and whole")
    bound, detached = [await submit(old, script(hold), detached=detached) for detached in (False, True)]
    queued = await submit(old, script(Say("later")), detached=True, session=detached.session_id)
    await events_of(old, detached, until=events.TextDelta)
    await old.service.runs.drain(0)
    with pytest.raises(Unavailable, match="shutting down"):
        await submit(old, "hi")
    await old.get_context().storage.write(processes.leave, bound.process_id)
    upstream.release(hold)
    await new.service.runs.adopt_orphans()
    assert (await outcome_of(new, bound)).error.code == "interrupted"
    seen = await events_of(new, detached)
    (retraction,) = [event for event in seen if isinstance(event, events.MessageRetracted)]
    assert text_in(e for e in seen if getattr(e, "message_id", None) != retraction.message_id) == "half and whole"
    assert (await outcome_of(new, queued)).reply.content == "later"


@pytest.mark.parametrize(("tool", "starts", "said"), [("slow_async", 1, "unknown"), ("poll", 2, "finished slow")])
async def test_a_call_that_was_cut_off_is_repeated_only_if_it_is_idempotent(open_pool, config, tool, starts, said):
    old, new = await open_pool(), await open_pool()
    run = await submit(old, script(Call(tool), Say("{result}")), detached=True)
    await async_wait_until(lambda: shop.ledger(config.parent))
    await old.service.runs.drain(0)
    shop.release(config.parent)
    await new.service.runs.adopt_orphans()
    assert said in (await outcome_of(new, run)).reply.content
    assert shop.ledger(config.parent).count("started slow") == starts


async def test_the_run_of_a_living_process_is_never_taken(open_pool, upstream):
    owner, daemon = await open_pool(), await open_pool()
    run = await submit(owner, prompt := script(hold := Hold()), detached=True)
    await daemon.service.runs.adopt_orphans()
    upstream.release(hold)
    assert "run_resumed" not in [event.type for event in await events_of(daemon, run)]
    assert len(upstream.requests_for(prompt)) == 1


async def test_an_owner_that_was_taken_for_dead_writes_nothing_more(open_pool, upstream):
    frozen, daemon = await open_pool(), await open_pool()
    run = await submit(frozen, script(hold := Hold(), Say("done")), detached=True)
    await events_of(daemon, run, until=events.TextDelta)
    await daemon.get_context().storage.write(runs.update, run.id, process_id="proc_gone")
    await daemon.service.runs.adopt_orphans()
    upstream.release(hold)
    seen = await events_of(frozen, run)
    assert [event.type for event in seen].count("run_completed") == 1
    messages = await daemon.service.sessions.messages(LOCAL, run.session_id)
    assert [message.role for message in messages] == ["user", "assistant"]


async def test_an_owner_whose_ending_is_refused_tells_no_listener(open_pool):
    class Ousted(MessageNode):
        async def process(self, turn):
            if turn.recall("ousted"):
                return "the new owner's"
            turn.remember("ousted", True)
            await turn.run.log.sync()
            host = turn.run.host
            await host.storage.write(runs.update, turn.run_id, process_id="proc_gone")
            await host.storage.write(transitions.recover, turn.run_id, host.runner.process_id)
            return "the old owner's"

    pool, heard = await open_pool(Ousted("ousted")), []
    pool.add_listener("run_completed", heard.append)
    await submit(pool, "hi", node="ousted", detached=True)
    await async_wait_until(lambda: heard)
    assert [notice.reply.text for notice in heard] == ["the new owner's"]


class Recorder(ProtocolEventConsumerMixin):
    def __init__(self, runner, endings):
        super().__init__(runner)
        self.endings = endings
        self.calls = []

    async def _before_consumer_loop(self, session_id):
        self.calls.append("before")

    async def _handle_event(self, session_id, event, cursor):
        if isinstance(event, events.RunCompleted):
            self.calls.append(event.reply.content)
            if len(self.calls) > self.endings:
                raise ConsumerShutdown

    async def _after_consumer_loop(self, session_id):
        self.calls.append("after")


async def test_each_client_has_one_consumer_that_follows_a_session_across_its_runs(open_pool):
    pool, elsewhere = await open_pool(), await open_pool()
    session_id = (await pool["desk"].run(script(Say("earlier")))).session_id
    clients = [Recorder(pool.service.runs, 2), Recorder(elsewhere.service.runs, 2)]
    consumers = await asyncio.gather(*(client.start_event_consumer(session_id) for client in clients * 3))
    assert len(set(consumers)) == 2
    for word in ("one", "two"):
        await pool["desk"].run(script(Say(word)), session_id=session_id)
    await asyncio.gather(*consumers)
    assert [client.calls for client in clients] == [["before", "one", "two", "after"]] * 2


async def test_a_consumer_whose_set_up_fails_never_starts(pool):
    class Unready(Recorder):
        async def _before_consumer_loop(self, session_id):
            raise OSError("the client is gone")

    client = Unready(pool.service.runs, 1)
    with pytest.raises(OSError, match="gone"):
        await client.start_event_consumer("ses_1")
    await client.stop_event_consumer("ses_1")
    assert (client.calls, list(pool.service.runs.bus.watched_sessions)) == ([], [])


@pytest.mark.parametrize("error", [BaseException, SystemExit, asyncio.CancelledError])
async def test_whatever_a_node_raises_fails_its_run_and_frees_the_session(open_pool, error):
    class Odd(MessageNode):
        async def process(self, turn):
            raise error

    pool = await open_pool(Odd("odd"))
    assert (await outcome_of(pool, await submit(pool, "hi", node="odd", session="s"))).error.code == "internal"
    assert (await pool["desk"].run(script(Say("fine")), session_id="s")).content == "fine"


async def test_an_answer_that_was_cut_short_is_still_so_after_a_resume(open_pool, monkeypatch):
    old, new = await open_pool(), await open_pool()
    process, answered = old["desk"].process, asyncio.Event()

    async def never_end(turn):
        await process(turn)
        answered.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(old["desk"], "process", never_end)
    run = await submit(old, script(Say("half", finish_reason="length")), detached=True)
    await answered.wait()
    await old.service.runs.drain(0)
    await new.service.runs.adopt_orphans()
    seen = await events_of(new, run)
    assert (text_in(seen), seen[-1].reply.stop_reason) == ("half", "max_tokens")


async def test_runs_are_counted_and_found_by_their_last_change(pool):
    await outcome_of(pool, await submit(pool, "first"))
    await outcome_of(pool, later := await submit(pool, "second"))
    assert [run.id for run in (await pool.service.runs.recent(LOCAL, changed_since=later.started_at)).items] == [
        later.id
    ]
    assert [await pool.service.runs.count(LOCAL, node=node) for node in ("desk", "judge")] == [2, 0]
