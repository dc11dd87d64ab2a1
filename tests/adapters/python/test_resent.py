"""A client that resends history repeats a message whose turn failed."""

import pytest
from pydantic import BaseModel

from agentpool import AgentPool, RunError
from agentpool.messages import File, Message
from agentpool.nodes.settings import NodeContract
from tests.support.runs import outcome_of, submit


async def picky(prompt: str, ctx):
    if prompt.startswith("bad"):
        raise RunError("No.")
    return {"prompt": prompt, "files": len(ctx.files), "history": [message.text for message in ctx.history]}


async def resend(pool, *messages, node="it", session="s"):
    return await outcome_of(pool, await submit(pool, messages, node, session=session, resent=True))


@pytest.mark.parametrize("session", ["s", None])
async def test_a_failed_message_is_history_and_not_input(serving, session):
    async with serving(picky) as pool:
        failed = Message.user("bad", File("text/plain", b"old"))
        await resend(pool, failed, session=session)
        ending = await resend(pool, failed, Message.user("good"), session=session)
    assert ending.reply.content == {"prompt": "good", "files": 0, "history": ["bad"]}


async def test_a_team_passes_a_failed_message_on_as_history():
    pool = AgentPool({"agents": {"echo": {"model": "scripted"}}}, db="memory")
    pool.register(picky, name="it")
    team = pool["it"] | (lambda answer: answer)
    pool.register(team, name="team")
    async with pool:
        await resend(pool, Message.user("bad"), node="team")
        ending = await resend(pool, Message.user("bad"), Message.user("good"), node="team")
    assert ending.reply.content == {"prompt": "good", "files": 0, "history": ["bad"]}


async def test_a_retried_message_is_input_and_not_history(serving):
    seen = []

    async def flaky(prompt: str, ctx):
        seen.append((prompt, ctx.history))
        yield "half"
        raise RunError("No.")

    async with serving(flaky) as pool:
        for _ in range(2):
            await resend(pool, Message.user("hello"))
    assert seen == [("hello", ()), ("hello", ())]


async def test_new_messages_in_a_row_are_one_input(serving):
    async with serving(picky) as pool:
        ending = await resend(pool, Message.user("one"), Message.user("two"))
    assert ending.reply.content == {"prompt": "one\n\ntwo", "files": 0, "history": []}


class Order(BaseModel):
    number: int
    count: int


async def test_a_message_that_did_not_fit_the_request_model_does_not_block_the_next(serving):
    async with serving(lambda order: order.number) as pool:
        pool["it"].contract = NodeContract(request=Order)
        ending = await resend(pool, Message.user("{"), Message.user('{"number": 7, "count": 1}'), session=None)
    assert ending.reply.content == 7
