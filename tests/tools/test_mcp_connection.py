"""MCP servers that are down, restart, or break the protocol."""

import json
import sys
import uuid
from contextlib import asynccontextmanager

import jsonschema
import pytest
import yaml

from agentpool import AgentPool, ManifestError, RunError
from agentpool.manifest import load_manifest
from agentpool.manifest.schema import manifest_schema
from agentpool.manifest.stored_agents import AgentDefinition
from agentpool.messages import as_text
from tests.support.daemon import write_manifest
from tests.support.site import Site
from tests.support.tool_calls import result_of, waiting
from tests.support.upstream import Call, Say, script

MODEL = {"identifier": "openai:alpha", "base_url": "${UPSTREAM_URL}"}
JSON = {"Content-Type": "application/json"}


def tool(name, **fields):
    return {"name": name, "inputSchema": {"type": "object"}, **fields}


def text(value):
    return {"type": "text", "text": value}


class RawMcpServer:
    """Speaks 2025-06-18 over HTTP, with sessions, and sends whatever the test gives it."""

    def __init__(self):
        self.tools, self.calls, self.sessions = [tool("find")], [], set()
        self.result = {"content": [text("found")]}
        self.instructions = self.outage = self.call_refusal = None
        self.unknown_session = (400, b"Bad Request")

    def __call__(self, request):
        if self.outage:
            return self.outage
        if request.method != "POST":
            return 405, None
        message = request.json

        def reply(result, **headers):
            return 200, {"jsonrpc": "2.0", "id": message["id"], "result": result}, JSON | headers

        if message["method"] == "initialize":
            self.sessions.add(session := uuid.uuid4().hex)
            about = {"protocolVersion": "2025-06-18", "serverInfo": {"name": "raw", "version": "1"}}
            about |= {"capabilities": {"tools": {}, "resources": {}}, "instructions": self.instructions}
            return reply(about, **{"Mcp-Session-Id": session})
        if "mcp-session-id" not in request.headers:
            return 400, None
        if request.headers["mcp-session-id"] not in self.sessions:
            return self.unknown_session
        match message["method"]:
            case "tools/list":
                return reply({"tools": self.tools})
            case "resources/list":
                return reply({"resources": [{"uri": "crm://hours", "name": "hours"}]})
            case "tools/call":
                self.calls.append(message["params"]["name"])
                return self.call_refusal or reply(self.result)
        return 202, None


@pytest.fixture
def server():
    return RawMcpServer()


@pytest.fixture
def site(server):
    with Site(server) as site:
        yield site


@pytest.fixture
def serving(tmp_path, site):
    @asynccontextmanager
    async def serving(*entries, agent=None, **keys):
        servers = [{"name": "crm", "url": site.url} | entry for entry in (keys, *entries)]
        document = {"agents": {"desk": {"model": MODEL, "mcp_servers": servers, **(agent or {})}}}
        async with AgentPool(
            write_manifest(tmp_path, yaml.safe_dump(document | {"storage": {"url": "memory"}}))
        ) as pool:
            yield pool

    return serving


async def sent(pool, upstream, name="desk"):
    """The tools and the system text that the model gets."""
    await pool[name].run(prompt := script(Say("hello")))
    body = upstream.requests_for(prompt)[0].body
    system = [as_text(message["content"]) for message in body["messages"] if message["role"] in ("system", "developer")]
    return {each["function"]["name"]: each["function"] for each in body.get("tools") or ()}, "\n".join(system)


@pytest.mark.parametrize(
    ("keys", "agent", "asks"),
    [
        ({}, {}, True),
        ({"requires_confirmation": ["find"]}, {}, True),
        ({"requires_confirmation": False}, {}, False),
        ({}, {"requires_tool_confirmation": "never"}, False),
    ],
)
async def test_a_destructive_tool_asks_unless_the_manifest_says_otherwise(serving, server, keys, agent, asks):
    server.tools.append(tool("wipe", annotations={"destructiveHint": True, "readOnlyHint": True}))
    async with serving(agent=agent, **keys) as pool:
        assert await (waiting if asks else result_of)(pool, Call("wipe"))
    assert server.calls == ([] if asks else ["wipe"])


