"""Presets, authentication, stray output, and which MCP servers and credentials an agent gets."""

import json
import shlex
import sys
from http import HTTPStatus
from pathlib import Path

import pytest
from websockets.asyncio.server import serve

from agentpool import AgentPool, ManifestError
from agentpool.messages import File, Message
from tests.adapters.acp_programs.pools import failure_of, received, serving
from tests.support.runs import outcome_of, submit

PLAIN = Path(__file__).parents[1] / "acp_programs" / "plain.py"
METHODS = [
    {"id": "terminal-key", "name": "In a terminal", "type": "terminal"},
    {"id": "browser", "name": "Log in"},
    {"id": "api-key", "name": "Use a key"},
]


@pytest.fixture
def plain(tmp_path):
    """Opens a pool whose agent `desk` is `plain.py` with this behaviour."""
    (program := tmp_path / "program").write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(PLAIN)])} "$@"')
    program.chmod(0o755)

    def open_pool(behaviour, env=None, **keys):
        env = {"BEHAVIOUR": json.dumps(behaviour), **(env or {})}
        return serving(tmp_path, {"desk": {"type": "acp", "command": str(program), "env": env, **keys}})

    return open_pool


def in_mode(mode):
    return {"session": {"modes": {"currentModeId": mode, "availableModes": []}}}


@pytest.mark.parametrize(
    ("provider", "keys", "args", "env"),
    [
        ("codex", {}, [], {"INITIAL_AGENT_MODE": "read-only"}),
        ("goose", {}, ["acp"], {"GOOSE_MODE": "approve"}),
        ("opencode", {}, ["acp"], {"OPENCODE_PERMISSION": '{"edit *": {"*": "ask"}, "bash *": {"*": "ask"}}'}),
        ("gemini", {}, ["--acp", "--approval-mode", "default"], {}),
        ("gemini", {"args": ["--yolo"]}, ["--acp", "--yolo"], {}),
        ("codex", {"env": {"INITIAL_AGENT_MODE": "agent"}}, [], {"INITIAL_AGENT_MODE": "agent"}),
        ("codex", {"auto_approve": True}, [], {}),
    ],
)
async def test_a_preset_starts_in_a_mode_that_asks_unless_the_manifest_chooses(
    plain, tmp_path, provider, keys, args, env
):
    async with plain({}, provider=provider, **keys) as pool:
        await pool["desk"].run("hi")
    assert received(tmp_path, "start") == [{"event": "start", "args": args, "env": env}]


@pytest.mark.parametrize(
    ("provider", "current", "chosen"),
    [("claude", "bypassPermissions", ["default"]), ("claude", "plan", []), ("codex", "auto", ["read-only"])],
)
async def test_a_new_or_loaded_session_that_would_not_ask_is_set_to_ask(plain, tmp_path, provider, current, chosen):
    for _ in range(2):
        async with plain(in_mode(current), provider=provider) as pool:
            await pool["desk"].run("hi", session_id="s")
    assert len(received(tmp_path, "session/load")) == 1
    assert [note["modeId"] for note in received(tmp_path, "session/set_mode")] == 2 * chosen


