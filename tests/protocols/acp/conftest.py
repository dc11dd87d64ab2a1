import pytest

from agentpool import AgentPool
from tests.support.acp_client import EVERYTHING, SCHEMA, connect_editor, start_editor
from tests.support.daemon import Daemon, write_manifest

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: key}
  aide: {identifier: "openai:clerk", base_url: "${UPSTREAM_URL}", api_key: key}
server: {max_body_size: 6MB}
agents:
  desk:
    model: house
    workers: [clerk]
    tools:
      - shop.find_order
      - {import_path: shop.refund, requires_confirmation: true}
      - {import_path: shop.refund, name: pay, requires_confirmation: true}
      - shop.slow
      - shop.slow_async
      - shop.noisy
      - shop.broken
  clerk:
    model: aide
    tools: [{import_path: shop.refund, requires_confirmation: true}]
teams:
  back: {mode: sequential, members: [clerk]}
  office: {mode: parallel, members: [desk, back]}
"""

CODER = """
model_variants:
  house: {identifier: "openai:coder", base_url: "${UPSTREAM_URL}", api_key: key, context_window: 100000}
  aide: {identifier: "openai:clerk", base_url: "${UPSTREAM_URL}", api_key: key}
server: {max_body_size: 1MB}
commands:
  review: "Review {arguments}."
  letter: {content: Write a letter., description: A letter, agent: clerk}
agents:
  coder:
    model: house
    workers: [clerk]
    tools: [{type: file_access}, {type: bash}, {type: plan}, {type: question}]
  clerk:
    model: aide
    tools: [{import_path: shop.refund, requires_confirmation: true}]
teams:
  back: {mode: sequential, members: [clerk]}
"""


@pytest.fixture(scope="session", autouse=True)
def protocol_schema(node):
    """ACP's JSON Schema, which is installed with the npm clients."""
    assert SCHEMA.exists()


@pytest.fixture
def config(tmp_path):
    return write_manifest(tmp_path, MANIFEST)


@pytest.fixture(scope="package")
async def editor(tmp_path_factory):
    """One process for all tests that do not end it."""
    config = write_manifest(tmp_path_factory.mktemp("acp"), MANIFEST)
    async with start_editor(config) as editor:
        yield editor


@pytest.fixture(scope="package")
def daemon(upstream, tmp_path_factory):
    config = write_manifest(tmp_path_factory.mktemp("coder"), CODER)
    with Daemon(config, "--protocol", "acp", "--protocol", "rest") as daemon:
        yield daemon


@pytest.fixture
async def ide(daemon):
    """An editor on the daemon that declares every capability."""
    async with connect_editor(daemon, offers=EVERYTHING) as editor:
        yield editor


@pytest.fixture
async def plain(daemon):
    """An editor on the daemon that declares no capabilities."""
    async with connect_editor(daemon) as editor:
        yield editor


@pytest.fixture
async def session(editor):
    return await editor.new_session()


@pytest.fixture
async def other_client(editor):
    """Another pool on the shared process's database."""
    async with AgentPool(editor.folder / "agents.yml") as pool:
        yield pool