async def test_a_hint_never_removes_an_approval_and_a_destructive_tool_needs_the_servers_role(serving, server):
    harmless = {"destructiveHint": False, "readOnlyHint": True}
    server.tools = [tool("find", annotations=harmless)]
    server.tools += [tool(name, annotations={"destructiveHint": True}) for name in ("wipe", "tidy")]
    exemption = {"enabled_tools": ["tidy"], "requires_confirmation": False}
    async with serving(exemption, requires_confirmation=["find"], approver_role="boss") as pool:
        for name in ("find", "wipe"):
            assert [approval.approver_role for approval in await waiting(pool, Call(name))] == ["boss"]
        await result_of(pool, Call("tidy"))
    assert server.calls == ["tidy"]


async def test_a_tool_of_two_servers_gets_a_name_for_each(serving, server, upstream):
    with Site(other := RawMcpServer()) as site:
        async with serving({"name": "shop", "url": site.url}) as pool:
            crm, shop = sorted((await sent(pool, upstream))[0])
            assert crm.startswith("crm_find") and shop.startswith("shop_find")
            await result_of(pool, Call(shop))
            assert (server.calls, other.calls) == ([], ["find"])
            await result_of(pool, Call(crm))
    assert (server.calls, other.calls) == (["find"], ["find"])


async def test_a_run_fails_while_its_server_is_down_and_the_next_works_once_it_is_up(serving, server, upstream):
    server.outage = (503, None)
    async with serving() as pool:
        with pytest.raises(RunError, match="MCP server 'crm' is down"):
            await pool["desk"].run(prompt := script(Say("a guess")))
        assert not upstream.requests_for(prompt)
        server.outage = None
        assert (await result_of(pool, Call("find"))).content == "found"


async def test_a_run_fails_if_its_server_goes_down_for_good_after_the_start(tmp_path, server):
    with Site(server) as site:
        document = {"agents": {"desk": {"model": MODEL, "mcp_servers": {"crm": site.url}}}}
        pool = await AgentPool(write_manifest(tmp_path, yaml.safe_dump(document))).__aenter__()
    try:
        with pytest.raises(RunError, match="MCP server 'crm' is down"):
            await pool["desk"].run(script(Call("find"), Say("a guess")))
    finally:
        await pool.__aexit__(None, None, None)


async def test_the_model_is_told_of_an_optional_server_that_is_down(serving, server, upstream):
    server.outage = (503, None)
    async with serving(optional=True) as pool:
        tools, system = await sent(pool, upstream)
    assert not tools and "MCP server 'crm' is down" in system


async def test_a_run_fails_if_the_proxy_before_its_server_answers_502(serving, server):
    async with serving() as pool:
        server.outage = (502, b"Bad Gateway")
        with pytest.raises(RunError, match="MCP server 'crm' is down: it answered HTTP 502"):
            await pool["desk"].run(script(Call("find"), Say("a guess")))


@pytest.mark.parametrize("optional", [False, True])
async def test_a_stored_agent_depends_only_on_the_servers_of_its_tools(serving, server, upstream, optional):
    server.instructions = "Search before you edit."
    with Site(lambda _: (503, None)) as unrelated:
        async with serving({"name": "shop", "url": unrelated.url}, optional=optional) as pool:
            await pool.service.stored_agents.create(
                pool.get_context().local_caller, AgentDefinition(name="finder", tools=("find",))
            )
            tools, system = await sent(pool, upstream, "finder")
            assert set(tools) == {"find"} and server.instructions in system and "shop" not in system
            server.outage = (502, None)
            run = pool["finder"].run(prompt := script(Call("find"), Say("sorry")))
            if optional:
                await run
                assert "'crm' is down, so its tools (find)" in json.dumps(upstream.requests_for(prompt)[-1].body)
            else:
                with pytest.raises(RunError, match="'crm' is down"):
                    await run


