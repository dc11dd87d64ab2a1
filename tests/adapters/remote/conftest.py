import uuid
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


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    """Opens a pool whose agent `it` has this manifest entry. Pools with the same `folder` share a database."""

    def serve(folder=None, **entry):
        manifest = {"agents": {"it": entry, "echo": {"model": "scripted"}}, "server": {"drain_timeout": 0}}
        return AgentPool(manifest, db=f"sqlite:///{folder or tmp_path_factory.mktemp('pool')}/agents.db")

    return serve


@pytest.fixture
def session():
    """A new session's id, for the tests that share a pool."""
    return uuid.uuid4().hex
