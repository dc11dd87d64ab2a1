import pytest

from tests.store.conftest import new_store, store
from tests.support.daemon import async_wait_until, write_manifest
from tests.support.pool_fixtures import open_pool
from tests.support.runs import LOCAL

__all__ = ["new_store", "open_pool", "store"]

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: very-secret-key}
server: {drain_timeout: 0}
knowledge:
  handbook: {paths: [handbook], description: Returns and shipping rules, scan_interval: 20ms}
  payroll: {paths: [payroll]}
agents:
  desk: {model: house, tools: [{type: knowledge, bases: [handbook]}]}
  clerk: {model: house, tools: [{type: knowledge, bases: [handbook, payroll]}]}
  plain: {model: house}
teams:
  office: {mode: sequential, members: [clerk]}
"""
FILES = {
    "handbook/returns.md": "# Returns\n\n## Teapots\n\nReturn it within 30 days.\n\n## Tea\n\nOpened tins stay sold.",
    "handbook/shipping/costs.txt": "Shipping to Norway costs 9 dollars. Write an e-mail to ask for more.",
    "payroll/salaries.md": "The sommelier's salary is paid in Norway.",
}


@pytest.fixture
def config(tmp_path):
    return write_manifest(tmp_path, MANIFEST, FILES)


@pytest.fixture
def handbook(config):
    return config.parent / "handbook"


async def ready(pool, name="handbook"):
    """The state of the base, once it is indexed."""

    async def state():
        found = await pool.service.knowledge.state(LOCAL, name)
        return found.status == "ready" and found

    return await async_wait_until(state)


async def search(pool, question, name="handbook", limit=10):
    return (await pool.service.knowledge.search(LOCAL, name, question, limit)).passages


async def sources(pool, question, name="handbook"):
    return [passage.source.removeprefix("handbook/") for passage in await search(pool, question, name)]


async def until_found(pool, question, expected):
    async def is_as_expected():
        return await sources(pool, question) == expected

    await async_wait_until(is_as_expected)
    return await ready(pool)
