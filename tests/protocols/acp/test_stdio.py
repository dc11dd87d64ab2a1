import json
from pathlib import Path

import pytest
from acp import RequestError, schema

from agentpool import AgentPool
from agentpool_server.protocols.acp import create_routes
from tests.protocols.acp.conftest import MANIFEST
from tests.support.acp_client import check_messages, start_editor
from tests.support.daemon import AGENTPOOL, run_cli, write_manifest
from tests.support.upstream import Call, Say, script


@pytest.fixture(scope="module")
async def editor(tmp_path_factory):
    """A process that logs all it can, none of which may reach stdout."""
    async with start_editor(
        write_manifest(tmp_path_factory.mktemp("wire"), MANIFEST), "--log-level", "debug"
    ) as editor:
        yield editor


async def test_what_a_tool_prints_goes_to_stderr(editor, session):
    await session.prompt(script(Call("noisy")))
    assert "noise from a tool" in editor.log
    assert not editor.strays


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (b'{"jsonrpc": "2.0", "id": ', -32700),
        (b"\xff\xfe\xfd", -32700),
        (b"[" * 100_000, -32600),  # refused by the limit on nesting, before it is parsed
        (b"[1]", -32600),
        (b'{"id": "a"}', -32600),
        (b'{"id": [], "method": "initialize"}', -32600),
        (b'{"id": 0, "error": "no"}', -32600),
        (b'{"id": "a", "method": "session/fork", "params": {}}', -32601),
        (b'{"id": "a", "method": "session/new", "params": [1]}', -32602),
        (b'{"id": "a", "method": "session/new", "params": {"cwd": "here", "mcpServers": []}}', -32602),
    ],
    ids=lambda value: repr(value)[:40],
)
async def test_a_bad_line_gets_an_error_and_the_next_request_works(editor, line, code):
    assert (await editor.exchange(line))["error"]["code"] == code
    assert await editor.new_session()


@pytest.mark.slow
async def test_a_large_prompt_is_served_and_a_line_over_the_limit_refused(session, upstream):
    prompt = script(Say("read"))
    assert await session.prompt(f"{prompt} {'x' * 5_000_000}") == "end_turn"
    assert upstream.requests_for(prompt)[0].prompt.endswith("x" * 5_000_000)
    with pytest.raises(RequestError, match="max_body_size"):
        await session.prompt("x" * 7_000_000)
    assert await session.prompt(script(Say("small"))) == "end_turn"


async def test_awkward_text_arrives_intact(session):
    await session.prompt("한글 🙂\u2028 \ud83d")
    assert session.said() == "desk says: 한글 🙂\u2028 \ufffd"


async def test_meta_overrides_no_parameter(editor, session):
    other = await editor.new_session()
    request = schema.PromptRequest(session_id=session.id, prompt=[schema.TextContentBlock(text="hi")])
    params = request.model_dump(by_alias=True, exclude_none=True)
    await editor.agent._conn.send_request("session/prompt", {**params, "_meta": {"session_id": other.id}})
    assert (session.said(), other.said()) == ("desk says: hi", "")


@pytest.mark.slow
def test_a_request_just_before_the_end_of_input_is_answered(config):
    request = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": 1}}
    done = run_cli("serve", config, "--protocol", "acp", input=json.dumps(request))
    assert (done.returncode, json.loads(done.stdout)["result"]["protocolVersion"]) == (0, 1)
    check_messages([json.loads(done.stdout)], [request])


def test_the_editor_settings_hold_absolute_paths(config, monkeypatch):
    monkeypatch.chdir(config.parent)
    relayed, address = create_routes(AgentPool(Path(config.name), db="sqlite:///other.db").service).addresses(
        "http://127.0.0.1:1"
    )
    assert json.loads(relayed.example)["agent_servers"]["agentpool"]["args"] == ["attach", "http://127.0.0.1:1"]
    settings = json.loads(address.example)["agent_servers"]["agentpool"]
    assert settings["command"] == AGENTPOOL
    assert settings["args"] == [
        "serve",
        str(config),
        "--protocol",
        "acp",
        "--db",
        f"sqlite:///{config.parent}/other.db",
    ]
