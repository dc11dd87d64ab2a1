"""Rates, caps and budgets, on pools in this process."""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import httpx2
import jsonschema
import pytest
from acp import RequestError
from acp._transport import memory_transport_pair
from mcp import Client

from agentpool import AgentPool, Caller
from agentpool.errors import Forbidden, TooManyRequests, Unavailable
from agentpool.interrupts import Answer
from agentpool.manifest import ServerConfig
from agentpool.manifest.settings import BudgetsConfig, LimitsConfig, RateLimitsConfig
from agentpool_server.app import assemble, create_protocol_routes
from agentpool_server.protocols.acp.handler import AcpHandler
from agentpool_server.protocols.mcp.call import McpClient
from agentpool_server.protocols.mcp.server import create_server
from tests.security.team import starts
from tests.support.acp_client import Editor
from tests.support.daemon import (
    DEADLINE,
    async_wait_until,
    child_env,
    free_port,
    is_listening,
    wait_until,
    write_manifest,
)
from tests.support.programs import require
from tests.support.runs import LOCAL, outcome_of, submit
from tests.support.upstream import Call, Hold, Say, script

ANN, BOB, CAT = Caller("ann"), Caller("bob"), Caller("cat")

TOOLS = '''
from pydantic_ai import RunContext
from agentpool import AgentContext

def flood() -> str:
    """Say a lot."""
    return "é" * 1000

def whoami(ctx: RunContext[AgentContext]) -> str:
    """Name the caller."""
    return ctx.deps.caller.user
'''

CRM = '''
import sys
from mcp.server import MCPServer
from mcp.server.mcpserver import Context

server = MCPServer("crm", log_level="ERROR")

@server.tool()
def caller(ctx: Context) -> str:
    """Name the caller."""
    headers = ctx.request_context.request.headers
    return "|".join(headers.get(f"x-agentpool-{name}", "-") for name in ("user", "workspace", "roles"))

server.run(sys.argv[1], host="127.0.0.1", port=int(sys.argv[2]))
'''


@pytest.fixture
async def open_pool(tmp_path_factory):
    async def start(limits=None, rates=None, mcp_servers=()):
        model = {"identifier": "openai:desk", "base_url": "${UPSTREAM_URL}"}
        tools = ["gadgets.flood", "gadgets.whoami", "shop.slow_async", "shop.refund"]
        tools += [{"import_path": "shop.refund", "name": "write_off", "requires_confirmation": True}]
        manifest = {
            "agents": {"desk": {"model": model, "tools": tools}, "other": {"model": model}, "third": {"model": model}},
            "teams": {"line": {"mode": "sequential", "members": ["desk", "other", "third"]}},
            "mcp_servers": mcp_servers,
            "limits": limits or {},
            "server": {"drain_timeout": 0, "rate_limits": rates or {}},
        }
        config = write_manifest(tmp_path_factory.mktemp("limits"), json.dumps(manifest), {"gadgets.py": TOOLS})
        return await stack.enter_async_context(AgentPool(config, db="memory"))

    async with AsyncExitStack() as stack:
        yield start


@contextmanager
def listening(*command):
    """Run a server on the port that is its last argument."""
    port = free_port()
    with subprocess.Popen([*command, str(port)], env=child_env(), stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: is_listening(port))
            yield port
        finally:
            process.kill()


async def answer_to(pool, prompt, **fields):
    return (await outcome_of(pool, await submit(pool, prompt, **fields))).reply.text


async def test_a_used_up_rate_is_a_429_on_every_protocol(open_pool):
    pool = await open_pool(rates={"per_user": "1/hour"})
    protocols = create_protocol_routes(pool, ["rest", "openai", "anthropic", "vercel", "agui", "a2a", "opencode"])
    transport = httpx2.ASGITransport(assemble(pool, protocols, allow_anonymous=False))
    async with AsyncExitStack() as stack:
        for protocol in protocols:
            await stack.enter_async_context(protocol.lifespan())
        client = httpx2.AsyncClient(transport=transport, base_url="http://localhost", timeout=DEADLINE)
        http = await stack.enter_async_context(client)
        assert (await http.post("/api/v1/agents/desk/invoke", json={"input": "Hi"})).status_code == 200
        session = (await http.post("/opencode/session")).json()["id"]
        opencode = (f"/opencode/session/{session}/message", {"parts": [{"type": "text", "text": "Hi"}]})
        for path, body in (*starts("desk", "Hi").values(), opencode):
            refused = await http.post(path, json=body)
            assert refused.status_code == 429, path
            assert 0 < int(refused.headers["retry-after"]) <= 3600
        assert len((await http.get("/api/v1/runs")).json()["items"]) == 1


