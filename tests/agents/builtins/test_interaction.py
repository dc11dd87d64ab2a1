"""The tools `todowrite` and `question`."""

import pytest

from agentpool import AgentPool
from agentpool.agents.builtins.interaction import latest_plan
from agentpool.errors import InvalidRequest
from agentpool.events import PlanEntry, PlanUpdated
from agentpool.interrupts import Answer
from tests.support.runs import LOCAL, events_of
from tests.support.tool_calls import answer, start, waiting
from tests.support.upstream import Call, Calls

ASK = Call("question", question="Which tea?", options=[{"label": "green"}, {"label": "black"}])


async def test_a_plan_is_announced_and_can_be_read_back(pool):
    todos = [{"content": "boil", "status": "completed"}, {"content": "pour"}]
    run = await start(pool, Call("todowrite", todos=todos), Call("todowrite", todos=[{"status": "odd"}]))
    plan = (PlanEntry("boil", "completed"), PlanEntry("pour"))
    assert [event.entries for event in await events_of(pool, run) if isinstance(event, PlanUpdated)] == [plan]
    assert latest_plan(await pool.service.sessions.messages(LOCAL, run.session_id)) == plan


async def test_a_question_survives_a_restart(config):
    async with AgentPool(config) as pool:
        (asked,) = await waiting(pool, ASK)
    options = [{"label": "green", "description": ""}, {"label": "black", "description": ""}]
    assert (asked.kind, asked.arguments) == (
        "question",
        {"question": "Which tea?", "options": options, "multiple": False},
    )
    async with AgentPool(config) as pool:
        with pytest.raises(InvalidRequest, match="needs a value"):
            await pool.service.runs.answer(LOCAL, {asked.id: Answer(approved=True)})
        (result,) = await answer(pool, {asked.id: Answer(approved=True, value="green")})
    assert result.content == "The user answered: green"


async def test_a_question_is_dismissed_beside_an_approval(pool, folder):
    asked = await waiting(pool, Calls(ASK, Call("write", filePath="made", content="x")), node="careful")
    results = await answer(pool, {one.id: Answer(approved=one.kind == "approval") for one in asked})
    assert {result.name: result.outcome for result in results} == {"question": "failed", "write": "success"}


async def test_a_finished_edit_is_not_checked_again_when_its_run_resumes(pool):
    (approval,) = await waiting(
        pool, Call("edit", filePath="notes.txt", oldString="one", newString="1"), node="careful"
    )
    await answer(pool, {approval.id: Answer(approved=True, for_session=True)})
    calls = Calls(Call("edit", filePath="notes.txt", oldString="1", newString="I"), ASK)
    (asked,) = await waiting(pool, calls, node="careful", session=approval.session_id)
    segment = await pool.service.runs.answer(LOCAL, {asked.id: Answer(approved=True, value="none")})
    events = await events_of(pool, segment.run, segment.after)
    assert events[-1].reply.text == "Edited notes.txt. | The user answered: none"
