"""A run reads only the end of a long session, and its nodes still see all that they should."""

from dataclasses import replace

import pytest

from agentpool import AgentPool
from agentpool.interrupts import AnswerNeeded
from agentpool.messages import Message, Text
from agentpool.store import transcripts
from tests.support.daemon import write_manifest
from tests.support.runs import LOCAL, outcome_of, submit
from tests.support.upstream import Call, Say, script, text_of

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}"}
agents:
  whole: {model: house}
  narrow:
    model: house
    memory: {type: sliding_window, max_messages: 41}
    handoffs: [whole]
    workers: [{name: whole, pass_message_history: true}]
    tools: [{import_path: shop.refund, requires_confirmation: true}]
  wide: {model: house, memory: {type: sliding_window, max_messages: 201}}
  frugal: {model: house, memory: {type: token_limit, max_tokens: 100}}
teams:
  crew: {mode: parallel, members: [wide, frugal]}
"""
TURNS = 400
HISTORY = [f"{role} {number}" for number in range(TURNS) for role in ("user", "assistant")]


@pytest.fixture
def config(tmp_path):
    return write_manifest(tmp_path, MANIFEST)


@pytest.fixture
def rows_read(monkeypatch):
    """The number of messages in each read of a transcript."""
    counts = []

    def counting(read, size):
        return lambda *arguments: (found := read(*arguments), counts.append(size(found)))[0]

    monkeypatch.setattr(transcripts, "older", counting(transcripts.older, lambda tail: len(tail.messages)))
    monkeypatch.setattr(transcripts, "load", counting(transcripts.load, len))
    return counts


def as_messages(texts, run_id=None):
    return [Message(text.split()[0], (Text(text),), run_id=run_id) for text in texts]


async def lengthen(pool, run_id="run_earlier"):
    await pool.service.sessions.append(LOCAL, "s", as_messages(HISTORY, run_id))


@pytest.fixture
async def pool(open_pool):
    pool = await open_pool()
    await pool.service.sessions.create(LOCAL, alias="s")
    await lengthen(pool)
    return pool


def seen(request):
    return [text_of(message) for message in request.messages]


@pytest.mark.parametrize(("node", "shown", "most_read"), [("narrow", 40, 70), ("wide", 200, 280), ("whole", 800, 800)])
async def test_an_agent_gets_its_window_and_little_more_is_read(pool, upstream, rows_read, node, shown, most_read):
    await pool[node].run("now", session_id="s")
    assert seen(upstream.requests[-1]) == [*HISTORY[-shown:], "now"]
    assert sum(rows_read) <= most_read


async def test_a_sessions_usage_is_read_from_its_end(pool, rows_read):
    await pool["narrow"].run(script(Say("the latest")), session_id="s")
    summary = await pool.service.sessions.summary(LOCAL, "s")
    rows_read.clear()
    total, last_answer = await pool.service.sessions.usage(LOCAL, "s")
    assert (total, last_answer.text) == (summary.usage, "the latest")
    assert total.total_tokens > 0 and sum(rows_read) < 80


async def test_members_get_their_own_windows(pool, upstream, rows_read):
    await pool["crew"].run("now", session_id="s")
    shorter, longer = sorted(map(seen, upstream.requests[-2:]), key=len)
    assert (longer, shorter[-11:]) == ([*HISTORY[-200:], "now"], [*HISTORY[-10:], "now"])
    assert sum(rows_read) < len(HISTORY)


@pytest.mark.parametrize("call", [Call("handoff", agent="whole", reason="Long."), Call("ask_whole", prompt="Sum up.")])
async def test_a_target_or_a_worker_sees_more_than_the_agent_that_calls_it(pool, upstream, call):
    asked = len(upstream.requests)
    await pool["narrow"].run(script(call, Say("done")), session_id="s")
    assert seen(upstream.requests[asked + 1])[: len(HISTORY)] == HISTORY


@pytest.mark.soak
async def test_a_handoff_and_a_summary_are_found_behind_many_messages(pool, upstream, rows_read):
    await outcome_of(pool, await submit(pool, "/compact", "whole", session="s", commands=True))
    rows_read.clear()
    await pool["narrow"].run(script(Call("handoff", agent="whole", reason="Long."), Say("done")), session_id="s")
    assert sum(rows_read) < 80
    await lengthen(pool, "run_later")
    await pool["wide"].run("now", session_id="s")
    recap, *rest = seen(upstream.requests[-1])
    assert (recap.startswith("A summary"), rest) == (True, [*HISTORY[-200:], "now"])
    assert (await pool["narrow"].run("and now", session_id="s")).name == "whole"
    assert seen(upstream.requests[-1])[0] == recap
    assert seen(upstream.requests[-1])[5:-3] == HISTORY


async def test_a_resumed_run_reads_only_the_end(pool, rows_read):
    with pytest.raises(AnswerNeeded) as raised:
        await pool["narrow"].run(script(Call("refund", order_id=7), Say("{result}")), session_id="s")
    assert (await pool.approve(raised.value.interrupts[0].id)).text == "refunded order 7"
    assert max(rows_read) < 80


async def test_a_trimmed_history_is_matched_with_the_end_and_an_edit_with_any_part(pool, upstream, rows_read):
    await outcome_of(
        pool, await submit(pool, as_messages([*HISTORY[-6:], "user now"]), "narrow", session="s", resent=True)
    )
    assert sum(rows_read) < 80
    await outcome_of(pool, await submit(pool, as_messages(HISTORY[:5]), "narrow", session="s", resent=True))
    assert seen(upstream.requests[-1]) == HISTORY[:5]


async def test_old_messages_that_came_without_a_run_still_pass_the_middleware(config, upstream):
    class Shout:
        def before(self, message, context):
            return replace(message, content=message.text.upper())

    pool = AgentPool(config)
    pool.add_middleware(Shout())
    async with pool:
        await pool.service.sessions.create(LOCAL, alias="s")
        await lengthen(pool, run_id=None)
        await pool["whole"].run("now", session_id="s")
    assert seen(upstream.requests[-1])[::2] == [*map(str.upper, HISTORY[::2]), "NOW"]
