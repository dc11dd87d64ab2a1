import pytest

from agentpool import AgentPool, AnswerNeeded, RunError, events
from agentpool.requests import ClientTool, RunOptions
from tests.support import shop
from tests.support.runs import LOCAL, events_of, submit, text_in
from tests.support.upstream import Call, HttpError, Say, script

CODE = "def shout(text): return text.upper()"


def links(*connections):
    return f"connections: [{', '.join(connections)}]"


async def heard(pool, prompt, node="a", **fields):
    """What each child said, in order, and all the events."""
    run = await submit(pool, prompt, node, **fields)
    seen = await events_of(pool, run)
    children = [event.child_session_id for event in seen if isinstance(event, events.SpawnSessionStart)]
    return [text_in(event for event in seen if event.session_id == child) for child in children], seen


async def test_the_sender_answers_as_itself_and_its_target_runs_on_the_answer(start):
    pool = await start("", CODE, a=links("{name: beta, transform: own.shout}"))
    said, seen = await heard(pool, "hi", session="s")
    reply = seen[-1].reply
    assert said == ["beta says: A SAYS: HI"]
    assert (reply.name, reply.content, reply.usage.requests) == ("a", "a says: hi", 2)
    assert text_in(event for event in seen if event.session_id == reply.session_id) == "a says: hi"
    assert [message.text for message in await pool.service.sessions.messages(LOCAL, "s")] == ["hi", "a says: hi"]


async def test_a_filter_lets_only_some_answers_pass(start):
    pool = await start(a=links("{name: beta, filter_condition: {type: word_match, words: [refund]}}"))
    assert (await heard(pool, "hello"))[0] == []
    assert (await heard(pool, "refund"))[0] == ["beta says: a says: refund"]


async def test_forward_skips_the_target_and_follows_its_connections(start):
    pool = await start(a=links("{name: b, connection_type: forward}"), b=links("gamma"))
    assert (await heard(pool, "hi"))[0] == ["gamma says: a says: hi"]


async def test_a_context_connection_runs_nothing_and_is_shown_when_its_target_runs(start):
    pool = await start(
        "teams: {line: {mode: sequential, members: [a, beta, gamma]}}",
        CODE,
        a=links("{name: gamma, connection_type: context, transform: own.shout}"),
    )
    assert (await heard(pool, "hi"))[0] == []
    assert (await pool["line"].run("hi")).content == "gamma says: A SAYS: HI\n\nbeta says: a says: hi"


@pytest.mark.parametrize(
    ("stop", "answers"),
    [
        ("{type: message_count, max_messages: 4}", 4),
        ("{type: message_count, max_messages: 3, count_mode: per_agent}", 6),
        ("{type: token_threshold, max_tokens: 30}", 2),
    ],
)
async def test_a_cycle_of_connections_runs_until_its_stop_condition(start, stop, answers):
    pool = await start(a=links("b"), b=links(f"{{name: a, stop_condition: {stop}}}"))
    reply = await pool["a"].run("hi")
    assert (reply.content, reply.usage.requests) == ("a says: hi", answers)


async def test_a_cycle_without_a_stop_condition_fails(start):
    pool = await start(a=links("{name: b, connection_type: forward}"), b=links("{name: b, connection_type: forward}"))
    with pytest.raises(RunError, match="over 100 steps"):
        await pool["a"].run("hi")


async def test_a_connection_to_a_team_that_holds_the_sender_ends(start):
    pool = await start("teams: {both: {mode: parallel, members: [a, beta]}}", a=links("both"))
    assert (await pool["a"].run("hi")).usage.requests == 3


async def test_a_team_can_have_connections(start):
    pool = await start("teams: {line: {mode: sequential, members: [alpha], connections: [beta]}}")
    said, seen = await heard(pool, "hi", "line")
    assert said == ["alpha says: hi", "beta says: alpha says: hi"]
    assert [message.name for message in seen[-1].reply.messages] == ["alpha"]


async def test_a_target_that_fails_fails_the_run(start):
    pool = await start(a=links("beta"))
    with pytest.raises(RunError, match="In a, beta failed"):
        await pool["a"].run(script(beta=[HttpError(400)]))


async def test_a_call_to_the_clients_tool_is_not_passed_on(start):
    pool = await start(a=links("beta"))
    options = RunOptions(client_tools=(ClientTool("look", None, {"type": "object"}),))
    said, seen = await heard(pool, script(Call("look")), options=options)
    assert (said, seen[-1].reply.stop_reason) == ([], "client_calls")


async def test_the_sender_and_then_its_target_can_wait_for_approval(write, tmp_path):
    config = write(a=f"tools: *tools, {links('beta')}")
    prompt = script(a=[Call("refund", order_id=1), Say("{prompt}")], beta=[Call("refund", order_id=2), Say("done")])
    async with AgentPool(config) as pool:
        with pytest.raises(AnswerNeeded) as first:
            await pool["a"].run(prompt, session_id="s")
    async with AgentPool(config) as pool:
        with pytest.raises(AnswerNeeded) as second:
            await pool.approve(first.value.interrupts[0].id)
    async with AgentPool(config) as pool:
        assert (await pool.approve(second.value.interrupts[0].id)).content == prompt
        assert [m.role for m in await pool.service.sessions.messages(LOCAL, "s")] == [
            "user",
            "assistant",
            "tool",
            "assistant",
        ]
    assert shop.ledger(tmp_path) == ["refund 1", "refund 2"]