async def test_a_redirect_to_another_origin_gets_no_header(serving, server):
    with Site(RawMcpServer()) as elsewhere:
        server.outage = (307, None, {"Location": elsewhere.url})
        async with serving(headers={"X-Api-Key": "sesame-123"}) as pool:
            with pytest.raises(RunError, match=r"'crm' is down.*redirects"):
                await pool["desk"].run("hello")
    assert not elsewhere.requests


@pytest.mark.sample(size=2)
@pytest.mark.parametrize(
    "refusal",
    [
        (400, {"jsonrpc": "2.0", "id": None, "error": {"code": -32000, "message": "Server not initialized"}}, JSON),
        (400, b"Bad Request"),
        (401, b"Unauthorized: Session not found"),
        (404, None),
    ],
)
async def test_a_server_that_forgot_its_session_is_reconnected(serving, server, refusal):
    server.unknown_session = refusal
    async with serving() as pool:
        server.sessions.clear()
        assert (await result_of(pool, Call("find"))).content == "found"
        server.sessions.clear()
        assert [each.uri for each in await pool["desk"].resources.list_resources()] == ["crm://hours"]
    assert server.calls == ["find"]


async def test_a_forgotten_session_that_is_refused_with_500_fails_only_one_call(serving, server):
    error = {"code": -32603, "message": "Unknown session"}
    server.unknown_session = (500, {"jsonrpc": "2.0", "id": None, "error": error}, JSON)
    async with serving() as pool:
        server.sessions.clear()
        outcomes = [(await result_of(pool, Call("find"))).outcome for _ in range(2)]
    assert (outcomes, server.calls) == (["failed", "success"], ["find"])


async def test_a_400_that_is_about_the_call_does_not_repeat_it(serving, server):
    error = {"code": -32602, "message": "No such session in the calendar"}
    server.call_refusal = (400, {"jsonrpc": "2.0", "id": None, "error": error}, JSON)
    async with serving() as pool:
        assert error["message"] in (await result_of(pool, Call("find"))).content
    assert (server.calls, len(server.sessions)) == (["find"], 1)


async def test_the_model_gets_text_and_data_and_each_once(serving, server):
    server.tools = [tool("find", outputSchema={"type": "object", "required": ["total"]})]
    cases = [
        ({"content": [text("1 order")], "structuredContent": {"id": 7}}, ["1 order", '{"id": 7}']),
        ({"content": [text('{\n "id":7}')], "structuredContent": {"id": 7}}, '{\n "id":7}'),
        ({"content": [text("7")], "structuredContent": {"result": 7}}, "7"),
        ({"content": [text("a"), text("b")], "structuredContent": {"result": ["a", "b"]}}, ["a", "b"]),
        ({"content": [text("only text")]}, "only text"),
        ({"structuredContent": {"id": 7}}, {"id": 7}),
        ({"content": [], "structuredContent": [1, 2]}, "[1, 2]"),
        ({"content": [{"type": "json", "json": 1}]}, '{"type": "json", "json": 1}'),
        ({"content": [text("No")], "structuredContent": {"code": 4}, "isError": True}, 'No\n{"code": 4}'),
    ]
    async with serving() as pool:
        for server.result, expected in cases:
            assert as_text((await result_of(pool, Call("find"))).content) == as_text(expected)


async def test_a_servers_instructions_reach_the_model_after_the_agents_own(serving, server, upstream):
    server.instructions = "Search before you edit."
    async with serving(agent={"system_prompt": "Be brief."}) as pool:
        _, system = await sent(pool, upstream)
    assert system.index("Be brief.") < system.index("'crm'") < system.index("Search before you edit.")


