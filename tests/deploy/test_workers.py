"""`serve --workers`: several daemons behind one port."""

import os
import re
import signal

import httpx2
import psutil
import pytest

from tests.support import shop
from tests.support.daemon import DEADLINE, is_listening, run_cli, wait_until, write_manifest
from tests.support.upstream import Call, Hold, Say, script

pytestmark = pytest.mark.slow

MANIFEST = """
server: {drain_timeout: 600}
agents:
  desk:
    model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}"}
    tools: [shop.refund]
"""


def start(start_daemon, *args):
    daemon = start_daemon(MANIFEST, "--workers", "2", "--protocol", "rest", *args)
    wait_until(lambda: "Serving desk" in daemon.log)
    return daemon


def workers_of(daemon):
    return psutil.Process(daemon.pid).children()


def is_gone(worker):
    try:
        return worker.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def get(daemon, path):
    return httpx2.get(f"{daemon.url}{path}", timeout=DEADLINE, trust_env=False)


def begin(daemon, upstream, *steps):
    """Start a run that stops at a hold after the steps. Gives its address, the hold, and the worker that has it."""
    prompt = script(*steps, hold := Hold(), Say("done"))
    with httpx2.Client(base_url=daemon.url, timeout=DEADLINE, trust_env=False) as client:
        response = client.post("/api/v1/agents/desk/invoke", json={"input": prompt, "wait": False})
        ours = response.extensions["network_stream"].get_extra_info("client_addr")
        [owner] = [worker for worker in workers_of(daemon) if ours in [c.raddr for c in worker.net_connections()]]
    wait_until(lambda: upstream.is_holding(hold))
    return f"/api/v1/runs/{response.json()['run_id']}", hold, owner


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgres", marks=pytest.mark.soak)])
def test_workers_survive_a_kill_reload_together_and_drain(start_daemon, upstream, database, request):
    db = ["--db", request.getfixturevalue("postgres").new_database()] if database == "postgres" else []
    daemon = start(start_daemon, *db)
    survive_a_kill(daemon, upstream)
    reload_together(daemon)
    label_their_metrics(daemon)
    drain(daemon, upstream)
    assert daemon.log.count("Database: ") == 1


def survive_a_kill(daemon, upstream):
    run, hold, owner = begin(daemon, upstream, Call("refund", order_id=7))
    owner.kill()
    wait_until(lambda: "ended by signal 9" in daemon.log)
    upstream.release(hold)
    wait_until(lambda: get(daemon, run).json()["status"] == "completed")
    assert shop.ledger(daemon.folder) == ["refund 7"]
    wait_until(lambda: daemon.log.count("is ready, as process") == 3)
    assert len(workers_of(daemon)) == 2


def reload_together(daemon):
    daemon.config.write_text(daemon.config.read_text().replace("agents:", "agents:\n  extra: {model: scripted}"))
    os.kill(daemon.pid, signal.SIGHUP)
    wait_until(lambda: len(re.findall("Reloaded the manifest.*extra", daemon.log)) == 2)


def label_their_metrics(daemon):
    seen = set()
    with httpx2.Client(base_url=daemon.url, timeout=DEADLINE, trust_env=False) as scraper:

        def has_seen_both():
            seen.update(re.findall(r'process_open_fds{worker="(\d)"}', scraper.get("/metrics").text))
            return seen == {"1", "2"}

        wait_until(has_seen_both)


def drain(daemon, upstream):
    """As Ctrl-C and systemd do it, to every process: that must count as one signal."""
    supervisor, workers = psutil.Process(daemon.pid), workers_of(daemon)
    run, hold, owner = begin(daemon, upstream)
    os.killpg(daemon.pid, signal.SIGTERM)
    wait_until(lambda: [worker for worker in workers if not is_gone(worker)] == [owner])
    wait_until(lambda: get(daemon, "/readiness").status_code == 503)
    with httpx2.stream("GET", f"{daemon.url}{run}/events", timeout=DEADLINE, trust_env=False) as events:
        upstream.release(hold)
        assert "run_completed" in events.read().decode()
    wait_until(lambda: is_gone(supervisor))
    assert daemon.terminate() == 0
    assert is_gone(owner)


@pytest.mark.soak
def test_a_second_signal_cuts_the_drain_short(start_daemon, upstream):
    daemon = start(start_daemon)
    workers = workers_of(daemon)
    _, hold, _ = begin(daemon, upstream)
    os.kill(daemon.pid, signal.SIGTERM)
    wait_until(lambda: daemon.log.count("Stopping.") == 2)
    assert daemon.terminate() == 0
    assert all(map(is_gone, workers))
    wait_until(lambda: upstream.hung_up(hold))


@pytest.mark.soak
def test_no_worker_outlives_a_supervisor_that_is_killed(start_daemon, upstream):
    daemon = start(start_daemon)
    workers = workers_of(daemon)
    begin(daemon, upstream)
    daemon.kill()
    wait_until(lambda: all(map(is_gone, workers)))
    assert not is_listening(daemon.port)


@pytest.mark.soak
def test_a_worker_that_cannot_start_ends_the_daemon_with_its_status(tmp_path):
    config = write_manifest(tmp_path, "agents: {desk: {model: scripted, tools: [shop.missing]}}")
    done = run_cli("serve", config, "--workers", "2", "--port", "0", "--protocol", "rest")
    assert (done.returncode, done.stdout) == (2, "")
    assert "missing" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("options", "reason"),
    [(["--port", "0", "--db", "memory"], "in memory"), (["--protocol", "acp"], "Add --port")],
)
def test_workers_need_a_port_and_a_database_to_share(tmp_path, options, reason):
    done = run_cli("serve", write_manifest(tmp_path, "agents: {desk: {model: scripted}}"), "--workers", "2", *options)
    assert done.returncode == 2
    assert reason in done.stderr
