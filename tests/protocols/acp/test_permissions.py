import asyncio

import pytest
from acp import RequestError, schema

from agentpool.interrupts import AnswerNeeded
from tests.support.daemon import async_wait_until
from tests.support.shop import ledger
from tests.support.upstream import Call, Calls, Hold, HttpError, Say, script


def refund(order_id):
    return script(Call("refund", order_id=order_id), Say("{result}"))


def refunds(editor, order_id):
    return ledger(editor.folder).count(f"refund {order_id}")


async def open_approval(pool, session):
    page = await pool.service.runs.open_interrupts(pool.get_context().local_caller, session_id=session.id)
    return page.items[0].id


async def test_an_allowed_tool_runs_once_and_is_asked_about_again(editor, session):
    for number in range(2):
        turn = session.start(refund(10 + number))
        question = await session.question(number)
        call = session.calls()["refund"]
        assert (question.call.tool_call_id, call["status"]) == (call["toolCallId"], "pending")
        assert (question.call.raw_input, refunds(editor, 10 + number)) == ({"order_id": 10 + number}, 0)
        question.answer("allow_once")
        assert await turn == "end_turn"
        assert (refunds(editor, 10 + number), session.calls()["refund"]["status"]) == (1, "completed")


async def test_allow_always_holds_for_the_session(editor, session):
    turn = session.start(refund(20))
    (await session.question()).answer("allow_always")
    await turn
    assert await session.prompt(refund(21)) == "end_turn"
    assert (len(session.questions()), refunds(editor, 21)) == (1, 1)


async def test_several_open_approvals_are_each_asked(editor, session):
    turn = session.start(script(Calls(Call("refund", order_id=30), Call("pay", order_id=31))))
    await session.question(1)
    questions = {question.call.title: question for question in session.questions()}
    questions["pay"].answer("reject_once")
    questions["refund"].answer("allow_once")
    assert await turn == "end_turn"
    assert (refunds(editor, 30), refunds(editor, 31), len(session.questions())) == (1, 0, 2)
    assert {title: call["status"] for title, call in session.calls().items()} == {
        "refund": "completed",
        "pay": "failed",
    }


@pytest.mark.parametrize(("choice", "order_id", "runs"), [("allow_once", 40, 1), ("reject_once", 41, 0)])
async def test_a_subagent_asks_under_the_session_that_the_editor_knows(editor, session, choice, order_id, runs):
    turn = session.start(script(Call("ask_clerk", prompt=refund(order_id)), Say("done")))
    question = await session.question()
    assert question.call.tool_call_id == session.calls()["clerk: refund"]["toolCallId"]
    question.answer(choice)
    assert await turn == "end_turn"
    assert (session.said(), refunds(editor, order_id)) == ("done", runs)
    assert session.calls()["ask_clerk"]["status"] == "completed"


@pytest.mark.parametrize("by", ["notification", "outcome"])
async def test_cancelling_during_a_permission_request_ends_the_turn(editor, session, by):
    turn = session.start(refund(50))
    question = await session.question()
    if by == "notification":
        await session.cancel()
    else:
        question.reply.set_result(schema.DeniedOutcome())
    assert await turn == "cancelled"
    await async_wait_until(question.reply.done)
    assert (refunds(editor, 50), session.calls()["refund"]["status"]) == (0, "failed")


@pytest.mark.parametrize("reply", [RequestError.internal_error(), schema.AllowedOutcome(option_id="maybe")])
async def test_an_unusable_answer_allows_nothing(editor, session, reply):
    turn = session.start(refund(60))
    future = (await session.question()).reply
    (future.set_exception if isinstance(reply, Exception) else future.set_result)(reply)
    assert await turn == "end_turn"
    assert "no usable answer" in session.said()
    assert refunds(editor, 60) == 0


async def test_a_new_prompt_replaces_a_waiting_run(editor, session):
    turn = session.start(refund(70))
    question = await session.question()
    assert await session.prompt("never mind") == "end_turn"
    assert (await turn, question.reply.cancelled(), refunds(editor, 70)) == ("cancelled", True, 0)


