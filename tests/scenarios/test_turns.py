"""The same turns, on every protocol."""

import pytest

from tests.scenarios.stage import DRIVERS, on_a_few, on_each_protocol, unique
from tests.support.daemon import async_wait_until
from tests.support.upstream import Call, Cut, Hold, HttpError, Say, script

NAMING_NODES = [name for name, create in DRIVERS.items() if getattr(create, "func", create).names_nodes]


def answer_in(outcome):
    assert outcome.status == "completed", outcome
    return outcome.text


async def test_a_prompt_gets_its_answer_in_a_new_session(driver, backend, stage):
    outcome = await driver.send(backend.agent, prompt := script(Say("It has shipped.", reasoning="Let me think.")))
    assert answer_in(outcome) == "It has shipped."
    assert (stage.seen_with(prompt), await stage.statuses(outcome.session)) == ([("user", prompt)], ["completed"])


@on_each_protocol
async def test_a_tools_result_reaches_the_answer(driver, backend):
    outcome = await driver.send(backend.agent, script(Call("find_order", order_id=7), Say("Good news: {result}")))
    assert answer_in(outcome) == "Good news: order 7 has shipped"


@on_a_few
async def test_a_sequential_team_answers_as_its_last_member(driver, backend):
    outcome = await driver.send(backend.sequence, script(desk=[Say("a draft")]))
    assert answer_in(outcome) == "clerk says: a draft"


@on_a_few
async def test_a_parallel_team_gives_each_members_answer_once(driver, backend):
    one, other = "the tide is coming in", "the wind has turned north"
    text = answer_in(await driver.send(backend.parallel, script(desk=[Say(one)], clerk=[Say(other)])))
    assert (text.count(one), text.count(other)) == (1, 1)
    assert text.index(one) < text.index(other)


@on_each_protocol
async def test_text_that_is_not_ascii_arrives_and_is_stored_intact(driver, backend, stage):
    prompt = f"안녕하세요 👩‍👩‍👧 one\u2028two\u0085three é {unique()}"
    outcome = await driver.send(backend.agent, prompt)
    assert answer_in(outcome) == f"desk says: {prompt}"
    assert await stage.stored(outcome.session) == [("user", prompt), ("assistant", outcome.text)]


@pytest.mark.sample("named_by")
@pytest.mark.parametrize("named_by", ["server", "client"])
async def test_three_turns_are_seen_and_stored_once_each(driver, backend, stage, named_by):
    session, said = unique() if named_by == "client" else None, []
    for prompt in (unique(), unique(), unique()):
        outcome = await driver.send(backend.agent, prompt, session)
        assert answer_in(outcome) == f"desk says: {prompt}"
        assert stage.seen_with(prompt) == [*said, ("user", prompt)]
        said += [("user", prompt), ("assistant", outcome.text)]
        session = session or outcome.session
    assert await stage.stored(session) == said


async def test_an_approved_tool_runs_once(driver, backend, stage):
    refund = await stage.raise_refund(driver, backend.agent)
    assert answer_in(await refund.answer_on(driver)) == refund.result
    assert (stage.times_run(refund), await stage.approvals(refund.session)) == (1, [])
    prompt = unique()
    assert answer_in(await driver.send(backend.agent, prompt, refund.session)) == f"desk says: {prompt}"
    asked = [text for role, text in stage.seen_with(prompt) if role == "user"]
    assert (asked, stage.times_run(refund)) == ([refund.prompt, prompt], 1)


@on_each_protocol
async def test_a_rejected_tool_does_not_run_and_the_model_is_told(driver, backend, stage):
    refund = await stage.raise_refund(driver, backend.agent)
    text = answer_in(await refund.answer_on(driver, approved=False))
    assert stage.seen_with(refund.prompt)[-1] == ("tool", text)
    assert "reject" in text.lower()
    assert (stage.times_run(refund), await stage.approvals(refund.session)) == (0, [])


@pytest.mark.parametrize("team", ["sequence", "parallel"])
@on_a_few
async def test_a_members_approval_is_asked_of_the_client_and_the_team_finishes(driver, backend, stage, team):
    refund = await stage.raise_refund(driver, getattr(backend, team))
    text = answer_in(await refund.answer_on(driver))
    assert (text.count(refund.result), text.count("clerk says:"), stage.times_run(refund)) == (1, 1, 1)


async def test_cancelling_hangs_up_on_the_model_and_the_next_turn_works(driver, backend, stage, upstream):
    hold, session = Hold(), unique()
    outcome = await driver.send_and_cancel(
        backend.agent, script(hold), session, lambda: async_wait_until(lambda: upstream.is_holding(hold))
    )
    assert outcome.status == "cancelled", outcome
    await async_wait_until(lambda: upstream.hung_up(hold))
    assert answer_in(await driver.send(backend.agent, "again", session)) == "desk says: again"
    assert await stage.statuses(session) == ["cancelled", "completed"]


@pytest.mark.sample("fault")
@pytest.mark.parametrize("fault", [HttpError(500), Cut()], ids=["error", "cut"])
async def test_a_failing_model_fails_the_turn_and_the_next_one_works(driver, backend, stage, fault):
    outcome = await driver.send(backend.agent, script(fault), session := unique())
    assert outcome.status == "failed", outcome
    assert "model" in outcome.error.lower()
    assert "Traceback" not in outcome.error
    assert answer_in(await driver.send(backend.agent, "again", session)) == "desk says: again"
    assert await stage.statuses(session) == ["failed", "completed"]


@pytest.mark.parametrize("driver", NAMING_NODES, indirect=True)
async def test_an_unknown_agent_is_refused_and_no_other_answers(driver, upstream):
    outcome = await driver.send("nobody", prompt := unique())
    assert outcome.status == "failed", outcome
    assert outcome.error
    assert upstream.requests_for(prompt) == []
