from contextlib import asynccontextmanager

import pytest

from agentpool import AgentPool


@pytest.fixture
def serving(tmp_path):
    """Opens a pool in which this entry is the agent `it`. All of a test's pools share one database."""

    @asynccontextmanager
    async def serve(**entry):
        manifest = {"agents": {"it": entry, "echo": {"model": "scripted"}}, "server": {"drain_timeout": 0}}
        async with AgentPool(manifest, db=f"sqlite:///{tmp_path}/agents.db") as pool:
            yield pool

    return serve
