"""What a reload does to credentials, rates, grants and secrets."""

import json
import os
import signal
from contextlib import asynccontextmanager

import httpx2
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from agentpool import AgentPool, AnswerNeeded, ManifestError
from agentpool_server.app import assemble, create_protocol_routes
from tests.security.conftest import Editor
from tests.security.team import KEYS, bearer
from tests.support.daemon import DEADLINE, wait_until, write_manifest
from tests.support.upstream import Call, Say, script

MODEL = {"identifier": "openai:desk", "base_url": "${UPSTREAM_URL}"}
TELLER = """
import logging

def tell(prompt: str) -> str:
    logging.getLogger("teller").warning("Told %s", prompt)
    return "told"
"""


def keys(*users, **fields):
    return {"api_keys": [{"key": KEYS[user], "user": user, **fields} for user in users]}


def manifest(**server):
    return {"agents": {"desk": {"model": MODEL}}, "server": server}


@asynccontextmanager
async def served(**server):
    """A pool, and a function that gives the status of a user's run."""
    async with AgentPool(manifest(**server), db="memory") as pool:
        app = assemble(pool, create_protocol_routes(pool, ["rest"]), allow_anonymous=False)
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost") as http:

            async def status(user):
                path = "/api/v1/agents/desk/invoke"
                return (await http.post(path, json={"input": "Hi"}, headers=user and bearer(user))).status_code

            yield pool, status


async def test_a_reload_adds_and_changes_auth_but_never_removes_it():
    async with served() as (pool, status):
        assert await status(None) == 200
        assert await pool.reload(manifest(auth=keys("ann"))) == []
        assert [await status(user) for user in (None, "ann", "bob")] == [401, 200, 401]
        assert await pool.reload(manifest(auth=keys("bob"))) == []
        assert await pool.reload(manifest()) == ["server.auth"]
        assert [await status(user) for user in (None, "ann", "bob")] == [401, 401, 200]
        await pool.reload(manifest(auth=keys("bob", agents=[])))
        assert await status("bob") == 404


async def test_a_custom_function_that_cannot_be_used_keeps_the_old_credentials():
    async with served(auth=keys("ann")) as (pool, status):
        with pytest.raises(ManifestError, match="a credential and a request"):
            await pool.reload(manifest(auth={"custom": "os.getcwd"}))
        assert await status("ann") == 200


async def test_a_reload_changes_rates_and_keeps_the_counts_of_unchanged_rates():
    async with served(auth=keys("ann")) as (pool, status):
        rates = {"per_user": "1/hour", "failed_auth": "1/hour"}
        assert await pool.reload(manifest(auth=keys("ann"), rate_limits=rates)) == []
        assert [await status(user) for user in ("ann", "bob")] == [200, 401]
        pending = await pool.reload(manifest(auth=keys("ann", "boss"), rate_limits=rates | {"storage": "redis://x"}))
        assert pending == ["server.rate_limits.storage"]
        assert [await status(user) for user in ("ann", "bob")] == [429, 429]
        await pool.reload(manifest(auth=keys("ann")))
        assert await status("ann") == 200


async def test_a_grant_does_not_cover_a_tool_that_now_requires_a_role(tmp_path):
    def write(**gate):
        desk = {"model": MODEL, "tools": [{"import_path": "shop.refund", **gate}]}
        return write_manifest(tmp_path, json.dumps({"agents": {"desk": desk}}))

    prompt = script(Call("refund", order_id=7), Say("done"))
    async with AgentPool(write(requires_confirmation=True), db="memory") as pool:
        with pytest.raises(AnswerNeeded) as waiting:
            await pool["desk"].run(prompt, session_id="s")
        await pool.approve(waiting.value.interrupts[0].id, for_session=True)
        assert (await pool["desk"].run(prompt, session_id="s")).content == "done"
        await pool.reload(write(approver_role="finance"))
        with pytest.raises(AnswerNeeded):
            await pool["desk"].run(prompt, session_id="s")


@pytest.mark.slow
def test_a_revoked_key_loses_its_open_connections_and_a_new_one_stays_out_of_the_log(start_daemon):
    def text(*users):
        teller = {"type": "python", "import_path": "teller.tell"}
        return json.dumps({"agents": {"desk": teller}, "server": {"auth": keys(*users, roles=["admin"])}})

    protocols = (f"--protocol={name}" for name in ("rest", "acp", "opencode"))
    daemon = start_daemon(text("ann", "bob"), *protocols, files={"teller.py": TELLER})
    url = f"ws://127.0.0.1:{daemon.port}/acp"
    with (
        httpx2.Client(base_url=daemon.url, timeout=DEADLINE) as http,
        http.stream("GET", "/opencode/event", headers=bearer("ann")) as feed,
        connect(url, subprotocols=["bearer", KEYS["ann"]], proxy=None) as anns,
        connect(url, subprotocols=["bearer", KEYS["bob"]], proxy=None) as bobs,
    ):
        ann, bob, lines = Editor(anns), Editor(bobs), feed.iter_lines()
        next(lines)
        write_manifest(daemon.folder, text("bob", "boss"))
        os.kill(daemon.pid, signal.SIGHUP)
        wait_until(lambda: "Reloaded the manifest" in daemon.log)

        assert http.get("/api/v1/agents", headers=bearer("ann")).status_code == 401
        with pytest.raises(ConnectionClosed) as closed:
            ann.call("session/list")
        assert closed.value.rcvd.code == 1008
        assert "result" in bob.call("session/list")
        told = {"input": f"{KEYS['ann']} and {KEYS['boss']}"}
        run = http.post("/api/v1/agents/desk/invoke", json=told, headers=bearer("boss")).json()
        assert run["session_id"] not in "".join(lines)  # which returns only because the feed ends
    assert "Told [redacted] and [redacted]" in daemon.log
