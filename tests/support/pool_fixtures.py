"""Fixtures for tests that use a pool in process: a small shop's manifest, and pools that share its database."""

from contextlib import AsyncExitStack

import pytest

from agentpool import AgentPool
from tests.support.daemon import write_manifest

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: very-secret-key}
  other: {identifier: "openai:other", base_url: "${UPSTREAM_URL}"}
commands:
  review: "Review {arguments} closely."
  tally: {content: Count these., agent: frugal}
responses:
  Verdict: {response_schema: {type: inline, fields: {ok: {type: bool}, score: {type: int}}}}
server: {drain_timeout: 0}
agents:
  desk:
    model: house
    system_prompt: [Be brief., Never guess.]
    tools:
      - {import_path: shop.find_order, category: read_only}
      - {import_path: shop.refund, requires_confirmation: true}
      - {import_path: shop.refund, name: pay}
      - {import_path: shop.slow_async, name: poll, idempotent: true}
      - shop.slow
      - shop.slow_async
      - shop.broken
  judge: {model: house, output_type: Verdict}
  frugal:
    model: house
    usage_limits: {request_limit: 2}
    tools: [shop.find_order, {import_path: shop.refund, requires_confirmation: true}]
"""


@pytest.fixture
def config(tmp_path):
    return write_manifest(tmp_path, MANIFEST)


@pytest.fixture
async def open_pool(config):
    """Starts pools on one database file. They behave like separate processes."""
    async with AsyncExitStack() as stack:

        async def start(*nodes, manifest=config, **options):
            pool = AgentPool(manifest, **options)
            for node in nodes:
                pool.register(node)
            return await stack.enter_async_context(pool)

        yield start


@pytest.fixture
async def pool(open_pool):
    return await open_pool()