async def test_mcp_and_acp_give_the_time_to_wait_as_data(open_pool):
    pool = await open_pool(rates={"per_user": "1/hour"})
    await submit(pool, "Hi", origin="rest")
    for mode in "legacy", "auto":
        async with Client(create_server(pool.service, lambda context: McpClient(context, LOCAL)), mode=mode) as client:
            schema = (await client.list_tools()).tools[0].output_schema
            refused = await client.call_tool("desk", {"prompt": "Hi"})
        jsonschema.validate(refused.structured_content, schema)
        error = refused.structured_content["error"]
        assert (refused.is_error, error["code"], 0 < error["retry_after"] <= 3600) == (True, "too_many_requests", True)
    ours, theirs = memory_transport_pair()
    serving = asyncio.create_task(AcpHandler(pool.service, LOCAL, ours).serve())
    editor = Editor(theirs, pool.manifest.folder)
    await editor.greet({})
    with pytest.raises(RequestError) as caught:
        await (await editor.new_session()).prompt("Hi")
    await editor.agent.close()
    await asyncio.wait_for(serving, DEADLINE)
    assert (caught.value.data["code"], 0 < caught.value.data["retryAfter"] <= 3600) == ("too_many_requests", True)


async def test_users_and_nodes_are_counted_apart_and_a_refusal_costs_nothing(open_pool):
    pool = await open_pool(rates={"per_user": "1/hour", "per_agent": "2/hour"})
    await submit(pool, "Hi", caller=ANN, origin="rest")
    with pytest.raises(TooManyRequests, match="one user"):
        await submit(pool, "Hi", caller=ANN, origin="rest")
    await submit(pool, "Hi", caller=BOB, origin="rest")
    with pytest.raises(TooManyRequests, match="runs of desk"):
        await submit(pool, "Hi", caller=CAT, origin="rest")
    await submit(pool, "Hi", "other", caller=CAT, origin="rest")


@pytest.mark.slow
async def test_pools_share_their_count_in_redis_and_refuse_runs_without_it(open_pool):
    redis = require("redis-server", "scripts/test installs it")
    with listening(redis, "--bind", "127.0.0.1", "--save", "", "--port") as port:
        rates = {"per_user": "2/hour", "storage": f"redis://127.0.0.1:{port}"}
        pools = [await open_pool(rates=rates) for _ in range(2)]
        for pool in pools:
            await submit(pool, "Hi", caller=ANN, origin="rest")
        with pytest.raises(TooManyRequests) as refused:
            await submit(pools[0], "Hi", caller=ANN, origin="rest")
        assert 1 < refused.value.retry_after <= 3600
    with pytest.raises(Unavailable, match="rate limits"):
        await submit(pools[0], "Hi", caller=BOB, origin="rest")


async def test_runs_over_the_cap_queue_and_those_over_the_queue_are_refused(open_pool, upstream):
    pool, hold = await open_pool({"concurrent_runs": 1, "queued_runs": 2}), Hold()
    runs = [await submit(pool, prompt) for prompt in (script(hold), "second", "third")]
    assert [run.status for run in runs] == ["running", "queued", "queued"]
    with pytest.raises(TooManyRequests, match="server's queue"):
        await submit(pool, "fourth")
    upstream.release(hold)
    assert [(await outcome_of(pool, run)).type for run in runs] == ["run_completed"] * 3
    ended = [await pool.service.runs.get(LOCAL, run.id) for run in runs]
    assert ended[0].ended_at <= ended[1].started_at <= ended[1].ended_at <= ended[2].started_at


async def test_a_user_at_the_cap_does_not_delay_other_users(open_pool, upstream):
    pool, hold = await open_pool({"concurrent_runs_per_user": 1, "queued_runs_per_user": 1}), Hold()
    await submit(pool, script(hold), caller=ANN)
    queued = await submit(pool, "second", caller=ANN)
    with pytest.raises(TooManyRequests, match="user's queue"):
        await submit(pool, "third", caller=ANN)
    assert await answer_to(pool, "Hi", caller=BOB) == "desk says: Hi"
    assert (await pool.service.runs.get(ANN, queued.id)).status == "queued"
    upstream.release(hold)
    assert (await outcome_of(pool, queued)).reply.text == "desk says: second"


async def test_runs_that_end_while_they_wait_or_are_queued_are_counted_once(open_pool):
    pool = await open_pool()
    running = await submit(pool, script(Call("slow_async")), session="s")
    queued = await submit(pool, "Hi", "other", session="s")
    for run in (queued, queued, running):
        await pool.service.runs.cancel(LOCAL, run.id)
    await outcome_of(pool, running)
    held = pool.get_context().observer.metrics.ended
    await async_wait_until(lambda: held == {("other", "cancelled"): 1, ("desk", "cancelled"): 1})

    asking = script(Call("write_off", order_id=7))
    await outcome_of(pool, await submit(pool, asking, session="t"))
    await outcome_of(pool, replacing := await submit(pool, asking, session="t"))
    await pool.service.runs.cancel(LOCAL, replacing.id)
    assert held == {("other", "cancelled"): 1, ("desk", "cancelled"): 3}


