"""An agent that is reached at a URL."""

import subprocess
import sys
from contextlib import contextmanager

import pytest
from websockets.asyncio.server import serve

from tests.adapters.acp_programs.pools import DESK, asked, doing, failure_of, serving
from tests.support.daemon import async_wait_until, child_env, free_port, is_listening, wait_until, write_manifest
from tests.support.runs import outcome_of, submit
from tests.support.upstream import Call, Hold, script

SCHEMES = ("ws", "http")


@contextmanager
def remote(folder, port):
    write_manifest(folder, "")
    with subprocess.Popen([sys.executable, DESK, "--load", "--port", str(port)], cwd=folder, env=child_env()) as server:
        try:
            wait_until(lambda: is_listening(port))
            yield server
        finally:
            server.kill()


def agents_at(port, **keys):
    return {scheme: {"type": "acp", "url": f"{scheme}://127.0.0.1:{port}/acp", **keys} for scheme in SCHEMES}


@pytest.mark.slow
async def test_a_remote_agent_answers_asks_fails_when_cut_off_and_is_found_again(tmp_path, tmp_path_factory, upstream):
    port, there = free_port(), tmp_path_factory.mktemp("remote")
    async with serving(tmp_path, agents_at(port)) as pool:
        for name in SCHEMES:
            assert f"{name} cannot be reached" in (await failure_of(pool[name].run("hi"))).message
        with remote(there, port) as server:
            for name in SCHEMES:
                approval = await asked(pool[name].run(doing(Call("refund", order_id=7)), session_id=name))
                assert (await pool.approve(approval.id)).content == "refunded order 7"
            holds = {name: Hold() for name in SCHEMES}
            runs = [await submit(pool, script(hold), name, session=name) for name, hold in holds.items()]
            await async_wait_until(lambda: all(map(upstream.is_holding, holds.values())))
            server.kill()
            for run in runs:
                assert "closed the connection" in (await outcome_of(pool, run)).error.message
        with remote(there, port):
            for name in SCHEMES:
                assert (await pool[name].run("again", session_id=name)).content == "desk says: again"
                assert "refunded order 7" in [message["content"] for message in upstream.requests[-1].messages]


async def test_headers_are_sent_and_a_refusal_is_the_cause(tmp_path):
    sent = []

    def refuse(connection, request):
        sent.append(request.headers["Authorization"])
        return connection.respond(401, "Who are you?")

    async with (
        serve(None, "127.0.0.1", port := free_port(), process_request=refuse),
        serving(tmp_path, agents_at(port, headers={"Authorization": "Bearer pass"})) as pool,
    ):
        assert "401" in (await failure_of(pool["ws"].run("hi"))).message
    assert sent == ["Bearer pass"]
