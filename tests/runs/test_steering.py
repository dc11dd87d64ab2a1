"""Messages for a run that is under way."""

import ast
import asyncio
from contextlib import suppress

import pytest

from agentpool import AgentPool, Refused
from agentpool.errors import Conflict, Forbidden, InvalidRequest, NotFound, TooManyRequests
from agentpool.events import Ending, RunCancelled, RunCompleted, RunSteered
from agentpool.interrupts import Answer
from agentpool.messages import Message
from agentpool.requests import Caller
from tests.support import shop
from tests.support.daemon import async_wait_until, write_manifest
from tests.support.runs import LOCAL, events_of, outcome_of, submit
from tests.support.upstream import Call, Hold, Say, script, text_of
from tests.test_docs import ROOT, blocks

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: unused}
  other: {identifier: "openai:clerk", base_url: "${UPSTREAM_URL}", api_key: unused}
server: {drain_timeout: 0}
limits: {queued_runs_per_session: 3}
agents:
  desk:
    model: house
    tools:
      - {import_path: shop.slow_async, idempotent: true}
      - {import_path: shop.refund, requires_confirmation: true}
  clerk: {model: other, tools: [{type: subagent}]}
teams:
  relay: {mode: sequential, members: [desk, clerk]}
  panel: {mode: parallel, members: [desk, clerk]}
