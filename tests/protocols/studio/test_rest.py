"""The REST routes that Studio needed, without a browser."""

import asyncio
import json
import subprocess
import uuid
from contextlib import aclosing

import httpx2
import pytest

from agentpool import AgentPool
from tests.rest_api.client import text_of, until
from tests.support.daemon import DEADLINE, child_env
from tests.support.programs import require
from tests.support.runs import LOCAL, submit
from tests.support.upstream import Call, Say, script

GUARDED = """
server:
  auth:
    api_keys:
      - {key: key-of-ann, user: ann}
      - {key: key-of-bob, user: bob}
      - {key: key-of-ops, user: ops, roles: [admin]}
agents:
  desk:
    model: scripted
    system_prompt: The word is ${SHOP_TOKEN}.
  remote: {type: a2a, url: "http://me:pw1@127.0.0.1:1/a2a?token=t0k", headers: {X-Team: abc}}
"""


def test_me_names_the_caller_and_the_pool(api):
    me = api.get("/me")
    assert (me["user"], me["roles"], me["pool"], me["default_agent"]) == ("local", ["admin"], "shop", "desk")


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


def test_a_sessions_stream_replays_what_is_unfinished_and_follows_later_runs(api):
    session = api.invoke("over and done")["session_id"]
    waiting = api.invoke(script(Call("refund", order_id=51), Say("refunded")), 202, session_id=session)
    with api.stream("GET", f"/sessions/{session}/events") as frames:
        assert until(frames, "run_waiting")[0].data["run_id"] == waiting["run_id"]
        api.post(f"/approvals/{waiting['approvals'][0]['id']}/approve")
        assert text_of(until(frames, "run_completed")) == "refunded"
        api.invoke("next", session_id=session)
        assert text_of(until(frames, "run_completed")) == "desk says: next"
    api.get("/sessions/nobody/events", 404)


def test_the_interrupts_stream_tells_each_change(api):
    with api.stream("GET", "/interrupts/events") as frames:
        before = next(frames).data["items"]
        run = api.invoke(script(Call("refund", order_id=52)), 202)
        assert next(frames).data["items"][-1]["id"] == run["approvals"][0]["id"]
        api.post(f"/runs/{run['run_id']}/cancel")
        assert next(frames).data["items"] == before


def shop(db, **more):
    return AgentPool({"agents": {"desk": {"model": "scripted"}}, "server": {"drain_timeout": 0}, **more}, db=db)


async def next_ids(pages):
    return [asked.run_id for asked in (await asyncio.wait_for(anext(pages), DEADLINE)).items]


@pytest.mark.parametrize("store", ["sqlite", "postgresql"])
async def test_the_interrupts_of_another_process_wake_those_who_follow_them(store, tmp_path, request):
    db = f"sqlite:///{tmp_path}/a.db" if store == "sqlite" else request.getfixturevalue("postgres").new_database()
    async with shop(db) as here, shop(db) as there, aclosing(here.service.runs.bus.waits(LOCAL, 10)) as pages:
        assert await next_ids(pages) == []
        run = await submit(there, "Hello", "desk", breakpoints=("desk",))
        assert await next_ids(pages) == [run.id]
        assert (await asyncio.gather(next_ids(pages), there.debugger.resume(LOCAL, run.id)))[0] == []


async def test_an_interrupt_leaves_the_list_when_it_expires():
    pool = shop("memory", approvals={"expire_after": 2})
    async with pool, aclosing(pool.service.runs.bus.waits(LOCAL, 9)) as pages:
        assert await next_ids(pages) == []
        run = await submit(pool, "Hello", "desk", breakpoints=("desk",))
        assert [await next_ids(pages), await next_ids(pages)] == [[run.id], []]


@pytest.mark.soak
def test_with_auth_snippets_work_secrets_are_hidden_and_searches_stay_ones_own(start_daemon):
    require("curl", "the snippets use it")
    daemon = start_daemon(GUARDED, env={"SHOP_TOKEN": "open-sesame"})

    def get(path, user):
        headers = {"authorization": f"Bearer key-of-{user}"}
        return httpx2.get(f"{daemon.url}/api/v1{path}", headers=headers, timeout=DEADLINE, trust_env=False)

    snippets = {item["protocol"]: item["text"] for item in get("/agents/desk/snippets", "ann").json()["items"]}
    assert list(snippets) == ["rest", "openai", "agui", "a2a", "mcp", "acp", "opencode"]
    assert json.loads(snippets["mcp"])["mcpServers"]["agentpool"]["url"] == f"{daemon.url}/mcp"
    for protocol in ("rest", "openai", "agui", "a2a"):
        env = child_env({"AGENTPOOL_KEY": "key-of-ann"})
        done = subprocess.run(snippets[protocol], shell=True, env=env, capture_output=True, text=True, timeout=DEADLINE)
        assert "scripted" in done.stdout, protocol
    assert [len(get("/sessions?q=hello", user).json()["items"]) for user in ("ann", "bob", "ops")] == [4, 0, 4]

    assert get("/agents/desk/config", "ann").status_code == 403
    assert "The word is [redacted]." in get("/agents/desk/config", "ops").text
    remote = get("/agents/remote/config", "ops").json()["config"]
    assert remote["url"] == "http://me:[redacted]@127.0.0.1:1/a2a?token=[redacted]"
    assert remote["headers"] == {"X-Team": "[redacted]"}
