"""MCP servers that ask their user, and servers that hang."""

import asyncio
import json
import sys

import pytest
from pydantic_ai import RunContext, RunUsage

from agentpool import AgentPool
from agentpool.build.registry import build_catalogue
from agentpool.interrupts import Answer
from agentpool.requests import Caller
from tests.support import asking_server
from tests.support.daemon import DEADLINE
from tests.support.runs import LOCAL, events_of
from tests.support.tool_calls import answer, result_of, start, waiting
from tests.support.upstream import Call

MODEL = {"identifier": "openai:alpha", "base_url": "${UPSTREAM_URL}"}
MODERN, HANDSHAKE = asking_server.MODERN, "2025-11-25"
both_eras = pytest.mark.parametrize("version", [MODERN, HANDSHAKE])


def pool_with(version, db="memory", **keys):
    server = {"name": "tables", "command": sys.executable, "args": ["-S", asking_server.__file__, version], **keys}
    agents = {"desk": {"model": MODEL, "mcp_servers": [server]}, "plain": {"model": MODEL}}
    return AgentPool({"agents": agents, "server": {"drain_timeout": 0}}, db=db)


async def next_question(pool, asked, value):
    segment = await pool.service.runs.answer(LOCAL, {asked.id: Answer(approved=True, value=value)})
    [question] = (await events_of(pool, segment.run, segment.after))[-1].interrupts
    return question


async def last_answer(pool, asked, value):
    [result] = await answer(pool, {asked.id: Answer(approved=value is not None, value=value)})
    return json.loads(result.content) if result.outcome == "success" else result.content


async def status(pool):
    return json.loads((await result_of(pool, Call("status"))).content)


@both_eras
async def test_a_form_is_asked_field_by_field(version):
    async with pool_with(version) as pool:
        [asked] = await waiting(pool, Call("book"))
        assert (asked.kind, asked.message) == ("question", "The server tables says: Which table? (Seats)")
        for unfit in ("many", "0"):
            asked = await next_question(pool, asked, unfit)
            assert "does not fit" in asked.message
        asked = await next_question(pool, asked, "4")
        assert [option["label"] for option in asked.arguments["options"]] == ["Inside", "Terrace"]
        result = await last_answer(pool, await next_question(pool, asked, "Terrace"), "Skip")
    assert (result["action"], result["content"]) == ("accept", {"seats": 4, "room": "out"})
    assert len(result["calls"]) == (2 if version == MODERN else 1)


@pytest.mark.sample("version")
@both_eras
@pytest.mark.parametrize(("reply", "action"), [("Done", "accept"), ("No", "decline"), (None, "decline")])
async def test_a_page_is_shown_with_its_host(version, reply, action):
    async with pool_with(version) as pool:
        [asked] = await waiting(pool, Call("pay"))
        assert "a page on pay.example: https://pay.example/7" in asked.message
        assert (await last_answer(pool, asked, reply))["action"] == action


@both_eras
async def test_after_a_restart_a_call_goes_on_only_if_that_is_safe(version, tmp_path):
    db = f"sqlite:///{tmp_path}/pool.db"
    async with pool_with(version, db) as pool:
        [asked] = await waiting(pool, Call("pay"))
    async with pool_with(version, db) as pool:
        result = await last_answer(pool, asked, "Done")
        if version == MODERN:
            assert result["action"] == "accept"
        else:
            assert "may or may not have run" in result
            assert (await status(pool))["calls"] == ["status"]


async def test_a_question_that_may_be_another_users_is_cancelled():
    async with pool_with(HANDSHAKE) as pool:
        await start(pool, Call("slow"), caller=Caller("bob"))
        async with asyncio.timeout(DEADLINE):
            while "slow" not in (await status(pool))["calls"]:
                pass
        assert json.loads((await result_of(pool, Call("book"))).content)["action"] == "cancel"


@pytest.mark.soak
@pytest.mark.parametrize("version", [HANDSHAKE, pytest.param(MODERN, marks=pytest.mark.soak)])
async def test_a_server_that_hangs_is_restarted_and_a_slow_one_is_not(version, caplog):
    async with pool_with(version, timeout=4) as pool:
        pid = (await status(pool))["pid"]
        await asyncio.gather(result_of(pool, Call("slow")), result_of(pool, Call("slow")))
        assert (await status(pool))["pid"] == pid
        hung = await asyncio.gather(result_of(pool, Call("hang")), result_of(pool, Call("hang")))
        assert all("may or may not have run" in result.content for result in hung)
        assert (await status(pool))["pid"] != pid
    assert "'tables' has stopped answering" in caplog.text


async def test_a_server_that_never_starts_holds_up_no_other_agent_and_no_listing(monkeypatch):
    monkeypatch.setattr("agentpool.tools.catalogue.LISTING_WAIT", 0.1)
    monkeypatch.setattr("agentpool.tools.mcp.START_WAIT", 0.1)
    async with asyncio.timeout(DEADLINE), pool_with("mute", timeout=DEADLINE * 10) as pool:
        assert "Hello" in (await pool["plain"].run("Hello")).content
        assert await build_catalogue(pool.get_context()).entries(pool.service.local_caller) == []


@pytest.mark.slow
async def test_a_stored_agents_tools_wait_only_for_their_own_server(monkeypatch):
    monkeypatch.setattr("agentpool.tools.mcp.START_WAIT", 0)
    servers = [
        {"command": sys.executable, "args": ["-S", asking_server.__file__, version], "timeout": DEADLINE * 10}
        for version in ("mute", MODERN)
    ]
    manifest = {"agents": {"desk": {"model": "scripted", "mcp_servers": servers}}}
    async with asyncio.timeout(DEADLINE), AgentPool(manifest, db="memory") as pool:
        _, [chosen] = build_catalogue(pool.get_context()).choose(["status"])
        ctx = RunContext(deps=None, model=pool["desk"].model, usage=RunUsage())
        assert list(await chosen.get_tools(ctx)) == ["status"]
