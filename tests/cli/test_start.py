"""Start-up stays quick: a daemon imports only what it uses, and answers while other protocols load."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.support.daemon import DEADLINE, Daemon, is_listening, write_manifest
from tests.support.upstream import Call, Say, script

pytestmark = pytest.mark.slow

# Each takes megabytes, or tenths of a second, that only users of its feature should pay.
HEAVY = {
    *("a2a", "acp", "ag_ui", "mcp", "mcp_types", "sse_starlette", "google", "grpc"),
    *("anthropic", "langchain_core", "langgraph", "pydantic_evals"),
    *("alembic", "dbos", "psycopg", "sqlalchemy.orm", "redis", "limits"),
    *("cel", "jinja2", "jsonschema", "referencing", "jwt", "cryptography"),
    *("opentelemetry.sdk", "prometheus_client", "psutil", "rich", "pygments", "numpy"),
}

MANIFEST = """
agents:
  desk:
    model: {identifier: "openai:m", base_url: "${UPSTREAM_URL}"}
    tools: [probe.modules]
"""

PROBE = """
import json, pathlib, sys

async def modules() -> str:
    pathlib.Path(__file__).with_name("modules.json").write_text(json.dumps([n for n, m in sys.modules.items() if m]))
    return "listed"
"""

# Stands in for an SDK that is slow to import: the REST API imports it as it loads.
GATED_API = """
import pathlib, time
from starlette.responses import Response
from starlette.routing import Route

here = pathlib.Path(__file__).parent
while not (here / "go").exists():
    time.sleep(0.02)
routes = [Route("/own", lambda request: Response())]
"""


def ask(daemon, prompt):
    body = {"model": "desk", "messages": [{"role": "user", "content": prompt}]}
    return httpx2.post(f"{daemon.url}/v1/chat/completions", json=body, timeout=DEADLINE, trust_env=False)


@pytest.mark.parametrize(
    "options",
    [pytest.param(("--protocol", "openai"), marks=pytest.mark.soak), ()],
    ids=["one protocol", "all protocols"],
)
def test_a_plain_daemon_imports_nothing_heavy_that_it_does_not_use(tmp_path, start_daemon, upstream, options):
    daemon = start_daemon(write_manifest(tmp_path, MANIFEST, {"probe.py": PROBE}), *options, cold=True)
    assert ask(daemon, script(Call("modules"), Say("done"))).status_code == 200
    loaded = set(json.loads((tmp_path / "modules.json").read_text()))
    assert "openai" in loaded
    assert loaded & HEAVY == set()


def test_the_first_protocol_answers_while_the_others_load(tmp_path, monkeypatch):
    files = {"desk/agent.yml": "model: scripted", "desk/api.py": GATED_API}
    folder = write_manifest(tmp_path / "agents", "default_agent: desk", files).parent
    monkeypatch.setattr(Daemon, "_is_ready", lambda daemon: is_listening(daemon.port))
    with Daemon(folder, "--protocol", "openai", "--protocol", "rest") as daemon, ThreadPoolExecutor() as threads:
        try:
            held = threads.submit(httpx2.get, f"{daemon.url}/api/v1/approvals", timeout=DEADLINE, trust_env=False)
            assert ask(daemon, "early").status_code == 200
            assert not held.done()
        finally:
            (folder / "desk/go").touch()
        assert held.result().json() == {"items": [], "next": None}
        assert f"{daemon.url}/api/v1" in daemon.log
