"""What the scenario suite does not cover: the parts of a reply, reloads, edits and the manual's page."""

import asyncio
import uuid

import pytest

from tests.manual.examples import examples
from tests.support import shop
from tests.support.daemon import async_wait_until
from tests.support.upstream import Call, Calls, ErrorChunk, Hold, Say, script, text_of

pytestmark = pytest.mark.slow

PIXEL = "data:image/png;base64,iVBORw0KGgo="


def new_order():
    return uuid.uuid4().int % 10**9


def times_run(daemon, order):
    return shop.ledger(daemon.folder).count(f"refund {order}")


def outline(shown):
    """Each message's role and parts, without what only a stream or only a history has."""
    keys = ("type", "text", "toolName", "input", "output", "title", "url")
    return [(m["role"], [{key: part.get(key) for key in keys} for part in m["parts"]]) for m in shown.messages]


def seen_with(upstream, prompt):
    return [text_of(message) for message in upstream.requests_for(prompt)[-1].messages if message["role"] != "system"]


async def runs_of(http, chat):
    return (await http.get("/api/v1/runs", params={"session_id": chat.id})).json()["items"][::-1]


async def test_a_reply_has_reasoning_calls_and_sources_and_is_the_same_after_a_reload(open_chat, http):
    async def is_indexed():
        return (await http.get("/api/v1/knowledge/handbook")).json()["status"] == "ready"

    await async_wait_until(is_indexed)
    chat, search = open_chat("a chat/with a slash " + uuid.uuid4().hex), Call("search_knowledge", query="teapot")
    prompt = script(Calls(search, Call("find_order", order_id=7), reasoning="Hm."), search, Say("Yes."))
    shown = await chat.send(prompt, files=[{"type": "file", "mediaType": "image/png", "url": PIXEL}])
    assert (shown.text, shown.parts("reasoning")[0]["text"], shown.client_calls) == ("Yes.", "Hm.", [])
    assert [part["state"] for part in shown.parts("dynamic-tool")] == ["output-available"] * 3
    [source] = shown.parts("source-document")
    assert (source["title"], "30 days" in source["providerMetadata"]["agentpool"]["text"]) == (
        "returns.md, Teapots",
        True,
    )
    assert (shown.reply["metadata"]["usage"]["totalTokens"] > 0, shown.sends_by_itself) == (True, False)
    loaded = await open_chat(chat.id).load()
    assert [m["id"] for m in loaded.messages] == [m["id"] for m in shown.messages]
    for (role, parts), streamed in zip(outline(loaded), outline(shown), strict=True):
        assert (role, sorted(parts, key=str)) == (streamed[0], sorted(streamed[1], key=str))


async def test_a_reloaded_page_resumes_its_reply_whole(open_chat, upstream):
    chat, hold = open_chat(), Hold("So far", " so good.")
    assert (await chat.load()).messages == (await chat.call("resumeStream")).messages == []
    turn = asyncio.create_task(chat.send(script(Call("find_order", order_id=1), hold)))
    await async_wait_until(lambda: upstream.is_holding(hold))
    await chat.call("stop")
    await turn
    reloaded = open_chat(chat.id)
    assert [message["role"] for message in (await reloaded.load()).messages] == ["user"]
    resumed = asyncio.create_task(reloaded.call("resumeStream"))

    async def has_caught_up():
        return "So far" in str((await reloaded.call("clearError")).messages[1:])

    await async_wait_until(has_caught_up)
    upstream.release(hold)
    shown = await resumed
    assert (len(shown.messages), shown.text, len(shown.parts("dynamic-tool"))) == (2, "So far so good.", 1)
    assert outline(await reloaded.call("resumeStream")) == outline(shown)


async def test_edits_and_regenerates_replace_turns_also_after_a_reload(open_chat, upstream, http):
    chat, (one, two, three, four) = open_chat(), (uuid.uuid4().hex for _ in range(4))
    await chat.send(one)
    await chat.call("regenerate")
    second = (await chat.send(two)).messages[2]
    await chat.call("regenerate")
    assert seen_with(upstream, two) == [one, f"desk says: {one}", two]
    await chat.send(three, messageId=second["id"])
    assert seen_with(upstream, three) == [one, f"desk says: {one}", three]
    reloaded = open_chat(chat.id)
    first, *later = (await reloaded.load()).messages
    assert len(later) == 3
    await reloaded.send(four, messageId=first["id"])
    assert (seen_with(upstream, four), len((await reloaded.load()).messages)) == ([four], 2)


async def test_two_approvals_continue_one_message_and_changed_arguments_do_not_count(open_chat, daemon):
    chat, allowed, denied, other = open_chat(), new_order(), new_order(), new_order()
    calls = Calls(Call("refund", order_id=allowed), Call("refund", order_id=denied), Call("find_order", order_id=3))
    shown = await chat.send(script(calls, Say("{results}")))
    first, second = sorted(shown.approvals, key=lambda part: part["input"]["order_id"] != allowed)
    first["input"] = {"order_id": other}
    await chat.call("setMessages", shown.messages)
    await chat.answer(second["approval"]["id"], False, reason="Too late.")
    shown = await chat.answer(first["approval"]["id"])
    assert (len(shown.messages), "Too late." in shown.text) == (2, True)
    states = [part["state"] for part in shown.parts("dynamic-tool")]
    assert states == ["output-available", "output-denied", "output-available"]
    assert [times_run(daemon, order) for order in (allowed, denied, other)] == [1, 0, 0]


