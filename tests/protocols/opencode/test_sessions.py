from urllib.parse import quote

from tests.protocols.opencode.client import text_of, without_clocks
from tests.support.upstream import Call, Hold, Say, script

AT_START = """/path /project /project/current /project/agentpool/directories /config /config/providers /provider
/provider/auth /agent /command /lsp /mcp /formatter /vcs /session/status /global/health /experimental/capabilities
/experimental/console /experimental/resource /experimental/workspace /experimental/workspace/status /api/location
/api/integration /api/reference /api/skill /api/agent /api/model /api/provider /api/command /skill"""


async def test_the_catalogues_offer_the_nodes_the_models_and_the_commands(client):
    found = {path: await client.get(path) for path in AT_START.split()}
    assert [agent["name"] for agent in found["/agent"]] == ["desk", "clerk", "office"]
    assert list(found["/provider"]["all"][0]["models"]) == ["own", "house", "aide"]
    assert [command["name"] for command in found["/command"]] == ["review", "steer"]
    assert [agent["id"] for agent in found["/api/agent"]["data"]] == ["desk", "clerk", "office"]
    assert [model["id"] for model in found["/api/model"]["data"]] == ["own", "house", "aide"]
    assert [command["name"] for command in found["/api/command"]["data"]] == ["review", "steer"]


async def test_the_directory_comes_from_the_request_and_only_an_admin_may_leave_the_roots(client, stranger, tmp_path):
    (folder := tmp_path / "ü 100%").mkdir()
    (folder / "notes.txt").touch()
    (folder / ".env").touch()
    created = await client.http.post("/session", headers={"x-opencode-directory": quote(str(folder))})
    assert created.json()["directory"] == str(folder)
    found = await client.get("/api/fs/find", query="", **{"location[directory]": str(folder)})
    assert found["data"] == [{"path": "notes.txt", "type": "file"}]
    assert await client.get("/find/file", query="nts", directory=str(folder)) == ["notes.txt"]
    await client.post("/session", directory=str(folder / "missing"), status=400)
    await stranger.post("/session", directory=str(folder), status=403)
    await stranger.get("/find/file", query="", directory=str(folder), status=403)


async def test_a_session_is_renamed_listed_and_deleted_and_clients_are_notified(client, session, tmp_path):
    elsewhere = await client.new_session(title="Tides elsewhere")
    await client.call("PATCH", f"/session/{session}", {"title": "Tides"})
    assert (await client.hear("session.updated", session, 1))["info"]["title"] == "Tides"
    assert [found["id"] for found in await client.get("/session", search="tides")] == [session, elsewhere]
    assert [found["id"] for found in await client.get("/session", search="tides", directory=str(tmp_path))] == [session]
    await client.start(session, script(Hold()))
    await client.hear("message.part.delta", session)
    await client.call("DELETE", f"/session/{session}")
    await client.hear("session.deleted", session)
    await client.get(f"/session/{session}", status=404)
    await client.prompt(elsewhere, "The stream goes on.")
    await client.hear("session.idle", elsewhere)


async def test_history_is_paged_and_a_fork_holds_what_came_before_a_message(client, session):
    for prompt in ("one", "two"):
        await client.prompt(session, prompt)
    history = await client.history(session)
    ids = [message["info"]["id"] for message in history]
    assert await client.get(f"/session/{session}/message", limit=2, before=ids[3]) == history[1:3]
    assert await client.get(f"/session/{session}/message/{ids[1]}") == history[1]
    for body, length in (({"messageID": ids[0]}, 0), ({"messageID": ids[2]}, 2), ({}, 4)):
        fork = await client.post(f"/session/{session}/fork", body)
        assert list(map(text_of, await client.history(fork["id"]))) == list(map(text_of, history[:length]))


async def test_messages_that_another_client_brought_keep_their_order(client, daemon):
    said = [{"role": role, "content": f"{role} {n}"} for n in range(4) for role in ("user", "assistant")][:-1]
    body = {"model": "desk", "messages": said}
    await client.http.post(f"{daemon.url}/v1/chat/completions", json=body, headers={"x-session-id": "brought"})
    history = await client.history("brought")
    history.sort(key=lambda message: (message["info"]["time"]["created"], message["info"]["id"]))
    assert list(map(text_of, history)) == [*(message["content"] for message in said), "desk says: user 3"]


async def test_the_plan_is_streamed_and_can_be_read_later(client, session):
    await client.prompt(
        session, script(Call("todowrite", todos=[{"content": "Pack", "status": "pending"}]), Say("Ok."))
    )
    todos = (await client.hear("todo.updated", session))["todos"]
    assert (
        todos
        == await client.get(f"/session/{session}/todo")
        == [{"content": "Pack", "status": "pending", "priority": "medium"}]
    )


async def write_through_a_subagent(client, session, text):
    """Return the id of the prompt."""
    task = script(Call("write", filePath="a.txt", content=text), Say("Written."))
    return (await client.prompt(session, script(Call("ask_clerk", prompt=task), Say("Done."))))["info"]["parentID"]


async def test_revert_and_unrevert_move_the_files_back_and_forth(client, session, tmp_path):
    file, revert = tmp_path / "a.txt", f"/session/{session}/revert"
    first, second = [await write_through_a_subagent(client, session, text) for text in ("one\n", "two\n")]
    assert (await client.post(revert, {"messageID": first}))["revert"]["messageID"] == first
    assert (file.exists(), await client.get(f"/session/{session}/diff")) == (False, [])
    assert (await client.post(revert, {"messageID": second}))["revert"]["diff"].endswith("-one\n+two\n")
    assert file.read_text() == "one\n"
    assert "revert" not in await client.post(f"/session/{session}/unrevert")
    assert file.read_text() == "two\n"


async def test_a_file_that_the_user_changed_since_is_not_reverted(client, session, tmp_path):
    prompt = await write_through_a_subagent(client, session, "one\n")
    (tmp_path / "a.txt").write_text("my own work\n")
    refusal = await client.post(f"/session/{session}/revert", {"messageID": prompt}, status=409)
    assert "a.txt" in refusal["data"]["message"]
    assert (await client.hear("session.error", session))["error"]["data"] == refusal["data"]
    assert (tmp_path / "a.txt").read_text() == "my own work\n"
    assert "revert" not in await client.get(f"/session/{session}")


async def test_continuing_after_a_revert_leaves_the_undone_turns_in_a_fork(client, session, daemon, upstream):
    await client.prompt(session, "Keep this turn.")
    answer = await client.prompt(session, "A mistake.", agent="office")
    await client.post(f"/session/{session}/revert", {"messageID": answer["info"]["id"]})
    body = {"input": (prompt := script(Say("Better."))), "session_id": session}
    await client.http.post(f"{daemon.url}/api/v1/agents/desk/invoke", json=body)
    assert "A mistake." not in str(upstream.requests_for(prompt)[-1].messages)
    await client.hear("session.idle", session, 2)
    assert without_clocks(client.shown(session)) == without_clocks(await client.history(session))
    assert "revert" not in client.heard("session.updated", session)[-1]["info"]
    [fork] = await client.get("/session", search="Keep this turn. (before undo)")
    assert "A mistake." in map(text_of, await client.history(fork["id"]))
