"""Edit and regenerate: by resending a changed history, and with `replace_from`."""

from dataclasses import replace

import pytest

from agentpool import AgentPool
from agentpool.errors import InvalidRequest, NotFound
from agentpool.messages import File, Message, Text, ToolResult
from agentpool.requests import ClientTool, RunOptions
from tests.support import shop
from tests.support.runs import LOCAL, outcome_of, submit
from tests.support.upstream import Call, Calls, Say, script, text_of

user = Message.user


def answer(prompt):
    return f"desk says: {prompt}"


def turns(*prompts):
    return [text for prompt in prompts for text in (prompt, answer(prompt))]


async def send(pool, *history, **fields):
    """Resend a history in which the user and the assistant take turns. An item is text, or a whole message."""
    roles = ("user", "assistant")
    messages = [m if isinstance(m, Message) else Message(roles[n % 2], (Text(m),)) for n, m in enumerate(history)]
    return await outcome_of(pool, await submit(pool, messages, **{"resent": True, "session": "s", **fields}))


async def chat(pool, *prompts, **fields):
    for count, prompt in enumerate(prompts):
        await send(pool, *turns(*prompts[:count]), prompt, **fields)


def seen(upstream):
    return [text_of(message) for message in upstream.requests[-1].messages if message["role"] != "system"]


async def listed(pool, session="s"):
    return (await pool.service.sessions.page_of_messages(LOCAL, session, limit=500)).items


async def replaced(pool):
    return [message.text for message in await listed(pool) if message.replaced]


EDITS = {
    "the last message": ([*turns("a", "b"), "C"], turns("c")),
    "an earlier message": ([*turns("a"), "B"], turns("b", "c")),
    "a longer message": ([*turns("a", "b"), "c and more"], turns("c")),
    "regenerate the last": ([*turns("a", "b"), "c"], turns("c")),
    "regenerate an earlier": ([*turns("a"), "b"], turns("b", "c")),
    "regenerate the first": (["a"], turns("a", "b", "c")),
    "a message in place": ([*turns("a"), "b or not", answer("b"), *turns("c"), "d"], turns("b", "c")),
    "the first in place": (["A", answer("a"), *turns("b", "c"), "d"], turns("a", "b", "c")),
    "an answer in place": ([*turns("a", "b"), "c", "Something else.", "d"], turns("c")),
    "another branch": ([*turns("a", "x"), "y"], turns("b", "c")),
}


@pytest.mark.sample(size=4)
@pytest.mark.parametrize(("history", "gone"), EDITS.values(), ids=EDITS)
async def test_the_model_sees_the_edited_history_and_the_replaced_turns_stay_readable(pool, upstream, history, gone):
    await chat(pool, "a", "b", "c")
    await send(pool, *history)
    assert (seen(upstream), await replaced(pool)) == (history, gone)
    await send(pool, *history, answer(history[-1]), "next")
    assert (seen(upstream), await replaced(pool)) == ([*history, answer(history[-1]), "next"], gone)
    assert (await pool.service.sessions.summary(LOCAL, "s")).usage.requests == 5


NOT_EDITS = {
    "only the new message": [],
    "the start trimmed": turns("c d"),
    "the middle trimmed": turns("a", "c d"),
    "trimmed to an answer": [Message("assistant", (Text(answer("c d")),))],
    "a summary for the start": ["So far: letters.", "Understood.", *turns("c d")],
    "rewrapped": [*turns("a", "b"), " c\r\nd\n", "desk\nsays:  c d"],
    "in a template": [*turns("a", "b"), "<context>Tea.</context>\n<query>c d</query>", answer("c d")],
    "with reasoning and Markdown": [*turns("a", "b"), "c d", "<think>Hm.</think> **desk** says: c d"],
    "with half an answer": [*turns("a", "b"), "c d", "desk sa"],
    "with a message that was refused": [*turns("a", "b", "c d"), "a", "Too many requests."],
}


@pytest.mark.sample(size=4)
@pytest.mark.parametrize("history", NOT_EDITS.values(), ids=NOT_EDITS)
async def test_trimming_and_rewrapping_are_not_editing(pool, upstream, history):
    await chat(pool, "a", "b", "c d")
    await send(pool, *history, user("e"))
    assert (seen(upstream), await replaced(pool)) == ([*turns("a", "b", "c d"), "e"], [])


