from agentpool.events import RunCompleted, RunWaiting, TextDelta
from agentpool.interrupts import Answer
from agentpool.runs import execution
from agentpool.service import RunSegment
from tests.support.runs import LOCAL, outcome_of, submit
from tests.support.upstream import Call, Calls, Say, script

YES, NO = Answer(approved=True), Answer(approved=False)


def refund(order_id):
    return Call("refund", order_id=order_id)


def ids(interrupts):
    return [interrupt.id for interrupt in interrupts]


async def test_waits_are_told_apart_even_if_they_began_at_the_same_time(pool, monkeypatch):
    runner, frozen = pool.service.runs, execution.now()
    monkeypatch.setattr(execution, "now", lambda: frozen)
    run = await submit(pool, script(Calls(refund(1), refund(2)), refund(3), Say("done")))
    first_wait = (await outcome_of(pool, run)).interrupts
    second = await runner.answer(LOCAL, dict.fromkeys(ids(first_wait), YES))
    second_wait = (await outcome_of(pool, second.run, second.after)).interrupts
    assert first_wait[0].wait_id == first_wait[1].wait_id != second_wait[0].wait_id
    assert ids((await runner.segment(LOCAL, RunSegment.first(run).start)).interrupts) == ids(first_wait)
    assert ids((await runner.segment(LOCAL, second.start)).interrupts) == ids(second_wait)


async def test_the_segment_after_a_partial_answer_ends_with_the_rest_of_the_wait(pool):
    run = await submit(pool, script(Calls(refund(1), refund(2)), Say("done")))
    first, second = (await outcome_of(pool, run)).interrupts
    segment = await pool.service.runs.answer(LOCAL, {first.id: YES})
    assert (segment.has_ended, ids(segment.interrupts)) == (True, [second.id])
    [waiting] = segment.replay(await pool.service.sessions.messages(LOCAL, run.session_id))
    assert (type(waiting), ids(waiting.interrupts)) == (RunWaiting, [second.id])


async def test_late_answers_are_listed_and_change_nothing(pool):
    runner = pool.service.runs
    run = await submit(pool, script(Calls(refund(1), refund(2)), Say("done")))
    first, second = (await outcome_of(pool, run)).interrupts
    await runner.answer(LOCAL, {first.id: NO})
    segment = await runner.answer_open(LOCAL, {first.id: YES, second.id: YES})
    assert [(late.id, late.status) for late in segment.late] == [(first.id, "rejected")]
    await outcome_of(pool, segment.run, segment.after)

    ended = await runner.answer_open(LOCAL, {second.id: NO})
    assert (ended.after, [late.status for late in ended.late]) == (None, ["approved"])
    text, ending = ended.outcome()
    assert (type(text), text.text, type(ending)) == (TextDelta, "done", RunCompleted)
