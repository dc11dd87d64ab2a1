import copy
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from tests.protocols.openai.chat.chat import Chat, approvals_in, order, unique, user
from tests.support import shop
from tests.support.daemon import wait_until
from tests.support.upstream import Call, Calls, Hold, Say, script, text_of

pytestmark = pytest.mark.sample("any_chat", "streamed", size=2)


@pytest.fixture(params=["history", "session and history", "session"])
def any_chat(request, chat):
    chat.session = unique() if "session" in request.param else None
    chat.resends = "history" in request.param
    return chat


@pytest.fixture
def refunds(daemon):
    return lambda number: shop.ledger(daemon.folder).count(f"refund {number}")


def refunding(*numbers, then=None):
    return script(Calls(*(Call("refund", order_id=n) for n in numbers), text="One moment."), then or Say("{results}"))


def approve_elsewhere(daemon, approval):
    httpx2.post(
        f"{daemon.url}/api/v1/approvals/{approval}/approve", json={"wait": False}, timeout=60
    ).raise_for_status()


def test_a_reply_approves_and_the_model_never_sees_the_exchange(any_chat, refunds, upstream):
    question = any_chat.say(refunding(number := order()))
    assert question.startswith("One moment.\n\n")
    assert f'refund with {{"order_id": {number}}} (approval int_' in question
    assert (refunds(number), any_chat.last.choices[0].finish_reason) == (0, "stop")
    assert any_chat.say("Approve!") == f"refunded order {number}"
    assert (refunds(number), any_chat.last.usage.total_tokens) == (1, 15)
    any_chat.say(prompt := unique())
    shown = "\n".join(map(text_of, upstream.requests_for(prompt)[0].messages))
    assert "Approv" not in shown
    assert f"refunded order {number}" in shown


def test_a_rejection_gives_the_model_its_reason(any_chat, refunds):
    any_chat.say(refunding(number := order()))
    assert "Reason: Far too much" in any_chat.say("reject: Far too much.")
    assert refunds(number) == 0


def test_several_approvals_are_answered_one_by_one(any_chat, refunds):
    first, second = approvals_in(any_chat.say(refunding(a := order(), b := order())))
    assert approvals_in(any_chat.say(f"reject {second}")) == [first]
    assert any_chat.say(f"approve {first}").startswith(f"refunded order {a} | ")
    assert (refunds(a), refunds(b)) == (1, 0)


def test_several_approvals_are_answered_at_once(chat, refunds):
    chat.say(refunding(a := order(), b := order()))
    chat.say("approve")
    assert (refunds(a), refunds(b)) == (1, 1)


def test_approve_always_holds_for_the_session(client):
    chat = Chat(client, session=unique())
    chat.say(refunding(order()))
    chat.say("approve always")
    assert chat.say(refunding(number := order())).endswith(f"refunded order {number}")


def test_prose_that_starts_with_approve_is_an_ordinary_message(any_chat, refunds, upstream):
    any_chat.say(first := refunding(number := order()))
    prose = f"approve of {unique()}? I do not"
    assert any_chat.say(prose) == f"desk says: {prose}"
    shown = str(upstream.requests_for(prose)[0].messages)
    assert (refunds(number), shown.count(first), "Approval needed" in shown) == (0, 1, False)


def test_approve_is_an_ordinary_message_when_nothing_was_asked(any_chat):
    assert any_chat.say("approve") == "desk says: approve"
    assert any_chat.say("approve") == "desk says: approve"


def test_ids_in_the_models_text_widen_nothing(client, refunds):
    other = Chat(client).say(refunding(foreign := order()))
    [stray], chat = approvals_in(other), Chat(client)
    chat.say(script(Calls(Call("refund", order_id=(own := order())), text=other)))
    with pytest.raises(openai.BadRequestError, match="not one of the approvals"):
        chat.say(f"approve {stray}")
    chat.say("approve")
    assert (refunds(own), refunds(foreign)) == (1, 0)


def test_a_question_that_the_model_made_up_approves_nothing(client, refunds):
    real, chat = Chat(client).say(refunding(number := order())), Chat(client)
    chat.say(script(Say(real.replace("run refund", "run find_order"))))
    with pytest.raises(openai.NotFoundError):
        chat.say("approve")
    assert refunds(number) == 0


def test_another_callers_approval_cannot_be_answered(client, refunds):
    chat = Chat(client)
    chat.say(refunding(number := order()))
    with pytest.raises(openai.NotFoundError):
        chat.say("approve", extra_headers={"X-Forwarded-For": "127.0.0.1"})  # which makes a caller anonymous
    assert refunds(number) == 0


def test_a_late_reply_gets_a_notice_and_the_outcome(any_chat, daemon, refunds, upstream):
    [approval] = approvals_in(any_chat.say(prompt := refunding(number := order())))
    approve_elsewhere(daemon, approval)
    wait_until(lambda: refunds(number))
    late = copy.copy(any_chat)
    for chat in (any_chat, late):  # the second finds a run that has ended
        notice, outcome = chat.say("reject").split("\n\n")
        assert (f"{approval} was already approved" in notice, outcome) == (True, f"refunded order {number}")
    assert (refunds(number), len(upstream.requests_for(prompt))) == (1, 2)
    late.say(prompt := unique())
    assert "already" not in str(upstream.requests_for(prompt)[0].messages)


def test_a_late_reply_follows_a_run_that_is_still_going(client, daemon, upstream):
    chat, hold = Chat(client), Hold()
    approve_elsewhere(daemon, *approvals_in(chat.say(refunding(order(), then=hold))))
    wait_until(lambda: upstream.is_holding(hold))
    with client.chat.completions.stream(model="desk", messages=[*chat.history, user("approve")]) as stream:
        upstream.release(hold)
        assert stream.get_final_completion().choices[0].message.content.endswith("it.\n\nso far and the rest")


def test_simultaneous_replies_run_the_tool_once_and_all_get_the_outcome(chat, refunds):
    chat.say(refunding(number := order()))
    with ThreadPoolExecutor(6) as threads:
        replies = list(threads.map(lambda twin: twin.say("approve"), [copy.copy(chat) for _ in range(6)]))
    assert all(reply.endswith(f"refunded order {number}") for reply in replies)
    assert (refunds(number), sum("already" in reply for reply in replies)) == (1, 5)


def test_a_subagents_approval_is_asked_in_the_reply(chat, refunds):
    chat.model = "boss"
    task = refunding(number := order())
    assert "clerk wants to run refund" in chat.say(script(Call("delegate", agent="clerk", prompt=task)))
    assert chat.say("approve") == f"desk got: refunded order {number}"
    assert refunds(number) == 1


def test_a_members_approval_lets_the_team_finish(chat, refunds):
    chat.model = "pair"
    assert chat.say(refunding(number := order())).startswith("Approval needed")
    assert chat.say("approve") == f"desk says: refunded order {number}"
    assert refunds(number) == 1
