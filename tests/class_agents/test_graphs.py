import dataclasses

import pytest
from pydantic import BaseModel
from typing_extensions import TypedDict

from agentpool import AgentPool, AnswerNeeded, GraphAgent, GraphBuilder, InvalidRequest, RunError, events
from tests.support.daemon import write_manifest
from tests.support.shop import ledger
from tests.support.upstream import Call, Say, script


class State(BaseModel):
    text: str
    count: int = 0
    left: str = ""
    right: str = ""


def agent_of(wire, state=State):
    class Wired(GraphAgent[state]):
        def build_graph(self):
            return wire(GraphBuilder(self.name, max_steps=10))

    return Wired()


async def test_a_loop_runs_until_its_router_ends_it_with_an_event_for_each_step():
    asked = []

    def more(state):
        state.count += 1

    def router(state):
        asked.append(state.count)
        return "more" if state.count < 3 else "end"

    pool = AgentPool(db="memory")
    agent = pool.register(
        agent_of(
            lambda g: (
                g.add_node("more", more).set_entry_point("more").add_conditional_edges("more", router, ["more", "end"])
            )
        )
    )
    async with pool:
        seen = [event async for event in pool["wired"].run_stream("x")]
    assert [event.path for event in seen if isinstance(event, events.StepFinished)] == ["/more:1", "/more:2", "/more:3"]
    assert (seen[-1].reply.content["count"], asked, agent.kind) == (3, [1, 2, 3], "class")


def fork(one, other):
    def wire(graph):
        graph.add_node("one", one).add_node("other", other).add_node("both", lambda s: {"text": s.left + s.right})
        return graph.add_edge("start", ["one", "other"]).add_edge(["one", "other"], "both").set_finish_point("both")

    return agent_of(wire)


def test_steps_side_by_side_change_different_fields_but_not_the_same():
    async def right(state):
        return state.model_copy(update={"right": "R"})

    assert fork(lambda _: {"left": "L"}, right).transform("x")["text"] == "LR"
    with pytest.raises(RunError, match="both changed 'right'"):
        fork(lambda _: {"right": "L"}, right).transform("x")


@dataclasses.dataclass
class Plain:
    number: int
    output: int = 0


class Typed(TypedDict, total=False):
    number: int
    output: int


@pytest.mark.parametrize("given", [21, "21", {"number": 21}, '{"number": 21}'])
def test_a_dataclass_or_a_typed_dict_is_a_state_too(given):
    assert agent_of(lambda g: g.add_node("a", lambda s: {"output": s.number * 2}), Plain).transform(given) == 42
    assert agent_of(lambda g: g.add_node("a", lambda s: {"output": s["number"] * 2}), Typed).transform(given) == 42


@pytest.mark.parametrize(
    ("step", "given", "words"),
    [
        (lambda _: {"cuont": 1}, "x", "no 'cuont'"),
        (lambda _: {"count": "many"}, "x", "count: Input should be"),
        (lambda _: "text", "x", "not a str"),
        (lambda _: 1 / 0, "x", "a raised ZeroDivisionError"),
        (lambda _: None, {"text": "x", "count": 5}, "takes text, and not 'count'"),
    ],
)
def test_a_mistake_fails_the_run_and_is_named(step, given, words):
    with pytest.raises(RunError, match=words):
        agent_of(lambda graph: graph.add_node("a", step)).transform(given)


def test_a_router_that_names_an_unknown_step_or_loops_forever_fails_the_run():
    def routed(choice):
        def wire(graph):
            graph.add_node("a", lambda _: None).set_entry_point("a")
            return graph.add_conditional_edges("a", lambda _: choice, ["a", "end"])

        return agent_of(wire)

    with pytest.raises(RunError, match="chose 'b'"):
        routed("b").transform("x")
    with pytest.raises(RunError, match="max_steps of 10"):
        routed("a").transform("x")


@pytest.mark.parametrize(
    ("wire", "state", "words"),
    [
        (lambda g: None, State, "must return its GraphBuilder"),
        (lambda g: g.add_node("a", lambda: None), State, r"must take \(state\)"),
        (lambda g: g.add_node("a", repr).set_entry_point("b"), State, "'b'"),
        (lambda g: g.add_node("a", repr), int, "A state must be"),
    ],
)
def test_wrong_wiring_is_refused_as_the_agent_is_registered(wire, state, words):
    with pytest.raises(InvalidRequest, match=words):
        AgentPool(db="memory").register(agent_of(wire, state))


@pytest.mark.parametrize("name", ["answer", "plan", "restore", "process"])
def test_a_step_may_not_take_the_place_of_one_of_the_agents_own_methods(name):
    def step(self, state):
        return {"count": 1}

    step.__name__ = name

    class Clashing(GraphAgent[State]):
        def build_graph(self):
            return GraphBuilder(self.name).add_node("first", getattr(self, name))

    setattr(Clashing, name, step)
    for use in (AgentPool(db="memory").register, lambda agent: agent.transform("x")):
        with pytest.raises(InvalidRequest, match=f"needs its own `{name}`"):
            use(Clashing())


@pytest.mark.parametrize("name", ["automation", "agent_folder", "_state_schema", "_compiled_plan", "_in_pool"])
async def test_a_step_may_have_any_other_name(name):
    class Named(GraphAgent[State]):
        def build_graph(self):
            return GraphBuilder(self.name).add_node("first", getattr(self, name))

    def step(self, state):
        return {"count": 1}

    step.__name__ = name
    setattr(Named, name, step)
    assert (await Named().atransform("x"))["count"] == 1
    pool = AgentPool(db="memory")
    pool.register(Named())
    async with pool:
        assert (await pool["named"].run("x")).content["count"] == 1


MANIFEST = """
model_variants:
  house: {identifier: "openai:house", base_url: "${UPSTREAM_URL}", api_key: key}
agents:
  desk: {model: house, tools: [{import_path: shop.refund, requires_confirmation: true}]}
"""


async def test_a_step_waits_for_an_approval_and_goes_on_in_another_pool_without_repeating_a_call(tmp_path):
    async def ask(state, ctx):
        left = await ctx.complete("Hello", model="house", instructions="Be brief.")
        try:
            return {"left": left, "right": await ctx.call("desk", state.text)}
        except Exception:  # which must not lose the wait
            return {"right": "lost"}

    def pool():
        made = AgentPool(write_manifest(tmp_path, MANIFEST))
        made.register(agent_of(lambda graph: graph.add_node("ask", ask)))
        return made

    async with pool() as first:
        with pytest.raises(AnswerNeeded) as waiting:
            await first["wired"].run(script(Call("refund", order_id=7), Say("done")))
    assert not ledger(tmp_path)
    async with pool() as second:
        reply = await second.approve(waiting.value.interrupts[0].id)
    assert (reply.content["left"], reply.content["right"], reply.usage.requests) == ("house says: Hello", "done", 3)
    assert len(ledger(tmp_path)) == 1
