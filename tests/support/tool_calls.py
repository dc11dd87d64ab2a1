"""Makes the scripted model call tools in an in-process pool."""

from agentpool.events import RunCompleted, ToolCallFinished
from agentpool.messages import Message
from agentpool.requests import RunRequest
from tests.support.runs import LOCAL, events_of
from tests.support.upstream import Say, script


async def start(pool, *steps, node="desk", environment=None, caller=LOCAL, session=None):
    messages = (Message.user(script(*steps, Say("{results}"))),)
    request = RunRequest(node=node, messages=messages, caller=caller, session=session)
    return await pool.service.runs.submit(request, environment=environment)


def results_in(events):
    assert isinstance(events[-1], RunCompleted), events[-1]
    return [event.result for event in events if isinstance(event, ToolCallFinished)]


async def results_of(pool, *steps, **options):
    return results_in(await events_of(pool, await start(pool, *steps, **options)))


async def result_of(pool, call, **options):
    (result,) = await results_of(pool, call, **options)
    return result


async def waiting(pool, *steps, **options):
    """The interrupts on which the run stops."""
    return (await events_of(pool, await start(pool, *steps, **options)))[-1].interrupts


async def answer(pool, answers, **resources):
    """The results that follow from these answers."""
    segment = await pool.service.runs.answer(LOCAL, answers, **resources)
    return results_in(await events_of(pool, segment.run, segment.after))
