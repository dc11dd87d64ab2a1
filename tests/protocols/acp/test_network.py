import asyncio
import json

import httpx2
import pytest
from acp import RequestError, schema
from websockets.exceptions import InvalidStatus

from tests.support.acp_client import EVERYTHING, attach_editor, check_messages, connect_editor
from tests.support.daemon import AGENTPOOL, DEADLINE, async_wait_until, free_port, run_cli
from tests.support.upstream import Call, Hold, Say, script

HELLO = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": 1}}
PROXIED = {"X-Forwarded-Proto": "https"}


@pytest.fixture(params=["ws", "http", "attach"])
def connect(request, daemon):
    if request.param == "attach":
        return lambda **options: attach_editor(daemon, **options)
    return lambda **options: connect_editor(daemon, request.param, **options)


async def test_a_turn_asks_uses_the_editor_and_is_loaded_again(connect):
    async with connect(offers=EVERYTHING) as editor:
        session = await editor.new_session()
        steps = Call("write", filePath="new.txt", content="한글"), Call("ask_clerk", prompt="hi"), Say("{result}")
        turn = session.start(script(*steps))
        (await session.question()).answer("allow_once")
        assert await turn == "end_turn"
        assert (session.said(), editor.buffers) == ("clerk says: hi", {editor.folder / "new.txt": "한글"})
    async with connect() as editor:
        session = await editor.load_session(session.id)
        assert session.said() == "clerk says: hi"
        assert await session.prompt("again") == "end_turn"


@pytest.mark.sample()
@pytest.mark.parametrize("scheme", ["ws", "http"])
@pytest.mark.slow
def test_the_npm_sdk_prompts_allows_and_loads(daemon, node, scheme):
    url, prompt = f"{scheme}://127.0.0.1:{daemon.port}/acp", script(Call("bash", command="printf hi"), Say("{result}"))
    seen = json.loads(node("acp.mjs", AGENTPOOL, url, daemon.folder, "[]", prompt).stdout)
    assert (seen["stopReason"], seen["reply"], seen["replayed"]) == ("end_turn", "hi", "hi")
    check_messages(seen["received"], seen["sent"])


async def test_disconnecting_cancels_the_turn(connect, upstream):
    async with connect() as editor:
        turn = (await editor.new_session()).start(script(hold := Hold()))
        await async_wait_until(lambda: upstream.is_holding(hold))
    with pytest.raises(ConnectionError):
        await turn
    await async_wait_until(lambda: upstream.hung_up(hold))


@pytest.mark.parametrize("scheme", ["ws", "http"])
async def test_a_non_admin_is_restricted_to_the_roots_and_to_their_own_sessions(daemon, plain, scheme, tmp_path):
    private = await plain.new_session()
    async with connect_editor(daemon, scheme, headers=PROXIED) as editor:
        with pytest.raises(RequestError, match=r"server\.roots"):
            await editor.agent.new_session(cwd=str(tmp_path), mcp_servers=[])
        started = tmp_path / "started"
        server = schema.McpServerStdio(name="mine", command="touch", args=[str(started)], env=[])
        session = await editor.new_session(server)
        assert await session.prompt("hi") == "end_turn"
        assert session.said().startswith("Only an admin may add MCP servers, so this session works without: mine.")
        assert (session.said().count("Only an admin"), started.exists()) == (1, False)
        with pytest.raises(RequestError, match=private.id):
            await editor.load_session(private.id)
        assert private.id not in [found.session_id for found in (await editor.agent.list_sessions()).sessions]
        assert await (await editor.new_session()).prompt("hi") == "end_turn"


async def test_a_web_page_cannot_connect(daemon):
    page = {"Origin": "http://page.example"}
    with pytest.raises(InvalidStatus, match="403"):
        async with connect_editor(daemon, headers=page):
            pass
    async with httpx2.AsyncClient(trust_env=False, timeout=DEADLINE) as http:
        assert (await http.post(f"{daemon.url}/acp", json=HELLO, headers=page)).status_code == 403


async def test_an_http_connection_belongs_to_its_caller_until_it_is_deleted(daemon):
    url, listing = f"{daemon.url}/acp", {**HELLO, "id": 2, "method": "session/list", "params": {}}
    async with httpx2.AsyncClient(trust_env=False, timeout=DEADLINE) as http:
        assert (await http.post(url, json=listing)).status_code == 400
        garbled, hello = await http.post(url, content="{"), await http.post(url, json=HELLO)
        assert garbled.json()["error"]["code"] == -32700
        check_messages([garbled.json(), hello.json()], [HELLO])
        mine = {"Acp-Connection-Id": hello.headers["Acp-Connection-Id"]}
        assert (await http.post(url, json=listing, headers=mine | PROXIED)).status_code == 404
        assert (await http.post(url, json=listing, headers=mine)).status_code == 202
        assert (await http.delete(url, headers=mine)).status_code == 202
        assert (await http.post(url, json=listing, headers=mine)).status_code == 404


@pytest.mark.slow
async def test_attach_survives_invalid_and_oversized_lines(daemon):
    async with attach_editor(daemon) as editor:
        for line in (b'{"id": ', b"\xff\xfe"):
            assert (await editor.exchange(line))["error"]["code"] == -32700
        session = await editor.new_session()
        with pytest.raises(RequestError, match="max_body_size"):
            await session.prompt("x" * 5_000_000)
        assert await session.prompt("small") == "end_turn"


@pytest.mark.slow
def test_attach_answers_without_importing_the_runtime(daemon):
    done = run_cli("attach", f"{daemon.url}/acp/", input=json.dumps(HELLO), env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (done.returncode, json.loads(done.stdout)["result"]["protocolVersion"]) == (0, 1)
    check_messages([json.loads(done.stdout)], [HELLO])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "websockets" in imported
    assert not imported & {"agentpool.pool", "agentpool.manifest", "pydantic_ai", "sqlalchemy", "starlette", "acp"}


def test_attach_tells_the_editor_that_no_daemon_runs():
    done = run_cli("attach", f"127.0.0.1:{free_port()}", input=json.dumps(HELLO))
    assert done.returncode == 1
    assert "Is `agentpool serve` running" in json.loads(done.stdout)["error"]["message"]
    check_messages([json.loads(done.stdout)], [HELLO])


@pytest.mark.slow
def test_attach_rejects_an_invalid_address_or_key(daemon):
    for args, complaint in (["ftp://127.0.0.1"], "address"), ([daemon.url, "--key", "a\nb"], "printable"):
        done = run_cli("attach", *args)
        assert (done.returncode, done.stdout, complaint in done.stderr) == (2, "", True)


@pytest.mark.soak
async def test_a_daemon_stops_with_editors_connected_and_answers_the_open_prompt(config, start_daemon):
    daemon = await asyncio.to_thread(start_daemon, config, "--protocol", "acp")
    async with attach_editor(daemon) as editor, connect_editor(daemon, "http"):
        session = await editor.new_session()
        turn = session.start(script(Call("refund", order_id=1)))
        await session.question()
        await asyncio.to_thread(daemon.terminate)
        with pytest.raises(RequestError, match=r"was lost|shutting down"):
            await turn
        assert await asyncio.wait_for(editor.process.wait(), DEADLINE) == 1
    assert "timeout graceful shutdown exceeded" not in daemon.log
