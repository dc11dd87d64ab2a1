import httpx2
import pytest

from tests.protocols.agui.client import Agent, node_client
from tests.support.daemon import DEADLINE, Daemon, write_manifest

MANIFEST = """
_model: &model {base_url: "${UPSTREAM_URL}", api_key: key}
_tools: &tools
  - {import_path: shop.refund, requires_confirmation: true}
  - {import_path: shop.find_order}
  - {import_path: shop.broken}
  - {import_path: own.add_item}
server: {allow_private_urls: true}
responses:
  Verdict: {response_schema: {type: inline, fields: {ok: {type: bool}}}}
agents:
  desk:
    model: {<<: *model, identifier: "openai:desk"}
    system_prompt: You run the desk.
    tools: *tools
    workers: [{name: panel}]
  alpha: {model: {<<: *model, identifier: "openai:alpha"}, tools: *tools}
  beta: {model: {<<: *model, identifier: "openai:beta"}, tools: *tools}
  curious: {model: {<<: *model, identifier: "openai:curious"}, tools: [{type: question}]}
  critic: {model: {<<: *model, identifier: "openai:critic"}, output_type: Verdict}
teams:
  panel: {mode: parallel, members: [alpha, beta]}
  outer: {mode: sequential, members: [panel]}
graph:
  name: each
  steps: [{id: split, function: own.split}, {id: ask, agent: alpha}]
  edges: [{from: start, to: split}, {from: split, to: ask, map: true}, {from: ask, to: end}]
"""

OWN = '''
from pydantic_ai import RunContext

from agentpool import AgentContext


async def add_item(ctx: RunContext[AgentContext], item: str | None) -> str:
    """Add to the cart."""
    state = ctx.deps.state or {}
    await ctx.deps.set_state({**state, "cart": [*state.get("cart", []), item]})
    return "added"


def split(text):
    return text.split(",")
'''


@pytest.fixture(scope="package")
def daemon(upstream, tmp_path_factory):
    config = write_manifest(tmp_path_factory.mktemp("agui"), MANIFEST, {"own.py": OWN})
    with Daemon(config, "--protocol", "agui", "--protocol", "rest") as daemon:
        yield daemon


@pytest.fixture(scope="package")
async def client():
    async with node_client() as client:
        yield client


@pytest.fixture(scope="package")
async def http(daemon):
    async with httpx2.AsyncClient(base_url=daemon.url, timeout=DEADLINE) as http:
        yield http


@pytest.fixture
def connect(client, daemon):
    """Makes an `HttpAgent` for a node, on a new thread or the given one."""
    return lambda node="desk", thread=None: Agent(client, f"{daemon.url}/agui/{node}", thread)


@pytest.fixture
def reload(http):
    async def reload(agent):
        return (await http.get(f"{agent.url}/threads/{agent.thread}")).raise_for_status().json()

    return reload
