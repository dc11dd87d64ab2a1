"""The manual's commands that start programs of their own. A test puts its servers in place of the reader's."""

import json
import os
import re
import shlex
import shutil
import stat
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

import httpx2
import pytest

from agentpool.manifest import load_manifest
from tests.examples import opensearch
from tests.examples.google import Google
from tests.manual.examples import examples, serving, sh
from tests.protocols.opencode.terminal import attach
from tests.support import opencode
from tests.support.daemon import DEADLINE, free_port, is_listening, run_cli, wait_until, write_manifest
from tests.support.programs import require
from tests.support.site import Site
from tests.support.upstream import Call, Output, Say, script
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.soak

READERS_DATABASE = "postgresql://agentpool@db.internal/agentpool"
PRIVATE = shutil.ignore_patterns(".*", "__pycache__", "node_modules")


@pytest.fixture
def shop(tmp_path):
    """A folder with the tutorial's files."""
    require("curl", "it tells when a daemon is ready")
    (tmp_path / "agents.yml").write_text(examples("tutorial", "yaml")[0], encoding="utf-8")
    (tmp_path / "shop.py").write_text(examples("tutorial", "python")[0], encoding="utf-8")
    return tmp_path


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "configs", tmp_path / "configs", ignore=PRIVATE)
    return tmp_path


@pytest.fixture
def provider(upstream):
    """Gives the variables under which each request is answered by the next of these scripts, or by the last."""
    scripts = []

    def answer(request):
        body = request.json
        asked = [message for message in body["messages"] if message["role"] == "user"][-1]
        asked["content"] = scripts.pop(0) if scripts[1:] else scripts[0]
        reply = httpx2.post(f"{upstream.url}/chat/completions", json=body, timeout=DEADLINE)
        return reply.status_code, reply.content, {"Content-Type": reply.headers["content-type"]}

    def playing(*given):
        scripts.extend(given)
        return {"OPENAI_BASE_URL": site.url, "OPENAI_API_KEY": "unused", "AGENTPOOL_MODEL": "openai:alpha"}

    with Site(answer) as site:
        yield playing


def call(daemon, path, headers=None, **body):
    response = httpx2.post(f"{daemon.url}/api/v1{path}", json=body, headers=headers, timeout=DEADLINE)
    assert response.is_success, f"{response.text}\n{daemon.log()}"
    return response.json()


def test_a_hangup_reloads_the_manifest(shop):
    with serving(examples("operation", "sh")[0], shop) as daemon:
        wait_until(lambda: "Reloaded the manifest" in daemon.log())


def test_four_workers_serve(shop):
    with serving(examples("deploy", "sh")[0], shop) as daemon:
        wait_until(lambda: "Worker 4 is ready" in daemon.log())
        assert call(daemon, "/agents/desk/invoke", input="Order 7?")["output"] == "Order 7 has shipped."


def test_a_waiting_approval_moves_to_postgres(shop, postgres):
    [approval] = json.loads(run_cli("run", shop / "agents.yml", "desk", "Refund 7", "--json").stdout)["approvals"]
    with serving(examples("deploy", "sh")[2].replace(READERS_DATABASE, postgres.new_database()), shop) as daemon:
        assert call(daemon, f"/approvals/{approval['id']}/approve")["output"] == "Order 7 is refunded."
        wait_until(lambda: "Database: postgresql://" in daemon.log())


def test_two_replicas_share_an_approval(shop, postgres):
    commands = examples("deploy", "sh")[1].replace(READERS_DATABASE, postgres.new_database())
    with serving(commands, shop) as one, serving(commands, shop) as other:
        [approval] = call(one, "/agents/desk/invoke", input="Refund 7")["approvals"]
        assert call(other, f"/approvals/{approval['id']}/approve")["output"] == "Order 7 is refunded."
        wait_until(lambda: "Database: postgresql://" in other.log())


def test_opencode_attaches_and_runs(shop, tmp_path_factory):
    serve, terminal_ui, run = examples("opencode", "sh")[0].splitlines()
    env = opencode.offline_env(home := tmp_path_factory.mktemp("home"))
    env["PATH"] += f"{os.pathsep}{Path(opencode.program()).parent}"
    with serving(f"{serve}\n{run} </dev/null", shop, **env) as daemon:
        assert "Order 7 has shipped." in daemon.printed
        words = shlex.split(terminal_ui.replace("http://127.0.0.1:8000", daemon.url).replace("$PWD", str(shop)))
        assert words[:2] == ["opencode", "attach"]
        with attach(home, *words[2:]) as terminal:
            terminal.see("Ask anything")
            terminal.enter("And order 8?")
            terminal.see("Order 8 has shipped.")