async def test_another_clients_answer_withdraws_the_request_and_a_late_one_is_ignored(
    editor, session, other_client, upstream
):
    hold = Hold("so far")
    turn = session.start(script(Call("refund", order_id=80), hold))
    question = await session.question()
    request = next(m for m in reversed(editor.received) if m.get("method") == "session/request_permission")
    approving = asyncio.create_task(other_client.approve(await open_approval(other_client, session)))
    await async_wait_until(question.reply.cancelled)
    await editor.send({"jsonrpc": "2.0", "id": request["id"], "result": {"outcome": {"outcome": "cancelled"}}})
    await editor.new_session()  # the late answer has been read
    upstream.release(hold)
    assert await turn == "end_turn"
    await approving
    assert (session.said(), refunds(editor, 80)) == ("so far and the rest", 1)


async def test_loading_asks_only_what_is_still_open(editor, other_client):
    prompt = script(Call("refund", order_id=90), Call("pay", order_id=91), Say("both"))
    with pytest.raises(AnswerNeeded) as first:
        await other_client["desk"].run(prompt, session_id="twice")
    with pytest.raises(AnswerNeeded):
        await other_client.approve(first.value.interrupts[0].id)
    session = await editor.load_session("twice")
    (await session.question()).answer("allow_once")
    await async_wait_until(lambda: session.said() == "both")
    assert [question.call.title for question in session.questions()] == ["pay"]
    assert [call["status"] for call in session.calls().values()] == ["completed", "completed"]


async def test_a_prompt_behind_another_clients_run_shows_that_runs_question(editor, session, other_client, upstream):
    hold = Hold("first", Call("refund", order_id=95))
    ahead = asyncio.create_task(other_client["desk"].run(script(hold, Say(" done")), session_id=session.id))
    await async_wait_until(lambda: upstream.is_holding(hold))
    turn = session.start(script(Say(" second")))
    await async_wait_until(session.said)
    upstream.release(hold)
    with pytest.raises(AnswerNeeded):
        await ahead
    (await session.question()).answer("allow_once")
    assert await turn == "end_turn"
    assert session.said() == "first done second"


async def team_session(editor, pool, team):
    stored = await pool.service.sessions.create(pool.get_context().local_caller, node=team)
    return await editor.load_session(stored.id)


async def test_members_show_as_calls_and_one_asks_from_a_nested_team(editor, other_client):
    session = await team_session(editor, other_client, "office")
    turn = session.start(script(desk=[Say("all fine")], clerk=[Call("refund", order_id=100), Say("{result}")]))
    question = await session.question()
    calls = session.calls()
    assert question.call.tool_call_id == calls["clerk: refund"]["toolCallId"]
    assert (calls["desk"]["status"], calls["desk"]["content"][0]["content"]["text"]) == ("completed", "all fine")
    assert session.said() == ""
    question.answer("allow_once")
    assert await turn == "end_turn"
    assert [session.said().count(text) for text in ("all fine", "refunded order 100")] == [1, 1]
    assert {call["status"] for call in session.calls().values()} == {"completed"}


async def test_a_failed_member_fails_its_call_and_the_prompt(editor, other_client):
    session = await team_session(editor, other_client, "office")
    with pytest.raises(RequestError, match="API key"):
        await session.prompt(script(desk=[Hold()], clerk=[HttpError(401)]))
    assert {call["status"] for call in session.calls().values()} == {"failed"}
    assert "API key" in str(session.calls()["clerk"]["content"])


async def test_loading_a_session_continues_its_waiting_team(editor, other_client):
    prompt = script(desk=[Say("all fine")], clerk=[Call("refund", order_id=110), Say("{result}")])
    with pytest.raises(AnswerNeeded):
        await other_client["office"].run(prompt, session_id="team")
    session = await editor.load_session("team")
    (await session.question()).answer("allow_once")
    await async_wait_until(lambda: "refunded order 110" in session.said())
    assert {call["status"] for call in session.calls().values()} == {"completed"}
    assert refunds(editor, 110) == 1
