"""Compiled LangGraph graphs as agents."""

import operator
from typing import Annotated, TypedDict

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage
from langgraph.func import entrypoint
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import interrupt
from pydantic import BaseModel

from tests.support.daemon import async_wait_until
from tests.support.upstream import Call, Calls, Hold, Say, script, text_of


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund(refunds):
    def refund(order_id: int) -> str:
        """Refund an order."""
        refunds.append(order_id)
        return f"refunded {order_id}"

    return refund


async def events_of(pool, prompt, session=None):
    return [event async for event in pool["it"].run_stream(prompt, session_id=session)]


def of(kind, events):
    return [event for event in events if event.type == kind]


def seen_with(upstream, prompt):
    return [text_of(message) for message in upstream.requests_for(prompt)[-1].messages]


class Counting(MessagesState):
    turns: Annotated[int, operator.add]


def counter():
    def count(state):
        return {"turns": 1, "messages": [AIMessage(f"turn {state['turns'] + 1}, {len(state['messages'])} messages")]}

    return StateGraph(Counting).add_node(count).add_edge(START, "count").compile()


async def test_a_graphs_tokens_calls_and_nodes_are_events(serving, model, refund):
    async with serving(create_agent(model(), [refund])) as pool:
        events = await events_of(pool, script(Call("refund", order_id=7), Say("I {result}")))
    assert [event.text for event in of("text_delta", events)] == ["I", " refunded", " 7"]
    assert [event.name for event in of("step_finished", events)] == ["model", "tools", "model"]
    [call], [done] = of("tool_call_started", events), of("tool_call_finished", events)
    assert (call.arguments, done.result.call_id, done.result.content) == ({"order_id": 7}, call.call_id, "refunded 7")
    assert events[-1].reply.usage.requests == 2


async def test_a_graphs_state_outlives_a_restart_and_it_sees_other_nodes_turns(serving):
    async with serving(counter()) as pool:
        assert (await pool["it"].run("a", session_id="s")).text == "turn 1, 1 messages"
        await pool["echo"].run("b", session_id="s")
    async with serving(counter()) as pool:
        assert (await pool["it"].run("c", session_id="s")).text == "turn 2, 5 messages"
        assert (await pool["it"].run("c", session_id="other")).text == "turn 1, 1 messages"


async def test_a_graphs_state_goes_with_its_session(serving):
    async with serving(counter()) as pool:
        caller = pool.get_context().local_caller
        await pool["it"].run("a", session_id="s")
        await pool.service.sessions.clear(caller, "s")
        assert (await pool["it"].run("b", session_id="s")).text == "turn 1, 1 messages"
        assert len(await pool.service.notes.find(None, "langgraph")) == 1
        await pool.service.sessions.delete(caller, "s")
        assert await pool.service.notes.find(None, "langgraph") == []


class Order(TypedDict):
    item: str
    answers: list


def checkout():
    def confirm(state):
        return {"answers": [interrupt(f"Buy {state['item']}?"), interrupt({"price": 3})]}

    graph = StateGraph(Order).add_node(confirm).add_edge(START, "confirm")
    return graph.add_conditional_edges("confirm", lambda _: "done", {"again": "confirm", "done": END}).compile()


async def test_each_interrupt_is_an_approval_that_survives_a_restart(serving, asked):
    async with serving(checkout()) as pool:
        [first] = await asked(pool["it"].run("tea"))
    async with serving(checkout()) as pool:
        [second] = await asked(pool.approve(first.id))
        reply = await pool.reject(second.id)
    assert (first.message, second.tool, second.arguments) == ("Buy tea?", "confirm", {"price": 3})
    assert reply.content == {"item": "tea", "answers": [True, False]}


async def test_a_graph_is_drawn_with_its_conditional_edges(serving):
    async with serving(checkout()) as pool:
        lines = [line.strip() for line in pool.service.diagram(pool["it"]).splitlines()]
    assert {'n1["confirm"]', "n0 --> n1", 'n1 -.->|"again"| n1', 'n1 -.->|"done"| n2'} <= set(lines)


async def test_a_breakpoint_waits(serving, asked):
    async with serving(counter().builder.compile(interrupt_before=["count"])) as pool:
        [stop] = await asked(pool["it"].run("a"))
        assert (stop.kind, (await pool.approve(stop.id)).text) == ("breakpoint", "turn 1, 1 messages")


@pytest.mark.parametrize("mode", ["batched", "per_call"])
async def test_the_middlewares_calls_are_approved_one_by_one(serving, model, refund, refunds, asked, mode):
    agent = create_agent(
        model(), [refund], middleware=[HumanInTheLoopMiddleware({"refund": True}, interrupt_mode=mode)]
    )
    async with serving(agent) as pool:
        prompt = script(Calls(Call("refund", order_id=1), Call("refund", order_id=2)), Say("{results}"))
        one, two = sorted(await asked(pool["it"].run(prompt)), key=lambda approval: approval.arguments["order_id"])
        await asked(pool.reject(one.id, "too late"))
        assert refunds == []
        reply = await pool.approve(two.id, arguments={"order_id": 3})
    assert (refunds, "too late" in reply.text) == ([3], True)


async def test_parallel_nodes_do_not_mix_their_tokens(serving, model):
    graph = StateGraph(MessagesState)
    for name in ("desk", "clerk"):

        async def speak(state, name=name):
            return {"messages": [await model(name).ainvoke(state["messages"])]}

        graph.add_node(name, speak).add_edge(START, name)
    async with serving(graph.compile()) as pool:
        events = await events_of(pool, script(desk=[Say("a b c d e")], clerk=[Say("1 2 3 4 5")]))
    texts = {}
    for event in of("text_delta", events):
        texts[event.message_id] = texts.get(event.message_id, "") + event.text
    assert set(texts.values()) == {"a b c d e", "1 2 3 4 5"}


