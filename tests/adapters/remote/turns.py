"""Steps that the tests of both protocols take."""

import pytest

from agentpool import RunError
from agentpool.events import RunWaiting
from agentpool.interrupts import Answer
from tests.support.runs import LOCAL, outcome_of, submit


async def asked(pool, prompt, **fields):
    """The one interrupt at which a new run waits."""
    waiting = await outcome_of(pool, await submit(pool, prompt, "it", **fields))
    assert isinstance(waiting, RunWaiting), waiting
    [interrupt] = waiting.interrupts
    return interrupt


async def answered(pool, interrupt, approved=True, **fields):
    """The event on which the run next stops."""
    segment = await pool.service.runs.answer(LOCAL, {interrupt.id: Answer(approved=approved, **fields)})
    return await outcome_of(pool, segment.run, segment.after)


async def failure_of(pool, prompt, **fields):
    with pytest.raises(RunError) as raised:
        await pool["it"].run(prompt, **fields)
    return raised.value.failure
