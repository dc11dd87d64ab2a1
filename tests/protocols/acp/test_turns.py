import asyncio
import base64
import json

import pytest
from acp import RequestError, schema

from tests.support.acp_client import Session
from tests.support.daemon import async_wait_until
from tests.support.shop import ledger, release
from tests.support.upstream import Call, Cut, Hold, HttpError, Say, script, text_of

PNG = "iVBORw0KGgo="
WAV = "UklGRg=="


def embedded(**resource):
    return schema.EmbeddedResourceContentBlock.model_validate({"resource": resource})


async def test_initialize_offers_version_one_whatever_is_asked(editor):
    hello = await editor.agent.initialize(protocol_version=7)
    assert (hello.protocol_version, hello.agent_info.name) == (1, "agentpool")
    offered = hello.agent_capabilities
    assert offered.load_session and offered.prompt_capabilities.image and offered.mcp_capabilities.sse


async def test_a_turn_streams_thoughts_tool_calls_and_text(session):
    assert await session.prompt(script(Call("find_order", order_id=7), Say("So: {result}", "Hm, yes"))) == "end_turn"
    assert session.said() == "So: order 7 has shipped"
    assert session.said("agent_thought_chunk") == "Hm, yes"
    call = session.calls()["find_order"]
    assert (call["rawInput"], call["status"], call["rawOutput"]) == (
        {"order_id": 7},
        "completed",
        "order 7 has shipped",
    )


async def test_text_is_shown_while_the_model_still_writes(session, upstream):
    turn = session.start(script(hold := Hold("so far", " and the rest")))
    await async_wait_until(lambda: session.said() == "so far")
    upstream.release(hold)
    assert (await turn, session.said()) == ("end_turn", "so far and the rest")


async def test_a_tool_that_raises_is_a_failed_call(session):
    assert await session.prompt(script(Call("broken"))) == "end_turn"
    assert session.calls()["broken"]["status"] == "failed"


async def test_links_images_audio_and_embedded_resources_reach_the_model(session, upstream):
    prompt = script(Say("seen"))
    await session.prompt(
        prompt,
        schema.ResourceContentBlock(name="a.py", uri="file:///a.py"),
        schema.ImageContentBlock(data=PNG, mime_type="image/png"),
        schema.AudioContentBlock(data=WAV, mime_type="audio/wav"),
        embedded(uri="file:///b.md", text="```\ncode\n```"),
        embedded(uri="file:///c.txt", blob=base64.b64encode(b"plain").decode()),
        embedded(uri="file:///d.csv", blob=base64.b64encode("name;city\nRenée;Besançon".encode("cp1252")).decode()),
    )
    (request,) = upstream.requests_for(prompt)
    assert "[a.py](file:///a.py)" in request.prompt
    assert "file:///b.md:\n````\n```\ncode\n```\n````" in request.prompt
    assert "file:///c.txt:\n```\nplain\n```" in request.prompt
    assert "Renée;Besançon" in request.prompt
    assert f"data:image/png;base64,{PNG}" in json.dumps(request.messages)
    assert WAV in json.dumps(request.messages)


@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        (" ", "nothing to answer"),
        (schema.ImageContentBlock(data="not base64!", mime_type="image/png"), "not valid base64"),
        (schema.AudioContentBlock(data="", mime_type="audio/wav"), "is empty"),
        (embedded(uri="file:///a.bin", blob=PNG), "cannot be attached"),
    ],
)
async def test_a_prompt_that_cannot_be_read_is_refused(session, block, complaint):
    with pytest.raises(RequestError, match=complaint) as caught:
        await session.prompt(block)
    assert caught.value.code == -32602


@pytest.mark.parametrize(("finish", "stop"), [("length", "max_tokens"), ("content_filter", "refusal")])
async def test_the_stop_reason_follows_the_models(session, finish, stop):
    assert await session.prompt(script(Say("Well", finish_reason=finish))) == stop


@pytest.mark.parametrize(("step", "code"), [(HttpError(401), "model_refused"), (Cut(), "model_misbehaved")])
async def test_a_failed_run_is_an_error_and_the_next_turn_works(session, step, code):
    with pytest.raises(RequestError, match="model") as caught:
        await session.prompt(script(step))
    assert (caught.value.code, caught.value.data) == (-32603, {"code": code})
    assert await session.prompt("again") == "end_turn"