async def test_turns_from_other_clients_are_kept_although_this_one_does_not_resend_them(pool, upstream):
    await chat(pool, "a")
    await pool["desk"].run("from Python", session_id="s")
    await send(pool, "from another chat")
    await send(pool, *turns("a"), "b")
    await send(pool, *turns("a"), "B")
    assert seen(upstream) == [*turns("a", "from Python", "from another chat"), "B"]


@pytest.mark.parametrize("trimmed", [0, 2])
async def test_the_reply_to_a_question_is_no_edit_of_the_message_that_led_to_it(pool, trimmed):
    await send(pool, prompt := script(Call("find_order", order_id=7), Say("Shipped.")))
    history = [prompt, f"desk asks: Which? (question int_{'0' * 32})", "The seventh.", "Shipped."]
    await send(pool, *history[trimmed:], "b")
    assert await replaced(pool) == []


async def test_a_turn_that_waits_for_someone_else_outlives_an_edit(pool, config):
    customer = replace(LOCAL, roles=(), can_approve=False)
    await chat(pool, "a", caller=customer)
    waiting = await send(pool, *turns("a"), script(Call("refund", order_id=7), Say("{result}")), caller=customer)
    await send(pool, *turns("a"), "b", caller=customer)
    assert (await pool.approve(waiting.interrupts[0].id)).text == "refunded order 7"
    assert (await replaced(pool), shop.ledger(config.parent)) == ([], ["refund 7"])


async def test_repeated_messages_are_told_apart_by_their_answers(pool, upstream):
    history = [text for number in range(12) for text in ("go on", f"part {number}")]
    await send(pool, *history, "stop")
    await send(pool, *history[:6], "go back")
    assert seen(upstream) == [*history[:6], "go back"]


@pytest.mark.sample()
@pytest.mark.parametrize("length", [2, 40])
async def test_a_client_that_always_resends_edits_its_first_message_without_an_id(pool, upstream, length):
    await chat(pool, *(prompts := ["Where is order 7?", *map(str, range(1, length))]))
    await send(pool, "Where is order 8?")
    assert (seen(upstream), await replaced(pool)) == (["Where is order 8?"], turns(*prompts))
    await send(pool, "Where is order 9?")
    assert seen(upstream) == ["Where is order 9?"]


async def test_similar_messages_of_a_client_that_resends_nothing_are_new_turns(pool, upstream):
    for prompt in (prompts := [f"Where is order {number}?" for number in range(3)]):
        await send(pool, prompt)
    assert seen(upstream) == turns(*prompts)[:-1]


async def test_a_turn_from_another_protocol_is_edited_once_the_client_has_resent_it(pool, upstream):
    await chat(pool, "a")
    await pool["desk"].run("from Python", session_id="s")
    await send(pool, *turns("a", "from Python"), "b")
    await send(pool, *turns("a"), "edited")
    assert (seen(upstream), await replaced(pool)) == ([*turns("a"), "edited"], turns("from Python", "b"))


async def test_a_first_message_is_edited_by_its_id_and_repeated_under_a_new_one(pool, upstream):
    await send(pool, replace(user("a"), id="m1"))
    await send(pool, replace(user("a"), id="m2"))
    assert seen(upstream) == [*turns("a"), "a"]
    for text in ("b", "c"):
        await send(pool, replace(user(text), id="m1"))
        assert seen(upstream) == [text]
    ids = [message.id for message in await listed(pool)]
    assert len(set(ids)) == len(ids)


async def test_a_repeated_first_message_comes_back_once_the_client_turns_out_to_resend_nothing(pool, upstream):
    for _ in range(3):
        await send(pool, "a")
        assert seen(upstream) == ["a"]
    await send(pool, "b")
    assert (seen(upstream), await replaced(pool)) == ([*turns("a", "a", "a"), "b"], [])


async def test_the_same_words_with_another_file_are_a_new_turn(pool):
    for data in (b"one", b"two"):
        await send(pool, user("Read this.", File("text/plain", data)))
    assert await replaced(pool) == []


async def test_a_message_that_middleware_rewrote_is_no_edit_and_can_be_edited(config, upstream):
    class Redact:
        def before(self, message, context):
            return message.text.replace("4111", "****")

    pool = AgentPool(config)
    pool.add_middleware(Redact())
    async with pool:
        history = ["card 4111", answer("card ****")]
        await send(pool, history[0])
        await send(pool, *history, "b")
        assert await replaced(pool) == []
        await send(pool, *history, "card 4111 again")
        assert seen(upstream) == [*turns("card ****"), "card **** again"]