@pytest.mark.parametrize("reloads", [False, True])
async def test_a_subagents_approval_beside_the_agents_own_is_sent_by_itself(open_chat, daemon, reloads):
    chat, own, delegated = open_chat(), new_order(), new_order()
    task = script(Call("refund", order_id=delegated), Say("{result}"))
    shown = await chat.send(
        script(Calls(Call("ask_clerk", prompt=task), Call("refund", order_id=own)), Say("{results}"))
    )
    if reloads:
        shown = await (chat := open_chat(chat.id)).load()
    for part in shown.approvals:
        shown = await chat.answer(part["approval"]["id"])
    assert shown.text == f"refunded order {delegated} | refunded order {own}"
    assert [part["state"] for part in shown.parts("dynamic-tool")] == ["output-available"] * 3


async def test_a_late_answer_gets_the_outcome_and_one_from_another_chat_is_refused(open_chat, daemon, http):
    chat, other, order = open_chat(), open_chat(), new_order()
    shown = await chat.send(script(Call("refund", order_id=order), Say("{result}")))
    approval_id = shown.approvals[0]["approval"]["id"]
    await other.send("Hello")
    await other.call("setMessages", shown.messages)
    assert "no approval" in (await other.answer(approval_id)).error
    (await http.post(f"/api/v1/approvals/{approval_id}/approve")).raise_for_status()
    shown = await chat.answer(approval_id)
    assert ("already approved" in shown.text, shown.text.endswith(f"refunded order {order}")) == (True, True)
    assert ([part["state"] for part in shown.parts("dynamic-tool")], times_run(daemon, order)) == (
        ["output-available"],
        1,
    )


async def test_a_late_rejection_is_shown_beside_the_call_that_ran(open_chat, http):
    chat, order = open_chat(), new_order()
    [asked] = (await chat.send(script(Call("refund", order_id=order), Say("{result}")))).approvals
    (await http.post(f"/api/v1/approvals/{asked['approval']['id']}/approve")).raise_for_status()
    shown = await chat.answer(asked["approval"]["id"], False)
    denied, ran = shown.parts("dynamic-tool")
    assert ("already approved" in shown.text, denied["state"]) == (True, "output-denied")
    assert (ran["input"], ran["output"]) == ({"order_id": order}, f"refunded order {order}")
    assert (await chat.send("Thanks")).text == "desk says: Thanks"


@pytest.mark.parametrize("reloads", [False, True])
async def test_the_next_message_answers_a_question(open_chat, http, reloads):
    chat = open_chat()
    shown = await chat.send(script(Call("question", question="Which colour?"), Say("{result}")))
    if reloads:
        shown = await (chat := open_chat(chat.id)).load()
    assert "Which colour?" in shown.text
    shown = await chat.send("green")
    assert (len(shown.messages), "green" in shown.text, shown.parts("dynamic-tool")) == (4, True, [])
    assert (await chat.send("Thanks")).text == "desk says: Thanks"
    assert [run["status"] for run in await runs_of(http, chat)] == ["completed"] * 2


async def test_a_client_may_send_only_its_last_message(open_chat, http):
    chat = open_chat()
    for text in script(Call("question", question="Which colour?"), Say("{result}")), "green", "Thanks":
        message = {"id": text, "role": "user", "parts": [{"type": "text", "text": text}]}
        (await http.post("/vercel/desk", json={"id": chat.id, "message": message})).raise_for_status()
    assert [run["status"] for run in await runs_of(http, chat)] == ["completed"] * 2


@pytest.mark.parametrize("reloads", [False, True])
async def test_the_page_runs_its_own_tools(open_chat, upstream, reloads):
    body = {"system": "Be brief.", "tools": {"locate": {"parameters": {"type": "object"}}}}
    chat = open_chat(body=body)
    shown = await chat.send(prompt := script(Call("find_order", order_id=1), Call("locate"), Say("In {result}")))
    [call] = shown.client_calls
    if reloads:
        await (chat := open_chat(chat.id, body=body)).load()
    assert (await chat.call("addToolOutput", {"toolCallId": call["toolCallId"], "output": "Oslo"})).sends_by_itself
    shown = await chat.call("sendMessage")
    assert (len(shown.messages), shown.text, shown.sends_by_itself) == (2, "In Oslo", False)
    assert "Be brief." in text_of(upstream.requests_for(prompt)[-1].messages[0])


async def test_a_failure_is_an_error_and_is_still_shown_after_a_reload(open_chat):
    chat = open_chat()
    shown = await chat.send(script(ErrorChunk("half an")))
    loaded = await open_chat(chat.id).load()
    assert shown.error == shown.reply["metadata"]["error"]["message"] == loaded.reply["metadata"]["error"]["message"]


async def test_a_file_that_cannot_be_read_is_refused_once(open_chat):
    chat = open_chat()
    shown = await chat.send("Look", files=[{"type": "file", "mediaType": "text/plain", "url": "blob:1"}])
    assert shown.error.startswith("A file in the message cannot be used.")
    assert "Never mind" in (await chat.send("Never mind")).text


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"messages": [{"role": "user", "content": "Hi"}]},
        {"id": "c", "messages": [{"role": "assistant", "parts": []}]},
    ],
)
async def test_a_malformed_request_is_refused_in_plain_text(http, body):
    response = await http.post("/vercel/desk", json=body)
    assert (response.status_code, response.headers["content-type"]) == (400, "text/plain; charset=utf-8")


@pytest.mark.soak
def test_the_manuals_page_works(daemon, node, upstream):
    [page], hold = examples("vercel", "jsx"), Hold("So far")
    refund = script(Call("refund", order_id=7), Say("{result}"))
    text = node("react.mjs", refund, script(hold), input=page.replace("http://127.0.0.1:8000", daemon.url)).stdout
    assert (text.count("refunded order 7"), text.count("desk says: Bye"), times_run(daemon, 7)) == (1, 1, 1)
    assert upstream.hung_up(hold)
