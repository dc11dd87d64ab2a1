import asyncio
import operator
from contextlib import asynccontextmanager
from typing import Annotated

import pytest
from typing_extensions import TypedDict

from agentpool import AgentPool, InvalidRequest
from agentpool.interrupts import Answer
from tests.support.daemon import async_wait_until
from tests.support.provider import Provider, refusal
from tests.support.runs import LOCAL, outcome_of, submit
from tests.support.strict_provider import StrictApi
from tests.support.upstream import Call, Say, script


class State(TypedDict):
    text: str
    trail: Annotated[list[str], operator.add]


def chain(ran, state=State):
    from langgraph.graph import START, StateGraph

    def node(name):
        def work(state):
            ran.append(name)
            return {"text": state["text"] + name, "trail": [name]}

        return name, work

    return StateGraph(state).add_sequence([node(name) for name in "abc"]).add_edge(START, "a").compile()


@asynccontextmanager
async def serving(graph):
    pool = AgentPool({"agents": {"echo": {"model": "scripted"}}, "server": {"drain_timeout": 0}}, db="memory")
    pool.register(graph, name="it")
    async with pool:
        yield pool


async def resume(pool, run, **options):
    waiting = await pool.service.debugger.resume(LOCAL, run.id, **options)
    return await outcome_of(pool, run, waiting.cursor)


async def answer(pool, waiting, approved=True):
    answers = {asked.id: Answer(approved=approved) for asked in waiting.interrupts}
    segment = await pool.service.runs.answer(LOCAL, answers)
    return await outcome_of(pool, segment.run, segment.after)


async def steps_of(pool, run):
    history = await pool.service.debugger.history(LOCAL, run.id)
    return {point.step: point for point in map(history.checkpoint, history.paths[1:])}


async def test_a_graph_pauses_before_a_node_and_an_edit_replaces_even_a_reduced_field():
    ran = []
    async with serving(chain(ran)) as pool:
        run = await submit(pool, "x", "it", breakpoints=("b", "c"))
        await outcome_of(pool, run)
        point = (await steps_of(pool, run))["b"]
        assert (point.status, point.state, ran) == ("paused", {"text": "xa", "trail": ["a"]}, ["a"])
        for wrong in ({"txet": "y"}, {"trail": 3}):
            with pytest.raises(InvalidRequest, match=next(iter(wrong))):
                await pool.service.debugger.edit(LOCAL, run.id, None, {"state": wrong})
        await pool.service.debugger.edit(LOCAL, run.id, None, {"state": {"text": "y", "trail": ["z"]}})
        assert (await resume(pool, run)).interrupts[0].arguments["step"] == "c"
        assert (await resume(pool, run)).reply.content == {"text": "ybc", "trail": ["z", "b", "c"]}
        assert (
            ran == list(await steps_of(pool, run)) == [node.id for node in pool.service.outline(pool["it"]).nodes[1:-1]]
        )


def with_deltas():
    from langgraph.channels.delta import DeltaChannel

    trail = Annotated[list[str], DeltaChannel(lambda old, writes: [*old, *(x for write in writes for x in write)])]
    return TypedDict("Deltas", {"text": str, "trail": trail})


@pytest.mark.parametrize("state", [lambda: State, with_deltas], ids=["whole", "deltas"])
async def test_a_graph_is_rerun_from_a_node_with_the_state_of_earlier_turns(state):
    ran = []
    async with serving(chain(ran, state())) as pool:
        await pool["it"].run("w", session_id="s")
        run = await submit(pool, "x", "it", session="s")
        await outcome_of(pool, run)
        ran.clear()
        steps = await steps_of(pool, run)
        again = await pool.service.debugger.rerun(LOCAL, run.id, steps["b"].path, {"state": {"text": "y"}}, ["c"])
        await outcome_of(pool, again)
        assert (await resume(pool, again)).reply.content == {"text": "ybc", "trail": list("abcabc")}
        assert [point.reused for point in (await steps_of(pool, again)).values()] == [True, False, False]
        assert (ran, await steps_of(pool, run)) == (["b", "c"], steps)
        first = await pool.service.debugger.rerun(LOCAL, again.id, steps["a"].path, {})
        assert (await outcome_of(pool, first)).reply.content == {"text": "xabc", "trail": list("abcabc")}


async def test_a_breakpoint_that_is_set_in_mid_run_holds_and_a_failed_node_has_its_exception():
    from langgraph.graph import START, StateGraph

    began, may_end = asyncio.Event(), asyncio.Event()

    async def slow(state):
        began.set()
        await may_end.wait()

    def broken(state):
        raise ValueError("no good")

    async with serving(StateGraph(State).add_sequence([slow, broken]).add_edge(START, "slow").compile()) as pool:
        run = await submit(pool, "x", "it")
        await began.wait()
        await pool.service.debugger.set_breakpoints(LOCAL, run.id, ["slow", "broken"])
        await async_wait_until(lambda: pool.service.runs._dispatcher._executions[run.id]._active.breakpoints)
        may_end.set()
        assert [asked.arguments["step"] for asked in (await outcome_of(pool, run)).interrupts] == ["broken"]
        await resume(pool, run)
        steps = await steps_of(pool, run)
        assert steps["slow"].exception is None
        assert steps["broken"].exception.startswith(f"ValueError: no good\n{__file__}:")


