"""What a run streams, and what of a request reaches the model."""

import asyncio
import re
import subprocess
from pathlib import Path

import pytest

from tests.protocols.agui.client import unique, user
from tests.support.daemon import DEADLINE, async_wait_until, child_env
from tests.support.programs import NODE, NODE_FOLDER
from tests.support.upstream import Call, Calls, Die, Hold, HttpError, Output, Raw, Say, chunk, script, text_of

CLOCK = {"name": "clock", "description": "The time.", "parameters": {"type": "object", "properties": {}}}


def image(**source):
    return {"type": "image", "source": source}


def by_id(messages):
    return {message["id"]: message for message in messages}


async def test_text_reasoning_and_a_call_in_any_order_reload_as_they_were_streamed(connect, reload):
    call = {
        "index": 0,
        "id": "c",
        "type": "function",
        "function": {"name": "find_order", "arguments": '{"order_id":7}'},
    }
    mixed = Raw(
        *(chunk(content=""), chunk(content="One "), chunk(reasoning_content="hm"), chunk(content="two")),
        *(chunk(reasoning_content=" so"), chunk(tool_calls=[call]), chunk("tool_calls", content="")),
    )
    seen = await (agent := connect()).run(prompt := script(mixed, Say("{result}")), runId="mine")
    said = [(message["role"], message["content"]) for message in seen.messages]
    result = "order 7 has shipped"
    assert said == [
        ("user", prompt),
        ("assistant", "One two"),
        ("tool", result),
        ("reasoning", "hm so"),
        ("assistant", result),
    ]
    assert (seen.events[0]["runId"], seen.last["runId"], seen.last["threadId"]) == ("mine", "mine", agent.thread)
    assert by_id((await reload(agent))["messages"]) == by_id(seen.messages)


async def test_a_structured_answer_is_the_runs_result(connect):
    assert (await connect("critic").run(script(Output({"ok": True})))).last["result"] == {"ok": True}


async def test_a_failed_tool_and_an_answer_that_was_cut_short_are_marked(connect):
    seen = await connect().run(script(Call("broken"), Say("It", finish_reason="length")))
    assert seen.of("TOOL_CALL_RESULT")[0]["metadata"] == {"outcome": "failed"}
    assert seen.last["metadata"] == {"stopReason": "max_tokens"}


async def test_a_failure_after_some_text_ends_with_the_error_and_reloads_as_failed(connect, reload):
    seen = await (agent := connect()).run(script(Die()))
    assert (seen.outcome, "model" in seen.last["message"]) == ("error", True)
    error = {"code": seen.last["code"], "message": seen.last["message"]}
    assert (await reload(agent))["messages"][-1]["metadata"] == {"status": "failed", "error": error}


async def test_a_turn_that_failed_without_text_is_restored_with_its_error(connect, reload):
    failed = (await (agent := connect()).run(script(HttpError(400)))).last
    error = {"code": "model_refused", "message": failed["message"]}
    restored = await connect(thread=agent.thread).run()
    assert (restored.last, [m["metadata"] for m in restored.messages]) == (failed, [{"error": error}])
    assert (await reload(agent))["error"] == error
    await agent.run("again")
    thread = await reload(agent)
    assert (thread["error"], [m.get("metadata") for m in thread["messages"]]) == (None, [{"error": error}, None, None])


async def test_nested_parallel_members_interleave_under_their_own_ids(connect, reload, upstream):
    hold, other = Hold("a1 ", "a2"), Hold("b1 ", "b2")
    task = script(alpha=[hold], beta=[other])
    running = asyncio.create_task((agent := connect()).run(script(Call("ask_panel", prompt=task), Say("done"))))
    await async_wait_until(lambda: upstream.is_holding(hold) and upstream.is_holding(other))
    upstream.release(hold)
    upstream.release(other)
    seen = await running
    started = {event["name"]: event for event in seen.of("SUBAGENT_STARTED")}
    panel, alpha, beta = (started[name]["subagentRunId"] for name in ("panel", "alpha", "beta"))
    assert started["panel"]["parentToolCallId"] == seen.of("TOOL_CALL_START")[0]["toolCallId"]
    assert started["alpha"]["parentSubagentRunId"] == started["beta"]["parentSubagentRunId"] == panel
    said = {message.get("subagentRunId"): message.get("content") for message in seen.messages}
    assert (said[alpha], said[beta], seen.answer) == ("a1 a2", "b1 b2", "done")
    assert {(e["stepName"], e["subagentRunId"]) for e in seen.of("STEP_STARTED")} == {("alpha", panel), ("beta", panel)}
    assert seen.last["usage"] == [{"inputTokens": 40, "outputTokens": 20, "totalTokens": 60}]
    assert by_id((await reload(agent))["messages"]) == by_id(seen.messages)