async def test_a_subgraph_is_a_child_session_and_its_answer_is_the_graphs(serving):
    graph = StateGraph(Counting).add_node("inner", counter()).add_edge(START, "inner").compile()
    async with serving(graph) as pool:
        events = await events_of(pool, "a")
    [start], [end] = of("spawn_session_start", events), of("spawn_session_end", events)
    assert (start.node, end.status) == ("inner", "completed")
    said = [(event.session_id, event.text) for event in of("text_delta", events)]
    assert said == [(start.child_session_id, "turn 1, 1 messages"), (start.session_id, "turn 1, 1 messages")]


async def test_a_node_that_raises_in_a_subgraph_fails_the_run_with_the_cause(serving):
    inner = StateGraph(MessagesState).add_node("divide", lambda _: 1 / 0).add_edge(START, "divide").compile()
    async with serving(StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner").compile()) as pool:
        events = await events_of(pool, "a")
    assert [event.status for event in of("spawn_session_end", events)] == ["failed"]
    assert events[-1].error.message == "it raised ZeroDivisionError: division by zero"


@pytest.mark.slow
async def test_a_deep_agents_subagent_is_a_child_session_whose_approval_survives(serving, model, refund, refunds):
    def deep():
        clerk = {"name": "clerk", "description": "Refunds.", "system_prompt": "Refund.", "model": model("clerk")}
        return create_deep_agent(model(), subagents=[{**clerk, "tools": [refund], "interrupt_on": {"refund": True}}])

    task = script(Call("refund", order_id=7), Say("I {result}"))
    async with serving(deep()) as pool:
        events = await events_of(pool, script(Call("task", description=task, subagent_type="clerk"), Say("{result}")))
    [start], [approval] = of("spawn_session_start", events), events[-1].interrupts
    delegation, inner = of("tool_call_started", events)
    assert (start.node, start.call_id, inner.session_id) == ("clerk", delegation.call_id, start.child_session_id)
    assert (approval.call_id, refunds) == (inner.call_id, [])
    async with serving(deep()) as pool:
        assert ((await pool.approve(approval.id)).text, refunds) == ("I refunded 7", [7])


async def test_a_deep_agent_keeps_its_files_and_messages_between_turns(serving, model, upstream):
    async with serving(create_deep_agent(model())) as pool:
        first = script(Call("write_file", file_path="/note.txt", content="buy tea"), Say("saved"))
        await pool["it"].run(first, session_id="s")
        await pool["it"].run("and now?", session_id="s")
        last = script(Call("read_file", file_path="/note.txt"), Say("{result}"))
        assert "buy tea" in (await pool["it"].run(last, session_id="s")).text
    assert [seen_with(upstream, last).count(text) for text in (first, "saved", "and now?")] == [1, 1, 1]


async def test_a_subgraph_with_a_memory_of_its_own_keeps_it(serving):
    inner = counter().builder.compile(checkpointer=True)
    async with serving(StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner").compile()) as pool:
        replies = [(await pool["it"].run(prompt, session_id="s")).text for prompt in "ab"]
    assert replies == ["turn 1, 1 messages", "turn 2, 3 messages"]


async def test_an_entrypoint_is_a_graph_too(serving, asked):
    @entrypoint()
    def buy(item):
        return f"bought {item}" if interrupt("Sure?") else "nothing"

    async with serving(buy) as pool:
        [approval] = await asked(pool["it"].run("tea"))
        assert (await pool.approve(approval.id)).text == "bought tea"


async def test_a_structured_response_is_the_answer(serving, model):
    class Verdict(BaseModel):
        score: int

    async with serving(create_agent(model(), response_format=ToolStrategy(Verdict))) as pool:
        assert (await pool["it"].run(script(Call("Verdict", score=3)))).content == {"score": 3}


async def test_cancelling_reaches_a_subgraphs_model_and_the_next_turn_works(serving, model, upstream):
    graph = StateGraph(MessagesState).add_node("inner", create_agent(model())).add_edge(START, "inner").compile()
    async with serving(graph) as pool:
        events = pool["it"].run_stream(script(hold := Hold()), session_id="s")
        while (await anext(events)).type != "text_delta":
            pass
        await events.aclose()
        await async_wait_until(lambda: upstream.hung_up(hold))
        assert (await pool["it"].run("again", session_id="s")).text == "desk says: again"


async def test_a_new_message_in_place_of_an_answer_leaves_the_tool_unrun(serving, model, refund, refunds, asked):
    async with serving(
        create_agent(model(), [refund], middleware=[HumanInTheLoopMiddleware({"refund": True})])
    ) as pool:
        await asked(pool["it"].run(script(Call("refund", order_id=7), Say("{result}")), session_id="s"))
        assert ((await pool["it"].run("never mind", session_id="s")).text, refunds) == ("desk says: never mind", [])


async def test_an_approval_for_the_session_is_not_asked_again(serving, model, refund, refunds, asked):
    async with serving(
        create_agent(model(), [refund], middleware=[HumanInTheLoopMiddleware({"refund": True})])
    ) as pool:
        prompt = script(Call("refund", order_id=1), Call("refund", order_id=2), Say("done"))
        [approval] = await asked(pool["it"].run(prompt))
        assert ((await pool.approve(approval.id, for_session=True)).text, refunds) == ("done", [1, 2])
