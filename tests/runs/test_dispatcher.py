"""Shutdown and recovery, with pools on one database file in place of processes."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from agentpool import MessageNode, events
from agentpool.cancellation import in_background
from agentpool.errors import Unavailable
from agentpool.runs import dispatcher, transitions
from agentpool.store import processes, runs
from tests.support import shop
from tests.support.daemon import async_wait_until
from tests.support.runs import LOCAL, events_of, outcome_of, submit, text_in
from tests.support.upstream import Call, Hold, Say, script


async def test_a_shutdown_fails_bound_runs_and_requeues_detached_ones_for_the_next_daemon(open_pool, upstream):
    old, new = await open_pool(), await open_pool()
    hold = Hold("half", then=" and whole")
    bound, detached = [await submit(old, script(hold), detached=detached) for detached in (False, True)]
    queued = await submit(old, script(Say("later")), detached=True, session=detached.session_id)
    await events_of(old, detached, until=events.TextDelta)
    await old.service.runs.drain(0)
    with pytest.raises(Unavailable, match="shutting down"):
        await submit(old, "hi")
    await old.get_context().storage.write(processes.unregister, bound.process_id)
    upstream.release(hold)
    await new.service.runs.adopt_orphans()
    assert (await outcome_of(new, bound)).error.code == "interrupted"
    seen = await events_of(new, detached)
    (retraction,) = [event for event in seen if isinstance(event, events.MessageRetracted)]
    assert text_in(e for e in seen if getattr(e, "message_id", None) != retraction.message_id) == "half and whole"
    assert (await outcome_of(new, queued)).reply.content == "later"


@pytest.mark.parametrize(("grace", "status"), [(30, "completed"), (0, "failed")])
async def test_a_shutdown_waits_for_a_run_that_is_being_stored(open_pool, monkeypatch, grace, status):
    pool, began, may_end, store = await open_pool(), threading.Event(), threading.Event(), transitions.submit

    def store_slowly(*args):
        began.set()
        may_end.wait(30)
        return store(*args)

    monkeypatch.setattr(transitions, "submit", store_slowly)
    submitting = asyncio.create_task(submit(pool, script(Say("hi") if grace else Hold("half")), detached=False))
    await async_wait_until(began.is_set)
    draining = asyncio.create_task(pool.service.runs.drain(grace))
    ended_early, _ = await asyncio.wait([draining], timeout=0.2)
    may_end.set()
    await draining
    assert not ended_early
    assert (await pool.get_context().storage.read(runs.by_id, (await submitting).id)).status == status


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


async def test_an_owner_whose_ending_is_refused_notifies_no_listener(open_pool):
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


@pytest.mark.parametrize(("concerns_the_queue", "scans"), [(False, 1), (True, 2)])
async def test_a_write_during_a_scan_repeats_it_only_if_it_concerns_the_queue(
    open_pool, monkeypatch, concerns_the_queue, scans
):
    pool = await open_pool()
    run, storage = await submit(pool, "hi"), pool.get_context().storage
    replica, reads = dispatcher.Dispatcher(storage, pool.service.runs.bus, pool.get_context), []

    async def read(*_):
        if not reads:
            replica.on_topics_changed([run.session_id if concerns_the_queue else "ses_other"])
        reads.append(1)
        return {}, {}, [run], []

    monkeypatch.setattr(replica, "_database", SimpleNamespace(read=read))
    async with in_background(replica.serve()):
        replica.wake()
        await async_wait_until(lambda: reads)  # the scans never suspend, so all are over by now
    assert len(reads) == scans


@pytest.mark.parametrize("how", ["cancel", "release"])
async def test_a_run_takes_no_step_after_its_own_process_has_stored_its_cancellation(open_pool, how):
    began, may_go_on, steps = asyncio.Event(), asyncio.Event(), []

    class Stepper(MessageNode[str, str]):
        async def process(self, turn):
            began.set()
            await may_go_on.wait()
            steps.append("next")
            return "done"

    pool = await open_pool(Stepper("stepper"))
    run = await submit(pool, "go", node="stepper", detached=False)
    await async_wait_until(began.is_set)
    await (pool.service.runs.cancel(LOCAL, run.id) if how == "cancel" else pool.service.runs.release(run))
    may_go_on.set()
    assert ((await outcome_of(pool, run)).type, steps) == ("run_cancelled", [])
