"""How each client shows a session's history, on a pool in this process."""

import asyncio
import io

import httpx2
import pytest
from acp._transport import memory_transport_pair

from agentpool import AgentPool
from agentpool.messages import Message, ToolResult
from agentpool_server.app import assemble, create_protocol_routes
from agentpool_server.cli import console, history, loading
from agentpool_server.protocols.acp.handler import AcpHandler
from agentpool_server.protocols.opencode.feed import OpenCodeConverter
from tests.protocols.opencode.client import Client, text_of, without_clocks
from tests.support.acp_client import Editor
from tests.support.daemon import DEADLINE, write_manifest
from tests.support.runs import LOCAL, outcome_of, submit
from tests.support.upstream import HttpError, script

MANIFEST = """
agents:
  desk: {model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}"}}
  echo: {model: scripted}
  guarded: {model: scripted, middleware: [{before: guards.no_passwords}]}
teams:
  office: {mode: parallel, members: [echo]}
"""
GUARDS = """
from agentpool import Refused

def no_passwords(message, context):
    if "password" in message.text:
        raise Refused("Not allowed.")
"""
STRAY = Message("tool", (ToolResult("unasked", "clock", "noon"),))
"""A run that is given this fails before its prompt is stored."""


@pytest.fixture
async def pool(tmp_path):
    async with AgentPool(write_manifest(tmp_path, MANIFEST, {"guards.py": GUARDS}), db="memory") as pool:
        yield pool


@pytest.fixture
async def connect(pool):
    app = assemble(pool, create_protocol_routes(pool, ["rest", "openai", "agui", "opencode"]), allow_anonymous=False)
    transport = httpx2.ASGITransport(app)
    async with (
        httpx2.AsyncClient(transport=transport, base_url="http://localhost", timeout=DEADLINE) as root,
        httpx2.AsyncClient(transport=transport, base_url="http://localhost/opencode", timeout=DEADLINE) as opencode,
    ):
        yield Client(root, None), Client(opencode, None)


@pytest.fixture
def show(pool, monkeypatch):
    """`agentpool sessions show`, on the pool's database."""

    async def show(session):
        loop, printed = asyncio.get_running_loop(), io.TextIOWrapper(io.BytesIO(), "utf-8")

        def in_store(config, db, work):
            return asyncio.run_coroutine_threadsafe(work(pool.get_context().storage, LOCAL), loop).result(DEADLINE)

        monkeypatch.setattr(loading, "in_store", in_store)
        monkeypatch.setattr(console, "_RESULTS", printed)
        await asyncio.to_thread(history.show_session, pool.manifest.path, session)
        return printed.buffer.getvalue().decode()

    return show


async def turn(pool, prompt, node="echo"):
    run = await submit(pool, prompt, node, session="s")
    await outcome_of(pool, run)
    return await pool.service.runs.get(LOCAL, run.id)


async def loaded_in_editor(pool, session):
    ours, theirs = memory_transport_pair()
    serving = asyncio.create_task(AcpHandler(pool.service, LOCAL, ours).serve())
    editor = Editor(theirs, pool.manifest.folder)
    await editor.greet({})
    updates = (await editor.load_session(session)).updates("user_message_chunk", "agent_message_chunk")
    await editor.agent.close()
    await asyncio.wait_for(serving, DEADLINE)
    return updates


async def test_the_command_line_gives_the_reason_after_each_turn_that_failed(pool, show):
    refused = await turn(pool, script(HttpError(400)), "desk")
    await turn(pool, "fine")
    unheard = await turn(pool, [STRAY, Message.user("And now?")])
    before, after = (await show("s")).split("You said: fine\n")
    assert f"failed ({refused.id}, model_refused)\n  {refused.error.message}\nuser (" in before
    assert after == f"user (not stored)\n  And now?\nfailed ({unheard.id}, invalid_input)\n  {unheard.error.message}\n"


async def test_opencode_shows_a_turn_that_failed_before_its_prompt_was_stored_and_can_undo_it(pool, connect):
    _, opencode = connect
    await turn(pool, "fine")
    run = await turn(pool, [STRAY, Message.user("And now?")])
    first, reply, prompt, answer = await opencode.history("s")
    assert (text_of(prompt), answer["info"]["error"]["data"]["message"]) == ("And now?", run.error.message)

    live = OpenCodeConverter(run, LOCAL, str(pool.manifest.folder))
    live.open(await pool.service.sessions.get(LOCAL, "s"), [])
    live.convert(run.ending, run.cursor)
    opencode.events += [{"type": kind, "properties": fields} for kind, fields in live.outgoing]
    assert without_clocks(opencode.shown(run.session_id)) == without_clocks([prompt, answer])

    fork = await opencode.post("/session/s/fork", {"messageID": answer["info"]["id"]})
    assert list(map(text_of, await opencode.history(fork["id"]))) == [text_of(first), text_of(reply)]
    for message in prompt, first, prompt:
        place = {"messageID": message["info"]["id"]}
        assert (await opencode.post("/session/s/revert", place))["revert"].items() >= place.items()
    await opencode.prompt("s", "next", agent="echo")
    assert [text_of(message) for message in await opencode.history("s")][::2] == ["fine", "next"]


async def test_no_other_client_shows_a_turn_that_was_undone(pool, connect, show):
    async def seen():
        paths = "/agui/echo/threads/s", "/v1/conversations/s/items", "/api/v1/sessions/s/messages"
        told = [*[await root.get(path) for path in paths], await loaded_in_editor(pool, session), await show("s")]
        return [[word for word in ("alpha", "beta", "HTTP 400") if word in str(each)] for each in told]

    (root, opencode), session = connect, (await turn(pool, "alpha", "office")).session_id
    await turn(pool, "beta", "office")
    assert "HTTP 400" in (await turn(pool, script(HttpError(400)), "desk")).error.message
    whole = await seen()
    assert [words[:2] for words in whole] == [["alpha", "beta"]] * 5
    undo = {"messageID": next(m for m in await opencode.history("s") if text_of(m) == "beta")["info"]["id"]}
    await opencode.post("/session/s/revert", undo)
    assert await seen() == [["alpha"]] * 5
    assert (await pool.service.sessions.summary(LOCAL, "s")).last_prompt == "alpha"
    await opencode.post("/session/s/unrevert")
    assert await seen() == whole
    await opencode.post("/session/s/revert", undo)
    await turn(pool, "gamma")
    assert await seen() == [["alpha"]] * 5


async def test_opencode_keeps_no_copy_of_a_prompt_that_middleware_refused(connect):
    root, opencode = connect
    session = (await opencode.post("/session"))["id"]
    body = {"agent": "guarded", "parts": [{"type": "text", "text": "my password is hunter2"}]}
    assert "Not allowed." in (await opencode.http.post(f"/session/{session}/message", json=body)).text
    [run] = (await root.get("/api/v1/runs"))["items"]
    assert "hunter2" not in str([run, await opencode.history(session)])
