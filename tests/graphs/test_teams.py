import pytest

from agentpool import AgentPool, AnswerNeeded, File, RunError, TeamRun, events
from agentpool.requests import RunOptions
from tests.support import shop
from tests.support.daemon import async_wait_until
from tests.support.runs import LOCAL, events_of, outcome_of, submit, text_in
from tests.support.upstream import Call, Hold, HttpError, Output, Say, script

TEAMS = """
teams:
  line: {mode: sequential, members: [alpha, beta]}
  panel: {mode: parallel, members: [alpha, beta]}
  outer: {mode: parallel, members: [gamma, panel], on_error: continue}
  lenient: {mode: parallel, members: [alpha, beta], on_error: continue}
  skipping: {mode: sequential, members: [alpha, beta], on_error: continue}
  hasty: {mode: parallel, members: [panel], member_timeout: 1s}
  judged: {mode: sequential, members: [critic]}
  twice: {mode: parallel, members: [alpha, alpha]}
  briefed:
    mode: sequential
    shared_prompt: Be kind.
    members: [alpha, {name: beta, prompt_template: "{{ shared_prompt }} {{ input }} / {{ steps.alpha }}"}]
"""
REFUND = [Call("refund", order_id=7), Say("{result}")]


@pytest.fixture
async def pool(start):
    return await start(TEAMS)


def steps_in(seen):
    return [
        (e.name, getattr(e, "status", "started"))
        for e in seen
        if isinstance(e, events.StepStarted | events.StepFinished)
    ]


async def test_a_sequential_team_passes_each_answer_on_and_replies_with_the_last(pool):
    run = await submit(pool, "tides", "line")
    seen = await events_of(pool, run)
    reply = seen[-1].reply
    assert isinstance(reply, TeamRun)
    assert [(m.name, m.content) for m in reply.messages] == [("alpha", "alpha says: tides"), ("beta", reply.content)]
    assert text_in(e for e in seen if e.session_id == run.session_id) == "beta says: alpha says: tides"
    assert steps_in(seen) == [("alpha", "started"), ("alpha", "completed"), ("beta", "started"), ("beta", "completed")]
    assert (reply.usage.requests, reply.usage.total_tokens) == (2, 30)


async def test_a_parallel_team_keeps_declared_order_whoever_finishes_first(pool, upstream):
    hold = Hold("slow", " one")
    run = await submit(pool, script(alpha=[hold], beta=[Say("quick")]), "panel")
    assert (await events_of(pool, run, until=events.StepFinished))[-1].name == "beta"
    upstream.release(hold)
    assert (await outcome_of(pool, run)).reply.content == "## alpha\n\nslow one\n\n## beta\n\nquick"


async def test_a_member_may_appear_twice(pool):
    assert (await pool["twice"].run("x")).content == "## alpha\n\nalpha says: x\n\n## alpha_2\n\nalpha says: x"


async def test_a_structured_answer_keeps_its_type(pool):
    reply = await pool["judged"].run(script(Output({"ok": True, "notes": "fine"})))
    assert (reply.content.notes, reply.messages[0].content.ok) == ("fine", True)


async def test_a_team_that_answers_in_text_refuses_an_output_schema(pool):
    assert (pool["judged"].output_schema, pool["panel"].output_schema) == (pool["critic"].output_schema, None)
    run = await submit(pool, "x", "line", options=RunOptions(output_schema={"type": "object"}))
    assert (await outcome_of(pool, run)).error.code == "invalid_input"


async def test_a_team_that_was_stopped_midway_goes_on_in_the_next_pool(write, upstream, tmp_path):
    config, hold = write(TEAMS), Hold()
    prompt = script(alpha=[hold], beta=[Call("pay", order_id=1), Say("paid")])
    async with AgentPool(config) as pool:
        run = await submit(pool, prompt, "panel", detached=True)
        await events_of(pool, run, until=events.StepFinished)
        await async_wait_until(lambda: upstream.is_holding(hold))
    upstream.release(hold)
    async with AgentPool(config) as pool:
        await pool.service.runs.adopt_orphans()
        reply = (await outcome_of(pool, run)).reply
    assert [message.content for message in reply.messages] == ["so far and the rest", "paid"]
    assert shop.ledger(tmp_path) == ["refund 1"]


async def test_the_shared_prompt_and_templates_treat_the_input_as_data(pool):
    reply = await pool["briefed"].run("{{ 7 * 7 }}")
    assert reply.content == "beta says: Be kind. {{ 7 * 7 }} / alpha says: Be kind.\n\n{{ 7 * 7 }}"


async def test_members_see_the_conversation_so_far(pool, upstream):
    first = await pool["panel"].run("first question", session_id="s")
    await pool["panel"].run(prompt := script(Say("ok")), session_id="s")
    said = [[message["content"] for message in request.messages] for request in upstream.requests_for(prompt)]
    assert said == [["first question", first.content, prompt]] * 2


