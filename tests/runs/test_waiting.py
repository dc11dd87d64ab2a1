"""Messages that are sent while an approval waits for someone else."""

import asyncio
import json
from contextlib import aclosing
from itertools import groupby

import httpx2
import pytest

from agentpool import AgentPool
from agentpool.events import Ending, RunCompleted
from agentpool.interrupts import Answer
from agentpool.messages import Message, Text
from agentpool.requests import Caller, RunOptions
from tests.scenarios.backend import discover, manifest_of
from tests.support import shop
from tests.support.daemon import DEADLINE, Daemon, wait_until, write_manifest
from tests.support.provider import Provider
from tests.support.runs import events_of, outcome_of, submit, text_in
from tests.support.strict_provider import APIS, StrictApi, model_for, words_in
from tests.support.upstream import Call, Calls, Hold, Say, script, text_of

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: unused}
  front: {identifier: "openai:front", base_url: "${UPSTREAM_URL}", api_key: unused}
server: {drain_timeout: 0}
agents:
  desk:
    model: house
    tools: &tools
      - {import_path: shop.refund, approver_role: finance}
      - {import_path: shop.find_order, requires_confirmation: true}
  brief: {model: house, tools: *tools, memory: {type: summary, summarize_after: 4}}
  front: {model: front, tools: [{type: subagent}]}
teams:
  relay: {mode: sequential, members: [desk, front]}
