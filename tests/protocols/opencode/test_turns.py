import asyncio
import base64
import json

import httpx2
import pytest

from tests.protocols.opencode.client import text_of, tools_in, without_clocks
from tests.support import upstream as provider
from tests.support.daemon import DEADLINE, async_wait_until
from tests.support.upstream import Call, Calls, Cut, Hold, HttpError, Output, Say, script

TURNS = {
    "text": ("desk", [Say("It has shipped.", reasoning="Let me think.")]),
    "tools": ("desk", [Calls(Call("find_order", order_id=7), Call("broken"), text="Looking."), Say("Done.")]),
    "subagent": ("desk", [Call("ask_clerk", prompt="Count."), Say("{result}")]),
    "team": ("office", [Say("A draft.")]),
    "refused": ("desk", [HttpError(400)]),
    "cut": ("desk", [Cut()]),
    "failed member": ("office", [HttpError(400)]),
}


@pytest.mark.parametrize(("agent", "steps"), TURNS.values(), ids=TURNS)
async def test_a_turn_is_the_same_live_and_reloaded(client, session, agent, steps):
    answer = await client.prompt(session, script(desk=steps), agent=agent)
    await client.hear("session.idle", session)
    history = await client.history(session)
    assert (history[0]["info"]["role"], history[-1]) == ("user", answer)
    assert all("completed" in message["info"]["time"] for message in history[1:])
    for told in [session, *(child["id"] for child in await client.get(f"/session/{session}/children"))]:
        live, reloaded = client.shown(told), await client.history(told)
        assert _outline(live) == _outline(reloaded)
        if told == session and "error" not in answer["info"]:
            assert without_clocks(live) == without_clocks(reloaded)


def _outline(messages):
    return [
        (m["info"]["id"], m["info"]["time"]["created"], "error" in m["info"], [part["id"] for part in m["parts"]])
        for m in messages
    ]


async def test_a_failure_is_an_error_on_the_stream_and_in_the_history(client, session):
    error = (await client.prompt(session, script(HttpError(400))))["info"]["error"]
    assert (error["name"], (await client.hear("session.error", session))["error"]) == ("APIError", error)
    await client.prompt(session, "again")
    assert [message["info"].get("error") for message in await client.history(session)] == [None, error, None, None]


async def test_members_and_subagents_are_tasks_that_lead_to_their_sessions(client, session):
    await client.prompt(session, script(desk=[Call("ask_clerk", prompt="Count."), Say("A draft.")]), agent="office")
    desk, clerk = (tool["state"] for tool in tools_in(await client.history(session)))
    assert (desk["input"]["subagent_type"], desk["output"], clerk["output"]) == (
        "desk",
        "A draft.",
        "clerk says: A draft.",
    )
    [task] = tools_in(await client.history(desk["metadata"]["sessionId"]))
    said = await client.history(task["state"]["metadata"]["sessionId"])
    assert (task["tool"], list(map(text_of, said))) == ("task", ["Count.", "clerk says: Count."])


async def test_a_client_that_opens_a_session_in_mid_answer_sees_the_text_so_far(client, session, upstream):
    await client.start(session, script(hold := Hold()))
    await async_wait_until(lambda: "so far" in map(text_of, client.shown(session)))
    assert text_of((await client.history(session))[-1]) == "so far"
    assert (await client.get("/session/status"))[session] == {"type": "busy"}
    upstream.release(hold)
    await client.hear("session.idle", session)
    assert text_of(client.shown(session)[-1]) == "so far and the rest"
    assert session not in await client.get("/session/status")


async def test_a_second_prompt_is_shown_at_once_and_answered_in_its_turn(client, session, upstream):
    await client.start(session, script(hold := Hold()))
    await client.hear("message.part.delta", session)
    second = asyncio.create_task(client.prompt(session, "and then?"))
    await async_wait_until(lambda: "and then?" in map(text_of, client.shown(session)))
    upstream.release(hold)
    assert text_of(await second) == "desk says: and then?"
    await client.hear("session.idle", session, 1)
    assert without_clocks(client.shown(session)) == without_clocks(await client.history(session))


