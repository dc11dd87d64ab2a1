"""A `cost_limit` holds for the models that LangChain and LangGraph agents call."""

import pytest
from langchain.agents import create_agent
from langchain_core.output_parsers import StrOutputParser

from agentpool import AgentPool, RunError

PRICED = {"house": {"identifier": "openai:house", "api_key": "unused", "price": {"input": 10**6, "output": 10**6}}}


@pytest.fixture(params=["chain", "graph"])
def ask(request, model):
    async def ask(name, **manifest):
        pool = AgentPool({"agents": {"other": {"model": "scripted"}}, **manifest}, db="memory")
        pool.register(
            model(name) | StrOutputParser() if request.param == "chain" else create_agent(model(name)), name="it"
        )
        async with pool:
            return await pool["it"].run("hello")

    return ask


async def test_a_listed_model_has_its_cost_and_another_has_none(ask):
    assert (await ask("gpt-4o-mini", limits={"cost_limit": 1})).usage.cost > 0
    usage = (await ask("house")).usage
    assert (usage.requests, usage.cost) == (1, None)


async def test_the_limit_is_reached_at_the_price_of_a_variant(ask):
    with pytest.raises(RunError, match="cost_limit is 1") as raised:
        await ask("house", limits={"cost_limit": 1}, model_variants=PRICED)
    assert raised.value.failure.code == "limit_exceeded"


async def test_an_unknown_price_fails_the_run_under_a_limit(ask):
    with pytest.raises(RunError, match="'house' has no known price"):
        await ask("house", limits={"cost_limit": 1})