"""


@pytest.fixture
def config(tmp_path):
    return write_manifest(tmp_path, MANIFEST)


async def held(pool, upstream, hold, node="desk", **fields):
    run = await submit(pool, script(desk=[hold]), node, **fields)
    await async_wait_until(lambda: upstream.is_holding(hold))
    return run


async def at_work(pool, folder, node="desk", prompt=None, **fields):
    run = await submit(pool, prompt or script(desk=[Call("slow_async")]), node, **fields)
    await async_wait_until(lambda: "started slow" in shop.ledger(folder))
    return run


async def said_in(pool, run):
    return [m.text for m in await pool.service.sessions.messages(LOCAL, run.session_id) if m.text][1:]


def last_sent(upstream, text):
    return [text_of(message) for message in upstream.requests_for(text)[-1].messages]


async def test_messages_reach_the_next_request_in_order_whichever_process_takes_them(open_pool, upstream, tmp_path):
    pool, other = await open_pool(), await open_pool()
    run = await at_work(pool, tmp_path)
    await other.steer(run.id, "first")
    await pool.steer(run.id, "then this")
    shop.release(tmp_path)
    events = await events_of(pool, run)
    assert last_sent(upstream, "then this")[2:] == ["finished slow", "first", "then this"]
    assert (sum(isinstance(event, RunSteered) for event in events), events[-1].reply.usage.requests) == (2, 2)


async def test_a_run_that_was_about_to_end_takes_another_turn_which_may_wait(pool, upstream, tmp_path):
    run, steering = await held(pool, upstream, hold := Hold()), script(Call("refund", order_id=7), Say("{result}"))
    await pool.steer(run.id, steering)
    upstream.release(hold)
    [approval] = (await outcome_of(pool, run)).interrupts
    reply = await pool.approve(approval.id)
    assert (reply.text, reply.run_id, reply.usage.requests) == ("refunded order 7", run.id, 3)
    assert await said_in(pool, run) == ["so far and the rest", steering, "refunded order 7"]
    assert sum(isinstance(event, Ending) for event in await events_of(pool, run, until=Ending)) == 1


async def test_a_function_answers_each_message_in_a_turn_of_its_own(config):
    started, release, seen = asyncio.Event(), asyncio.Event(), []

    async def echo(prompt, ctx):
        started.set()
        await release.wait()
        seen.append([message.text for message in ctx.history])
        return prompt.upper()

    pool = AgentPool(config)
    pool.register(echo)
    async with pool:
        run = await submit(pool, "a", "echo")
        await started.wait()
        for text in "bc":
            await pool.steer(run.id, text)
        release.set()
        assert (await outcome_of(pool, run)).reply.text == "C"
        assert (await said_in(pool, run), seen) == ([*"AbBcC"], [[], [*"aA"], [*"aAbB"]])


@pytest.mark.parametrize("team", ["relay", "panel"])
async def test_in_a_team_the_member_at_work_takes_it(pool, upstream, team):
    run, text = await held(pool, upstream, hold := Hold(), team), f"in French, {team}"
    if team == "panel":  # the other member must have finished

        async def clerk_is_done():
            events = await pool.service.runs.bus.events_so_far(run.id)
            return any(event.type == "spawn_session_end" for event in events)

        await async_wait_until(clerk_is_done)
    await pool.steer(run.id, text)
    upstream.release(hold)
    reply = (await outcome_of(pool, run)).reply
    assert (reply.messages[0].text, reply.usage.requests) == (f"desk says: {text}", 3)
    assert await said_in(pool, run) == [text, reply.text]


async def test_a_team_that_no_member_steers_runs_again_and_the_debugger_shows_both_turns(config):
    started, release = asyncio.Event(), asyncio.Event()

    async def shout(prompt):
        started.set()
        await release.wait()
        return prompt.upper()

    pool = AgentPool(config)
    pool.register(pool.register(shout) | (lambda text: f"{text}!"), name="loud")
    async with pool:
        run = await submit(pool, "a", "loud")
        await started.wait()
        await pool.steer(run.id, "b")
        release.set()
        await outcome_of(pool, run)
        assert await said_in(pool, run) == ["A!", "b", "B!"]
        history = await pool.service.debugger.history(LOCAL, run.id)
        assert [history.checkpoint(path).output for path in history.paths] == ["B!", "A", "A!", "B", "B!"]


async def test_a_delegate_at_work_takes_it(pool, tmp_path):
    prompt = script(Call("delegate", agent="desk", prompt=script(Call("slow_async"))), Say("{result}"))
    run = await at_work(pool, tmp_path, "clerk", prompt)
    await pool.steer(run.id, "in French")
    shop.release(tmp_path)
    assert (await outcome_of(pool, run)).reply.text == "desk says: in French"


async def test_a_queued_or_waiting_run_sees_it_when_it_goes_on(pool, upstream):
    first = await held(pool, upstream, hold := Hold(then=Call("refund", order_id=7)), session="s")
    queued = await submit(pool, "second", session="s")
    upstream.release(hold)
    [approval] = (await outcome_of(pool, first)).interrupts
    await pool.steer(first.id, "while waiting")
    await pool.steer(queued.id, "while queued")
    await pool.service.runs.answer(LOCAL, {approval.id: Answer(approved=True)})
    assert (await outcome_of(pool, queued)).reply.usage.requests == 1
    expected = ["refunded order 7", "while waiting", "desk says: while waiting", "second", "while queued"]
    assert last_sent(upstream, "while queued")[2:] == expected


async def test_a_run_that_moves_to_another_process_takes_its_message_along(open_pool, upstream, tmp_path):
    pool, other = await open_pool(), await open_pool()
    run = await at_work(pool, tmp_path, detached=True)
    await pool.steer(run.id, "moved along")
    await pool.service.runs.drain(0)
    shop.release(tmp_path)
    await other.service.runs.adopt_orphans()
    assert (await outcome_of(other, run)).reply.text == "desk says: moved along"
    assert last_sent(upstream, "moved along").count("moved along") == 1


async def test_a_message_that_a_cancelled_run_did_not_take_stays_in_the_session(pool, upstream):
    run = await held(pool, upstream, Hold(), session="s")
    await pool.steer(run.id, "left over")
    await pool.service.runs.cancel(LOCAL, run.id)
    assert isinstance(await outcome_of(pool, run), RunCancelled)
    await outcome_of(pool, await submit(pool, "after the cancel", session="s"))
    assert last_sent(upstream, "after the cancel").count("left over") == 1


class Censor:
    def before(self, message, ctx):
        if "forbidden" in message.text:
            raise Refused("No.")
        return message.text.replace("secret", "***")


async def test_no_model_sees_a_message_that_middleware_has_not(config, upstream, tmp_path):
    pool = AgentPool(config)
    pool.add_middleware(Censor())
    async with pool:
        run = await at_work(pool, tmp_path, session="s")
        for text in ("forbidden", "secret one"):
            await pool.steer(run.id, text)
        shop.release(tmp_path)
        await outcome_of(pool, run)
        for text, ends in (("secret two", True), ("secret three", False)):
            run = await held(pool, upstream, hold := Hold(), session="s")
            await pool.steer(run.id, text)
            upstream.release(hold) if ends else await pool.service.runs.cancel(LOCAL, run.id)
            await outcome_of(pool, run)
        await outcome_of(pool, await submit(pool, "after the censor", session="s"))
    sent = last_sent(upstream, "after the censor")
    assert {"[This message was refused.]", "*** one", "*** two"} <= set(sent)
    assert not any("secret" in text or "forbidden" in text for text in sent)


@pytest.mark.soak
async def test_every_message_that_races_an_ending_is_refused_or_answered(open_pool):
    pool, other = await open_pool(), await open_pool()

    async def race(number):
        run = await submit(pool, "hello")
        await asyncio.sleep(number * 0.01)
        with suppress(Conflict):
            await other.steer(run.id, "late")
            return (await outcome_of(pool, run)).reply.text, "desk says: late"
        return (await outcome_of(pool, run)).reply.text, "desk says: hello"

    answers, expected = zip(*await asyncio.gather(*map(race, range(25))), strict=True)
    assert answers == expected


async def test_what_cannot_be_taken_is_refused(pool, upstream):
    runs, staff = pool.service.runs, Caller("ann", roles=("support",))
    run = await held(pool, upstream, hold := Hold(), caller=staff)
    for caller, text, error in [
        (staff, " ", InvalidRequest),
        (Caller("bob"), "x", NotFound),
        (Caller("ann"), "x", Forbidden),
        (Caller("ann", roles=("support", "basic")), "x", Forbidden),
    ]:
        with pytest.raises(error):
            await runs.steer(caller, run.id, Message.user(text))
    for text in "abc":
        await pool.steer(run.id, text)
    with pytest.raises(TooManyRequests):
        await pool.steer(run.id, "d")
    compaction = await submit(pool, "/compact", caller=staff, session=run.session_id, commands=True)
    with pytest.raises(Conflict, match="command"):
        await pool.steer(compaction.id, "x")
    upstream.release(hold)
    assert isinstance(await outcome_of(pool, run), RunCompleted)
    with pytest.raises(Conflict, match="ended"):
        await pool.steer(run.id, "x")


@pytest.mark.slow
async def test_the_manuals_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    [example] = [block for block in blocks(ROOT / "docs/guides/sessions.md", "python") if "pool.steer" in block]
    await eval(compile(example, "sessions.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})
    assert capsys.readouterr().out.endswith("You said: I meant order 8.\n")
