import pytest

from agentpool import AgentPool, AnswerNeeded, Caller, events
from tests.support import shop
from tests.support.daemon import async_wait_until
from tests.support.runs import LOCAL, events_of, outcome_of, submit
from tests.support.upstream import Call, Calls, Hold, HttpError, Output, Say, script

SECTIONS = """
delegation: {max_depth: 2}
teams: {panel: {mode: parallel, members: [alpha, beta], description: Two views}}
"""
CODE = '''
from pydantic_ai import RunContext
from agentpool import AgentContext

async def consult(ctx: RunContext[AgentContext], first: str, second: str) -> str:
    """Ask two agents."""
    replies = [await ctx.deps.delegation.delegate(*task) for task in (("alpha", first), ("beta", second))]
    return " + ".join(reply.text for reply in replies)
'''
AGENTS = {
    "boss": "tools: [{type: subagent, agents: [alpha, beta, critic, panel, boss]}, own.consult]",
    "chief": "workers: [boss, {name: alpha, pass_message_history: true}]",
    "free": "tools: [{type: subagent}], workers: [alpha]",
}
REFUND = script(Call("refund", order_id=7), Say("{result}"))


def delegating(agent, prompt):
    return script(Call("delegate", agent=agent, prompt=prompt), Say("{result}"))


@pytest.fixture
async def pool(start):
    return await start(SECTIONS, CODE, **AGENTS)


async def test_a_subagent_streams_live_in_a_child_session_and_its_usage_counts(pool, upstream):
    hold = Hold()
    run = await submit(pool, delegating("alpha", script(hold)), "boss")
    seen = await events_of(pool, run, until=events.TextDelta)
    (spawn,) = [event for event in seen if isinstance(event, events.SpawnSessionStart)]
    assert seen[-1].session_id == spawn.child_session_id != run.session_id
    upstream.release(hold)
    reply = (await outcome_of(pool, run)).reply
    assert (reply.content, reply.usage.requests) == ("so far and the rest", 3)
    assert (await pool.service.sessions.get(LOCAL, spawn.child_session_id)).parent_id == run.session_id


async def test_only_listed_nodes_are_offered_and_run(pool, upstream):
    task = script(Say("ran"))
    prompt = delegating("gamma", task)
    assert "Cannot delegate to 'gamma'" in (await pool["boss"].run(prompt)).content
    assert upstream.requests_for(task) == []
    offered = str(upstream.requests_for(prompt)[0].body["tools"])
    assert ("panel: Two views" in offered, "gamma" in offered) == (True, False)


async def test_without_a_list_every_other_node_may_be_asked(pool):
    assert (await pool["free"].run(delegating("gamma", "hi"))).content == "gamma says: hi"
    assert "Cannot delegate" in (await pool["free"].run(delegating("free", "hi"))).content


async def test_a_limited_caller_keeps_the_workers_of_an_agent_that_may_ask_anyone(pool):
    async def answer(prompt):
        run = await submit(pool, prompt, "free", caller=Caller("guest", agents=("free",)))
        return (await outcome_of(pool, run)).reply.content

    assert await answer(script(Call("ask_alpha", prompt="hi"), Say("{result}"))) == "alpha says: hi"
    assert "Cannot delegate" in await answer(delegating("gamma", "hi"))


async def test_delegation_stops_at_its_depth_limit(pool):
    assert (await pool["boss"].run(delegating("boss", delegating("alpha", "hi")))).content == "alpha says: hi"
    too_deep = delegating("boss", delegating("boss", delegating("alpha", "hi")))
    assert "only 2 deep" in (await pool["boss"].run(too_deep)).content


async def test_the_model_gets_a_subagents_failure_or_structured_answer(pool):
    assert "scripted failure" in (await pool["boss"].run(delegating("alpha", script(HttpError(400))))).content
    verdict = script(Output({"ok": True, "notes": "fine"}))
    assert (await pool["boss"].run(delegating("critic", verdict))).content == '{"ok":true,"notes":"fine"}'


async def test_a_worker_sees_the_conversation_only_with_pass_message_history(pool, upstream):
    await pool["chief"].run("earlier", session_id="s")
    tasks = script(Say("a")), script(Say("b"))
    calls = Calls(Call("ask_alpha", prompt=tasks[0]), Call("ask_boss", prompt=tasks[1]))
    assert (await pool["chief"].run(script(calls, Say("{results}")), session_id="s")).content == "a | b"
    assert ["earlier" in str(upstream.requests_for(task)[0].messages) for task in tasks] == [True, False]


async def test_delegations_run_at_once_and_cancelling_stops_them_all(pool, upstream):
    holds = [Hold(), Hold(), Hold()]
    team_task = script(alpha=holds[1:2], beta=holds[2:])
    calls = Calls(
        Call("delegate", agent="alpha", prompt=script(holds[0])), Call("delegate", agent="panel", prompt=team_task)
    )
    run = await submit(pool, script(calls), "boss")
    await async_wait_until(lambda: all(map(upstream.is_holding, holds)))
    await pool.service.runs.cancel(LOCAL, run.id)
    assert isinstance(await outcome_of(pool, run), events.RunCancelled)
    await async_wait_until(lambda: all(map(upstream.hung_up, holds)))


PAY = script(Call("pay", order_id=1), Say("paid"))
BESIDE = Calls(Call("delegate", agent="alpha", prompt=PAY), Call("delegate", agent="alpha", prompt=REFUND))
IN_A_TEAM = delegating(
    "panel", script(alpha=[Call("pay", order_id=1), Say("paid")], beta=[Call("refund", order_id=7), Say("{result}")])
)


@pytest.mark.parametrize(
    ("node", "prompt", "requests"),
    [
        ("chief", script(Call("ask_boss", prompt=IN_A_TEAM), Say("{result}")), 8),
        ("boss", script(BESIDE, Say("{results}")), 6),
        ("boss", script(Call("consult", first=PAY, second=REFUND), Say("{result}")), 6),
    ],
    ids=["at depth", "beside another", "from a tool"],
)
async def test_a_delegates_approval_survives_a_restart_and_repeats_nothing(write, tmp_path, node, prompt, requests):
    config = write(SECTIONS, CODE, **AGENTS)
    async with AgentPool(config) as pool:
        with pytest.raises(AnswerNeeded) as waiting:
            await pool[node].run(prompt)
    async with AgentPool(config) as pool:
        reply = await pool.approve(waiting.value.interrupts[0].id)
    assert reply.content.index("paid") < reply.content.index("refunded order 7")
    assert (shop.ledger(tmp_path), reply.usage.requests) == (["refund 1", "refund 7"], requests)