async def test_the_items_of_a_map_are_open_at_once_and_closed_when_someone_cancels(connect, upstream, http):
    holds = Hold(), Hold()
    running = asyncio.create_task((agent := connect("each")).run(",".join(map(script, holds))))
    await async_wait_until(lambda: all(map(upstream.is_holding, holds)))
    (run,) = (await http.get("/api/v1/runs", params={"session_id": agent.thread})).json()["items"]
    await http.post(f"/api/v1/runs/{run['run_id']}/cancel")
    seen = await running
    assert (seen.outcome, seen.last["threadId"]) == ("cancelled", agent.thread)
    assert [event["stepName"] for event in seen.of("STEP_STARTED")] == ["split", "ask", "ask (2)"]
    assert [event["code"] for event in seen.of("SUBAGENT_ERROR")] == ["cancelled", "cancelled"]


async def test_a_members_failure_is_its_subagents_error(connect):
    seen = await connect("panel").run(script(alpha=[HttpError(400)], beta=[Hold()]))
    assert (seen.outcome, [e["code"] for e in seen.of("SUBAGENT_ERROR")]) == ("error", ["model_refused", "cancelled"])


async def test_members_messages_and_reasoning_are_not_taken_as_history(connect, upstream):
    first = await connect("panel").run(prompt := script(Say("mine", reasoning="private")))
    seen = await connect().run(again := unique(), messages=first.messages)
    assert seen.answer == f"desk says: {again}"
    assert [text_of(m) for m in upstream.requests_for(again)[0].messages[1:]] == [prompt, first.answer, again]


@pytest.mark.parametrize(("fields", "told"), [({"content": "noon"}, "noon"), ({"content": "", "error": "no"}, "no")])
async def test_a_frontend_tool_is_handed_over_and_its_result_continues(connect, fields, told):
    prompt = script(Calls(Call("find_order", order_id=7), Call("clock"), text="Wait."), Say("{results}"))
    seen = await (agent := connect()).run(prompt, tools=[CLOCK])
    _, call = seen.messages[1]["toolCalls"]
    assert (call["function"]["name"], seen.last["outcome"]["pendingToolCallIds"]) == ("clock", [call["id"]])
    seen = await agent.run({"id": unique(), "role": "tool", "toolCallId": call["id"], **fields}, tools=[CLOCK])
    found, time = seen.answer.split(" | ")
    assert (found, told in time) == ("order 7 has shipped", True)


async def test_instructions_come_once_on_every_turn_and_context_is_the_users_data(connect, upstream, reload):
    agent = connect()
    await agent.run(*({"id": role, "role": role, "content": f"Mind the {role}."} for role in ("system", "developer")))
    for _ in range(2):
        seen = await agent.run(prompt := unique(), context=[{"description": "Page", "value": "checkout"}])
        assert seen.outcome == "success"
        system, *others = upstream.requests_for(prompt)[0].messages
        assert text_of(system) == "You run the desk.\n\nMind the system.\n\nMind the developer."
        assert [m["role"] for m in others if "Page:\ncheckout" in text_of(m)] == ["user"]
    assert "checkout" not in str(await reload(agent))


async def test_images_reach_the_model_and_are_reloaded(connect, upstream, reload):
    content = [
        {"type": "text", "text": (prompt := unique())},
        {**image(type="data", value="aGk=", mimeType="image/png"), "metadata": {"filename": "hi.png"}},
        image(type="url", value=(url := f"{upstream.url}/cat.jpg"), mimeType="image/jpeg"),
    ]
    assert (await (agent := connect()).run(message := user(content))).outcome == "success"
    parts = upstream.requests_for(prompt)[0].messages[-1]["content"]
    assert [part["image_url"]["url"] for part in parts[1:]] == ["data:image/png;base64,aGk=", url]
    assert (await reload(agent))["messages"][0] == message


@pytest.mark.parametrize("source", [{"type": "file", "value": "upload-1"}, {"type": "url", "value": "cat.png"}])
async def test_a_thread_goes_on_after_a_file_was_refused(connect, upstream, source):
    refused = user([{"type": "text", "text": "Look"}, image(**source)])
    assert "cannot be used" in (await (agent := connect()).run(refused)).error
    assert (await agent.run(prompt := unique())).outcome == "success"
    assert "could not be read" in str(upstream.requests_for(prompt)[0].messages)


