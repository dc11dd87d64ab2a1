"""Real daemons, killed and started together."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.support import shop
from tests.support.daemon import DEADLINE, run_cli, wait_until, write_manifest
from tests.support.upstream import Call, Calls, Say, script

MANIFEST = """
agents:
  alpha:
    model: {identifier: "openai:alpha", base_url: "${UPSTREAM_URL}"}
    tools: &tools
      - {import_path: shop.find_order, category: read_only}
      - {import_path: dawdle.pay}
      - {import_path: dawdle.pay, name: gated, requires_confirmation: true}
  beta:
    model: {identifier: "openai:beta", base_url: "${UPSTREAM_URL}"}
    tools: *tools
teams:
  both: {mode: parallel, members: [alpha, beta]}
  chain: {mode: sequential, members: [alpha, beta]}
"""
DAWDLE = '''
import time
import shop

def pay(order_id: int) -> str:
    """Take effect in the middle of a call that is long enough to be killed in."""
    time.sleep(0.05)
    result = shop.refund(order_id)
    time.sleep(0.05)
    return result
'''
ENDINGS = ("run_completed", "run_failed", "run_cancelled")


def steps(first_order):
    pay = [Call(tool, order_id=first_order + n) for n, tool in enumerate(("pay", "pay", "pay", "gated", "pay"))]
    return [pay[0], Calls(pay[1], Call("find_order", order_id=1), pay[2]), pay[3], pay[4], Say("done {prompt}")]


@pytest.mark.parametrize(
    ("seed", "kills"),
    [
        pytest.param(1, 4, marks=pytest.mark.slow),
        *(pytest.param(seed, 5, marks=pytest.mark.soak) for seed in range(2, 10)),
    ],
)
def test_kills_at_random_moments_lose_no_run_and_repeat_no_effect(start_daemon, seed, kills):
    chance = random.Random(seed)
    daemon = start_daemon(MANIFEST, "--protocol", "rest", files={"dawdle.py": DAWDLE})
    accepted = []
    with httpx2.Client(base_url=f"{daemon.url}/api/v1", timeout=DEADLINE, headers={"connection": "close"}) as client:

        def approve_all():
            for approval in client.get("/approvals").json()["items"]:
                client.post(f"/approvals/{approval['id']}/approve", json={"wait": False}).raise_for_status()

        def all_ended():
            approve_all()
            return all(
                client.get(f"/runs/{run}").json()["status"] not in ("queued", "running", "waiting") for run in accepted
            )

        for _ in range(kills):
            for _ in range(3):
                prompt = script(alpha=steps(len(accepted) * 100), beta=steps(len(accepted) * 100 + 50))
                body = {"input": prompt, "session_id": f"s{chance.randrange(5)}", "wait": False}
                response = client.post(f"/agents/{chance.choice(['alpha', 'both', 'chain'])}/invoke", json=body)
                accepted.append(response.raise_for_status().json()["run_id"])
            for _ in range(2):
                time.sleep(chance.uniform(0, 0.6))  # not a wait: it picks the moment
                approve_all()
            time.sleep(chance.uniform(0, 0.2))
            daemon.kill()
            daemon.restart()
        wait_until(all_ended)

        statuses = Counter(client.get(f"/runs/{run}").json()["status"] for run in accepted)
        assert statuses.keys() <= {"completed", "cancelled"}  # a new message cancels a run that waits
        logs = [client.get(f"/runs/{run}/events").text for run in accepted]
        assert [sum(log.count(f'"type":"{ending}"') for ending in ENDINGS) for log in logs] == [1] * len(accepted)
        assert any('"type":"run_resumed"' in log for log in logs)
        assert set(Counter(shop.ledger(daemon.folder)).values()) == {1}
        for session in client.get("/sessions").json()["items"]:
            again = client.post("/agents/alpha/invoke", json={"input": "hi", "session_id": session["id"]})
            assert again.json()["output"] == "alpha says: hi"


@pytest.mark.slow
def test_a_run_that_needs_its_caller_ends_failed_after_a_crash(start_daemon):
    manifest = MANIFEST.replace("dawdle.pay}", "shop.slow}").replace("dawdle.pay", "shop.refund")
    daemon = start_daemon(manifest, "--protocol", "rest", "--protocol", "openai")
    with httpx2.Client(base_url=daemon.url, timeout=DEADLINE, headers={"x-session-id": "s"}) as client:
        body = {"model": "alpha", "messages": [{"role": "user", "content": script(Call("slow"))}], "stream": True}
        with client.stream("POST", "/v1/chat/completions", json=body):
            wait_until(lambda: shop.ledger(daemon.folder))
            daemon.kill()
        daemon.restart()
        (run,) = client.get("/api/v1/runs").json()["items"]
        assert (run["status"], run["error"]["code"]) == ("failed", "interrupted")
        body = {"model": "alpha", "messages": [{"role": "user", "content": "hi"}]}
        assert (
            client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]
            == "alpha says: hi"
        )
    assert shop.ledger(daemon.folder) == ["started slow"]


@pytest.mark.parametrize("count", [pytest.param(3, marks=pytest.mark.slow), pytest.param(8, marks=pytest.mark.soak)])
def test_processes_that_start_together_on_a_new_file_all_store_their_turns(tmp_path, count):
    config = write_manifest(tmp_path, MANIFEST, {"dawdle.py": DAWDLE})

    def run(number):
        prompt = script(*(Call("pay", order_id=number * 10 + n) for n in range(3)), Say("done"))
        done = run_cli("run", config, "alpha", prompt, "--session", "shared")
        return done.stdout, done.returncode

    with ThreadPoolExecutor(count) as threads:
        assert list(threads.map(run, range(count))) == [("done\n", 0)] * count
    turns = [int(line.split()[1]) // 10 for line in shop.ledger(tmp_path)]
    assert turns == [number for number in dict.fromkeys(turns) for _ in range(3)]  # none was mixed with another
    assert len(turns) == 3 * count
