"""Swapping the manifest of a pool that runs."""

import asyncio
import os
import signal
import sys
from contextlib import asynccontextmanager

import httpx2
import psutil
import pytest
from mcp import Client

from agentpool import AgentPool, AnswerNeeded, ManifestError, MessageNode
from tests.support.daemon import async_wait_until, wait_until, write_manifest
from tests.support.upstream import Call, Hold, Say, script

MODEL = 'identifier: "openai:%s", base_url: "${UPSTREAM_URL}", api_key: none'


def agents(**models):
    return "agents:\n" + "".join(f"  {name}: {{model: {{{MODEL % model}}}}}\n" for name, model in models.items())


def with_servers(model, *servers):
    tools = {"kept": "pid", "dropped": "getenv"}
    listed = ", ".join(
        f'{{command: "{sys.executable}", args: [mcp_server.py], env: {{S: {s}}}, enabled_tools: [{tools[s]}]}}'
        for s in servers
    )
    return f"""
        agents:
          desk:
            model: {{{MODEL % model}}}
            tools: [{{import_path: shop.refund, requires_confirmation: true}}]
            mcp_servers: [{listed}]
    """


def servers_in(folder):
    """The process id of each MCP server that works in the folder, by its name."""
    found = {}
    for child in psutil.Process().children(recursive=True):
        try:
            if child.cwd() == str(folder):
                found[child.environ()["S"]] = child.pid
        except (psutil.Error, KeyError):
            continue
    return found


async def mcp_tools(daemon):
    async with Client(f"{daemon.url}/mcp") as client:
        return [tool.name for tool in (await client.list_tools()).tools]


async def test_running_and_queued_runs_keep_their_manifest_even_if_their_agent_is_removed(tmp_path, upstream):
    async with AgentPool(write_manifest(tmp_path, agents(desk="old", gone="old")), db="memory") as pool:
        hold = Hold(then=Call("missing"))
        running = asyncio.create_task(pool["gone"].run(prompt := script(hold), session_id="s"))
        await async_wait_until(lambda: upstream.is_holding(hold))
        queued = asyncio.create_task(pool["desk"].run("next", session_id="s"))

        async def both_accepted():
            return len(await pool.service.runs.unfinished(pool.get_context().local_caller)) == 2

        await async_wait_until(both_accepted)
        write_manifest(tmp_path, agents(desk="new", added="new"))
        assert await pool.reload() == []
        assert list(pool) == ["desk", "added"]
        assert (await pool["desk"].run("hi")).content == "new says: hi"
        upstream.release(hold)
        assert "old got:" in (await running).content
        assert [request.model for request in upstream.requests_for(prompt)] == ["old", "old"]
        assert (await queued).content == "old says: next"


@pytest.mark.soak
async def test_a_removed_mcp_server_stops_with_the_last_old_run_and_an_unchanged_one_goes_on(tmp_path):
    async with AgentPool(write_manifest(tmp_path, with_servers("old", "kept", "dropped")), db="memory") as pool:
        before = servers_in(tmp_path)
        assert set(before) == {"kept", "dropped"}
        with pytest.raises(AnswerNeeded) as waiting:
            await pool["desk"].run(script(Call("refund", order_id=7), Call("getenv", name="S"), Say("{result}")))
        write_manifest(tmp_path, with_servers("new", "kept"))
        await pool.reload()
        assert servers_in(tmp_path) == before
        assert (await pool.approve(waiting.value.interrupts[0].id)).content == "dropped"
        await async_wait_until(lambda: "dropped" not in servers_in(tmp_path))
        assert (await pool["desk"].run(script(Call("pid"), Say("{result}")))).content == str(before["kept"])
    assert servers_in(tmp_path) == {}


NODES = """
    from contextlib import asynccontextmanager
    from pathlib import Path

    from agentpool import MessageNode

    class Held(MessageNode):
        async def process(self, turn):
            return "held"

        @asynccontextmanager
        async def lifespan(self):
            if self.name == "faulty":
                raise RuntimeError("cannot start")
            mark = Path(__file__).with_name(f"{self.name}.open")
            mark.touch()
            try:
                yield
            finally:
                mark.unlink()

    held = Held("held")
"""


def python_agents(*names):
    return {"agents": {name: {"type": "python", "import_path": "held_nodes.held"} for name in names}}


