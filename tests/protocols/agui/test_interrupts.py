"""Runs that wait, and `resume`."""

import pytest

from tests.protocols.agui.client import cancelled, resolved, unique
from tests.support import shop
from tests.support.daemon import async_wait_until
from tests.support.upstream import Call, Calls, Hold, HttpError, Say, script


@pytest.fixture
def refunds(daemon):
    """The orders that were refunded during the test."""
    before = len(shop.ledger(daemon.folder))
    return lambda: sorted(int(line.split()[1]) for line in shop.ledger(daemon.folder)[before:])


def refund(order=1):
    return Call("refund", order_id=order)


async def test_several_interrupts_are_each_answered_in_their_own_way(connect, refunds):
    seen = await (agent := connect()).run(script(Calls(refund(1), refund(2), refund(3)), Say("{results}")))
    one, two, three = sorted(seen.interrupts, key=lambda asked: asked["metadata"]["arguments"]["order_id"])
    assert (one["reason"], one["toolCallId"]) == ("tool_call", seen.messages[1]["toolCalls"][0]["id"])
    assert (one["responseSchema"]["required"], seen.last["usage"][0]["totalTokens"]) == (["approved"], 15)
    edited = resolved(one, approved=True, editedArgs={"order_id": 9})
    seen = await agent.run(resume=[edited, resolved(two, approved=False, reason="Too late"), cancelled(three)])
    first, second, third = seen.answer.split(" | ")
    assert (first, "Too late" in second, "rejected" in third, refunds()) == ("refunded order 9", True, True, [9])
    assert (seen.of("TOOL_CALL_START"), seen.last["usage"][0]["totalTokens"]) == ([], 15)


async def test_a_tool_that_is_allowed_for_the_session_is_not_asked_about_again(connect, refunds):
    (asked,) = (await (agent := connect()).run(script(refund(1)))).interrupts
    await agent.run(resume=[resolved(asked, approved=True, forSession=True)])
    assert ((await agent.run(script(refund(2)))).outcome, refunds()) == ("success", [1, 2])


async def test_a_payload_that_is_malformed_or_missing_leaves_the_approval_open(connect, refunds):
    (asked,) = (await (agent := connect()).run(script(refund()))).interrupts
    entry = {"interruptId": asked["id"], "status": "resolved"}
    for payload in (True, "yes", {}, {"approved": "true"}, {"approved": 1}, {"approved": True, "editedArgs": "x"}):
        assert "is still open" in (await agent.run(resume=[{**entry, "payload": payload}])).error
    assert "is still open" in (await agent.run(resume=[entry])).error
    mistyped = resolved(asked, approved=True, editedArgs={"order_id": "seven"})
    assert "order_id: 'seven' is not of type" in (await agent.run(resume=[mistyped])).error
    twice = [resolved(asked, approved=False), resolved(asked, approved=True)]
    assert ("twice" in (await agent.run(resume=twice)).error, refunds()) == (True, [])
    assert ((await agent.run(resume=[resolved(asked, approved=True)])).outcome, refunds()) == ("success", [1])


async def test_members_of_a_nested_team_are_suspended_and_resumed_under_the_same_ids(connect, refunds, reload):
    seen = await (agent := connect("outer")).run(script(alpha=[refund(1)], beta=[refund(2), refund(3)]))
    names = {event["subagentRunId"]: event["name"] for event in seen.of("SUBAGENT_STARTED")}
    asked = {names[interrupt["subagentRunId"]]: interrupt for interrupt in seen.interrupts}
    assert {names[event["subagentRunId"]]: event["outcome"] for event in seen.of("SUBAGENT_FINISHED")} == {
        "panel": {"type": "suspended"},
        **{name: {"type": "suspended", "interruptIds": [asked[name]["id"]]} for name in ("alpha", "beta")},
    }
    for outcome in ("interrupt", "success"):
        seen = await agent.run(resume=[resolved(interrupt, approved=True) for interrupt in seen.interrupts])
        assert seen.outcome == outcome
        assert {event["subagentRunId"] for event in seen.of("SUBAGENT_STARTED")} <= names.keys()
    assert refunds() == [1, 2, 3]
    assert {m["id"]: m for m in (await reload(agent))["messages"]} == {m["id"]: m for m in seen.messages}


@pytest.mark.parametrize("node", ["desk", "outer"])
async def test_a_client_whose_interrupt_was_answered_elsewhere_catches_up(connect, refunds, http, reload, node):
    steps = [Calls(refund(1), text="First this.", reasoning="hm"), refund(2), Say("Both done.")]
    (asked,) = (await (agent := connect(node)).run(script(desk=steps, alpha=steps))).interrupts
    (second,) = (await http.post(f"/api/v1/approvals/{asked['id']}/approve")).json()["approvals"]
    seen = await agent.run(resume=[resolved(asked, approved=False)])
    assert [interrupt["id"] for interrupt in seen.interrupts] == [second["id"]]
    notice = seen.of("TEXT_MESSAGE_CONTENT")[0]
    assert notice["delta"] == f"Approval {asked['id']} was already approved, so your reply did not change it."
    await http.post(f"/api/v1/approvals/{second['id']}/approve")
    seen = await agent.run(resume=[resolved(second, approved=True)])
    assert ("Both done." in seen.answer, refunds()) == (True, [1, 2])
    held = {m["id"]: m for m in seen.messages if m["id"] != notice["messageId"]}  # the same answer gets no notice
    assert {m["id"]: m for m in (await reload(agent))["messages"]} == held


