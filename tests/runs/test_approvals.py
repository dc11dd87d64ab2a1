import asyncio
import json

import pytest

from agentpool import AgentPool, AnswerNeeded, RunError, events
from agentpool.errors import Conflict, InvalidRequest, NotFound
from agentpool.interrupts import Answer
from agentpool.requests import Caller
from tests.support import shop
from tests.support.daemon import async_wait_until
from tests.support.runs import LOCAL, events_of, outcome_of, submit
from tests.support.upstream import Call, Calls, Hold, Say, script

YES, NO = Answer(approved=True), Answer(approved=False, note="too much")


async def ask(pool, *steps, node="desk", **options):
    with pytest.raises(AnswerNeeded) as raised:
        await pool[node].run(script(*steps or (Call("refund", order_id=7), Say("{result}"))), **options)
    return raised.value.interrupts


async def test_a_gated_tool_waits_survives_a_restart_and_runs_once(config):
    async with AgentPool(config) as pool:
        (approval,) = await ask(pool)
    assert (approval.tool, approval.arguments, shop.ledger(config.parent)) == ("refund", {"order_id": 7}, [])
    async with AgentPool(config) as pool:
        assert (await pool.service.runs.open_interrupts(LOCAL)).items == [approval]
        reply = await pool.approve(approval.id)
    assert (reply.content, reply.usage.requests) == ("refunded order 7", 2)
    assert shop.ledger(config.parent) == ["refund 7"]


async def test_a_rejected_tool_never_runs_and_the_model_gets_the_reason(pool, config):
    (approval,) = await ask(pool)
    assert "too much" in (await pool.reject(approval.id, "too much")).content
    with pytest.raises(Conflict, match="rejected"):
        await pool.approve(approval.id)
    assert shop.ledger(config.parent) == []


async def test_a_rejection_holds_even_if_the_gate_was_removed_meanwhile(config):
    async with AgentPool(config) as pool:
        (approval,) = await ask(pool)
    config.write_text(config.read_text().replace("requires_confirmation: true", "requires_confirmation: false"))
    async with AgentPool(config) as pool:
        assert "rejected" in (await pool.reject(approval.id)).content
    assert shop.ledger(config.parent) == []


async def test_edited_arguments_are_the_ones_that_run_and_are_stored(pool, config):
    (approval,) = await ask(pool, session_id="s")
    assert (await pool.approve(approval.id, arguments={"order_id": 8})).content == "refunded order 8"
    assert (await pool.service.sessions.messages(LOCAL, "s"))[1].calls[0].arguments == {"order_id": 8}
    assert (await pool.service.runs.interrupt(LOCAL, approval.id)).arguments == {"order_id": 7}


async def test_two_gated_calls_and_a_free_one_each_get_their_own_result(pool, config):
    calls = Calls(Call("refund", order_id=1), Call("refund", order_id=2), Call("pay", order_id=3))
    first, second = await ask(pool, calls, Say("{results}"))
    with pytest.raises(AnswerNeeded) as raised:
        await pool.reject(second.id)
    assert raised.value.interrupts == (first,)
    reply = await pool.approve(first.id)
    assert reply.content == "refunded order 1 | The call was rejected and did not run. | refunded order 3"
    assert shop.ledger(config.parent) == ["refund 3", "refund 1"]
    seen = await events_of(pool, await pool.service.runs.get(LOCAL, reply.run_id), until=events.RunCompleted)
    assert [event.type for event in seen].count("tool_call_started") == 3
    assert [event.type for event in seen].count("tool_call_finished") == 3


async def test_allowing_for_the_session_covers_that_session_alone(pool, config):
    first, _ = await ask(pool, Calls(Call("refund", order_id=1), Call("refund", order_id=2)), session_id="s")
    await pool.approve(first.id, for_session=True)
    await pool["desk"].run(script(Call("refund", order_id=3)), session_id="s")
    await ask(pool, session_id="other")
    assert sorted(shop.ledger(config.parent)) == ["refund 1", "refund 2", "refund 3"]


async def test_many_answers_at_once_from_two_pools_run_the_tool_once(open_pool, config):
    pools = [await open_pool(), await open_pool()]
    (approval,) = await ask(pools[0])
    results = await asyncio.gather(*(pools[n % 2].approve(approval.id) for n in range(20)), return_exceptions=True)
    assert sum(isinstance(result, Conflict) for result in results) == 19
    assert shop.ledger(config.parent) == ["refund 7"]


async def test_a_new_message_rejects_what_the_session_waits_for(pool, config, upstream):
    (approval,) = await ask(pool, session_id="s")
    assert (await pool["desk"].run(prompt := script(Say("ok")), session_id="s")).content == "ok"
    assert "did not run" in upstream.requests_for(prompt)[0].results[0]
    assert (await pool.service.runs.interrupt(LOCAL, approval.id)).status == "rejected"
    assert shop.ledger(config.parent) == []


