import pytest

from tests.accounts.clients import MANIFEST, Shop
from tests.store.conftest import new_store, open_pool, store
from tests.support.daemon import write_manifest

__all__ = ["new_store", "open_pool", "store"]


@pytest.fixture
def config(tmp_path):
    return write_manifest(tmp_path, MANIFEST)


@pytest.fixture
async def shop(open_pool):
    """On a SQLite file."""
    return Shop(await open_pool())


@pytest.fixture
async def either_shop(open_pool, store):
    """On SQLite, and on PostgreSQL."""
    return Shop(await open_pool(db=store.url))