"""
ANN = Caller("ann")
MANAGER = Caller("max", roles=("finance",))
REFUND = Call("refund", order_id=7)


@pytest.fixture
def config(tmp_path):
    return write_manifest(tmp_path, MANIFEST)


async def say(pool, text, node="desk", caller=ANN, **fields):
    return await submit(pool, text, node, caller, session="chat", **fields)


async def start_waiting(pool, prompt=None, node="desk", caller=ANN):
    run = await say(pool, prompt or script(REFUND, Say("Done: {result}")), node, caller)
    return run, (await outcome_of(pool, run)).interrupts[0]


async def decide(pool, approval, *, approved=True, caller=MANAGER):
    await pool.service.runs.decide(caller, {approval.id: Answer(approved=approved)})


async def ending_of(pool, run):
    return (await events_of(pool, run, until=Ending))[-1]


async def open_ids(pool, caller=ANN):
    return [interrupt.id for interrupt in (await pool.service.runs.open_interrupts(caller)).items]


@pytest.mark.parametrize("node", ["relay", "front"])
async def test_a_members_or_delegates_approval_stays_open_and_is_not_asked_again(pool, upstream, tmp_path, node):
    def prompt():
        delegation = Call("delegate", agent="desk", prompt=script(REFUND, Say("{result}")))
        steps = [delegation, Say("{result}")] if node == "front" else []
        return script(desk=[REFUND, Say("{result}")], front=steps)

    run, approval = await start_waiting(pool, prompt(), node)
    again = prompt()
    assert "already pending" in (await outcome_of(pool, await say(pool, again, node))).reply.text
    assert any("refund with" in text_of(message) for message in upstream.requests_for(again)[0].messages)
    assert await open_ids(pool) == [approval.id]
    await decide(pool, approval)
    assert "refunded order 7" in (await ending_of(pool, run)).reply.text
    assert shop.ledger(tmp_path) == ["refund 7"]


async def test_an_answer_during_another_turn_waits_for_it_and_the_tool_runs_once(pool, upstream, tmp_path):
    run, approval = await start_waiting(pool)
    async with aclosing(pool.service.runs.bus.follow_session(run.session_id)) as batches:
        await anext(batches)
        hold = Hold(then=REFUND)
        later = await say(pool, script(hold, Say("{result}")))
        records = []
        async with asyncio.timeout(DEADLINE):
            while not records or records[-1].run_id != later.id:
                records += await anext(batches)
            await decide(pool, approval)
            assert ((await pool.service.runs.get(ANN, run.id)).status, shop.ledger(tmp_path)) == ("queued", [])
            upstream.release(hold)
            while records[-1].run_id != run.id or not isinstance(records[-1].event, Ending):
                records += await anext(batches)
    assert [run_id for run_id, _ in groupby(record.run_id for record in records)] == [run.id, later.id, run.id]
    replies = [record.event.reply.text for record in records if isinstance(record.event, RunCompleted)]
    assert ("already pending" in replies[0], replies[1]) == (True, "Done: refunded order 7")
    assert (shop.ledger(tmp_path), await open_ids(pool)) == (["refund 7"], [])


async def test_a_message_that_was_queued_passes_once_its_run_waits_for_someone_else(pool, upstream):
    hold = Hold(then=REFUND)
    run, later = await say(pool, script(hold)), await say(pool, "hello")
    upstream.release(hold)
    assert (later.status, (await outcome_of(pool, later)).reply.text) == ("queued", "desk says: hello")
    assert (await pool.service.runs.get(ANN, run.id)).status == "waiting"


async def test_a_message_rejects_only_what_its_sender_could_have_answered(pool):
    run, _ = await start_waiting(pool, script(Calls(REFUND, Call("find_order", order_id=7))))
    await outcome_of(pool, await say(pool, "hello"))
    asked = await pool.service.runs.interrupts_of(ANN, run.id)
    assert {i.tool: i.status for i in asked} == {"refund": "open", "find_order": "rejected"}
    await outcome_of(pool, await say(pool, "never mind", caller=Caller("ann", roles=("finance",))))
    assert (await pool.service.runs.get(ANN, run.id)).status == "cancelled"


async def test_two_approvals_wait_side_by_side_and_are_answered_in_any_order(pool, tmp_path):
    first, second = await start_waiting(pool), await start_waiting(pool, script(Call("refund", order_id=8), "Eight"))
    for run, approval in (second, first):
        await decide(pool, approval)
        assert isinstance(await ending_of(pool, run), RunCompleted)
    events = await events_of(pool, await say(pool, "thanks", catches_up=True))
    assert text_in(events) == "Done: refunded order 7Eightdesk says: thanks"
    assert shop.ledger(tmp_path) == ["refund 8", "refund 7"]


async def test_an_expiry_is_told_once_and_not_inside_a_structured_answer(open_pool, tmp_path):
    pool = await open_pool(manifest=write_manifest(tmp_path, MANIFEST + "approvals: {expire_after: 0.1}"))
    run, _ = await start_waiting(pool)
    told = (await ending_of(pool, run)).reply.text
    assert "No one answered in time" in told
    options = RunOptions(output_schema={"type": "object"})
    assert text_in(await events_of(pool, await say(pool, script("{}"), catches_up=True, options=options))) == "{}"
    for expected in (f"{told}desk says: hi", "desk says: hi"):
        assert text_in(await events_of(pool, await say(pool, "hi", catches_up=True))) == expected


async def test_a_late_outcomes_file_comes_with_the_next_reply_and_is_in_the_session_once(open_pool, tmp_path):
    manifest = MANIFEST.replace("    tools: &tools\n", "    tools: &tools\n      - tests.support.reports.sales\n")
    pool = await open_pool(manifest=write_manifest(tmp_path, manifest))
    run, approval = await start_waiting(pool, script(Call("sales"), REFUND, Say("Done.")))
    await decide(pool, approval)
    [file] = (await ending_of(pool, run)).reply.files
    assert (await outcome_of(pool, await say(pool, "hi", catches_up=True))).reply.files == (file,)
    assert [file for message in await pool.service.sessions.messages(ANN, "chat") for file in message.files] == [file]


async def test_a_client_that_has_reloaded_the_outcome_is_not_told_it_again(pool):
    run, approval = await start_waiting(pool, prompt := script(REFUND, Say("Refunded.")))
    await decide(pool, approval)
    await ending_of(pool, run)
    loaded = [Message.user(prompt), Message("assistant", (Text("Refunded."),)), Message.user("hi")]
    assert text_in(await events_of(pool, await say(pool, loaded, resent=True, catches_up=True))) == "desk says: hi"


@pytest.mark.parametrize(("node", "messages"), [("desk", ["/compact"]), ("brief", ["one"]), ("brief", [*"abcd"])])
async def test_a_summary_that_covers_the_waiting_turn_does_not_lose_its_call(pool, tmp_path, node, messages):
    await outcome_of(pool, await say(pool, "hello", node))
    run, approval = await start_waiting(pool, node=node)
    for text in messages:
        assert isinstance(await outcome_of(pool, await say(pool, text, node, commands=True)), RunCompleted)
    await decide(pool, approval)
    assert (await ending_of(pool, run)).reply.text == "Done: refunded order 7"
    assert isinstance(await outcome_of(pool, await say(pool, "thanks", node)), RunCompleted)
    assert shop.ledger(tmp_path) == ["refund 7"]


@pytest.mark.soak
async def test_the_approval_outlasts_more_messages_than_a_run_starts_with(pool):
    run, approval = await start_waiting(pool)
    for number in range(35):
        await outcome_of(pool, await say(pool, f"news {number}?"))
    again = await say(pool, script(REFUND, Say("{result}")))
    assert "already pending" in (await outcome_of(pool, again)).reply.text
    await decide(pool, approval)
    assert (await ending_of(pool, run)).reply.text == "Done: refunded order 7"


@pytest.mark.parametrize(
    "api", [api if api == "anthropic" else pytest.param(api, marks=pytest.mark.soak) for api in APIS]
)
async def test_every_provider_accepts_each_history(tmp_path, api):
    strict = StrictApi(api, tool="refund", answers=[[("call", ['{"order_id": 7}'])]])
    with Provider(strict) as provider:
        agent = {"model": model_for(api, provider.url), "tools": [{"import_path": "shop.refund", "approver_role": "f"}]}
        async with AgentPool(write_manifest(tmp_path, json.dumps({"agents": {"desk": agent}}))) as pool:
            run, approval = await start_waiting(pool, "Refund it")
            await outcome_of(pool, await say(pool, "Any news?"))
            await pool.service.runs.steer(ANN, run.id, Message.user("And be quick"))
            await decide(pool, approval, caller=Caller("max", roles=("f",)))
            await ending_of(pool, run)
            await outcome_of(pool, await say(pool, "Thanks"))
    assert (strict.refused, len(strict.accepted), shop.ledger(tmp_path)) == ([], 4, ["refund 7"])
    assert [words_in(request).count("And be quick") for request in strict.accepted] == [0, 0, 1, 1]


@pytest.mark.soak
@pytest.mark.parametrize("kind", discover())
def test_every_kind_of_node_talks_while_its_approval_waits_and_can_be_steered(tmp_path, upstream, kind):
    backend = discover()[kind]
    keys = [{"key": f"key-of-ann-{may}-0123456789", "user": "ann", "can_approve": may} for may in (False, True)]

    def post(path, key, **body):
        headers = {"x-api-key": key["key"]}
        return httpx2.post(f"{daemon.url}/api/v1{path}", json=body, headers=headers, timeout=DEADLINE).json()

    def write(text, session="chat"):
        return post(f"/agents/{kind}/invoke", keys[0], input=text, session_id=session)

    with backend.define(write_manifest(tmp_path, "").parent) as entry:
        manifest = manifest_of([(backend, entry)]) | {"server": {"auth": {"api_keys": keys}}}
        with Daemon(write_manifest(tmp_path, json.dumps(manifest))) as daemon:
            [approval] = write(script(REFUND, Say("Done: {result}")))["approvals"]
            assert write("any news?")["status"] == "completed"
            repeats = [write(script(REFUND, Say("{result}")), "other")["status"] for _ in range(2)]
            assert repeats == ["waiting", "completed"]
            assert shop.ledger(tmp_path) == []
            assert post(f"/approvals/{approval['id']}/approve", keys[1])["output"] == "Done: refunded order 7"
            assert write(f"thanks, {kind}.")["output"].endswith(f"thanks, {kind}.")
            if kind != "remote-pool-threads":  # that server takes only the new message from a resent history
                assert "any news?" in json.dumps(upstream.requests_for(f"thanks, {kind}.")[-1].messages)

            run = post(f"/agents/{kind}/invoke", keys[0], input=script(hold := Hold()), session_id="chat", wait=False)
            wait_until(lambda: upstream.is_holding(hold))
            post(f"/runs/{run['run_id']}/steer", keys[0], input=f"in French, {kind}.")
            upstream.release(hold)
            write("bye")
            assert len(upstream.requests_for(f"in French, {kind}.")) == 1
    assert shop.ledger(tmp_path) == ["refund 7"]
