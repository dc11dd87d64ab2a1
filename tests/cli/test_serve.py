import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil
import pytest

from tests.support.daemon import AGENTPOOL, DEADLINE, child_env, run_cli, wait_until, write_manifest
from tests.support.upstream import Hold, script


def ask(daemon, prompt):
    body = {"model": "desk", "messages": [{"role": "user", "content": prompt}]}
    return httpx2.post(f"{daemon.url}/v1/chat/completions", json=body, timeout=DEADLINE, trust_env=False)


def is_draining(daemon):
    return httpx2.get(f"{daemon.url}/readiness", timeout=DEADLINE, trust_env=False).status_code == 503


@pytest.mark.slow
def test_a_signal_lets_runs_finish_and_a_second_one_does_not(config, start_daemon, upstream):
    daemon = start_daemon(config, "--protocol", "openai")
    assert f"{daemon.url}/v1" in daemon.log and str(config.parent / ".agentpool" / "agents.db") in daemon.log
    assert "no language model: echo\n" in daemon.log
    finishing, endless = Hold(), Hold()
    with ThreadPoolExecutor() as threads:
        finished, cut = (threads.submit(ask, daemon, script(hold)) for hold in (finishing, endless))
        wait_until(lambda: upstream.is_holding(finishing) and upstream.is_holding(endless))
        os.kill(daemon.pid, signal.SIGTERM)
        wait_until(lambda: is_draining(daemon))
        assert ask(daemon, "too late").status_code == 503
        upstream.release(finishing)
        assert finished.result().json()["choices"][0]["message"]["content"] == "so far and the rest"
        assert daemon.terminate() == 0
        assert cut.result().status_code == 503
    assert "HTTP Request" not in daemon.log


def test_a_port_in_use_is_one_line(config):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run_cli("serve", config, "--port", port := taken.getsockname()[1])
    (line,) = done.stderr.splitlines()
    assert (done.returncode, f"127.0.0.1:{port}" in line, "in use" in line) == (1, True, True)


def test_other_machines_are_let_in_only_on_request(tmp_path):
    done = run_cli("serve", write_manifest(tmp_path, "agents: {desk: {model: scripted}}"), "--host", "0.0.0.0")
    assert (done.returncode, "--allow-anonymous" in done.stderr) == (2, True)


def test_an_unknown_protocol_is_bad_usage(config):
    done = run_cli("serve", config, "--protocol", "gopher", "--port", 0)
    assert (done.returncode, "no protocol 'gopher'" in done.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "stop",
    [lambda process: process.stdin.close(), pytest.param(subprocess.Popen.terminate, marks=pytest.mark.soak)],
    ids=["eof", "term"],
)
def test_stdio_carries_only_protocol_and_leaves_no_child(tmp_path, stop):
    manifest = """
    agents:
      desk: {model: scripted, tools: [loud.tool], mcp_servers: ["${PYTHON} mcp_server.py"]}
    """
    loud = """
    import subprocess
    print("printed noise")
    subprocess.run("cat; echo a child makes noise", shell=True)
    def tool() -> None: ...
    """
    command = [AGENTPOOL, "serve", write_manifest(tmp_path, manifest, {"loud.py": loud}), "--protocol", "acp"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, env=child_env(), text=True, **pipes) as process:
        try:
            request = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": 1}}
            print(json.dumps(request), file=process.stdin, flush=True)
            assert "result" in json.loads(process.stdout.readline())
            children = wait_until(psutil.Process(process.pid).children)
            stop(process)
            assert (process.wait(DEADLINE), process.stdout.read()) == (0, "")
        finally:
            process.kill()
        log = process.stderr.read()
    assert "printed noise" in log and "a child makes noise" in log and "Traceback" not in log
    assert not any(child.is_running() for child in children)
