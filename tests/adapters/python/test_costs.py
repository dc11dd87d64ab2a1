"""The models that LangChain and LangGraph agents call are counted once, and a `cost_limit` holds for them."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import StrOutputParser
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from agentpool import AgentPool, RunError
from tests.support.upstream import Call, script

PRICED = {"house": {"identifier": "openai:house", "api_key": "unused", "price": {"input": 10**6, "output": 10**6}}}


@pytest.fixture(params=["chain", "graph"])
def ask(request, model):
    async def ask(name, prompt="hello", **manifest):
        pool = AgentPool({"agents": {"other": {"model": "scripted"}}, **manifest}, db="memory")
        pool.register(
            model(name) | StrOutputParser() if request.param == "chain" else create_agent(model(name)), name="it"
        )
        async with pool:
            return await pool["it"].run(prompt)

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


async def test_a_calls_arguments_count_towards_the_size_of_a_response(ask):
    with pytest.raises(RunError, match=r"limits\.max_response_size") as raised:
        await ask("house", script(Call("write", text="x" * 2000)), limits={"max_response_size": "1kB"})
    assert raised.value.failure.code == "limit_exceeded"


def graph_of(*nodes):
    return StateGraph(MessagesState).add_sequence(nodes).add_edge(START, nodes[0].__name__).compile()


@pytest.mark.parametrize("tags", [[], ["nostream"]], ids=["streamed", "not streamed"])
@pytest.mark.parametrize("requests", [1, 3])
async def test_an_answer_that_a_node_returns_under_a_new_id_is_counted_once(serving, model, tags, requests):
    async def answer(state):
        answers = await asyncio.gather(*(model().ainvoke(state["messages"], {"tags": tags}) for _ in range(requests)))
        return {"messages": [each.model_copy(update={"id": f"copy-{n}"}) for n, each in enumerate(answers)]}

    async with serving(graph_of(answer)) as pool:
        usage = (await pool["it"].run("hello")).usage
    assert (usage.requests, usage.input_tokens) == (requests, 10 * requests)


async def test_an_answer_that_is_copied_after_a_pause_is_counted_once(serving, model, asked):
    async def draft(state):
        return {"messages": [await model().ainvoke(state["messages"])]}

    def publish(state):
        interrupt("Publish?")
        return {"messages": [state["messages"][-1].model_copy(update={"id": "published"})]}

    async with serving(graph_of(draft, publish)) as pool:
        [question] = await asked(pool["it"].run("hello"))
        usage = (await pool.approve(question.id)).usage
    assert (usage.requests, usage.input_tokens) == (1, 10)


async def test_the_usage_that_a_node_reports_itself_is_counted(serving):
    def answer(state):
        usage = {"input_tokens": 3, "output_tokens": 4, "total_tokens": 7}
        return {"messages": [AIMessage("From another SDK.", usage_metadata=usage)]}

    async with serving(graph_of(answer, ("again", answer))) as pool:
        assert (await pool["it"].run("hello")).usage.total_tokens == 14
