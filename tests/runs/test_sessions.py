from dataclasses import replace

import pytest

from agentpool import AnswerNeeded
from agentpool.errors import Conflict
from agentpool.messages import Message, Text
from tests.support.runs import LOCAL
from tests.support.upstream import Call, Calls, script


async def test_an_idle_transcript_is_added_to_and_revised(pool):
    session = await pool.service.sessions.create(LOCAL)
    await pool.service.sessions.append(LOCAL, session.id, [Message.user(text) for text in "abc"])

    def change(message):
        return {"a": None, "b": replace(message, parts=(Text("B"),))}.get(message.text, message)

    await pool.service.sessions.revise(LOCAL, session.id, change)
    assert [message.text for message in await pool.service.sessions.messages(LOCAL, session.id)] == ["B", "c"]


async def test_a_wait_is_dated_after_its_messages_and_keeps_the_transcript_from_changing(pool):
    with pytest.raises(AnswerNeeded) as raised:
        await pool["desk"].run(script(Calls(Call("refund", order_id=1), Call("refund", order_id=2))))
    one, other = raised.value.interrupts
    messages = await pool.service.sessions.messages(LOCAL, one.session_id)
    assert messages[-1].created_at <= one.created_at == other.created_at
    with pytest.raises(Conflict):
        await pool.service.sessions.append(LOCAL, one.session_id, [Message.user("a")])
    with pytest.raises(Conflict):
        await pool.service.sessions.revise(LOCAL, one.session_id, lambda _: None)