async def test_files_reach_the_members_that_get_the_input(pool, upstream):
    prompt = script(Say("{prompt}"))
    await pool["line"].run(prompt, files=[File("image/png", b"png")])
    assert {r.model: "image_url" in str(r.messages) for r in upstream.requests_for(prompt)} == {
        "alpha": True,
        "beta": False,
    }


async def test_a_failure_names_the_member_and_cancels_its_siblings(pool, upstream):
    slow, failing = Hold(), Hold("", HttpError(400))
    run = await submit(pool, script(alpha=[slow], beta=[failing]), "panel")
    await async_wait_until(lambda: upstream.is_holding(slow) and upstream.is_holding(failing))
    upstream.release(failing)
    seen = await events_of(pool, run)
    assert seen[-1].error.message.startswith("In panel, beta failed: ")
    assert steps_in(seen)[2:] == [("beta", "failed"), ("alpha", "cancelled")]
    await async_wait_until(lambda: upstream.hung_up(slow))


@pytest.mark.parametrize("team", ["lenient", "skipping"])
async def test_a_continued_failure_shows_in_the_result_and_the_text(pool, team):
    reply = await pool[team].run(script(alpha=[HttpError(400)], beta=[Say("fine")]))
    failed, fine = reply.messages
    assert (failed.error.code, fine.error) == ("model_refused", None)
    assert all(words in reply.content for words in ("fine", "alpha", failed.error.message))
    with pytest.raises(RunError, match=f"Every member of {team} failed"):
        await pool[team].run(script(HttpError(400)))


async def test_a_member_that_takes_too_long_fails(pool):
    with pytest.raises(RunError, match="panel did not answer within 1 s") as raised:
        await pool["hasty"].run(script(Hold()))
    assert raised.value.failure.code == "timed_out"


async def test_cancelling_a_run_stops_every_member(pool, upstream):
    holds = {name: Hold() for name in ("alpha", "beta", "gamma")}
    run = await submit(pool, script(**{name: [hold] for name, hold in holds.items()}), "outer")
    await async_wait_until(lambda: all(map(upstream.is_holding, holds.values())))
    await pool.service.runs.cancel(LOCAL, run.id)
    assert isinstance(await outcome_of(pool, run), events.RunCancelled)
    await async_wait_until(lambda: all(map(upstream.hung_up, holds.values())))


async def test_an_approval_in_a_nested_team_resumes_only_the_waiting_member(write, upstream, tmp_path):
    config = write(TEAMS)
    prompt = script(alpha=REFUND, beta=[Call("pay", order_id=1), Say("paid")], gamma=[Say("g")])
    async with AgentPool(config) as pool:
        run = await submit(pool, prompt, "outer")
        before = await events_of(pool, run)
    assert {("alpha", "waiting"), ("beta", "completed"), ("gamma", "completed")} <= set(steps_in(before))
    async with AgentPool(config) as pool:
        reply = await pool.approve(before[-1].interrupts[0].id)
        after = (await events_of(pool, run, until=events.Ending))[len(before) :]
    assert steps_in(after) == [
        ("panel", "started"),
        ("alpha", "started"),
        ("alpha", "completed"),
        ("panel", "completed"),
    ]
    assert [message.content for message in reply.messages[1].messages] == ["refunded order 7", "paid"]
    assert shop.ledger(tmp_path) == ["refund 1", "refund 7"]
    assert reply.usage.requests == len(upstream.requests_for(prompt)) == 5


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[gamma, panel]", "[panel, gamma]"),
        ("panel: {mode: parallel", "panel: {mode: sequential"),
        ("  outer:", "  former:"),
    ],
)
async def test_a_run_whose_team_was_edited_fails_without_running_the_tool(write, tmp_path, old, new):
    async with AgentPool(write(TEAMS)) as pool:
        with pytest.raises(AnswerNeeded) as waiting:
            await pool["outer"].run(script(Say("fine"), gamma=REFUND))
    now_an_agent = {"outer": "tools: *tools"} if "former" in new else {}
    async with AgentPool(write(TEAMS.replace(old, new), **now_an_agent)) as pool:
        with pytest.raises(RunError, match="outer was edited") as raised:
            await pool.approve(waiting.value.interrupts[0].id)
    assert (raised.value.failure.code, shop.ledger(tmp_path)) == ("misconfigured", [])


@pytest.mark.parametrize(("team", "beta"), [("panel", Say("whole")), ("skipping", HttpError(400))])
async def test_a_team_reports_the_stop_reason_of_a_truncated_member(pool, team, beta):
    reply = await pool[team].run(script(alpha=[Say("{prompt}", finish_reason="length")], beta=[beta]))
    assert reply.stop_reason == "max_tokens"
