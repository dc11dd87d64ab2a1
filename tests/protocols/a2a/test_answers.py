"""Tasks that need input."""

import asyncio
import itertools

import pytest
from a2a.types import GetTaskRequest, Part, SubscribeToTaskRequest
from a2a.utils.errors import InvalidParamsError

from tests.protocols.a2a.client import answer_of, assemble, content_of, data, request, send, state_of, unique
from tests.support.shop import ledger
from tests.support.upstream import Call, Calls, Say, script

pytestmark = pytest.mark.sample("binding")

orders = itertools.count(100)


def refunds(daemon, *numbers):
    return [ledger(daemon.folder).count(f"refund {number}") for number in numbers]


async def ask(client, order):
    return await send(client, script(Call("refund", order_id=order), Say("{result}")))


async def test_the_question_is_in_text_and_data_and_plain_text_answers_it(daemon, client, streamer):
    task = await ask(client, order := next(orders))
    text, asked = content_of(task.status.message.parts)
    [approval] = asked["interrupts"]
    assert (state_of(task), approval["tool"], approval["arguments"]) == (
        "input_required",
        "refund",
        {"order_id": order},
    )
    assert all(word in text for word in ("refund", str(order), approval["id"], "`approve`"))
    subscription = streamer.subscribe(SubscribeToTaskRequest(id=task.id))
    first = await anext(subscription)
    assert first.task.status == task.status
    done = assemble([response async for response in streamer.send_message(request("Approve.", task=task.id))])
    assert (done.id, answer_of(done), refunds(daemon, order)) == (task.id, f"refunded order {order}", [1])
    watched = assemble([first, *[response async for response in subscription]])
    assert (state_of(watched), answer_of(watched)) == ("completed", answer_of(done))


async def test_a_client_that_keeps_only_the_context_can_answer(daemon, client):
    task, message_id = await ask(client, order := next(orders)), unique()
    for _ in range(2):
        done = await send(client, "approve", context=task.context_id, id=message_id)
        assert (done.id, state_of(done), refunds(daemon, order)) == (task.id, "completed", [1])


async def test_any_other_text_rejects_the_call_and_reaches_the_model(daemon, client):
    task = await ask(client, order := next(orders))
    done = await send(client, "yes, but which order is that?", task=task.id)
    assert (done.id, refunds(daemon, order)) == (task.id, [0])
    assert "rejected and did not run. Reason: yes, but which order is that?" in answer_of(done)


async def test_an_invalid_answer_leaves_the_task_waiting(daemon, client):
    task = await ask(client, order := next(orders))
    wrong = [
        data({"approved": "false"}),
        data({}),
        data([]),
        data({"approved": True, "id": "int_0"}),
        Part(raw=b"x"),
        " ",
    ]
    for part in wrong:
        with pytest.raises(InvalidParamsError):
            await send(client, part, task=task.id)
    with pytest.raises(InvalidParamsError, match="twice"):
        await send(client, data({"approved": False}), data({"approved": True}), task=task.id)
    with pytest.raises(InvalidParamsError, match="context"):
        await send(client, "approve", task=task.id, context=unique())
    assert (await client.get_task(GetTaskRequest(id=task.id)), refunds(daemon, order)) == (task, [0])


async def test_approvals_are_answered_one_by_one_and_with_other_arguments(daemon, client, streamer):
    one, two, instead = next(orders), next(orders), next(orders)
    task = await send(client, script(Calls(Call("refund", order_id=one), Call("refund", order_id=two))))
    first, second = content_of(task.status.message.parts)[1]["interrupts"]
    with pytest.raises(InvalidParamsError, match="is still open"):
        await send(client, data({"id": first["id"], "approved": True, "arguments": {"order_id": "x"}}), task=task.id)
    edit = data({"id": first["id"], "approved": True, "arguments": {"order_id": instead}})
    task = assemble([response async for response in streamer.send_message(request(edit, task=task.id))])
    assert content_of(task.status.message.parts)[1] == {"interrupts": [second]}
    task = await send(client, data({"approved": False, "reason": "too late"}), task=task.id)
    assert ("too late" in answer_of(task), refunds(daemon, one, two, instead)) == (True, [0, 0, 1])


async def test_a_repeated_answer_does_not_approve_the_next_call(daemon, client):
    one, two, message_id = next(orders), next(orders), unique()
    task = await send(client, script(Call("refund", order_id=one), Call("refund", order_id=two)))
    for _ in range(2):
        task = await send(client, "approve", task=task.id, id=message_id)
        assert (state_of(task), refunds(daemon, one, two)) == ("input_required", [1, 0])


def question(text):
    return Call("question", question=text, options=[{"label": "Small"}, {"label": "Large"}])


@pytest.mark.parametrize(("reply", "told"), [("2", "Large"), ("approve", "approve"), (data({"value": "Big"}), "Big")])
async def test_a_question_is_answered_by_number_in_any_words_or_as_data(client, reply, told):
    task = await send(client, script(question("Size?"), Say("{result}")))
    assert "Size? [1] Small [2] Large" in content_of(task.status.message.parts)[0]
    assert answer_of(await send(client, reply, task=task.id)) == f"The user answered: {told}"


async def test_text_answers_the_approvals_and_then_each_question_in_turn(daemon, client):
    calls = Calls(question("One?"), Call("refund", order_id=(order := next(orders))), question("Two?"))
    task = await send(client, script(calls, Say("{results}")))
    for _ in range(3):
        shown = content_of(task.status.message.parts)[0]
        [reply] = [reply for word, reply in (("refund", "approve"), ("One?", "1"), ("Two?", "2")) if word in shown]
        task = await send(client, reply, context=task.context_id)
    assert answer_of(task) == f"The user answered: Small | refunded order {order} | The user answered: Large"


async def test_the_reply_to_a_question_approves_no_call_beside_it(daemon, client):
    task = await send(client, script(Calls(question("Size?"), Call("refund", order_id=(order := next(orders))))))
    task = await send(client, data({"approved": True, "value": "Large"}), task=task.id)
    [left] = content_of(task.status.message.parts)[1]["interrupts"]
    with pytest.raises(InvalidParamsError):
        await send(client, data({"value": "yes", "id": left["id"]}), task=task.id)
    assert (left["tool"], refunds(daemon, order)) == ("refund", [0])


async def test_an_answer_that_is_sent_several_times_at_once_approves_one_call(daemon, client):
    first, second = next(orders), next(orders)
    task = await send(client, script(Call("refund", order_id=first), Call("refund", order_id=second), Say("Done.")))
    options = {"task": task.id, "id": unique()}
    await asyncio.gather(*(send(client, "approve", **options) for _ in range(6)))
    again = await send(client, "approve", **options)
    assert (state_of(again), refunds(daemon, first, second)) == (state_of(task), [1, 0])
