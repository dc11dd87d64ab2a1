import pytest
from acp import RequestError

from agentpool.messages import Message, ToolResult
from tests.support.acp_client import Session, connect_editor
from tests.support.daemon import async_wait_until
from tests.support.runs import LOCAL, outcome_of, submit
from tests.support.upstream import Call, Die, Hold, HttpError, Say, script


async def listed(editor, **filters):
    return {found.session_id: found for found in (await editor.agent.list_sessions(**filters)).sessions}


async def test_sessions_are_listed_by_folder_with_their_titles(plain, tmp_path):
    elsewhere = await plain.new_session()
    session = Session(plain, (await plain.agent.new_session(cwd=str(tmp_path), mcp_servers=[])).session_id)
    await session.prompt("Fix the build")
    assert session.updates("session_info_update")[-1]["title"] == "Fix the build"
    found = await listed(plain, cwd=str(tmp_path))
    assert {name: (s.title, s.cwd) for name, s in found.items()} == {session.id: ("Fix the build", str(tmp_path))}
    assert {session.id, elsewhere.id} <= set(await listed(plain))
    with pytest.raises(RequestError) as caught:
        await listed(plain, cursor="nonsense")
    assert caught.value.code == -32602


async def test_a_closed_session_stops_its_turn_and_resumes_without_a_replay(plain, upstream):
    session = await plain.new_session()
    await session.prompt("first")
    turn = session.start(script(hold := Hold()))
    await async_wait_until(lambda: upstream.is_holding(hold))
    await plain.agent.close_session(session_id=session.id)
    assert await turn == "cancelled"
    with pytest.raises(RequestError, match="session/load"):
        await session.prompt("closed")
    await plain.agent.resume_session(session_id=session.id, cwd=str(plain.folder))
    await session.prompt(last := script(Say("back")))
    assert (session.said().count("first"), session.said("user_message_chunk")) == (1, "")
    assert "coder says: first" in str(upstream.requests_for(last)[0].messages)


async def test_a_deleted_session_stops_its_turn_and_is_gone(plain, upstream):
    session = await plain.new_session()
    turn = session.start(script(hold := Hold()))
    await async_wait_until(lambda: upstream.is_holding(hold))
    await plain.agent.delete_session(session_id=session.id)
    assert await turn == "cancelled"
    assert session.id not in await listed(plain)
    with pytest.raises(RequestError) as caught:
        await plain.load_session(session.id)
    assert caught.value.code == -32002


async def test_nodes_are_modes_and_options(plain):
    created = await plain.agent.new_session(cwd=str(plain.folder), mcp_servers=[])
    assert [mode.id for mode in created.modes.available_modes] == ["coder", "clerk", "back"]
    assert [option.category for option in created.config_options] == ["mode", "model"]
    session = Session(plain, created.session_id)
    await plain.agent.set_session_mode(session_id=session.id, mode_id="clerk")
    await session.prompt("hi")
    assert session.said() == "clerk says: hi"
    assert session.updates("config_option_update")[-1]["configOptions"][0]["currentValue"] == "clerk"
    assert await session.choose("agent", "back") == {"agent": "back"}
    assert session.updates("current_mode_update")[-1]["currentModeId"] == "back"


async def test_a_chosen_model_is_kept_with_the_session(plain, daemon):
    session = await plain.new_session()
    assert await session.choose("model", "aide") == {"agent": "coder", "model": "aide"}
    async with connect_editor(daemon) as later:
        session = await later.load_session(session.id)
        await session.prompt("one")
        await session.choose("model", "(default)")
        await session.prompt("two")
    assert session.said() == "clerk says: one" + "coder says: two"


@pytest.mark.parametrize(("option", "value"), [("agent", "nobody"), ("model", "openai:gpt-5"), ("colour", "red")])
async def test_an_unknown_option_or_value_is_refused(plain, option, value):
    with pytest.raises(RequestError, match="Available") as caught:
        await (await plain.new_session()).choose(option, value)
    assert caught.value.code == -32602


async def test_commands_come_after_the_new_session_and_do_not_change_its_agent(plain):
    session = await plain.new_session()
    (offer,) = await async_wait_until(lambda: session.updates("available_commands_update"))
    assert not session.updates(received=plain.before_last_response())
    assert {command["name"] for command in offer["availableCommands"]} == {"review", "letter", "compact"}
    await session.prompt("/letter")
    await session.prompt("/review a.py")
    assert session.said() == "clerk says: Write a letter." + "coder says: Review a.py."


async def test_usage_is_reported_only_when_it_is_known(plain):
    session = await plain.new_session()
    turn = session.start(script(Hold()))
    await async_wait_until(session.said)
    await session.cancel()
    assert (await turn, session.updates("usage_update")) == ("cancelled", [])
    await session.prompt("hi")
    assert [(usage["used"], usage["size"]) for usage in session.updates("usage_update")] == [(15, 100_000)]


async def test_a_plan_is_shown_and_shown_again_on_loading(plain, ide):
    session = await plain.new_session()
    await session.prompt(
        script(Call("todowrite", todos=[{"content": "look", "status": "completed"}, {"content": "leap"}]))
    )
    for shown in (session, await ide.load_session(session.id)):
        entries = shown.updates("plan")[-1]["entries"]
        assert [(entry["content"], entry["status"]) for entry in entries] == [
            ("look", "completed"),
            ("leap", "pending"),
        ]


async def test_loading_shows_each_turn_that_failed_in_its_place(plain, ide):
    session, reasons = await plain.new_session(), []
    for step in HttpError(400), Say("fine"), Die():
        try:
            await session.prompt(script(step))
        except RequestError as error:
            reasons.append(f"\n\n[The turn failed. {error}]\n\n")
    first, last = reasons
    said = (await ide.load_session(session.id)).said()
    assert (said.startswith(f"{first}fine"), said.endswith(last), said.count("[")) == (True, True, 2), said


async def test_loading_shows_a_turn_that_failed_before_its_prompt_was_stored(editor, session, other_client):
    stray = Message("tool", (ToolResult("unasked", "clock", "noon"),))
    run = await submit(other_client, [stray, Message.user("And now?")], session=session.id)
    await outcome_of(other_client, run)
    assert await other_client.service.sessions.messages(LOCAL, session.id) == []
    await editor.load_session(session.id)
    assert (session.said("user_message_chunk"), "The turn failed. No call" in session.said()) == ("And now?", True)


async def test_a_subagent_is_a_session_for_an_editor_that_shows_those(ide):
    session = await ide.new_session()
    turn = session.start(script(Call("ask_clerk", prompt=script(Call("refund", order_id=1), Say("paid"))), Say("done")))
    announced = (await async_wait_until(lambda: session.updates("subagent_update")))[0]
    child = Session(ide, announced["sessionId"])
    (await child.question()).answer("allow_once")
    assert await turn == "end_turn"
    assert (announced["title"], child.said(), session.said()) == ("clerk", "paid", "done")
    assert child.calls()["refund"]["status"] == "completed"
    assert session.calls()["ask_clerk"]["content"][0] == {"type": "session", "sessionId": child.id}
    assert session.updates("subagent_update")[-1]["state"] == {"state": "idle", "stopReason": "end_turn"}


async def test_a_member_that_is_cancelled_is_shown_to_have_stopped(ide, upstream):
    session = await ide.new_session()
    await session.choose("agent", "back")
    turn = session.start(script(hold := Hold()))
    await async_wait_until(lambda: upstream.is_holding(hold))
    await session.cancel()
    assert await turn == "cancelled"
    assert session.updates("subagent_update")[-1]["state"] == {"state": "idle", "stopReason": "cancelled"}
