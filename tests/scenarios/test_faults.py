"""What goes wrong in ordinary use, on every protocol: odd upstreams, odd text, and turns that cross."""

import asyncio
import json
import uuid

import pytest

from tests.scenarios.driver import Approval
from tests.scenarios.stage import on_a_few, on_each_protocol, unique
from tests.support import shop
from tests.support.daemon import async_wait_until
from tests.support.upstream import Call, Calls, ErrorChunk, Hold, Raw, Say, chunk, script, text_of


def call(arguments, **fields):
    function = {"name": "find_order", "arguments": arguments}
    return chunk(tool_calls=[{"type": "function", "function": function, **fields}])


async def ask(driver, prompt, session=None):
    outcome = await driver.send("porter", prompt, session)
    assert outcome.status == "completed", outcome
    return outcome


async def goes_on(driver, session):
    """The upstream refuses a history with a call that has no result, or with arguments that are not JSON."""
    prompt = unique()
    assert (await ask(driver, prompt, session)).text == f"desk says: {prompt}"
    return prompt


@on_each_protocol
async def test_text_reasoning_empty_text_and_noise_in_any_order_give_the_whole_answer(driver, stage):
    noise = [": a comment\n\n", "data: : keep-alive\n\n", {**chunk(role=""), "usage": {"prompt_tokens": 10}}]
    first = chunk(content="One "), chunk(reasoning_content="Hm."), *noise, chunk(content="moment."), chunk(content="")
    silent = chunk(content=""), call('{"order_id": 2}', index=0, id="b"), chunk("tool_calls", content="")
    prompt = script(
        Raw(*first, call('{"order_id": 1}', index=0, id="a"), chunk("tool_calls")),
        Raw(*silent),
        Raw(*noise, chunk(content="Both "), *noise, chunk(content="shipped."), chunk("stop", content="")),
    )
    outcome = await ask(driver, prompt)
    assert "".join(outcome.text.split()) in ("Bothshipped.", "Onemoment.Bothshipped.")
    results = [text for role, text in stage.seen_with(await goes_on(driver, outcome.session)) if role == "tool"]
    assert results == ["order 1 has shipped", "order 2 has shipped"]


@on_a_few
async def test_calls_that_share_an_index_or_an_id_or_are_cut_off_each_get_their_own_result(driver, stage):
    prompt = script(
        Raw(call('{"order_id": 1}', index=0, id="a"), call('{"order_id": 2}', index=0, id="b"), chunk("tool_calls")),
        Raw(call('{"order_id": 3}', id="c"), call('{"order_id": 4}', id="d"), chunk("tool_calls")),
        *(Call("find_order", call_id="same", order_id=order) for order in (5, 6, 7)),
        Call("find_order", '{"order_id": "8'),
        Say("Done."),
    )
    outcome = await ask(driver, prompt)
    assert outcome.text == "Done."
    *ran, refused = [text for role, text in stage.seen_with(await goes_on(driver, outcome.session)) if role == "tool"]
    assert (ran, "JSON" in refused) == ([f"order {order} has shipped" for order in range(1, 8)], True)
    parts = [part for message in await stage.messages(outcome.session) for part in message["parts"]]
    assert len({part["id"] for part in parts if part["type"] == "tool_call"}) == 8


@on_a_few
async def test_later_turns_bring_back_reasoning_and_signatures_and_the_instructions_once(driver, upstream):
    signature = {"google": {"thought_signature": "opaque"}}
    signed = call('{"order_id": 1}', index=0, id="a", extra_content=signature)
    prompt = script(Raw(chunk(reasoning_content="Let me look."), signed, chunk("tool_calls")), Say("Done."))
    outcome = await ask(driver, prompt)
    assert outcome.text == "Done."
    for request in upstream.requests_for(prompt)[1], *upstream.requests_for(await goes_on(driver, outcome.session)):
        system, _, sent, *rest = request.messages
        assert (system["role"], text_of(system).count("Carry things.")) == ("system", 1)
        assert (sent["reasoning_content"], sent["tool_calls"][0]["extra_content"]) == ("Let me look.", signature)
        assert "system" not in [message["role"] for message in rest]


@on_a_few
async def test_text_that_comes_a_byte_at_a_time_or_in_halves_of_a_pair_is_whole(driver, stage):
    first = chunk(content="안녕 👩‍👧 one\u2028two ")
    line = f"data: {json.dumps(first, ensure_ascii=False)}\n\n"
    pieces = [bytes([byte]).decode(errors="surrogateescape") for byte in line.encode()]
    halves = [f"data: {json.dumps(chunk(content=half))}\n\n" for half in ("\ud83d", "\ude00")]
    outcome = await ask(driver, script(Raw(chunk(role="assistant"), *pieces, *halves, chunk("stop"))))
    assert outcome.text == "안녕 👩‍👧 one\u2028two 😀"
    assert (await stage.stored(outcome.session))[-1] == ("assistant", outcome.text)


