"""One manifest with every section, served by one daemon."""

import sys
import time

import httpx2
import jwt
import openai
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from tests.security.test_authentication import provider
from tests.security.test_limits import listening
from tests.support import mcp_server
from tests.support.daemon import DEADLINE, free_port
from tests.support.shop import ledger
from tests.support.upstream import Call, Output, Say, script

MANIFEST = """
default_agent: desk
storage: {url: "${DATABASE_URL:-sqlite:///.agentpool/desk.db}", retention: 90d}
resilience:
  retry: {attempts: 4, initial_delay: 1s, max_delay: 8s}
  circuit_breaker: {failures: 5, reset_after: 30s}
middleware: []
model_variants:
  house: {identifier: "openai:gpt-5-mini", base_url: "${UPSTREAM_URL}", api_key: "${MODEL_KEY:-none}"}
  sturdy: {type: fallback, models: [house, "anthropic:claude-sonnet-4-5"]}
responses:
  Verdict: {response_schema: {type: inline, fields: {ok: {type: bool}, notes: {type: str}}}}
  Errors: {response_schema: {type: inline, fields: {error_rate: {type: float}}}}
agents:
  desk:
    model: house
    memory: {type: sliding_window, max_messages: 40}
    usage_limits: {request_limit: 25, cost_limit: 0.5}
    tools:
      - {import_path: shop.find_order, category: read_only, permission_level: basic}
      - {import_path: shop.refund, requires_confirmation: true}
      - {type: subagent, agents: [researcher, brief]}
    mcp_servers:
      - {type: streamable-http, url: "${CRM_URL}", requires_confirmation: [record]}
  researcher: {model: house}
  writer: {model: sturdy}
  critic: {model: {identifier: "openai:critic", base_url: "${UPSTREAM_URL}"}, output_type: Verdict}
  monitor:
    model: house
    output_type: Errors
    triggers:
      - {type: time, schedule: "0 0 29 2 *", timezone: Europe/Oslo, prompt: Check the payment error rate.}
    alerts:
      - {metric: error_rate, operator: gt, threshold: 5, webhook: "${NOWHERE}/alerts", format: discord}
  coder: {type: acp, command: "${PYTHON}", args: [-c, pass]}
  partner: {type: a2a, url: "${NOWHERE}/a2a"}
  widget: {type: agui, endpoint: "${NOWHERE}/agui"}
  shout: {type: python, import_path: voice.shout}
teams:
  brief: {mode: sequential, members: [researcher, writer]}
  panel: {mode: parallel, members: [researcher, desk]}
graph:
  name: polish
  max_steps: 12
  output: draft
  steps:
    - {id: draft, agent: brief, prompt_template: "{{ input }} {% if steps.check %}{{ steps.check.notes }}{% endif %}"}
    - {id: check, agent: critic}
  edges:
    - {from: start, to: draft}
    - {from: draft, to: check}
    - {from: check, to: draft, condition: "!output.ok"}
    - {from: check, to: end, condition: output.ok}
server:
  public_url: "${PUBLIC_URL:-http://127.0.0.1:8000}"
  cors_origins: ["http://localhost:3000"]
  allow_private_urls: false
  local_user: {user: ops, workspace: shop}
  auth:
    jwt: {jwks_url: "${JWKS_URL}", issuer: us, audience: agentpool}
    api_keys:
      - {key: ops-key-0123456789, user: ops, workspace: shop, roles: [admin]}
      - {key: site-key-0123456789, user: site, workspace: shop, agents: [desk], can_approve: false}
  rate_limits: {per_user: 60/minute, per_agent: 600/minute}
"""

FILES = {"voice.py": "def shout(text: str) -> str:\n    return text.upper()\n"}
SIGNING_KEY = ec.generate_private_key(ec.SECP256R1())

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    with provider({"one": SIGNING_KEY}) as (jwks, _), listening(sys.executable, mcp_server.__file__, "--port") as crm:
        nowhere = f"http://127.0.0.1:{free_port()}"
        env = {"JWKS_URL": jwks, "CRM_URL": f"http://127.0.0.1:{crm}/mcp", "NOWHERE": nowhere}
        yield start_module_daemon(
            MANIFEST, files=FILES, env=env | {"ANTHROPIC_API_KEY": "none", "ANTHROPIC_BASE_URL": nowhere}
        )


@pytest.fixture(scope="module")
def ops(daemon):
    headers = {"x-api-key": "ops-key-0123456789"}
    with httpx2.Client(base_url=f"{daemon.url}/api/v1", headers=headers, timeout=DEADLINE) as client:
        yield client


@pytest.mark.soak
def test_each_kind_of_node_answers_or_says_why_not(ops):
    def run(node, text="Hi", how="invoke"):
        return ops.post(f"/agents/{node}/{how}", json={"input": text}).json()

    assert run("shout")["output"] == "HI"
    assert run("brief")["output"] == "gpt-5-mini says: gpt-5-mini says: Hi"
    assert run("panel")["status"] == "completed"
    assert "5" in run("desk", script(Call("add", a=2, b=3), Say("{result}")))["output"]
    assert run("monitor", script(Output({"error_rate": 1})), "trigger")["output"] == {"error_rate": 1}
    assert run("polish", script(critic=[Output({"ok": True, "notes": ""})]))["status"] == "completed"
    assert [run(node)["status"] for node in ("coder", "partner", "widget")] == ["failed"] * 3


def test_a_site_asks_and_an_admin_approves(daemon, ops):
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="site-key-0123456789") as site:
        assert [model.id for model in site.models.list()] == ["desk"]
        asking = [{"role": "user", "content": script(Call("refund", order_id=7), Say("{result}"))}]
        question = site.chat.completions.create(model="desk", messages=asking).choices[0].message.content
    [approval] = ops.get("/approvals").json()["items"]
    assert approval["id"] in question and ledger(daemon.folder) == []
    assert ops.post(f"/approvals/{approval['id']}/approve").json()["status"] == "completed"
    assert ledger(daemon.folder) == ["refund 7"]


def test_a_user_with_a_jwt_is_offered_every_node(daemon):
    claims = {"sub": "ann", "iss": "us", "aud": "agentpool", "exp": time.time() + 600}
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key=jwt.encode(claims, SIGNING_KEY, "ES256")) as ann:
        assert len(ann.models.list().data) == 12
