"""Driving a pool's runner in this process, as a protocol does."""

from contextlib import aclosing

import anyio

from agentpool.events import Ending, RunWaiting, TextDelta
from agentpool.messages import Message
from agentpool.requests import Caller, RunRequest
from tests.support.daemon import DEADLINE

LOCAL = Caller("local", "default", ("admin",))


async def submit(pool, prompt, node="desk", caller=LOCAL, **fields):
    """`prompt` is text, or a list of messages."""
    messages = (Message.user(prompt),) if isinstance(prompt, str) else tuple(prompt)
    return await pool.service.runs.submit(RunRequest(node=node, messages=messages, caller=caller, **fields))


async def records_of(pool, run, after=None, until=Ending | RunWaiting):
    """A run's records, up to and with the first event of a kind."""
    seen = []
    with anyio.fail_after(DEADLINE):
        async with aclosing(pool.service.runs.follow(run, after)) as batches:
            async for batch in batches:
                for record in batch:
                    seen.append(record)
                    if isinstance(record.event, until):
                        return seen
    return seen


async def events_of(pool, run, after=None, until=Ending | RunWaiting):
    return [record.event for record in await records_of(pool, run, after, until)]


async def outcome_of(pool, run, after=None):
    return (await events_of(pool, run, after))[-1]


def text_in(events):
    return "".join(event.text for event in events if isinstance(event, TextDelta))
