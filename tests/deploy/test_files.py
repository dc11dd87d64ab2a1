"""What is in `deploy/` fits the daemon. No container runs here."""

import json
import re
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
import yaml

from agentpool.runs.dispatcher import STOP_TIMEOUT
from agentpool_server.cli.process import THREAD_GRACE
from agentpool_server.daemon import CLOSE_TIMEOUT
from tests.support.daemon import DEADLINE, child_env, free_port, is_listening, wait_until, write_manifest
from tests.support.programs import require
from tests.support.replicas import Replicas

ROOT = Path(__file__).parents[2]
KEY = "a-key-for-the-tests-of-deploy"
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
MANIFEST = (ROOT / "deploy/agents.yml").read_text()
POD = yaml.safe_load((ROOT / "deploy/kubernetes/deployment.yaml").read_text())["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]


@pytest.fixture(scope="module")
def redis_url():
    program, port = require("redis-server", "scripts/test installs it"), free_port()
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_listening(port))
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def replicas(tmp_path_factory, postgres, redis_url):
    """The services of compose.yaml, as plain processes."""
    config = write_manifest(tmp_path_factory.mktemp("deploy"), MANIFEST)
    env = {"AGENTPOOL_KEY": KEY, "AGENTPOOL_RATE": "3/hour", "REDIS_URL": redis_url}
    with Replicas(config, postgres.new_database(), "--protocol", "rest", env=env) as replicas:
        yield replicas


@pytest.mark.slow
def test_replicas_share_one_rate_limit_through_redis(replicas):
    with httpx2.Client(headers={"x-api-key": KEY}, timeout=DEADLINE, trust_env=False) as http:
        targets = replicas[0], replicas[1], replicas, replicas[0], replicas[1]
        answers = [http.post(f"{to.url}/api/v1/agents/assistant/invoke", json={"input": "Hi"}) for to in targets]
    assert [answer.status_code for answer in answers] == [200, 200, 200, 429, 429]
    assert 0 < int(answers[-1].headers["retry-after"]) <= 3600


@pytest.mark.slow
@pytest.mark.parametrize("probe", ["startupProbe", "readinessProbe", "livenessProbe"])
def test_a_probe_needs_no_key_and_may_name_the_pod_by_its_address(replicas, probe):
    url = replicas[0].url + CONTAINER[probe]["httpGet"]["path"]
    assert httpx2.get(url, headers={"host": "10.1.2.3:8000"}, timeout=DEADLINE, trust_env=False).status_code == 200


@pytest.mark.slow
def test_the_images_health_check_passes_only_with_a_daemon(replicas):
    _, *arguments = json.loads(re.search(r"HEALTHCHECK .*\n +CMD (.*)", DOCKERFILE)[1])

    def passes(port):
        command = [sys.executable, *(argument.replace("8000", str(port)) for argument in arguments)]
        return subprocess.run(command, env=child_env(), capture_output=True, timeout=DEADLINE).returncode == 0

    assert passes(replicas[0].port)
    assert not passes(free_port())


def test_the_grace_periods_outlast_the_drain():
    closing = 2 * STOP_TIMEOUT + CLOSE_TIMEOUT + THREAD_GRACE  # for the runs, DBOS, the responses and tools' threads
    needed = yaml.safe_load(MANIFEST)["server"]["drain_timeout"] + closing
    _, pause = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    service = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]["agentpool"]
    assert POD["terminationGracePeriodSeconds"] > int(pause) + needed
    assert int(service["stop_grace_period"].removesuffix("s")) > needed


def test_the_build_is_given_exactly_the_files_that_it_copies():
    copied = {
        path for paths in re.findall(r"^COPY (?!--from)(.*) ", DOCKERFILE, re.MULTILINE) for path in paths.split()
    }
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / path).exists() for path in copied)
