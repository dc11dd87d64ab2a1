"""MCP toolsets, against a real server process."""

import asyncio
import re
import subprocess
import sys
from contextlib import AsyncExitStack, contextmanager
from functools import partial

import psutil
import pytest
from mcp import Client
from pydantic_ai import Agent, BinaryContent, DeferredToolRequests, RunContext, RunUsage
from pydantic_ai.models.test import TestModel as AnyModel

from agentpool.manifest import HttpMcpServerConfig, ProviderModelConfig, StdioMcpServerConfig
from agentpool.models import build_model
from agentpool.tools.mcp import McpServers
from tests.support.daemon import async_wait_until, child_env, free_port, is_listening, wait_until, write_manifest
from tests.support.shop import ledger
from tests.support.upstream import Call, Calls, Say, script

pytestmark = pytest.mark.slow

stdio = partial(StdioMcpServerConfig, command=sys.executable, args=("mcp_server.py", "--awkward"))
WRAPPER = f"""
    echo starting up
    echo a word on stderr >&2
    sleep 600 &
    echo $! >>helpers.txt
    {sys.executable} mcp_server.py
"""


@pytest.fixture
def folder(tmp_path):
    return write_manifest(tmp_path, "", {"wrapper.sh": WRAPPER}).parent


@pytest.fixture(scope="module")
async def shared(tmp_path_factory):
    """One running server, for the tests that leave it as it is."""
    servers = McpServers(write_manifest(tmp_path_factory.mktemp("mcp"), "").parent)
    servers.toolset([stdio()], confirm="per_tool")
    async with servers:
        yield servers


@pytest.fixture
def run(upstream):
    async def run(toolset, *calls):
        model = build_model(ProviderModelConfig(identifier="openai:alpha", base_url=upstream.url))
        async with Agent(model, toolsets=[toolset], output_type=[str, DeferredToolRequests]) as agent:
            return (await agent.run(script(Calls(*calls), Say("{results}")))).output

    return run


async def definitions(toolset):
    tools = await toolset.get_tools(RunContext(deps=None, model=AnyModel(), usage=RunUsage()))
    return {name: tool.tool_def for name, tool in tools.items()}


@contextmanager
def http_server(folder, port, *args):
    command = [sys.executable, "mcp_server.py", "--port", str(port), *args]
    with subprocess.Popen(command, cwd=folder, env=child_env()) as process:
        try:
            wait_until(lambda: is_listening(port))
            yield
        finally:
            process.kill()


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_agents_with_different_policies_share_one_process(shared, run):
    first = shared.toolset([stdio()], confirm="per_tool")
    second = shared.toolset([stdio(name="other", enabled_tools=("pid",))], confirm="never")
    assert await run(first, Call("add", a=2, b=3)) == "5"
    assert len({await run(toolset, Call("pid")) for toolset in (first, second, first)}) == 1


async def test_the_manifest_chooses_tools_and_marks_them(shared, run, caplog):
    config = stdio(
        enabled_tools=("add", "pid", "record"),
        disabled_tools=("pid",),
        requires_confirmation=("record", "recrod"),
        idempotent=("add",),
    )
    toolset = shared.toolset([config, stdio(enabled=False)], confirm="per_tool")
    marks = {name: (tool.kind, tool.metadata) for name, tool in (await definitions(toolset)).items()}
    assert marks == {"add": ("function", {"idempotent": True}), "record": ("unapproved", None)}
    assert [call.tool_name for call in (await run(toolset, Call("record", line="x"))).approvals] == ["record"]
    assert "no tool recrod, which requires_confirmation lists" in caplog.text


async def test_a_server_listed_twice_keeps_its_gate(shared):
    toolset = shared.toolset([stdio(), stdio(requires_confirmation=("record",))], confirm="per_tool")
    tools = await definitions(toolset)
    assert (tools["record"].kind, tools["add"].kind) == ("unapproved", "function")


async def test_awkward_names_become_distinct_and_reach_the_right_tool(shared, run):
    awkward = ("a.b", "a_b", "x" * 90)
    config = stdio(enabled_tools=(*awkward, "add"))
    toolset = shared.toolset([config], confirm="per_tool", taken={"add"})
    add, *names = await definitions(toolset)
    assert add != "add"
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in names)
    assert await run(toolset, Call(add, a=1, b=1), *map(Call, names)) == " | ".join(["2", *awkward])
    assert [*await definitions(shared.toolset([config], confirm="never", taken={"add"}))] == [add, *names]


async def test_a_tools_error_goes_to_the_model(shared, run):
    toolset = shared.toolset([stdio()], confirm="per_tool")
    failed, invalid = (await run(toolset, Call("fail"), Call("add", a="many"))).split(" | ")
    assert "error" in failed and "the warehouse is closed" in failed
    assert "validation error" in invalid


async def test_an_image_stays_an_image(shared):
    agent = Agent(AnyModel(call_tools=["picture"]), toolsets=[shared.toolset([stdio()], confirm="per_tool")])
    image = (await agent.run("draw")).all_messages()[2].parts[0].content
    assert isinstance(image, BinaryContent) and image.data.startswith(b"\x89PNG")


