import asyncio

import pytest

from agentpool import AgentPool, AnswerNeeded, InvalidRequest, RunError
from tests.support import shop
from tests.support.upstream import Call, Calls, HttpError, Say, script

MANIFEST = "agents: {desk: *desk}\nteams: {crew: {mode: sequential, members: [desk]}}\n"


async def test_each_notice_is_delivered_once_also_from_a_member_and_across_approvals(write):
    pool, runs, tools, tokens = AgentPool(write(MANIFEST)), [], [], []
    for topic, heard in {"run_completed": runs, "tool_executed": tools, "tokens_used": tokens}.items():
        pool.add_listener(topic, heard.append)
    steps = Calls(Call("broken"), Call("refund", order_id=1)), Call("refund", order_id=2), Say("done")
    async with pool:
        with pytest.raises(AnswerNeeded) as first:
            await pool["crew"].run(script(*steps))
        with pytest.raises(AnswerNeeded) as second:
            await pool.approve(first.value.interrupts[0].id, arguments={"order_id": 9})
        reply = await pool.reject(second.value.interrupts[0].id)
        with pytest.raises(RunError):
            await pool["desk"].run(script(HttpError(401)))
    assert [(n.node, n.run_id, n.reply.text) for n in runs] == [("crew", reply.run_id, "done")]
    assert [(n.node, n.tool, n.arguments, n.result.outcome) for n in tools] == [
        ("desk", "broken", {}, "failed"),
        ("desk", "refund", {"order_id": 9}, "success"),
    ]
    assert [(n.node, n.session_id, n.usage.total_tokens) for n in tokens] == [("desk", reply.session_id, 15)] * 3


async def test_the_manifest_names_listeners(write, tmp_path):
    async with AgentPool(write(MANIFEST + "listeners: {run_completed: hooks.note, tokens_used: [hooks.note]}")) as pool:
        await pool["desk"].run("hi")
    assert sorted(shop.ledger(tmp_path)) == ["RunCompletedNotice desk", "TokensUsedNotice desk"]


async def test_a_listener_that_is_slow_and_fails_harms_no_run(write, caplog):
    released = asyncio.Event()

    async def stubborn(_):
        await released.wait()
        raise ValueError("deaf")

    async with AgentPool(write(MANIFEST)) as pool:
        pool.add_listener("tokens_used", stubborn)
        assert [(await pool["desk"].run("hi")).content for _ in range(2)] == ["m says: hi"] * 2
        released.set()
    assert caplog.text.count("stubborn raised ValueError: deaf") == 2


def test_an_unknown_topic_is_refused(write):
    with pytest.raises(InvalidRequest, match="one of run_completed"):
        AgentPool(write(MANIFEST)).add_listener("run_done", print)