async def test_a_client_is_told_which_of_its_answers_came_too_late(connect, refunds, http):
    seen = await (agent := connect()).run(script(Calls(refund(1), refund(2)), Say("Done.")))
    one, two = sorted(seen.interrupts, key=lambda asked: asked["metadata"]["arguments"]["order_id"])
    await http.post(f"/api/v1/approvals/{one['id']}/approve")
    seen = await agent.run(resume=[resolved(one, approved=True, editedArgs={"order_id": 9}), cancelled(two)])
    notice = seen.of("TEXT_MESSAGE_CONTENT")[0]["delta"]
    assert (one["id"] in notice, two["id"] in notice, seen.answer, refunds()) == (True, False, "Done.", [1])
    assert (await agent.run("thanks")).answer == "desk says: thanks"


async def test_a_client_that_lost_half_an_answer_gets_only_the_rest(connect, http, upstream, reload):
    seen = await (agent := connect()).run(script(refund(), hold := Hold("so far", " and the rest")))
    (asked,) = seen.interrupts
    await http.post(f"/api/v1/approvals/{asked['id']}/approve", json={"wait": False})
    await async_wait_until(lambda: upstream.is_holding(hold))
    upstream.release(hold)
    *earlier, last = (await agent.run(resume=(again := [resolved(asked, approved=True)]))).messages
    seen = await agent.run(messages=[*earlier, {**last, "content": "so f"}], resume=again)
    assert (seen.answer, seen.messages) == ("so far and the rest", (await reload(agent))["messages"])


async def test_a_run_that_failed_after_its_answer_does_not_block_the_thread(connect):
    (asked,) = (await (agent := connect()).run(script(refund(), HttpError(400)))).interrupts
    for _ in range(2):
        assert (await agent.run(resume=[resolved(asked, approved=True)])).outcome == "error"
    assert (await agent.run("again", resume=[resolved(asked, approved=True)])).answer == "desk says: again"


async def test_a_new_message_may_come_with_a_cancellation_but_not_with_an_approval(connect, refunds, reload):
    (asked,) = (await (agent := connect()).run(script(refund()))).interrupts
    assert "answers first" in (await agent.run("never mind", resume=[resolved(asked, approved=True)])).error
    assert (await agent.run(resume=[cancelled(asked)])).answer == "desk says: never mind"
    assert (refunds(), (await reload(agent))["interrupts"]) == ([], [])


@pytest.mark.parametrize("node", ["desk", "panel"])
async def test_a_reloaded_page_gets_the_open_interrupt_and_answers_it(connect, refunds, reload, node):
    first = await (agent := connect(node)).run(script(desk=[refund()], alpha=[refund()]))
    thread = await reload(agent)
    seen = await (fresh := connect(node, agent.thread)).run(messages=thread["messages"])
    assert thread["interrupts"] == seen.interrupts == first.interrupts
    seen = await fresh.run(resume=[resolved(seen.interrupts[0], approved=True)])
    assert ("refunded order 1" in seen.answer, refunds()) == (True, [1])


async def test_another_threads_interrupt_is_not_answered(connect, refunds):
    (asked,) = (await connect().run(script(refund()))).interrupts
    other = connect()
    for _ in ("new thread", "known thread"):
        assert "HTTP 404" in (await other.run(resume=[resolved(asked, approved=True)])).error
        assert (await other.run("hi", resume=[cancelled(asked)])).answer == "desk says: hi"
    assert refunds() == []


async def test_state_that_changed_during_the_wait_reaches_the_tools(connect):
    (asked,) = (await (agent := connect()).run(script(refund(), Call("add_item", item="jam")))).interrupts
    seen = await agent.run(state={"cart": ["tea"]}, resume=[resolved(asked, approved=True)])
    assert seen.state == {"cart": ["tea", "jam"]}


async def test_a_frontend_call_beside_an_approval_is_handed_over_afterwards(connect):
    tools = [{"name": "clock", "description": "The time."}]
    seen = await (agent := connect()).run(script(Calls(refund(), Call("clock")), Say("{results}")), tools=tools)
    seen = await agent.run(resume=[resolved(seen.interrupts[0], approved=True)], tools=tools)
    _, call = seen.messages[1]["toolCalls"]
    seen = await agent.run({"id": unique(), "role": "tool", "toolCallId": call["id"], "content": "noon"}, tools=tools)
    assert seen.answer == "refunded order 1 | noon"


async def test_a_question_takes_a_value_and_not_an_approval(connect):
    prompt = script(Call("question", question="Size?", options=[{"label": "Large"}]), Say("{result}"))
    (asked,) = (await (agent := connect("curious")).run(prompt)).interrupts
    assert (asked["reason"], asked["responseSchema"]["required"]) == ("input_required", ["value"])
    assert asked["metadata"]["arguments"]["options"][0]["label"] == "Large"
    assert "still open" in (await agent.run(resume=[resolved(asked, approved=True)])).error
    assert (await agent.run(resume=[resolved(asked, value="Large")])).answer == "The user answered: Large"
    (asked,) = (await agent.run(script(Call("question", question="Colour?"), Say("{result}")))).interrupts
    assert "dismissed" in (await agent.run(resume=[resolved(asked, approved=False)])).answer