async def test_regenerate_tells_the_model_what_ran_and_does_not_run_it_again(pool, upstream, config):
    prompt = script(Calls(Call("find_order", order_id=8), Call("pay", order_id=7)), Say("{results}"))
    for _ in range(3):
        reply = (await send(pool, prompt)).reply.text
    note, *rest = seen(upstream)
    assert note.count('"tool": "pay", "arguments": {"order_id": 7}') == 1
    assert ("refunded order 7" in note, "find_order" in note, rest[0]) == (True, False, prompt)
    assert (shop.ledger(config.parent), "refunded order 7" in reply) == (["refund 7"], True)
    assert not any(note in message.text for message in await listed(pool))
    await send(pool, prompt, reply, "thanks")
    assert seen(upstream)[0] == note


async def test_a_model_that_insists_may_repeat_a_replaced_call(pool, config):
    await chat(pool, "a")
    await send(pool, *turns("a"), script(Call("pay", order_id=7)))
    await send(pool, *turns("a"), script(Call("pay", order_id=7), Call("pay", order_id=7)))
    assert shop.ledger(config.parent) == ["refund 7"] * 2


async def test_the_calls_of_members_are_told_to_the_members(pool, upstream, config):
    team = pool["desk"] | str.upper
    reply = await team.run(prompt := script(Call("pay", order_id=7), Say("paid")), session_id="s")
    await team.run(prompt, session_id="s", replace_from=(await listed(pool))[0].id)
    assert ("refunded order 7" in seen(upstream)[0], shop.ledger(config.parent)) == (True, ["refund 7"])
    assert await replaced(pool) == [prompt, reply.text]


async def test_a_fork_tells_of_the_calls_of_members_in_its_copied_turns(pool, upstream, config):
    team = pool["desk"] | str.upper
    await team.run(prompt := script(Call("pay", order_id=7), Say("paid")), session_id="s")
    fork = await pool.service.sessions.fork(LOCAL, "s")
    await team.run(prompt, session_id=fork.id, replace_from=(await listed(pool, fork.id))[0].id)
    assert ("refunded order 7" in seen(upstream)[0], shop.ledger(config.parent)) == (True, ["refund 7"])


async def test_an_edit_withdraws_the_senders_own_approval(pool, upstream):
    await chat(pool, "a")
    waiting = await send(pool, *turns("a"), script(Call("refund", order_id=7)))
    await send(pool, *turns("a"), "never mind")
    assert seen(upstream) == [*turns("a"), "never mind"]
    assert (await pool.service.runs.get(LOCAL, waiting.run_id)).status == "cancelled"


async def test_the_answer_to_a_clients_tool_result_is_regenerated(pool, upstream):
    options = RunOptions(client_tools=(ClientTool("clock", "The time.", {"type": "object", "properties": {}}),))
    prompt = script(Call("clock"), Say("It is {result}."))
    [call] = (await send(pool, prompt, options=options)).reply.client_calls
    history = prompt, Message("assistant", (call,)), Message("tool", (ToolResult(call.id, "clock", "noon"),))
    for _ in range(2):
        assert (await send(pool, *history, options=options)).reply.text == "It is noon."
    assert await replaced(pool) == ["It is noon."]


async def test_replace_from_takes_only_a_current_message_of_the_user(pool, upstream):
    desk = pool["desk"]
    for prompt in "abc":
        await desk.run(prompt, session_id="s")
    _, reply, second, *_ = await listed(pool)
    await desk.run("B", session_id="s", replace_from=second.id)
    assert (seen(upstream), await replaced(pool)) == ([*turns("a"), "B"], turns("b", "c"))
    for error, session, message_id in (
        (NotFound, "s", second.id),
        (NotFound, "other", reply.id),
        (InvalidRequest, "s", reply.id),
        (InvalidRequest, None, reply.id),
    ):
        with pytest.raises(error):
            await desk.run("x", session_id=session, replace_from=message_id)
    fork = await pool.service.sessions.fork(LOCAL, "s")
    assert [message.text for message in await listed(pool, fork.id)] == turns("a", "B")


async def test_a_summary_of_replaced_turns_is_replaced_too(pool, upstream):
    await chat(pool, "a", "b")
    await outcome_of(pool, await submit(pool, "/compact", session="s", commands=True))
    await send(pool, *turns("a"), "B")
    assert seen(upstream) == [*turns("a"), "B"]