async def test_abort_stops_the_turn_and_those_behind_it_and_keeps_what_was_said(client, session):
    await client.start(session, script(Hold()))
    await async_wait_until(lambda: "so far" in map(text_of, client.shown(session)))
    await client.start(session, "and then?")
    await client.post(f"/session/{session}/abort")
    assert session not in await client.get("/session/status")
    _, answer = await client.history(session)
    assert (text_of(answer), answer["info"]["error"]["name"]) == ("so far", "MessageAbortedError")
    await client.hear("message.removed", session)
    assert _outline(client.shown(session)) == _outline(await client.history(session))


async def test_a_run_from_another_protocol_is_streamed_to_its_owner_alone(client, stranger, daemon):
    run = (await client.http.post(f"{daemon.url}/api/v1/agents/desk/invoke", json={"input": "hi"})).json()
    await client.hear("session.idle", run["session_id"])
    assert list(map(text_of, client.shown(run["session_id"]))) == ["hi", "desk says: hi"]
    await client.call("PATCH", f"/session/{run['session_id']}", {"title": "Private"})
    await stranger.prompt(own := await stranger.new_session(), "hello")
    await stranger.hear("session.idle", own)
    assert run["session_id"] not in str(stranger.events)
    await stranger.get(f"/session/{run['session_id']}/message", status=404)


async def test_a_prompt_chooses_its_agent_and_model_and_the_session_keeps_the_agent(client, session):
    house, own = ({"providerID": "agentpool", "modelID": name} for name in ("house", "own"))
    assert text_of(await client.prompt(session, "a", agent="clerk", model=house)) == "desk says: a"
    assert text_of(await client.prompt(session, "b", model=own)) == "clerk says: b"
    prompts = [message["info"] for message in await client.history(session)][::2]
    assert [(info["agent"], info["model"]) for info in prompts] == [("clerk", house), ("clerk", own)]
    chosen = await client.new_session(model={"providerID": "agentpool", "id": "aide"})
    assert text_of(await client.prompt(chosen, "c")) == "clerk says: c"


async def test_a_prompt_may_bring_its_id_instructions_and_a_schema(client, session, upstream):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    options = {"messageID": "msg_mine", "system": "Be terse.", "format": {"type": "json_schema", "schema": schema}}
    info = (await client.prompt(session, prompt := script(Output({"ok": True})), **options))["info"]
    assert (info["parentID"], info["structured"]) == ("msg_mine", {"ok": True})
    assert "Be terse." in str(upstream.requests_for(prompt)[-1].messages)
    await client.prompt(session, "again", messageID="msg_mine", status=409)


async def test_a_message_without_a_reply_reaches_the_next_turn(client, session, upstream):
    await client.start(session, "Background.", noReply=True)
    assert (await client.hear("message.part.updated", session))["part"]["text"] == "Background."
    await client.prompt(session, prompt := script(Say("Noted.")))
    assert "Background." in str(upstream.requests_for(prompt)[-1].messages)


async def test_a_command_becomes_its_prompt_and_compacting_shortens_the_session(client, session, upstream):
    body = {"command": "review", "arguments": "the plan", "model": "agentpool/own"}
    assert text_of(await client.post(f"/session/{session}/command", body)) == "desk says: Review the plan closely."
    assert await client.post(f"/session/{session}/summarize", {"providerID": "agentpool", "modelID": "own"})
    await client.prompt(session, prompt := script(Say("Go on.")))
    assert "A summary of the conversation" in provider.text_of(upstream.requests_for(prompt)[-1].messages[0])


async def test_only_an_admin_runs_a_shell_command(client, stranger, session, tmp_path):
    body = {"agent": "desk", "command": "pwd; exit 3"}
    [tool] = tools_in([await client.post(f"/session/{session}/shell", body)])
    assert (tool["tool"], tool["state"]["metadata"]["exit"]) == ("bash", 3)
    assert tool["state"]["metadata"]["output"].startswith(str(tmp_path))
    await stranger.post(f"/session/{await stranger.new_session()}/shell", body, status=403)


def file_part(url, mime="text/plain"):
    return {"type": "file", "mime": mime, "url": url}


