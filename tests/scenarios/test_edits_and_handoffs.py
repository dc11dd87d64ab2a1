"""Edits and handoffs on every protocol that can express them. One kill, in the middle of them all, serves each case."""

import asyncio

import anthropic
import httpx2
import openai
import pytest

from tests.protocols.agui.client import Agent, node_client
from tests.protocols.vercel import client as vercel
from tests.scenarios.driver import Approval
from tests.scenarios.stage import A_FEW, all_in_soak, unique
from tests.support import shop
from tests.support.daemon import DEADLINE, async_wait_until
from tests.support.upstream import Call, Hold, Say, script

pytestmark = pytest.mark.slow

NAMES = all_in_soak(A_FEW)
SKIP = Say("Another agent takes this step.")
TO_BILLING = Call("handoff", agent="billing", reason="It is about money.")


async def resent(stage, session, kept, prompt):
    stored = [(role, text) for role, text in await stage.stored(session) if text] if kept else []
    return [{"role": role, "content": text} for role, text in [*stored[: 2 * kept], ("user", prompt)]]


async def chat_turn(stage, session, kept, prompt):
    """Each `*_turn` sends a prompt after the first `kept` turns of the session, as a client that shows them would."""
    messages = await resent(stage, session, kept, prompt)
    async with openai.AsyncOpenAI(base_url=f"{stage.daemon.url}/v1", api_key="unused", timeout=DEADLINE) as client:
        await client.chat.completions.create(
            model="billing", messages=messages, extra_headers={"X-Session-Id": session}
        )


async def anthropic_turn(stage, session, kept, prompt):
    messages, headers = await resent(stage, session, kept, prompt), {"X-Session-Id": session}
    async with anthropic.AsyncAnthropic(base_url=stage.daemon.url, api_key="unused", timeout=DEADLINE) as client:
        await client.messages.create(model="billing", max_tokens=100, messages=messages, extra_headers=headers)


async def vercel_turn(stage, session, kept, prompt):
    async with vercel.node_client() as client:
        chat = vercel.Chat(client, f"{stage.daemon.url}/vercel/billing", session)
        replaced = (await chat.load()).messages[2 * kept :]
        assert (await chat.send(prompt, messageId=replaced[0]["id"] if replaced else None)).error is None


async def agui_turn(stage, session, kept, prompt):
    async with node_client() as client:
        agent = Agent(client, f"{stage.daemon.url}/agui/billing", session)
        loaded = (await agent.run()).messages
        assert (await agent.run(prompt, messages=loaded[: 2 * kept])).outcome == "success"


async def rest_turn(stage, session, kept, prompt):
    later = (await stage.messages(session))[2 * kept :] if kept else []
    replace_from = next((message["id"] for message in later if not message["replaced"]), None)
    body = {"input": prompt, "session_id": session, "replace_from": replace_from}
    async with httpx2.AsyncClient(timeout=DEADLINE) as http:
        (await http.post(f"{stage.daemon.url}/api/v1/agents/billing/invoke", json=body)).raise_for_status()


EDITORS = {"chat": chat_turn, "anthropic": anthropic_turn, "vercel": vercel_turn, "agui": agui_turn, "rest": rest_turn}


async def pay_in_second_turn(stage, turn):
    session, order = unique(), int(unique()[1:8], 16)
    await turn(stage, session, 0, "Hello.")
    await turn(stage, session, 1, prompt := script(Call("pay", order_id=order), Say("{result}")))
    return session, order, prompt


async def hand_over_to_an_approval(stage, name):
    order = int(unique()[1:8], 16)
    prompt = script(desk=[TO_BILLING], billing=[SKIP, Call("refund", order_id=order), Say("{result}")])
    outcome = await (await stage.driver(name)).send("reception", prompt)
    assert outcome.status == "waiting", outcome
    return outcome.session, order


async def edit_into_a_handoff(stage, upstream, hold):
    """Leaves a run that has replaced a turn, has been handed over, and is in the middle of the target's answer."""
    rest = await stage.driver("rest")
    session = (await rest.send("reception", "A mistake.")).session
    prompt = script(desk=[TO_BILLING], billing=[SKIP, hold])
    body = {
        "input": prompt,
        "session_id": session,
        "wait": False,
        "replace_from": (await stage.messages(session))[0]["id"],
    }
    async with httpx2.AsyncClient(timeout=DEADLINE) as http:
        (await http.post(f"{stage.daemon.url}/api/v1/agents/reception/invoke", json=body)).raise_for_status()
    await async_wait_until(lambda: upstream.is_holding(hold))
    async with asyncio.timeout(DEADLINE):
        while len(await stage.messages(session)) < 5:  # noqa: ASYNC110, the daemon stores them in batches
            await asyncio.sleep(0.02)
    return session, prompt


@pytest.fixture(scope="module")
async def killed(stage, upstream):
    """A finished task for the first half of each case, so that each fails alone."""
    hold = Hold()
    halves = {("edit", name): pay_in_second_turn(stage, turn) for name, turn in EDITORS.items()}
    halves |= {("handoff", name): hand_over_to_an_approval(stage, name) for name in NAMES}
    halves["both", "rest"] = edit_into_a_handoff(stage, upstream, hold)
    tasks = {case: asyncio.create_task(half) for case, half in halves.items()}
    await asyncio.gather(*tasks.values(), return_exceptions=True)
    stage.daemon.kill()
    upstream.release(hold)
    await stage.crash()
    return tasks