async def test_a_manifest_that_cannot_start_leaves_nothing_open_and_the_old_one_in_use(tmp_path, monkeypatch):
    monkeypatch.chdir(write_manifest(tmp_path, "", {"held_nodes.py": NODES}).parent)
    async with AgentPool(python_agents("first"), db="memory") as pool:
        with pytest.raises(RuntimeError, match="cannot start"):
            await pool.reload(python_agents("second", "faulty"))
        with pytest.raises(ManifestError, match="modle"):
            await pool.reload({"agents": {"a": {"modle": "scripted"}}})
        assert [mark.name for mark in tmp_path.glob("*.open")] == ["first.open"]
        assert (await pool["first"].run("hi")).content == "held"
        await pool.reload(python_agents("second"))
        await async_wait_until(lambda: not (tmp_path / "first.open").exists())
        await pool.reload(python_agents("third"))
    assert not list(tmp_path.glob("*.open"))


async def test_registered_nodes_outlive_a_reload(tmp_path):
    events = []

    class Own(MessageNode):
        async def process(self, turn):
            return "own"

        @asynccontextmanager
        async def lifespan(self):
            events.append("opened")
            yield
            events.append("closed")

    pool = AgentPool(write_manifest(tmp_path, agents(desk="old")), db="memory")
    pool.register(pool.register(Own("own")) | pool["desk"], name="both")
    async with pool:
        write_manifest(tmp_path, agents(own="new"))
        with pytest.raises(ManifestError, match="registered in Python"):
            await pool.reload()
        write_manifest(tmp_path, agents(desk="new"))
        await pool.reload()
        assert (await pool["both"].run("hi")).content == "old says: own"
    assert events == ["opened", "closed"]


async def test_a_reload_reads_dotenv_again_and_names_what_needs_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    manifest = agents(desk="${RELOADED_MODEL}")
    async with AgentPool(write_manifest(tmp_path, manifest, {".env": "RELOADED_MODEL=old"}), db="memory") as pool:
        manifest += "server: {max_body_size: 1kB}\nstorage: {url: 'sqlite:///other.db', retention: 9d}"
        write_manifest(tmp_path, manifest, {".env": "RELOADED_MODEL=new"})
        assert await pool.reload() == ["server.max_body_size", "storage.url"]
        assert (await pool["desk"].run("hi")).content == "new says: hi"
        assert pool.manifest.server.max_body_size > 1000
        assert pool.manifest.storage.retention == 9 * 86400
        assert pool.manifest.environment == {"RELOADED_MODEL": "new"}


@pytest.mark.soak
def test_a_watching_daemon_serves_an_edit_on_every_protocol_and_survives_a_mistake(start_daemon, upstream):
    daemon = start_daemon(agents(desk="old"), "--reload")

    def edit(text, files=None, *, logged="Reloaded the manifest"):
        times = daemon.log.count(logged)
        write_manifest(daemon.folder, text, files)
        wait_until(lambda: daemon.log.count(logged) > times)

    with httpx2.Client(base_url=daemon.url, timeout=60) as http:

        def ask(name, text="hi"):
            return http.post(f"/api/v1/agents/{name}/invoke", json={"input": text}).json()["output"]

        def listings():
            paths = ["/v1/models", "/api/v1/agents", "/opencode/agent", "/a2a/added/.well-known/agent-card.json"]
            listed = [response.is_success and "added" in response.text for response in map(http.get, paths)]
            return [*listed, "added" in asyncio.run(mcp_tools(daemon))]

        assert listings() == [False] * 5
        hold = Hold()
        run = http.post("/api/v1/agents/desk/invoke", json={"input": script(hold), "wait": False}).json()
        wait_until(lambda: upstream.is_holding(hold))
        edit("agents:\n  desk: {modle: scripted}", logged="the old one stays in use")
        assert "agents.yml:2:10" in daemon.log
        assert ask("desk") == "old says: hi"

        inheriting = "INHERIT: base.yml\nserver: {drain_timeout: 1s}\n"
        edit(inheriting, {"base.yml": agents(added="new")})
        assert "until a restart: server.drain_timeout" in daemon.log
        assert listings() == [True] * 5
        (daemon.folder / "base.yml").write_text(agents(added="newer"))
        wait_until(lambda: ask("added") == "newer says: hi")

        upstream.release(hold)
        assert wait_until(lambda: http.get(f"/api/v1/runs/{run['run_id']}").json()["output"]) == "so far and the rest"


@pytest.mark.slow
def test_sighup_reloads_a_daemon_that_does_not_watch(start_daemon):
    daemon = start_daemon(agents(desk="old"), "--protocol", "rest")
    write_manifest(daemon.folder, agents(desk="new"))
    os.kill(daemon.pid, signal.SIGHUP)
    wait_until(lambda: "Reloaded the manifest" in daemon.log)
    reply = httpx2.post(f"{daemon.url}/api/v1/agents/desk/invoke", json={"input": "hi"}, timeout=60)
    assert reply.json()["output"] == "new says: hi"
    assert daemon.terminate() == 0
