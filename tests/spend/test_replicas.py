"""Budgets with real processes: many runs on two replicas, and a process that dies with a reservation."""

import asyncio
import json
from collections import Counter

import httpx2
import pytest

from tests.spend.pools import CENT, manifest, model
from tests.support.daemon import DEADLINE, wait_until
from tests.support.postgres import query
from tests.support.replicas import replicas_for
from tests.support.upstream import Hold, script

pytestmark = pytest.mark.soak


@pytest.mark.parametrize(
    ("budget", "max_tokens", "answered"), [("0.505/day", 50, 51), ("0.505/day", None, 51), ("1000/day", 50, 200)]
)
async def test_200_concurrent_runs_on_two_replicas(tmp_path, postgres, upstream, budget, max_tokens, answered):
    config = manifest({"per_workspace": budget}, agents={"desk": {"model": model("desk", max_tokens=max_tokens)}})
    body = {"model": "desk", "messages": [{"role": "user", "content": (prompt := script())}]}
    with replicas_for(tmp_path, config, postgres) as replicas:
        async with httpx2.AsyncClient(timeout=4 * DEADLINE, limits=httpx2.Limits(max_connections=None)) as http:
            asking = (http.post(f"{replicas[n % 2].url}/v1/chat/completions", json=body) for n in range(200))
            replies = await asyncio.gather(*asking)
            [status] = (await http.get(f"{replicas.url}/api/v1/budgets")).json()["items"]
    codes = Counter(reply.status_code == 200 or (reply.status_code, reply.json()["error"]["code"]) for reply in replies)
    assert codes == Counter({True: answered, (429, "budget_exceeded"): 200 - answered})
    assert len(upstream.requests_for(prompt)) == answered
    assert (status["spent"], status["reserved"]) == (pytest.approx(answered * CENT), 0)


def test_a_crash_gives_the_reservation_back(start_daemon, store, upstream):
    daemon = start_daemon(json.dumps(manifest({"per_user": "0.01/day"})), "--db", store.url, "--protocol", "rest")
    with httpx2.Client(base_url=f"{daemon.url}/api/v1", timeout=DEADLINE) as http:
        run = http.post("agents/desk/invoke", json={"input": script(hold := Hold()), "wait": False}).json()
        wait_until(lambda: upstream.is_holding(hold))
        assert http.get("budgets").json()["items"][0]["reserved"] == CENT
        daemon.kill()
        upstream.release(hold)
        daemon.restart()
        wait_until(lambda: http.get(f"runs/{run['run_id']}").json()["status"] == "completed")
        [status] = http.get("budgets").json()["items"]
    assert (status["spent"], status["reserved"]) == (CENT, 0)


def test_a_crash_leaves_no_reservation_in_a_budget_that_never_fills(start_daemon, postgres, upstream):
    db = postgres.new_database()
    daemon = start_daemon(json.dumps(manifest({"per_user": "1000/day"})), "--db", db, "--protocol", "rest")
    body = {"input": script(hold := Hold()), "wait": False}
    httpx2.post(f"{daemon.url}/api/v1/agents/desk/invoke", json=body, timeout=DEADLINE).raise_for_status()
    wait_until(lambda: upstream.is_holding(hold))
    assert query(db, "SELECT id FROM reservations")
    daemon.kill()
    upstream.release(hold)
    daemon.restart()
    wait_until(lambda: not query(db, "SELECT id FROM reservations"))