@pytest.mark.parametrize("name", EDITORS)
async def test_regenerate_and_edit_replace_a_turn_and_do_not_pay_twice(killed, stage, name):
    session, order, prompt = killed["edit", name].result()
    await EDITORS[name](stage, session, 1, prompt)
    await EDITORS[name](stage, session, 1, edited := unique())
    *kept, (_, note), last = stage.seen_with(edited)
    assert (kept, last) == ([("user", "Hello."), ("assistant", "billing says: Hello.")], ("user", edited))
    assert note.count(f"refunded order {order}") == shop.ledger(stage.daemon.folder).count(f"refund {order}") == 1
    assert [message["replaced"] for message in await stage.messages(session)] == [False] * 2 + [True] * 8 + [False] * 2
    assert await stage.statuses(session) == ["completed"] * 4


@pytest.mark.parametrize("name", NAMES)
async def test_a_handoff_holds_across_a_restart_and_protocols_until_it_is_handed_back(killed, stage, name):
    (session, order), driver = killed["handoff", name].result(), await stage.driver(name)
    [asked] = await stage.approvals(session)
    outcome = await driver.answer(
        "reception", session, Approval("refund", asked["arguments"], asked["id"]), approved=True
    )
    assert (asked["node"], outcome.text) == ("billing", f"refunded order {order}"), outcome
    assert (await (await stage.driver("rest")).send("reception", "And?", session)).text == "billing says: And?"
    back = script(billing=[Call("handoff", agent="reception", reason="Done.")], desk=[SKIP, Say("Anything else?")])
    assert (await driver.send("reception", back, session)).text == "Anything else?"
    assert (await driver.send("reception", "No.", session)).text == "desk says: No."
    speakers = [message["node"] for message in await stage.messages(session) if message["role"] == "assistant"]
    assert speakers == ["reception", *["billing"] * 4, "reception", "reception"]
    runs = await stage.runs(session)
    assert [(run["agent"], run["speaker"]) for run in runs] == [("reception", "billing")] * 2 + [("reception",) * 2] * 2


async def test_a_run_that_was_killed_after_its_edit_and_its_handoff_repeats_neither(killed, stage, upstream):
    session, prompt = killed["both", "rest"].result()
    outcome = await (await stage.driver("rest")).send("reception", question := unique(), session)
    assert (outcome.text, await stage.statuses(session)) == (f"billing says: {question}", ["completed"] * 3)
    assert [request.model for request in upstream.requests_for(prompt)] == ["desk", "billing", "billing"]
    assert [message["replaced"] for message in await stage.messages(session)] == [True] * 2 + [False] * 6


async def test_chat_anthropic_and_agui_clients_are_told_who_speaks(stage):
    session, prompt = unique(), script(desk=[TO_BILLING], billing=[SKIP, Say("Billing here.")])
    async with node_client() as client:
        url = f"{stage.daemon.url}/agui/reception"
        streamed, reloaded = await Agent(client, url, session).run(prompt), await Agent(client, url, session).run()
    assert [event["name"] for event in streamed.of("TEXT_MESSAGE_START")] == ["billing"]
    assert [m["name"] for m in reloaded.messages if m["role"] == "assistant"] == ["reception", "billing"]
    body = {"model": "reception", "messages": [{"role": "user", "content": "And?"}]}
    async with httpx2.AsyncClient(timeout=DEADLINE, headers={"X-Session-Id": session}) as http:
        [choice] = (await http.post(f"{stage.daemon.url}/v1/chat/completions", json=body)).json()["choices"]
    options = {"api_key": "unused", "default_headers": {"X-Session-Id": session}, "timeout": DEADLINE}
    async with anthropic.AsyncAnthropic(base_url=stage.daemon.url, **options) as client:
        whole = await client.messages.create(**body, max_tokens=100)
        events = [event async for event in await client.messages.create(**body, max_tokens=100, stream=True)]
    assert (whole.name, events[-2].delta.name) == ("billing", "billing")
    message = choice["message"]
    assert (message["name"], message["reasoning_content"]) == ("billing", "[billing] answers for reception")


@pytest.mark.soak
async def test_each_kind_of_node_takes_a_conversation_over_and_follows_an_edit(stage, backend):
    rest = await stage.driver("rest")
    prompt = script(clerk=[Call("handoff", agent=backend.agent, reason="Yours.")], desk=[Say("Mine.")] * 2)
    handed = await rest.send("usher", prompt)
    assert (handed.status, handed.text) == ("completed", "Mine."), handed
    await rest.send("usher", mistake := unique(), handed.session)
    [sent] = [m for m in await stage.messages(handed.session) if m["role"] == "user" and mistake in str(m["parts"])]
    body = {"input": (edited := unique()), "session_id": handed.session, "replace_from": sent["id"]}
    async with httpx2.AsyncClient(timeout=DEADLINE) as http:
        run = (await http.post(f"{stage.daemon.url}/api/v1/agents/usher/invoke", json=body)).json()
    seen = str(stage.seen_with(edited))
    assert (run["speaker"], "Mine." in seen, mistake in seen) == (backend.agent, True, False), seen