async def test_a_thread_goes_on_after_a_tools_file_was_refused(http, upstream):
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"id": "t", "role": "tool", "toolCallId": "c1", "content": [image(type="url", value="cat.png")]}
    history = [user("Look"), {"id": "a", "role": "assistant", "toolCalls": [call]}, result]
    body = {"threadId": unique(), "runId": "r"}
    assert (await http.post("/agui/desk", json={**body, "messages": history})).status_code == 400
    await http.post("/agui/desk", json={**body, "messages": [*history, user(prompt := unique())]})
    assert "could not be read" in str(upstream.requests_for(prompt)[0].messages)


async def test_state_goes_in_comes_back_as_patches_and_outlives_a_fresh_client(connect, reload):
    prompt = script(Call("add_item", item="tea"), Call("add_item", item=None), Say("ok"))
    seen = await (agent := connect()).run(prompt, state={"user": "a", "cart": []})
    assert [event["snapshot"] for event in seen.of("STATE_SNAPSHOT")] == [{"user": "a", "cart": []}]
    assert [event["delta"] for event in seen.of("STATE_DELTA")] == [
        [{"op": "add", "path": "/cart/0", "value": "tea"}],
        [{"op": "add", "path": "/cart/1", "value": None}],
    ]
    seen = await connect("panel", agent.thread).run(script(alpha=[Call("add_item", item="jam")]))
    assert seen.state == (await reload(agent))["state"] == {"user": "a", "cart": ["tea", None, "jam"]}


async def test_a_run_with_nothing_new_gives_the_thread_and_asks_no_model(connect, upstream):
    first = await (agent := connect()).run(prompt := script(Call("add_item", item="tea"), Say("ok", reasoning="hm")))
    seen = await connect(thread=agent.thread).run(rule := {"id": "s", "role": "system", "content": "Be brief."})
    assert (seen.outcome, seen.messages, seen.state) == ("success", [rule, *first.messages], {"cart": ["tea"]})
    assert len(upstream.requests_for(prompt)) == 2


async def test_a_message_that_is_edited_after_a_failure_is_answered_as_edited(connect):
    assert (await (agent := connect()).run(message := user(script(HttpError(400))))).outcome == "error"
    assert (await agent.run(messages=[{**message, "content": "better"}])).answer == "desk says: better"


@pytest.mark.parametrize(
    ("message", "parameters", "words"),
    [
        (user([image(type="data", value="?", mimeType="image/png")]), {}, "not valid base64"),
        (user([image(type="url", value="cat.png")]), {}, "must start with"),
        (user([image(type="file", value="upload-1")]), {}, "stores no uploads"),
        (user("  "), {}, "nothing to answer"),
        (user("hi"), {"tools": [CLOCK, CLOCK]}, "a name of its own"),
        (user("hi"), {"tools": [{**CLOCK, "parameters": "text"}]}, "JSON Schema"),
        (user("hi"), {"tools": [{**CLOCK, "parameters": {"$ref": "#/$defs/none"}}]}, "points at nothing"),
    ],
)
async def test_bad_input_is_explained_to_the_client(connect, message, parameters, words):
    seen = await connect().run(message, **parameters)
    assert seen.error.startswith("HTTP 400")
    assert words in seen.error


async def test_a_wrong_body_or_address_gets_a_run_error(http):
    for response, status, words in (
        (await http.post("/agui/desk", json={"runId": "r", "messages": []}), 400, "threadId"),
        (await http.post("/agui/desk", json={"threadId": "", "runId": "r", "messages": [user("hi")]}), 400, "session"),
        (await http.get("/agui/desk/threads/unknown"), 404, "unknown"),
        (await http.get("/agui/desk"), 405, "GET"),
    ):
        assert (response.status_code, response.json()["type"]) == (status, "RUN_ERROR")
        assert words in response.json()["message"]


async def test_unknown_fields_and_activity_are_ignored(http):
    activity = {"id": "a", "role": "activity", "activityType": "plan", "content": {}}
    body = {"threadId": unique(), "runId": "r", "messages": [{**user("hi"), "mood": 1}, activity], "future": True}
    response = await http.post("/agui/desk", json=body)
    assert '"result":"desk says: hi"' in response.text.removesuffix("\n\n").split("\n\n")[-1]


@pytest.mark.slow
def test_the_manuals_snippet_works(daemon):
    page = (Path(__file__).parents[3] / "docs/clients/agui.md").read_text(encoding="utf-8")
    code = re.findall(r"```js\n(.*?)```", page, re.DOTALL)[0].replace("http://127.0.0.1:8000", daemon.url)
    code = code.replace("Refund order 7", script(Call("refund", order_id=7), Say("{result}")))
    command = [NODE, "--input-type=module", "--eval", code]
    done = subprocess.run(command, cwd=NODE_FOLDER, env=child_env(), capture_output=True, text=True, timeout=DEADLINE)
    assert (done.stdout, done.stderr) == ("refunded order 7\n", "")
