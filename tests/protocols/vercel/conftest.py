import httpx2
import pytest

from tests.protocols.vercel.client import Chat, node_client
from tests.support.daemon import DEADLINE, QUICK_RESILIENCE, Daemon, write_manifest

MANIFEST = """
_model: &model {base_url: "${UPSTREAM_URL}", api_key: key}
knowledge: {handbook: {paths: [returns.md]}}
agents:
  desk:
    model: {<<: *model, identifier: "openai:desk"}
    tools:
      - {import_path: shop.refund, requires_confirmation: true}
      - {import_path: shop.find_order}
      - {type: question}
      - {type: knowledge, bases: [handbook]}
    workers: [{name: clerk}]
  clerk:
    model: {<<: *model, identifier: "openai:clerk"}
    tools: [{import_path: shop.refund, requires_confirmation: true}]
"""


@pytest.fixture(scope="package")
def daemon(upstream, tmp_path_factory):
    files = {"returns.md": "# Teapots\n\nA teapot can be returned within 30 days.\n"}
    config = write_manifest(tmp_path_factory.mktemp("vercel"), MANIFEST + QUICK_RESILIENCE, files)
    with Daemon(config, "--protocol", "vercel", "--protocol", "rest") as daemon:
        yield daemon


@pytest.fixture(scope="package", params=["ai", pytest.param("ai6", marks=pytest.mark.soak)])
async def client(request):
    async with node_client(request.param) as client:
        yield client


@pytest.fixture(scope="package")
async def http(daemon):
    async with httpx2.AsyncClient(base_url=daemon.url, timeout=DEADLINE) as http:
        yield http


@pytest.fixture
def open_chat(client, daemon):
    return lambda id=None, **http: Chat(client, f"{daemon.url}/vercel/desk", id, **http)
