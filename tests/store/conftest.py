import uuid

import pytest

from tests.runs.conftest import config, open_pool
from tests.store.databases import Store

__all__ = ["config", "open_pool"]


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def new_store(request, tmp_path):
    def new():
        if request.param == "postgres":
            return Store(request.getfixturevalue("postgres").new_database())
        path = tmp_path / f"{uuid.uuid4().hex}.db"
        return Store(f"sqlite:///{path}", path)

    return new


@pytest.fixture
def store(new_store):
    return new_store()


@pytest.fixture
async def pool(open_pool, store):
    return await open_pool(db=store.url)
