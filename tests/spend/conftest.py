from tests.store.conftest import new_store, store
from tests.support.pool_fixtures import open_pool

__all__ = ["new_store", "open_pool", "store"]