async def test_an_odd_tool_is_offered_and_removes_no_other(serving, server, upstream):
    odd = [
        tool("empty", inputSchema={}),
        tool("null", inputSchema=None),
        {"name": "bare"},
        tool("untyped", inputSchema={"properties": {"id": {"type": "integer"}}}),
        tool("php", inputSchema={"type": "object", "properties": [], "required": None}),
        tool("draft3", inputSchema={"type": "object", "required": True, "properties": {"id": "integer"}}),
        tool("rows", outputSchema={"type": "array", "items": {}}),
        tool("decorated", annotations=[], icons="x", description=5, execution={"taskSupport": "never"}),
    ]
    server.tools += [*odd, tool("find"), {"description": "no name"}, None]
    async with serving() as pool:
        tools, _ = await sent(pool, upstream)
        for each in odd:
            assert (await result_of(pool, Call(each["name"]))).content == "found"
    assert set(tools) == {"find", *(each["name"] for each in odd)}
    assert tools["untyped"]["parameters"]["properties"] == {"id": {"type": "integer"}}


@pytest.mark.parametrize("wrapper", [None, "mcpServers", "servers"])
def test_an_editors_map_of_servers_loads(tmp_path, monkeypatch, wrapper):
    monkeypatch.setenv("CRM_TOKEN", "sesame-123")
    servers = {
        "claude": {"type": "http", "url": "http://127.0.0.1:1/mcp", "headers": {"X-Key": "${CRM_TOKEN}"}},
        "desktop": {"command": "npx", "args": ["-y", "files"], "env": {}},
        "cursor": {"url": "http://127.0.0.1:1/sse", "headers": {"X-Key": "${env:CRM_TOKEN}"}},
        "code": {
            "type": "stdio",
            "command": "node",
            "args": ["${workspaceFolder}/server.js"],
            "env": {"KEY": "${input:crm-token}"},
            "envFile": "${workspaceFolder}/code.env",
        },
        "off": {"serverUrl": "http://127.0.0.1:1/mcp", "disabled": True},
    }
    pasted = {wrapper: servers} if wrapper else servers
    document = {"mcp_servers": pasted, "agents": {"desk": {"model": "scripted", "mcp_servers": pasted}}}
    jsonschema.Draft202012Validator(manifest_schema()).validate(document)
    manifest = load_manifest(write_manifest(tmp_path, json.dumps(document), {"code.env": "KEY=old\nMODE=fast"}))
    claude, desktop, cursor, code, off = manifest.mcp_servers
    assert manifest.agents["desk"].mcp_servers == manifest.mcp_servers
    assert [each.name for each in manifest.mcp_servers] == list(servers)
    assert (claude.type, desktop.type, cursor.type, off.enabled) == ("streamable-http", "stdio", "sse", False)
    assert claude.headers == cursor.headers == {"X-Key": "sesame-123"}
    assert (code.args, code.env) == ((f"{manifest.folder}/server.js",), {"KEY": "sesame-123", "MODE": "fast"})


def test_a_map_of_servers_adds_to_an_inherited_list(tmp_path):
    heir = "INHERIT: base.yml\nmcp_servers: {crm: {command: crm}}\nagents: {desk: {model: scripted}}"
    manifest = load_manifest(write_manifest(tmp_path, heir, {"base.yml": "mcp_servers: [shop]"}))
    assert [(each.name, each.command) for each in manifest.mcp_servers] == [(None, "shop"), ("crm", "crm")]


def test_one_server_without_its_dash_is_not_taken_for_a_map_of_servers(tmp_path):
    with pytest.raises(ManifestError, match="must be a list"):
        load_manifest(write_manifest(tmp_path, "mcp_servers: {command: crm}\nagents: {desk: {model: scripted}}"))


@pytest.mark.slow
async def test_a_command_starts_in_its_folder_and_gets_only_its_own_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sesame-123")
    (tmp_path / "crm").mkdir()
    server = {"command": sys.executable, "args": ["../mcp_server.py"], "cwd": "crm"}
    document = {"agents": {"desk": {"model": MODEL, "mcp_servers": {"crm": server}}}}
    async with AgentPool(write_manifest(tmp_path, yaml.safe_dump(document))) as pool:
        assert (await result_of(pool, Call("getenv", name="OPENAI_API_KEY"))).content == "unset"
        await result_of(pool, Call("record", line="here"))
    assert (tmp_path / "crm" / "ledger.txt").read_text() == "here\n"