@on_each_protocol
async def test_a_nul_and_half_a_pair_from_a_tool_or_the_model_fail_nothing(driver, stage):
    odd = "a NUL \x00 and half a pair \ud83d between words"
    prompt = script(Calls(Call("garbled"), Call("find_order", order_id=odd), reasoning=odd), Say(odd))
    outcome = await ask(driver, prompt)
    assert (outcome.text[:5], outcome.text[-13:]) == ("a NUL", "between words")
    seen = stage.seen_with(await goes_on(driver, outcome.session))
    assert [role for role, text in seen if text.startswith("a NUL")] == ["tool", "assistant"]


@pytest.mark.soak
@on_each_protocol
async def test_a_prompt_of_five_megabytes_is_served(driver, upstream):
    key = script(Say("Read."))
    prompt = f"{key} {'long ' * 1_000_000}end"
    assert (await ask(driver, prompt)).text == "Read."
    [request] = upstream.requests_for(key)
    upstream.requests.remove(request)  # or every later search reads it
    assert request.prompt == prompt


@on_each_protocol
async def test_an_error_in_place_of_a_chunk_fails_the_turn_and_half_an_answer_is_not_kept_as_whole(driver, stage):
    outcome = await driver.send("porter", script(ErrorChunk("half an")), session := unique())
    assert (outcome.status, "model" in outcome.error.lower()) == ("failed", True), outcome
    assert "complete" not in [m["status"] for m in await stage.messages(session) if m["role"] == "assistant"]
    assert "half an" not in str(stage.seen_with(await goes_on(driver, session)))


@on_a_few
async def test_a_session_goes_on_after_a_cancellation_during_a_tool(driver, stage):
    key, session = unique(), unique()
    outcome = await driver.send_and_cancel(
        "porter", script(Call("slow_async", key=key)), session, lambda: async_wait_until(lambda: stage.has_started(key))
    )
    assert outcome.status == "cancelled", outcome
    await goes_on(driver, session)
    assert await stage.statuses(session) == ["cancelled", "completed"]
    assert shop.ledger(stage.daemon.folder).count(f"started {key}") == 1


@pytest.mark.parametrize("place", ["first", "second"])
@on_a_few
async def test_a_message_that_overlaps_anothers_runs_in_its_turn(driver, stage, upstream, place):
    rest, hold, session = await stage.driver("rest"), Hold("", "At last."), unique()
    one, other = (driver, rest) if place == "first" else (rest, driver)

    async def both_are_in():
        return len(await stage.statuses(session)) == 2

    async with asyncio.TaskGroup() as tasks:
        first = tasks.create_task(ask(one, held := script(hold), session))
        await async_wait_until(lambda: upstream.is_holding(hold))
        second = tasks.create_task(ask(other, "next", session))
        await async_wait_until(both_are_in)
        upstream.release(hold)
    assert (first.result().text, second.result().text.removeprefix("At last.")) == ("At last.", "desk says: next")
    said = [held, "At last.", "next", "desk says: next"]
    assert [text for _, text in await stage.stored(session)] == said


@on_each_protocol
async def test_of_two_gated_calls_and_a_free_one_each_gets_its_own_result(driver, stage):
    allowed, denied, session = uuid.uuid4().int % 10**9, uuid.uuid4().int % 10**9, unique()
    calls = Call("refund", order_id=allowed), Call("refund", order_id=denied), Call("find_order", order_id=3)
    assert (await driver.send("porter", script(Calls(*calls), Say("{results}")), session)).status == "waiting"
    asked = {
        a["arguments"]["order_id"]: Approval(a["tool"], a["arguments"], a["id"]) for a in await stage.approvals(session)
    }
    opencode = await stage.driver("opencode")

    async def one_is_left():
        return len(await stage.approvals(session)) == 1

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(opencode.answer("porter", session, asked[denied], approved=False))
        await async_wait_until(one_is_left)
        outcome = await opencode.answer("porter", session, asked[allowed], approved=True)
    first, second, third = outcome.text.split(" | ")
    assert (first, "rejected" in second, third) == (f"refunded order {allowed}", True, "order 3 has shipped")
    ledger = shop.ledger(stage.daemon.folder)
    assert (ledger.count(f"refund {allowed}"), ledger.count(f"refund {denied}")) == (1, 0)