async def test_opencode_keeps_what_the_rules_of_each_folder_deny(plain, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENCODE_PERMISSION", '{"webfetch": "deny"}')
    strict = {"*": "deny", "bash": {"git *": "allow", "git push *": "deny"}}
    async with plain({}, provider="opencode", max_processes=1) as pool:
        for name, rules in {"a": strict, "b": {"edit": "allow"}, "c": {}}.items():
            (tmp_path / name).mkdir()
            (tmp_path / name / "opencode.json").write_text(json.dumps({"permission": rules}))
            session = await pool.service.sessions.create(pool.service.local_caller, cwd=str(tmp_path / name))
            await pool["desk"].run("hi", session_id=session.id)
    assert [json.loads(note["env"]["OPENCODE_PERMISSION"]) for note in received(tmp_path, "start")] == [
        {"webfetch": "deny", "edit *": {"*": "deny"}, "bash *": {"*": "deny", "git *": "ask", "git push *": "deny"}},
        {"webfetch": "deny", "edit *": {"*": "ask"}, "bash *": {"*": "ask"}},
    ]


async def test_opencode_is_not_started_if_its_rules_cannot_be_read(plain, tmp_path):
    (tmp_path / "opencode.json").write_text("not JSON")
    async with plain({}, provider="opencode") as pool:
        assert "debug config" in (await failure_of(pool["desk"].run("hi"))).message
    assert received(tmp_path, "start") == []


async def test_a_text_file_in_a_windows_code_page_is_sent_as_text(plain, tmp_path):
    table = File("text/csv", "name;city\nRenée;Besançon\n".encode("cp1252"), name="a.csv")
    async with plain({}) as pool:
        await outcome_of(pool, await submit(pool, [Message.user("read it", table)]))
    assert "Renée;Besançon" in received(tmp_path, "session/prompt")[0]["prompt"][-1]["text"]


async def test_a_mode_that_is_a_config_option_is_set_too(plain, tmp_path):
    option = {"id": "mode", "name": "Mode", "type": "select", "currentValue": "acceptEdits", "options": []}
    async with plain({"session": {"configOptions": [option]}}, provider="claude") as pool:
        await pool["desk"].run("hi")
    assert [note["value"] for note in received(tmp_path, "session/set_config_option")] == ["default"]


async def test_a_program_that_cannot_be_set_to_ask_gets_no_prompt(plain, tmp_path):
    async with plain({**in_mode("auto"), "keeps_mode": True}, provider="claude") as pool:
        assert "session/set_mode: No such mode" in (await failure_of(pool["desk"].run("hi"))).message
    assert received(tmp_path, "session/prompt") == []


async def test_a_line_that_is_not_acp_is_logged(plain, caplog):
    async with plain({"noise": 'Loaded cached credentials.\n{"level": "info"}\n\x1b]0;title\x07'}) as pool:
        assert (await pool["desk"].run("hi")).content == "done"
    assert "Loaded cached credentials." in caplog.text


@pytest.mark.sample("guarded")
@pytest.mark.parametrize("guarded", ["session/new", "session/prompt"])
@pytest.mark.parametrize(
    ("methods", "keys", "works"),
    [(METHODS, {}, "api-key"), (METHODS[:2], {}, "browser"), (METHODS, {"auth_method": "browser"}, "browser")],
)
async def test_a_program_that_demands_authentication_is_authenticated(plain, tmp_path, guarded, methods, keys, works):
    async with plain({"guarded": guarded, "methods": methods, "works": works}, **keys) as pool:
        assert [(await pool["desk"].run("hi")).content for _ in range(2)] == ["done", "done"]
    assert [note["methodId"] for note in received(tmp_path, "authenticate")] == [works]


async def test_a_sign_in_that_fails_names_the_cause_and_the_methods(plain):
    async with plain({"guarded": "session/new", "methods": METHODS}) as pool:
        failure = await failure_of(pool["desk"].run("hi"))
    assert failure.code == "model_refused"
    assert all(words in failure.message for words in ("No key is set", "`auth_method`", "browser, api-key"))


@pytest.mark.parametrize("content", [("see", File("image/png", b"x", name="a.png")), ("forget",)], ids=["file", "lost"])
async def test_after_a_failed_turn_a_plain_message_succeeds(plain, tmp_path, content):
    async with plain({}) as pool:
        await pool["desk"].run("my name is Ada", session_id="s")
        assert (await outcome_of(pool, await submit(pool, [Message.user(*content)], "desk", session="s"))).error
        assert (await pool["desk"].run("hi", session_id="s")).content == "done"
    assert "my name is Ada" in json.dumps(received(tmp_path, "session/prompt")[-1])


@pytest.mark.parametrize("key", ["tools", "toolsets"])
def test_tools_on_an_acp_agent_are_not_supported_and_the_error_says_what_to_use(key):
    with pytest.raises(ManifestError, match=f"'{key}' is not supported.*mcp_servers"):
        AgentPool({"agents": {"desk": {"type": "acp", "provider": "codex", key: [{"type": "bash"}]}}})


async def test_a_websockets_redirect_is_not_followed(tmp_path):
    paths = []

    def redirect(connection, request):
        paths.append(request.path)
        response = connection.respond(HTTPStatus.TEMPORARY_REDIRECT, "")
        response.headers["Location"] = "/elsewhere"
        return response

    async with serve(None, "127.0.0.1", 0, process_request=redirect) as server:
        url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}/acp"
        async with serving(tmp_path, {"desk": {"type": "acp", "url": url, "headers": {"X-API-Key": "k"}}}) as pool:
            assert "307" in (await failure_of(pool["desk"].run("hi"))).message
    assert paths == ["/acp"]


async def test_an_agent_at_a_url_gets_only_the_mcp_credentials_that_are_listed_for_it(tmp_path):
    sent = []

    async def agent(socket):
        async for request in socket:
            sent.append(request := json.loads(request))
            capabilities = {"mcpCapabilities": {"http": True}}
            result = {
                "protocolVersion": 1,
                "agentCapabilities": capabilities,
                "sessionId": "s",
                "stopReason": "end_turn",
            }
            await socket.send(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}))

    async with serve(agent, "127.0.0.1", 0) as server:
        address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"

        def mcp(name, **keys):
            return {"type": "streamable-http", "name": name, "url": f"http://{address}/{name}", **keys}

        desk = {"type": "acp", "url": f"ws://{address}", "mcp_servers": [mcp("own", headers={"X-Key": "for-desk"})]}
        shared = [mcp("open"), mcp("crm", headers={"X-Key": "for-the-pool"})]
        async with AgentPool({"agents": {"desk": desk}, "mcp_servers": shared}, db="memory") as pool:
            await pool["desk"].run("hi")
    assert {server["name"] for server in sent[1]["params"]["mcpServers"]} == {"open", "own"}


@pytest.mark.sample()
@pytest.mark.parametrize("rule", [{"approver_role": "finance"}, {"category": "admin"}, {"disabled_tools": ["pay"]}])
async def test_a_withheld_mcp_server_fails_the_run_unless_it_is_optional(plain, tmp_path, rule):
    server = {"type": "stdio", "name": "bank", "command": "true", **rule}
    async with plain({}, mcp_servers=[server]) as pool:
        assert "cannot get the MCP server bank" in (await failure_of(pool["desk"].run("hi"))).message
    async with plain({}, mcp_servers=[{**server, "optional": True}]) as pool:
        await pool["desk"].run("hi")
    [opened], [prompt] = received(tmp_path, "session/new"), received(tmp_path, "session/prompt")
    assert (opened["mcpServers"], prompt["prompt"][0]["text"].endswith("not available to you: bank.")) == ([], True)
