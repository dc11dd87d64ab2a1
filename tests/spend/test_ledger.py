"""Every model request gets a row, whoever caused it and however its run ended."""

from functools import partial

import pytest
from langchain.agents import create_agent
from langchain_core.output_parsers import StrOutputParser
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from openai import DefaultAsyncHttpxClient, DefaultHttpxClient
from pydantic_ai import Agent as PydanticAgent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from agentpool import AgentPool, RunError, evals
from agentpool.events import TextDelta
from tests.spend.pools import ADA, CENT, manifest, model, usage
from tests.support.daemon import async_wait_until
from tests.support.runs import LOCAL, events_of, outcome_of, submit
from tests.support.upstream import Call, Cut, Hold, HttpError, Output, Say, script

BUDGETS = pytest.mark.parametrize("budgets", [None, {"per_user": "100/day"}], ids=["no budget", "budget"])


@pytest.fixture
def config():
    agents = {
        "desk": {"model": model("desk")},
        "boss": {"model": model("boss"), "workers": ["desk"]},
        "careful": {"model": {"type": "fallback", "models": [model("first"), model("second")]}},
    }
    return manifest(agents=agents, teams={"pair": {"mode": "parallel", "members": ["desk", "boss"]}})


async def test_members_and_delegates_are_charged_under_their_own_names(open_pool, store):
    pool = await open_pool(db=store.url)
    await outcome_of(pool, run := await submit(pool, script(boss=[Call("ask_desk", prompt="hi")]), "pair", ADA))
    await pool.service.sessions.delete(ADA, run.session_id)
    assert await usage(pool, "user,agent,model", "requests", "input_tokens", "output_tokens", "cost") == {
        "ada desk desk": (2, 20, 10, 2 * CENT),
        "ada boss boss": (2, 20, 10, 2 * CENT),
    }


async def test_retries_and_fallbacks_count_and_a_refused_request_costs_nothing(open_pool):
    pool = await open_pool(db="memory")
    await pool["careful"].run(script(first=[HttpError(500)], second=[Say("here")]))
    assert await usage(pool, "model", "requests", "cost") == {"first": (2, 0), "second": (1, CENT)}


async def test_a_broken_stream_is_charged_by_estimate_each_time(open_pool):
    pool = await open_pool(db="memory")
    with pytest.raises(RunError):
        await pool["desk"].run(script(Cut("word " * 20)))
    [(requests, estimated, tokens)] = (
        await usage(pool, "model", "requests", "estimated_requests", "output_tokens")
    ).values()
    assert requests == estimated >= 1 and tokens == 25 * requests


@BUDGETS
@pytest.mark.parametrize("ending", ["cancel", "delete"])
async def test_a_run_that_is_stopped_pays_for_what_had_arrived(open_pool, budgets, ending):
    pool = await open_pool(manifest=manifest(budgets), db="memory")
    run = await submit(pool, script(Hold("word " * 399 + "last!")))
    async for batch in pool.service.runs.follow(run):
        if any(isinstance(record.event, TextDelta) and "last!" in record.event.text for record in batch):
            break
    await (
        pool.service.runs.cancel(LOCAL, run.id)
        if ending == "cancel"
        else pool.service.sessions.delete(LOCAL, run.session_id)
    )
    charged = await async_wait_until(partial(usage, pool, "agent", "estimated_requests", "output_tokens", "cost"))
    assert charged == {"desk": (1, 500, 100 * CENT)}
    assert all(status.reserved == 0 for status in (await pool.service.usage.budgets(LOCAL)).items)


async def test_a_summary_is_charged_once(open_pool):
    pool = await open_pool(db="memory")
    first = await pool["desk"].run("hello")
    await events_of(pool, await submit(pool, "/compact", session=first.session_id, commands=True))
    assert await usage(pool, "model", "requests", "cost") == {"desk": (2, 2 * CENT)}


async def test_an_evaluation_is_charged_with_its_judge(open_pool):
    pool = await open_pool(manifest=manifest(model_variants={"judge": model("judge")}), db="memory")
    prompt = script(judge=[Output({"reason": "fine", "pass": True, "score": 1})])
    judge = evals.Judge(await pool.get_context().models.get("judge"))
    assert (await evals.evaluate(pool["desk"], evals.Dataset([evals.Case(input=prompt)]), [judge])).score == 1
    found = await async_wait_until(lambda: _once(usage(pool, "model", "requests"), "judge"))
    assert found == {"desk": (1,), "judge": (1,)}


async def _once(report, name):
    return found if name in (found := await report) else None


@pytest.fixture(params=["chain", "graph", "graph in a thread", "pydantic-ai"])
async def foreign(request, upstream):
    """Makes an agent from Python code, with a model that the pool did not build."""
    async with DefaultAsyncHttpxClient() as client:
        with DefaultHttpxClient() as blocking:

            def create(name):
                if request.param == "pydantic-ai":
                    provider = OpenAIProvider(base_url=upstream.url, api_key="unused", http_client=client)
                    return PydanticAgent(OpenAIChatModel(name, provider=provider))
                clients = {"http_async_client": client, "http_client": blocking}
                chat = ChatOpenAI(model=name, base_url=upstream.url, api_key="unused", stream_usage=True, **clients)
                if request.param != "graph in a thread":
                    return chat | StrOutputParser() if request.param == "chain" else create_agent(chat)
                graph = StateGraph(MessagesState)
                graph.add_node("ask", lambda state: {"messages": [chat.invoke(state["messages"])]})
                return graph.add_edge(START, "ask").compile()

            yield create


@BUDGETS
async def test_an_agent_from_python_code_is_charged_once(foreign, budgets):
    pool = AgentPool(manifest(budgets), db="memory")
    pool.register(foreign("gpt-4o-mini"), name="it")
    async with pool:
        reply = await pool["it"].run("hello")
        assert reply.usage.cost > 0
        charged = await usage(pool, "agent,model", "requests", "input_tokens", "cost")
        assert charged == {"it gpt-4o-mini": (1, 10, pytest.approx(reply.usage.cost))}


async def test_a_budget_refuses_a_python_agents_model_without_a_price(foreign, upstream):
    pool = AgentPool(manifest({"per_user": "1/day"}), db="memory")
    pool.register(foreign("house"), name="it")
    async with pool:
        with pytest.raises(RunError, match="'house' has no known price"):
            await pool["it"].run(prompt := script())
    assert upstream.requests_for(prompt) == []