def test_init_stores_one_described_agent_and_writes_another(tmp_path, provider):
    watch = {"name": "payments", "description": "Watches.", "system_prompt": "Count.", "suggested_query": "How many?"}
    watch |= {"cron": "*/5 * * * *", "alert": {"metric": "error_rate", "operator": "gt", "threshold": 5}}
    lunch = watch | {"name": "lunch", "cron": "0 11 * * 5", "alert": None}
    files = {"payments.py": "def count_errors(): return 3"}
    manifest, commands = (  # that model takes tools only over the Responses API, which the upstream lacks
        text.replace("gpt-6-luna", "alpha")
        for text in (examples("stored-agents", "yaml")[0], examples("stored-agents", "sh")[1])
    )
    write_manifest(tmp_path / "shop", manifest + "server: {allow_private_urls: true}\n", files)
    env = provider(script(Output(watch)), script(Output(lunch))) | {"URL": f"http://127.0.0.1:{free_port()}/hook"}
    printed = sh(commands, tmp_path, typed="y\ny\n", **env)
    assert "Stored payments, with the status active." in printed
    [trigger] = load_manifest(tmp_path / "digest/agents.yml").agents["lunch"].triggers
    assert (trigger.schedule, trigger.timezone) == ("0 11 * * 5", "Europe/Oslo")


def test_the_support_desk_starts(clone, provider):
    with serving(examples("support", "sh")[0], clone, **provider(script(Say("Hello.")))) as daemon:
        wait_until(lambda: "Serving desk, billing" in daemon.log())


def test_the_log_monitor_serves_and_investigates(clone, provider):
    env = provider(script(Call("analyze_logs", service="payments"), Say("Found: {result}")))
    with Site(opensearch.stand_in([])) as search, Site(lambda _: (204, None)) as webhook:
        commands = re.sub(r"OPENSEARCH_URL=\S+", f"OPENSEARCH_URL={search.url}", examples("examples", "sh")[0])
        commands = re.sub(r"ALERT_URL=\S+", f"ALERT_URL={webhook.url}", commands)
        with serving(commands, clone, **env, MONITOR_SCHEDULE="0 0 29 2 *") as daemon:
            assert "There are no lines" in daemon.printed
            wait_until(lambda: "Serving monitor, investigator" in daemon.log())


def test_the_assistant_signs_in_and_reads_the_tasks(clone, provider):
    """curl plays the browser, and the stand-in consents at once."""
    require("curl", "it plays the browser")
    google = Google(())
    google.replies["tasks.tasks.list"] = {"items": [{"id": "t1", "title": "Pay rent"}]}

    def answer(request):
        if request.path == "/consent":
            google.scopes.update(request.query["scope"][0].split())
            granted = urlencode({"code": "granted", "state": request.query["state"][0]})
            return 302, None, {"Location": f"{request.query['redirect_uri'][0]}?{granted}"}
        if b"code=granted" in request.content:
            return 200, {"access_token": "access", "refresh_token": "refresh", "expires_in": 3600}
        return google(request)

    env = provider(script(Call("list_tasks"), Say("{result}")))
    env |= {"BROWSER": "curl --silent --location %s &", "OAUTHLIB_INSECURE_TRANSPORT": "1"}
    with Site(answer) as site:
        client = {"client_id": "c", "client_secret": "s", "auth_uri": f"{site.url}/consent"}
        (clone / "client_secret.json").write_text(
            json.dumps({"installed": client | {"token_uri": f"{site.url}/token"}})
        )
        printed = sh(examples("examples", "sh")[1], clone, typed="My tasks?\n", GOOGLE_API_URL=site.url, **env)
    assert "Pay rent" in printed
    assert stat.S_IMODE((clone / "configs/assistant/.agentpool/google-token.json").stat().st_mode) == 0o600


def test_the_compatibility_files_are_written(tmp_path):
    for folder in ("tests", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=PRIVATE)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    surface, databases = tmp_path / "tests/compatibility/surface.txt", tmp_path / "tests/compatibility/databases"
    for path in (surface, *databases.glob("*.db")):
        path.unlink()
    sh(examples("internals", "sh")[0], tmp_path)
    assert "python agentpool.AgentPool\n" in surface.read_text(encoding="utf-8")
    assert [path.read_bytes()[:6] for path in databases.glob("*.db")] == [b"SQLite"]


@pytest.mark.timeout(1200)
def test_the_demo_sets_itself_up_in_a_fresh_clone(tmp_path):
    """Like the other installs, it needs a package index."""
    demo, _ = (shlex.split(line, comments=True) for line in blocks(ROOT / "README.md", "sh")[0].splitlines())
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path], check=True)
    env = {name: value for name, value in os.environ.items() if not name.startswith("AGENTPOOL_")}
    with subprocess.Popen([*demo, "--port", str(port := free_port())], cwd=tmp_path, env=env) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port), 900)
            url = f"http://127.0.0.1:{port}/api/v1/agents/desk/invoke"
            assert "is on its way" in httpx2.post(url, json={"input": "Order 7?"}, timeout=DEADLINE).json()["output"]
        finally:
            process.terminate()
