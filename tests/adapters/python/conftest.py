from contextlib import asynccontextmanager

import pytest
from langchain_openai import ChatOpenAI
from openai import DefaultAsyncHttpxClient

from agentpool import AgentPool, AnswerNeeded


@pytest.fixture
def serving(tmp_path):
    """Opens a pool in which an object is the agent `it`. All of a test's pools share one database."""

    @asynccontextmanager
    async def serve(agent, shared_deps=None, **others):
        manifest = {"agents": {"echo": {"model": "scripted"}}, "server": {"drain_timeout": 0}}
        pool = AgentPool(manifest, db=f"sqlite:///{tmp_path}/agents.db", shared_deps=shared_deps)
        for name, source in {"it": agent, **others}.items():
            pool.register(source, name=name)
        async with pool:
            yield pool

    return serve


@pytest.fixture
def asked():
    """The interrupts at which a run stops."""

    async def interrupts_of(running):
        with pytest.raises(AnswerNeeded) as waiting:
            await running
        return waiting.value.interrupts

    return interrupts_of


@pytest.fixture
async def model(upstream):
    """Makes LangChain chat models that the scripted provider answers."""
    async with DefaultAsyncHttpxClient() as client:
        yield lambda name="desk": ChatOpenAI(
            model=name, base_url=upstream.url, api_key="unused", http_async_client=client, stream_usage=True
        )