async def test_a_sessions_queue_has_its_own_cap(open_pool):
    pool = await open_pool({"queued_runs_per_session": 1})
    for prompt in (script(Hold()), "second"):
        await submit(pool, prompt, session="s")
    with pytest.raises(TooManyRequests, match="session's queue"):
        await submit(pool, "third", session="s")


async def test_a_run_that_takes_too_long_fails(open_pool):
    pool = await open_pool({"run_timeout": 0.2})
    assert (await outcome_of(pool, await submit(pool, script(Hold())))).error.code == "timed_out"


async def test_the_model_is_informed_of_a_tool_timeout_or_truncated_output(open_pool):
    pool = await open_pool({"tool_timeout": 0.1})
    assert "given up after 0.1 s" in await answer_to(pool, script(Call("slow_async"), Say("{result}")))
    pool = await open_pool({"max_tool_output": 11})
    clipped = await answer_to(pool, script(Call("flood"), Say("{result}")))
    assert clipped == "ééééé\n[Truncated: these are the first 11 of 2000 bytes.]"


async def test_a_budget_covers_all_the_members_of_a_team(open_pool):
    pool = await open_pool({"total_tokens_limit": 20})
    assert await answer_to(pool, "Hi") == "desk says: Hi"
    run = await submit(pool, "Hi", "line")
    assert (await outcome_of(pool, run)).error.code == "limit_exceeded"
    assert (await pool.service.runs.get(LOCAL, run.id)).usage.requests == 2


async def test_a_run_over_its_budget_starts_no_tool(open_pool):
    pool = await open_pool({"output_tokens_limit": 1})
    run = await submit(pool, script(Call("refund", order_id=7)))
    assert "limits.output_tokens_limit is 1" in (await outcome_of(pool, run)).error.message
    assert not (pool.manifest.folder / "ledger.txt").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transport", "path"), [("streamable-http", "mcp"), pytest.param("sse", "sse", marks=pytest.mark.soak)]
)
async def test_tools_and_mcp_servers_can_know_the_caller_and_demand_an_approver(open_pool, transport, path):
    ask, odd = script(Call("caller"), Say("{result}")), Caller("b\r\nob", "shop", ("a,b", "finance"))
    with listening(sys.executable, "-c", CRM, transport) as port:
        server = {"type": transport, "url": f"http://127.0.0.1:{port}/{path}"}
        pool = await open_pool(mcp_servers=[server | {"forward_caller": True}])
        assert await answer_to(pool, script(Call("whoami"), Say("{result}")), caller=ANN) == "ann"
        runs = [await submit(pool, ask, caller=caller) for caller in (ANN, odd)]
        told = [(await outcome_of(pool, run)).reply.text for run in runs]
        assert "ann|default|" in told[0] and "b%0D%0Aob|shop|a%2Cb,finance" in told[1]

        pool = await open_pool(mcp_servers=[server | {"approver_role": "finance"}])
        [asked] = (await outcome_of(pool, await submit(pool, ask, caller=odd))).interrupts
        with pytest.raises(Forbidden, match="finance"):
            await pool.service.runs.answer(Caller("boss", "shop", ("admin",)), {asked.id: Answer(approved=True)})
        answered = await pool.service.runs.answer(odd, {asked.id: Answer(approved=True)})
        assert "-|-|-" in (await outcome_of(pool, answered.run, answered.after)).reply.text


def test_the_manuals_table_has_every_limit_with_its_default():
    page = (Path(__file__).parents[2] / "docs/operating/limits.md").read_text(encoding="utf-8")
    documented = dict(re.findall(r"^\| `([\w.]+)` \| `?([^|`]+)`? \|", page, re.MULTILINE))
    limits = {"limits": LimitsConfig, "limits.budgets": BudgetsConfig, "server.rate_limits": RateLimitsConfig}
    sections = limits | {"server": ServerConfig}
    keys = {f"{name}.{key}" for name, config in limits.items() for key in config.model_fields}
    assert keys - set(documented) == {"limits.budgets", "limits.budgets.notify"}  # which are not limits themselves
    for path, default in documented.items():
        section, _, key = path.rpartition(".")
        config = sections[section]
        assert getattr(config.model_validate({key: None if default == "None" else default}), key) == getattr(
            config(), key
        )