async def test_a_message_that_was_already_queued_stays_queued(pool, upstream):
    hold = Hold("", then=Call("refund", order_id=7))
    first = await submit(pool, script(hold, Say("paid")), session="s")
    second = await submit(pool, script(Say("later")), session="s")
    upstream.release(hold)
    (approval,) = (await outcome_of(pool, first)).interrupts
    assert (await pool.service.runs.get(LOCAL, second.id)).status == "queued"
    assert (await pool.approve(approval.id)).content == "paid"
    assert (await outcome_of(pool, second)).reply.content == "later"


async def test_cancelling_a_waiting_run_closes_its_approval(pool):
    (approval,) = await ask(pool)
    assert (await pool.service.runs.cancel(LOCAL, approval.run_id)).status == "cancelled"
    with pytest.raises(Conflict, match="cancelled"):
        await pool.approve(approval.id)


async def test_an_approval_that_no_one_answers_expires_as_a_rejection(open_pool, config):
    config.write_text(config.read_text() + "approvals: {expire_after: 10ms}\n")
    pool = await open_pool()
    await pool.service.runs.adopt_orphans()
    (approval,) = await ask(pool)

    async def reply():
        return (await pool.service.runs.get(LOCAL, approval.run_id)).reply

    assert "in time" in (await async_wait_until(reply)).content
    with pytest.raises(Conflict, match="expired"):
        await pool.approve(approval.id)
    assert shop.ledger(config.parent) == []


async def test_a_limit_counts_what_was_used_before_the_wait(pool):
    steps = Call("find_order", order_id=1), Call("refund", order_id=7), Say("done")
    (approval,) = await ask(pool, *steps, node="frugal")
    with pytest.raises(RunError) as raised:
        await pool.approve(approval.id)
    assert raised.value.failure.code == "limit_exceeded"


async def test_a_run_whose_agent_was_removed_fails_clearly(config):
    async with AgentPool(config) as pool:
        (approval,) = await ask(pool)
    config.write_text(config.read_text().replace("  desk:", "  counter:"))
    async with AgentPool(config) as pool:
        with pytest.raises(RunError, match="desk is not defined"):
            await pool.approve(approval.id)


async def test_someone_else_cannot_see_or_answer_an_approval(pool):
    (approval,) = await ask(pool)
    stranger = Caller("stranger")
    assert (await pool.service.runs.open_interrupts(stranger)).items == []
    with pytest.raises(NotFound):
        await pool.service.runs.answer(stranger, {approval.id: YES})


async def test_answers_are_taken_all_or_none(pool):
    first, second = await ask(pool, Calls(Call("refund", order_id=1), Call("refund", order_id=2)))
    with pytest.raises(NotFound):
        await pool.service.runs.answer(LOCAL, {first.id: YES, "int_0": NO})
    segment = await pool.service.runs.answer(LOCAL, {first.id: YES, second.id: NO})
    assert isinstance(await outcome_of(pool, segment.run, segment.after), events.RunCompleted)


def nested(depth):
    return {"order_id": json.loads("[" * depth + "]" * depth)}


def untyped_refund(order_id):
    return "refunded"


@pytest.fixture
async def untyped_pool(open_pool, upstream):
    """Its tool's schema allows any value."""
    tool = {"import_path": f"{__name__}.untyped_refund", "name": "refund", "requires_confirmation": True}
    desk = {"model": {"identifier": "openai:m", "base_url": upstream.url}, "tools": [tool]}
    return await open_pool(manifest={"agents": {"desk": desk}}, db="memory")


async def test_arguments_nested_as_deep_as_a_request_may_be_leave_the_session_readable(untyped_pool):
    pool = untyped_pool
    (approval,) = await ask(pool, session_id="s")
    await pool.approve(approval.id, arguments=nested(198))
    assert (await pool.service.sessions.messages(LOCAL, "s"))[1].calls[0].arguments == nested(198)
    assert (await pool["desk"].run(script(Say("fine")), session_id="s")).content == "fine"


async def test_an_answer_that_cannot_be_stored_is_refused_and_the_question_stays_open(untyped_pool):
    (approval,) = await ask(untyped_pool)
    with pytest.raises(InvalidRequest, match="nested too deeply"):
        await untyped_pool.approve(approval.id, arguments=nested(300))
    assert (await untyped_pool.approve(approval.id)).content == "refunded"


async def test_after_a_partly_answered_wait_later_turns_see_that_nothing_ran(pool, upstream):
    first, second, _ = await ask(pool, Calls(*(Call("refund", order_id=n) for n in range(3))), session_id="s")
    await pool.service.runs.answer(LOCAL, {first.id: YES, second.id: NO})
    await pool["desk"].run(prompt := script(Say("ok")), session_id="s")
    results = upstream.requests_for(prompt)[0].results
    assert [("did not run" in result, "too much" in result) for result in results] == [(1, 0), (1, 1), (1, 0)]