async def test_two_prompts_run_in_order(session, upstream):
    hold, second = Hold("one", " two"), script(Say(" three"))
    turns = [session.start(script(hold)), session.start(second)]
    await async_wait_until(session.said)
    upstream.release(hold)
    assert await asyncio.gather(*turns) == ["end_turn", "end_turn"]
    assert session.said() == "one two three"
    assert text_of(upstream.requests_for(second)[0].messages[-2]) == "one two"


async def test_cancel_ends_the_running_and_the_queued_prompt_and_closes_the_call(editor, session, upstream):
    queued = script(Say("never"))
    turns = [session.start(script(Call("slow", key="cancel"))), session.start(queued)]
    await async_wait_until(lambda: "started cancel" in ledger(editor.folder))
    await session.cancel()
    assert await asyncio.gather(*turns) == ["cancelled", "cancelled"]
    assert "finished cancel" not in ledger(editor.folder)
    release(editor.folder, "cancel")
    assert session.calls()["slow"]["status"] == "failed"
    assert not upstream.requests_for(queued)
    assert await session.prompt("again") == "end_turn"


async def test_a_cancel_sent_right_after_its_prompt_is_not_lost(session):
    turn = session.start(script(Hold()))
    await asyncio.sleep(0)  # the prompt is written
    await session.cancel()
    assert await turn == "cancelled"


async def test_withdrawing_the_prompt_request_cancels_its_run(session, upstream):
    turn = session.start(script(hold := Hold()))
    await async_wait_until(lambda: upstream.is_holding(hold))
    turn.cancel()
    await async_wait_until(lambda: upstream.hung_up(hold))
    assert await session.prompt("again") == "end_turn"


async def test_a_subagents_output_fills_the_call_that_delegated(session, upstream):
    hold = Hold("so far", " and the rest")
    turn = session.start(script(Call("ask_clerk", prompt=script(hold)), Say("done")))
    await async_wait_until(lambda: "so" in str(session.calls().get("ask_clerk", {}).get("content")))
    upstream.release(hold)
    await turn
    call = session.calls()["ask_clerk"]
    assert (call["status"], call["content"][0]["content"]["text"]) == ("completed", "so far and the rest")
    assert session.said() == "done"


async def test_loading_again_leaves_a_turn_under_way_as_it_is(editor, session, upstream):
    await session.prompt(script(Say("before")))
    hold = Hold("aside", " more")
    turn = session.start(script(Call("ask_clerk", prompt=script(hold)), Say(" after")))
    await async_wait_until(lambda: upstream.is_holding(hold))
    await editor.load_session(session.id)
    upstream.release(hold)
    assert await turn == "end_turn"
    assert session.said() == "before" + "before after"
    assert session.updates("tool_call_update")[-1]["status"] == "completed"


async def test_a_session_is_loaded_by_alias_and_keeps_its_node(editor, other_client):
    await other_client["clerk"].run("first", session_id="notes")
    session = await editor.load_session("notes")
    await session.prompt("second")
    assert session.said() == "clerk says: firstclerk says: second"
    stored = await other_client.service.sessions.get(other_client.service.local_caller, "notes")
    assert stored.cwd == str(editor.folder)


async def test_a_session_whose_node_was_removed_uses_the_default_node(editor, other_client):
    stored = await other_client.service.sessions.create(other_client.service.local_caller, node="retired")
    session = await editor.load_session(stored.id)
    await session.prompt("hi")
    assert session.said() == "desk says: hi"


async def test_loading_a_running_session_shows_the_rest_once(editor, other_client, upstream):
    hold = Hold("so far", " and the rest")
    prompt = script(Call("find_order", order_id=1), hold)
    running = asyncio.create_task(other_client["desk"].run(prompt, session_id="busy"))
    await async_wait_until(lambda: upstream.is_holding(hold))
    session = await editor.load_session("busy")
    upstream.release(hold)
    await running
    await async_wait_until(lambda: session.said() == "so far and the rest")
    assert session.said("user_message_chunk") == prompt
    assert session.calls()["find_order"]["status"] == "completed"


async def test_an_unknown_session_is_not_found(editor):
    for attempt in (editor.load_session("ses_0"), Session(editor, "ses_0").prompt("hi")):
        with pytest.raises(RequestError, match="ses_0") as caught:
            await attempt
        assert caught.value.code == -32002
