import uuid
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from agentpool import AgentPool
from tests.support.daemon import wait_until
from tests.support.upstream import Call, Hold, Say, script


def texts(api, session):
    return [message["parts"][0]["text"] for message in api.everything(f"/sessions/{session}/messages")]


def test_a_session_is_created_changed_and_deleted(api):
    created = api.post("/sessions", 201, alias="kept", title="Old", metadata={"native": 1})
    assert api.get("/sessions/kept") == api.get(f"/sessions/{created['id']}") == created
    api.post("/sessions", 409, alias="kept")
    changed = api.send("PATCH", "/sessions/kept", 200, json={"title": "New", "agent": "judge"}).json()
    assert (changed["title"], changed["agent"], changed["metadata"]) == ("New", "judge", {"native": 1})
    api.send("PATCH", "/sessions/kept", 404, json={"agent": "nobody"})
    api.send("DELETE", "/sessions/kept", 204)
    api.get("/sessions/kept", 404)


def test_sessions_are_listed_by_last_use(api):
    ids = [api.post("/sessions", 201)["id"] for _ in range(3)]
    api.invoke("hello", session_id=ids[0])
    listed = [session["id"] for session in api.everything("/sessions")]
    assert (listed[:3], len(set(listed))) == ([ids[0], ids[2], ids[1]], len(listed))


@pytest.mark.parametrize("alias", ["a/b", "x/messages", "50%2F off?#", "grüße 🌊", "ses_0", "/"])
def test_an_awkward_alias_works_in_a_path(api, alias):
    run, escaped = api.invoke("hello", session_id=alias), quote(alias, safe="")
    assert api.get(f"/sessions/{escaped}")["id"] == run["session_id"]
    assert texts(api, escaped) == ["hello", "desk says: hello"]


def test_a_fork_takes_the_transcript_up_to_any_message(api):
    for turn in ("one", "two"):
        source = api.invoke(turn, session_id="trunk")["session_id"]
    at = api.get("/sessions/trunk/messages")["items"][1]["id"]
    fork = api.post("/sessions/trunk/fork", 201, at=at, alias="branch")
    api.invoke("three", session_id="branch")
    assert texts(api, "branch") == ["one", "desk says: one", "three", "desk says: three"]
    assert texts(api, "trunk") == ["one", "desk says: one", "two", "desk says: two"]
    assert (fork["forked_from"], fork["forked_at"]) == (source, at)
    assert [session["id"] for session in api.get("/sessions/branch/lineage")["ancestors"]] == [source]
    assert [session["id"] for session in api.get("/sessions/trunk/lineage")["forks"]] == [fork["id"]]
    api.post("/sessions/trunk/fork", 404, at="msg_0")


def test_the_summary_counts_what_happened(api):
    run = api.invoke(script(Call("find_order", order_id=7), Say("shipped")))
    summary = api.get(f"/sessions/{run['session_id']}/summary")
    assert (summary["messages"], summary["runs"], summary["usage"]) == (4, 1, run["usage"])
    assert (summary["agents"], summary["tool_calls"], summary["last_reply"]) == (["desk"], {"find_order": 1}, "shipped")


def test_messages_are_cleared_only_between_runs(api):
    run = api.invoke(script(Call("refund", order_id=201)), 202, session_id="cleared")
    api.send("DELETE", "/sessions/cleared/messages", 409)
    api.post(f"/runs/{run['run_id']}/cancel")
    api.send("DELETE", "/sessions/cleared/messages", 204)
    assert texts(api, "cleared") == []
    api.send("GET", f"/runs/{run['run_id']}", 404)


def test_deleting_a_session_cancels_the_run_that_a_caller_waits_for(api, upstream):
    hold = Hold()
    with ThreadPoolExecutor() as threads:
        invoking = threads.submit(api.invoke, script(hold), session_id="doomed")
        wait_until(lambda: upstream.is_holding(hold))
        api.send("DELETE", "/sessions/doomed", 204)
        assert invoking.result()["status"] == "cancelled"


def test_search_finds_titles_and_text_and_not_the_stored_form(api):
    word = uuid.uuid4().hex
    said = api.invoke(script(Say(f'Tea for "{word}" at 100% in Å')))["session_id"]
    titled = api.post("/sessions", 201, title=f"About {word}")["id"]

    def found(phrase):
        return [session["id"] for session in api.everything("/sessions", q=phrase)]

    assert found(word.upper()) == [titled, said]
    assert found(f'"{word}" at 100% in Å') == [said]
    assert found(f"{word[:5]}%{word[6:]}") == found(f"{word[:5]}_{word[6:]}") == found("input_tokens") == []
    assert "q" in api.get("/sessions", 400, q="\0")["detail"]


@pytest.mark.slow
async def test_search_works_on_postgresql(postgres):
    async with AgentPool({"agents": {"desk": {"model": "scripted"}}}, db=postgres.new_database()) as pool:
        first = await pool["desk"].run("Hello")
        await pool["desk"].run("A pot for 50%", session_id=first.session_id)
        await pool["desk"].run("A pot for 500")
        found = await pool.service.sessions.search(pool.get_context().local_caller, "POT for 50%")
    assert [session.id for session in found.items] == [first.session_id]


def test_messages_can_be_read_from_the_end(api):
    session = api.invoke("one")["session_id"]
    api.invoke("two", session_id=session)
    path = f"/sessions/{session}/messages"
    assert api.everything(path, order="newest") == api.everything(path)[::-1]