@pytest.mark.parametrize("kind", ["graph", "subgraph", "chain"])
async def test_a_langchain_models_requests_are_recorded_with_their_attempts(upstream, kind):
    from langchain.agents import create_agent
    from langchain.agents.middleware import ModelRetryMiddleware
    from langchain_core.prompts import ChatPromptTemplate
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from openai import DefaultAsyncHttpxClient

    def look(order_id: int) -> str:
        """Look up an order."""
        return "shipped"

    answers = [[("call", ['{"order_id": 7}'])]] * (kind != "chain") + [[("text", ["Sent."])]]
    with Provider(StrictApi("chat", tool="look", answers=[refusal(503, "out of tea"), *answers])) as provider:
        client = DefaultAsyncHttpxClient(trust_env=False)
        options = {"api_key": "key", "http_async_client": client, "max_retries": 0, "stream_usage": True}
        model = ChatOpenAI(model="desk", base_url=provider.url, temperature=0.5, **options)
        retry = ModelRetryMiddleware(initial_delay=0, jitter=False)
        agent = create_agent(model, [look], system_prompt="Be brief.", middleware=[retry])
        if kind == "subgraph":
            agent = StateGraph(MessagesState).add_node("inner", agent).add_edge(START, "inner").compile()
        elif kind == "chain":
            agent = ChatPromptTemplate([("system", "Be brief."), ("user", "{text}")]) | model.with_fallbacks([model])
        async with client, serving(agent) as pool:
            await outcome_of(pool, run := await submit(pool, "Where is it?", "it"))
            run, spans, _ = await pool.service.debugger.timeline(LOCAL, run.id)
            spans = [span for span in spans if span.kind == "model"]
            failed, *_, last = [await pool.service.debugger.model_request(LOCAL, run.id, s.request_id) for s in spans]
    assert [(span.attempt, span.status) for span in spans][:2] == [(1, "failed"), (2, "completed")]
    assert (len(spans) - 1, run.usage.requests, spans[-1].output["text"]) == (len(answers), len(answers), "Sent.")
    assert ("out of tea" in failed.error.message, last.settings) == (True, {"temperature": 0.5})
    called = [] if kind == "chain" else [{"order_id": 7}, "shipped"]
    assert [item.content for item in (*last.input, *last.output)] == ["Be brief.", "Where is it?", *called, "Sent."]
    assert [tool.description for tool in last.tools] == ["Look up an order."] * bool(called)


async def test_a_rerun_from_after_an_approval_asks_again_before_the_tool_runs(upstream):
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langchain_openai import ChatOpenAI
    from openai import DefaultAsyncHttpxClient

    paid = []

    def refund(order_id: int) -> str:
        """Refund an order."""
        paid.append(order_id)
        return "refunded"

    client = DefaultAsyncHttpxClient(trust_env=False)
    model = ChatOpenAI(model="desk", base_url=upstream.url, api_key="key", http_async_client=client)
    graph = create_agent(model, [refund], middleware=[HumanInTheLoopMiddleware({"refund": True})])
    async with client, serving(graph) as pool:
        run = await submit(pool, script(Call("refund", order_id=7), Say("{result}")), "it")
        assert (await answer(pool, await outcome_of(pool, run))).reply.content == "refunded"
        steps = await steps_of(pool, run)
        spans = (await pool.service.debugger.timeline(LOCAL, run.id))[1]
        assert [span.parent_id for span in spans if span.kind == "tool"] == [steps["tools"].path]
        history = await pool.service.debugger.history(LOCAL, run.id)
        for path in history.paths[2:4]:  # the node that asks, and the one that acts
            waiting = await outcome_of(pool, await pool.service.debugger.rerun(LOCAL, run.id, path, {}))
            assert ([asked.tool for asked in waiting.interrupts], paid) == (["refund"], [7])
        assert (await answer(pool, waiting, approved=False)).error.code == "cancelled"
        again = await pool.service.debugger.rerun(LOCAL, run.id, steps["tools"].path, {})
        assert (await answer(pool, await outcome_of(pool, again))).reply.content == "refunded"
        assert paid == [7, 7]
        said = await pool.service.sessions.messages(LOCAL, again.session_id)
        assert "refunded" in [result.content for message in said for result in message.results]


async def test_messages_are_edited_as_they_are_shown():
    from langgraph.graph import START, MessagesState, StateGraph

    def reply(state):
        return {"messages": [("ai", "/".join(message.text for message in state["messages"]))]}

    async with serving(StateGraph(MessagesState).add_node(reply).add_edge(START, "reply").compile()) as pool:
        run = await submit(pool, "old", "it", breakpoints=("*",))
        await outcome_of(pool, run)
        (shown,) = (await steps_of(pool, run))["reply"].state["messages"]
        with pytest.raises(InvalidRequest, match="messages must be"):
            await pool.service.debugger.edit(LOCAL, run.id, None, {"state": {"messages": [3]}})
        messages = [shown | {"content": "new"}, {"role": "user", "content": "more"}]
        await pool.service.debugger.edit(LOCAL, run.id, None, {"input": {"messages": messages}})
        assert (await resume(pool, run)).reply.content == "new/more"


async def test_the_nodes_of_a_subgraph_are_shown_inside_it_and_rerun_with_it():
    from langgraph.graph import START, StateGraph

    ran = []
    async with serving(StateGraph(State).add_node("inner", chain(ran)).add_edge(START, "inner").compile()) as pool:
        shown = pool.service.outline(pool["it"]).nodes[1].graph.nodes[1:-1]
        assert [(node.id, node.breakable) for node in shown] == [("a", False), ("b", False), ("c", False)]
        run = await submit(pool, "x", "it")
        await outcome_of(pool, run)
        steps = await steps_of(pool, run)
        assert [name for name, point in steps.items() if not point.can_rerun] == ["a", "b", "c"]
        again = await pool.service.debugger.rerun(LOCAL, run.id, steps["inner"].path, {"state": {"text": "y"}})
        assert (await outcome_of(pool, again)).reply.content["text"] == "yabc"
