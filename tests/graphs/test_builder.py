import pytest

from agentpool import AgentPool, AnswerNeeded, GraphBuilder, InvalidRequest, RunError, Unavailable, events
from tests.support.upstream import Call, Say, script


def shout(text):
    return text.upper()


async def test_chains_of_one_operator_are_flat_and_take_functions(start):
    pool = await start()
    reply = await (shout | pool["alpha"] | (pool["beta"] & pool["gamma"] & (lambda text: len(text)))).run("hi")
    assert [message.name for message in reply.messages] == ["shout", "alpha", "beta-and-gamma-and-lambda"]
    assert [m.content for m in reply.messages[2].messages] == [
        "beta says: alpha says: HI",
        "gamma says: alpha says: HI",
        14,
    ]


async def test_a_team_that_is_not_registered_streams_and_resumes_in_its_process(start):
    pool = await start()
    team = pool["alpha"] | shout
    seen = [event async for event in team.run_stream(script(Call("refund", order_id=7), Say("{result}")))]
    assert isinstance(seen[-1], events.RunWaiting)
    assert (await pool.approve(seen[-1].interrupts[0].id)).content == "REFUNDED ORDER 7"


async def test_a_registered_team_resumes_in_a_new_pool(write):
    def build():
        pool = AgentPool(write())
        pool.register(pool["alpha"] | shout, name="loud")
        return pool

    async with build() as pool:
        with pytest.raises(AnswerNeeded) as waiting:
            await pool["loud"].run(script(Call("refund", order_id=7), Say("{result}")))
        assert [member.name for member in (pool["loud"] | shout).members] == ["loud", "shout"]
    async with build() as pool:
        assert (await pool.approve(waiting.value.interrupts[0].id)).content == "REFUNDED ORDER 7"


async def test_connections_are_added_before_the_pool_starts_and_not_after(write):
    pool, heard = AgentPool(write()), []
    pool["alpha"].add_connection(pool["beta"], transform=shout, filter_condition="input == 'hi'")
    pool["beta"].add_connection(heard.append, stop_condition=lambda text: "never" in text)
    async with pool:
        assert [(await pool["alpha"].run(text)).content for text in ("hi", "ho")] == [
            "alpha says: hi",
            "alpha says: ho",
        ]
        with pytest.raises(InvalidRequest, match="before its pool starts"):
            pool["alpha"].add_connection(pool["gamma"])
    assert heard == ["beta says: ALPHA SAYS: HI"]


async def test_the_builder_takes_nodes_and_decorated_functions(write):
    pool, builder = AgentPool(write()), GraphBuilder("each")

    @builder.step
    def split(text):
        return text.split()

    @builder.step
    async def gather(answers):
        return "; ".join(answers)

    builder.add_step(pool["alpha"], id="ask", prompt_template="<{{ output }}>")
    builder.add_edge("start", "split").add_edge("split", "ask", map=True, condition=lambda words: len(words) > 1)
    builder.add_edge("ask", "gather").add_edge("gather", "end")
    pool.register(builder.build())
    async with pool:
        assert (await pool["each"].run("a b")).content == "alpha says: <a>; alpha says: <b>"
        with pytest.raises(RunError, match="dead end after split"):
            await pool["each"].run("a")


async def test_a_function_that_raises_stop_iteration_fails_its_step(start):
    pool = await start()
    with pytest.raises(RunError, match="StopIteration"):
        await ((lambda _: next(iter([]))) | pool["alpha"]).run("hi")


async def test_a_graph_of_functions_alone_needs_a_pool():
    with pytest.raises(Unavailable, match="is in no pool"):
        await GraphBuilder("g").add_step(shout).build().run("hi")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda g: g.add_step(shout).build(), "already names a step"),
        (lambda g: g.add_edge("start", "shuot").build(), "did you mean 'shout'"),
        (lambda g: g.add_edge("start", "shout").build(), "cannot reach end"),
        (lambda g: g.add_edge("start", shout), "takes the id of a step"),
        (lambda g: g.add_edge("start", "shout", condition="a &&"), "not a CEL expression"),
        (lambda g: g.add_step(len, prompt_template="{{"), "not a Jinja2 template"),
        (lambda g: g.add_step(lambda: 1), "takes one value"),
        (lambda g: g.build() | "alpha", "takes one value"),
        (lambda g: g.build().add_connection(shout, connection_type="send"), "run, context or forward"),
        (lambda g: GraphBuilder("empty").build(), "has no steps"),
    ],
)
def test_a_mistake_in_python_is_refused_clearly(mistake, words):
    with pytest.raises(InvalidRequest, match=words):
        mistake(GraphBuilder("g").add_step(shout))
