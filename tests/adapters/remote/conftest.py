from contextlib import asynccontextmanager
from functools import partial

import pytest

from agentpool import AgentPool
from tests.adapters.remote.servers import desk_app, served
from tests.support.daemon import write_manifest


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_manifest(tmp_path_factory.mktemp("desk"), "").parent


@pytest.fixture(scope="module")
def adapter(folder, upstream):
    """The endpoint of an agent behind pydantic-ai's AG-UI adapter."""
    with served(partial(desk_app, folder, upstream.url)) as url:
        yield f"{url}/agui"


@pytest.fixture
def serving(tmp_path):
    """Opens a pool in which this entry is the agent `it`. All of a test's pools share one database."""

    @asynccontextmanager
    async def serve(**entry):
        manifest = {"agents": {"it": entry, "echo": {"model": "scripted"}}, "server": {"drain_timeout": 0}}
        async with AgentPool(manifest, db=f"sqlite:///{tmp_path}/agents.db") as pool:
            yield pool

    return serve
