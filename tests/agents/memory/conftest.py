from contextlib import AsyncExitStack

import pytest

from agentpool import AgentPool
from tests.support.provider import Provider
from tests.support.strict_provider import StrictApi, model_for


@pytest.fixture
async def desk_on():
    """Starts an agent whose model is a strict stand-in for a provider's API, and gives both."""
    async with AsyncExitStack() as stack:

        async def start(name, *, model=None, agent=None, **options):
            api = StrictApi(name, **options)
            provider = stack.enter_context(Provider(api))
            tools = [
                "tests.agents.memory.tools.look",
                {"import_path": "tests.agents.memory.tools.gated", "requires_confirmation": True},
            ]
            resilience = {"retry": {"attempts": 1}, "circuit_breaker": {"failures": 1000}}
            desk = {"model": model_for(name, provider.url, resilience=resilience, **model or {}), "tools": tools}
            verdict = {"response_schema": {"type": "inline", "fields": {"ok": {"type": "bool"}}}}
            manifest = {"responses": {"Verdict": verdict}, "agents": {"desk": desk | (agent or {})}}
            api.pool = await stack.enter_async_context(AgentPool(manifest, db="memory"))
            return api.pool["desk"], api

        yield start