async def test_a_call_that_hangs_times_out_and_the_server_stays_usable(shared, run):
    hasty = shared.toolset([stdio(timeout=0.3)], confirm="per_tool")
    assert "may or may not have run" in await run(hasty, Call("hang", line="x"))
    assert await run(shared.toolset([stdio()], confirm="per_tool"), Call("add", a=1, b=2)) == "3"


async def test_a_dead_server_is_restarted_its_call_is_not_repeated_and_no_process_is_left(folder, run, capfd):
    servers = McpServers(folder)
    toolset = servers.toolset([stdio(command="sh", args=("wrapper.sh",))], confirm="per_tool")
    await asyncio.create_task(servers.__aenter__())
    try:
        first = await run(toolset, Call("pid"))
        assert "was lost during the call" in await run(toolset, Call("crash", line="once"))
        second = await run(toolset, Call("pid"))
    finally:
        await asyncio.create_task(servers.__aexit__(None, None, None))
    assert ledger(folder) == ["once"]
    processes = {first, second, *(folder / "helpers.txt").read_text().split()}
    assert len(processes) == 4
    assert all(map(is_gone, processes))
    assert "a word on stderr" in capfd.readouterr().err
    assert await definitions(toolset) == {}


async def test_servers_that_cannot_start_are_named_and_stop_nothing(folder, caplog):
    servers = McpServers(folder)
    configs = [
        stdio(name="absent", command="./no-such-program"),
        stdio(name="quitter", command="sh", args=("-c", "exit 3")),
        stdio(name="mute", command="sh", args=("-c", "echo $$ >mute.txt; cat >/dev/null"), timeout=1),
    ]
    toolset = servers.toolset(configs, confirm="per_tool")
    async with servers:
        assert await definitions(toolset) == {}
    for config in configs:
        assert f"MCP server {config.name!r} is down" in caplog.text
    assert "Traceback" not in caplog.text
    assert is_gone((folder / "mute.txt").read_text())


@pytest.mark.parametrize(("kind", "path", "args"), [("streamable-http", "mcp", []), ("sse", "sse", ["--sse"])])
@pytest.mark.soak
async def test_an_http_server_is_used_once_it_is_up_and_again_after_a_restart(folder, run, caplog, kind, path, args):
    port = free_port()
    servers = McpServers(folder)
    config = HttpMcpServerConfig(type=kind, url=f"http://127.0.0.1:{port}/{path}?key=hunter2", optional=True)
    toolset = servers.toolset([config], confirm="per_tool")
    async with servers:
        assert f"MCP server '127.0.0.1:{port}' is down" in caplog.text
        assert "hunter2" not in caplog.text
        for line in ("first", "second"):
            with http_server(folder, port, *args):
                await async_wait_until(partial(definitions, toolset))
                assert await run(toolset, Call("record", line=line)) == f"recorded {line}"
            assert "recorded" not in await run(toolset, Call("record", line="while it is down"))
    assert ledger(folder) == ["first", "second"]
    assert "Traceback" not in caplog.text
    assert kind != "sse" or "went away" in caplog.text


@pytest.mark.soak
@pytest.mark.parametrize(
    ("kind", "path", "args"),
    [pytest.param("streamable-http", "mcp", [], marks=pytest.mark.soak), ("sse", "sse", ["--sse"])],
)
async def test_a_screenshot_of_megabytes_comes_through_an_event_stream(folder, monkeypatch, kind, path, args):
    monkeypatch.setattr("agentpool.tools.mcp_connection.Client", partial(Client, mode="legacy"))  # which streams
    port, servers = free_port(), McpServers(folder)
    toolset = servers.toolset([HttpMcpServerConfig(type=kind, url=f"http://127.0.0.1:{port}/{path}")], confirm="never")
    context = RunContext(deps=None, model=AnyModel(), usage=RunUsage())
    with http_server(folder, port, *args):
        async with servers:
            tool = (await toolset.get_tools(context))["picture"]
            image = await toolset.call_tool("picture", {"megabytes": 2}, context, tool)
    assert len(image.data) > 2**20


@pytest.mark.soak
async def test_a_server_with_sessions_may_restart_between_turns_and_announce_new_tools(folder, run, monkeypatch):
    # The test server speaks both eras of MCP, and only the older one has sessions.
    monkeypatch.setattr("agentpool.tools.mcp_connection.Client", partial(Client, mode="legacy"))
    port = free_port()
    servers = McpServers(folder)
    toolset = servers.toolset([HttpMcpServerConfig(url=f"http://127.0.0.1:{port}/mcp")], confirm="per_tool")

    async def has_grown():
        return "sprout" in await definitions(toolset)

    async with AsyncExitStack() as stack:
        with http_server(folder, port):
            await stack.enter_async_context(servers)
            await run(toolset, Call("grow", name="sprout"))
            await async_wait_until(has_grown)
        with http_server(folder, port):
            assert await run(toolset, Call("record", line="once")) == "recorded once"
    assert ledger(folder) == ["once"]
