import pytest

from tests.protocols.opencode.client import Contract, connect
from tests.support.daemon import Daemon, write_manifest
from tests.support.opencode import openapi_document

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: key}
  aide: {identifier: "openai:clerk", base_url: "${UPSTREAM_URL}", api_key: key}
commands:
  review: {content: "Review {arguments} closely.", description: Review something}
server: {drain_timeout: 0}
default_agent: desk
agents:
  clerk:
    model: aide
    tools: [{import_path: shop.refund, requires_confirmation: true}, {type: file_access, requires_confirmation: false}]
  desk:
    description: Answers first
    model: house
    workers: [clerk]
    tools:
      - shop.find_order
      - shop.broken
      - {import_path: shop.refund, requires_confirmation: true}
      - {type: file_access}
      - {type: bash}
      - {type: plan}
      - {type: question}
teams:
  office: {mode: sequential, members: [desk, clerk]}
"""


@pytest.fixture(scope="package")
def daemon(upstream, tmp_path_factory):
    with Daemon(write_manifest(tmp_path_factory.mktemp("opencode"), MANIFEST)) as daemon:
        yield daemon


@pytest.fixture(scope="package")
def contract():
    return Contract(openapi_document())


@pytest.fixture
async def client(daemon, contract):
    async with connect(daemon, contract) as client:
        yield client


@pytest.fixture
async def session(client, tmp_path):
    """A session whose folder is `tmp_path`."""
    return await client.new_session(tmp_path)


@pytest.fixture
async def stranger(daemon, contract):
    """A client that came through a proxy, and so is no admin."""
    async with connect(daemon, contract, {"x-forwarded-for": "127.0.0.1"}) as client:
        yield client