async def test_attached_files_reach_the_model(client, session, tmp_path, upstream):
    (tmp_path / "my notes.txt").write_text("first line\nsecond line\n")
    image = f"data:image/png;base64,{base64.b64encode(b'picture').decode()}"
    lines, folder = f"{(tmp_path / 'my notes.txt').as_uri()}?start=2&end=2", tmp_path.as_uri()
    parts = file_part(lines), file_part(folder, "application/x-directory"), file_part(image, "image/png")
    await client.prompt(session, prompt := script(Say("Seen.")), *parts)
    sent = str(upstream.requests_for(prompt)[-1].messages)
    assert [text in sent for text in ("first line", "second line", "my notes.txt#2-2", image)] == [
        False,
        True,
        True,
        True,
    ]
    assert [part["type"] for part in (await client.history(session))[0]["parts"]] == ["text", "file", "file", "file"]


async def test_text_is_attached_inline_even_if_it_is_empty(client, session, upstream):
    parts = file_part("data:text/plain,two%20words"), file_part("data:text/plain;base64,")
    await client.prompt(session, prompt := script(Say("Seen.")), *parts)
    sent = str(upstream.requests_for(prompt)[-1].messages)
    assert ("two words" in sent, "(empty)" in sent) == (True, True)


async def test_text_in_a_windows_code_page_is_attached(client, upstream, tmp_path):
    (table := tmp_path / "a.csv").write_bytes("name;city\nRenée;Besançon\n".encode("cp1252"))
    parts = file_part(table.as_uri()), file_part("data:text/csv,name;city%0AAndr%E9;Orl%E9ans")
    await client.prompt(await client.new_session(tmp_path), prompt := script(Say("Seen.")), *parts)
    sent = str(upstream.requests_for(prompt)[-1].messages)
    assert ("Renée;Besançon" in sent, "André;Orléans" in sent) == (True, True)


def test_a_file_in_a_windows_code_page_that_holds_a_secret_is_not_attached(start_daemon):
    key = "k3y-0f-a-us3r-9d8f7a6b5c4d3e2f"
    server = {"roots": ["."], "auth": {"api_keys": [{"key": key, "user": "ann"}]}}
    daemon = start_daemon(json.dumps({"server": server, "agents": {"desk": {"model": "scripted"}}}))
    (table := daemon.folder / "keys.csv").write_bytes(f"name;key\nRenée;{key}\n".encode("cp1252"))
    headers = {"authorization": f"Bearer {key}"}
    with httpx2.Client(base_url=f"{daemon.url}/opencode", headers=headers, timeout=DEADLINE, trust_env=False) as http:
        session = http.post("session", json={}).json()["id"]
        refusal = http.post(f"session/{session}/message", json={"parts": [file_part(table.as_uri())]})
    assert (refusal.status_code, "secrets" in refusal.text) == (403, True)


async def test_a_file_outside_the_folder_or_unreadable_is_refused(client, tmp_path):
    (inside := tmp_path / "inside").mkdir()
    (tmp_path / "outside.txt").write_text("not for the model")
    (inside / "link.txt").symlink_to(tmp_path / "outside.txt")
    (inside / "blob").write_bytes(b"\0\xff")
    session = await client.new_session(inside)
    for name, status in {"../outside.txt": 403, "link.txt": 403, "blob": 400, "missing.txt": 400}.items():
        await client.prompt(session, "Read it.", file_part(f"{inside.as_uri()}/{name}"), status=status)
    await client.prompt(session, "Read it.", file_part("data:text/plain;base64,???"), status=400)
    assert await client.history(session) == []


@pytest.mark.parametrize(
    ("route", "body", "said"),
    [
        ("message", {"parts": []}, "nothing to answer"),
        ("message", {"parts": [{"type": "agent", "name": "clerk"}]}, "parts.0"),
        ("message", {"parts": [], "tools": {"bash": False}}, "manifest"),
        ("message", {"parts": [], "model": {"providerID": "openai", "modelID": "gpt"}}, "agentpool/own"),
        ("message", {"parts": [], "format": {"type": "json_schema"}}, "the field schema"),
        ("message", {"parts": [], "format": {"type": "json_schema", "schema": {"$ref": "#/no"}}}, "points at nothing"),
        ("command", {"command": "nothing", "arguments": ""}, "review"),
        ("summarize", {"providerID": "agentpool", "modelID": "own"}, "nothing to compact"),
        ("share", None, "does not offer POST"),
    ],
)
async def test_an_unsupported_request_is_refused_with_the_reason(client, session, route, body, said):
    refusal = await client.post(f"/session/{session}/{route}", body, status=404 if body is None else 400)
    assert said in refusal["data"]["message"]
