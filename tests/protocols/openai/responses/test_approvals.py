import openai
import pytest

from tests.protocols.openai.chat.chat import order, unique, user
from tests.protocols.openai.responses.client import answer, reasoning_of, requests_in, resent
from tests.support import shop
from tests.support.upstream import Call, Calls, Say, script


def refunding(number):
    return script(Call("refund", order_id=number), Say("{result}"))


def times_run(daemon, number):
    return shop.ledger(daemon.folder).count(f"refund {number}")


@pytest.mark.sample("respond")
@pytest.mark.parametrize("model", ["desk", "pair"])
@pytest.mark.parametrize("style", ["previous", "resent"])
def test_an_approval_is_answered_without_a_conversation(respond, daemon, model, style):
    prompt = refunding(number := order())
    first = respond(prompt, model, store=style == "previous")
    [request] = requests_in(first)
    assert (first.status, request.server_label, times_run(daemon, number)) == ("completed", "agentpool", 0)
    if style == "previous":
        second = respond([answer(request)], model, previous_response_id=first.id)
    else:
        second = respond([user(prompt), *resent(first), answer(request)], model, store=False)
    assert second.output_text.endswith(f"refunded order {number}")
    assert times_run(daemon, number) == 1


def test_several_approvals_are_answered_together_or_in_turn(respond, client, daemon):
    numbers = [order() for _ in range(3)]
    first = respond(script(Calls(*(Call("refund", order_id=number) for number in numbers)), Say("{results}")))
    one, two, three = requests_in(first)
    second = respond([answer(one)], previous_response_id=first.id)
    assert [item.id for item in second.output] == [two.id, three.id]
    third = respond([answer(two, False, reason="Too late"), answer(three)], previous_response_id=second.id)
    assert "Too late" in third.output_text
    assert [times_run(daemon, number) for number in numbers] == [1, 0, 1]
    for response in (first, second, third):
        assert [item.id for item in client.responses.retrieve(response.id).output] == [i.id for i in response.output]
    assert (second.usage.total_tokens, third.usage) == (0, first.usage)


def test_an_approval_that_was_already_answered_gives_the_runs_outcome(respond, daemon):
    first = respond(refunding(number := order()))
    [request] = requests_in(first)
    outcomes = [respond([answer(request, approve)], previous_response_id=first.id) for approve in (True, True, False)]
    assert [outcome.output_text for outcome in outcomes] == [f"refunded order {number}"] * 3
    assert "was already approved" in reasoning_of(outcomes[2])[0]
    assert times_run(daemon, number) == 1


def test_history_with_an_old_approval_goes_on_as_an_ordinary_turn(client):
    first = client.responses.create(model="desk", input=(prompt := refunding(order())))
    history = [user(prompt), *resent(first), answer(requests_in(first)[0])]
    second = client.responses.create(model="desk", input=history)
    third = client.responses.create(model="desk", input=[*history, *resent(second), user("Thanks")])
    assert third.output_text == "desk says: Thanks"


def test_a_message_after_an_answered_request_branches_before_the_tool_ran(client, upstream):
    first = client.responses.create(model="desk", input=refunding(order()))
    client.responses.create(model="desk", input=[answer(requests_in(first)[0])], previous_response_id=first.id)
    client.responses.create(model="desk", input=(prompt := unique()), previous_response_id=first.id)
    assert "refunded" not in str(upstream.requests_for(prompt)[0].messages)


def test_an_answer_that_is_unclear_or_misplaced_runs_nothing(client, daemon):
    first = client.responses.create(model="desk", input=refunding(number := order()))
    [request] = requests_in(first)
    yes = answer(request)
    for unclear in ([yes, user("And")], [user("And"), yes], [yes, answer(request, False)], [answer(request, "no")]):
        with pytest.raises(openai.BadRequestError):
            client.responses.create(model="desk", input=unclear, previous_response_id=first.id)
    for elsewhere in (unique(), client.conversations.create().id):
        with pytest.raises(openai.NotFoundError):
            client.responses.create(model="desk", input=[yes], conversation=elsewhere)
    assert times_run(daemon, number) == 0


def test_a_question_is_answered_in_the_reason(client):
    first = client.responses.create(model="curious", input=script(Call("question", question="Size?"), Say("{result}")))
    [request] = requests_in(first)
    assert (request.name, "Size?" in request.arguments) == ("question", True)
    with pytest.raises(openai.BadRequestError, match="is a question"):
        client.responses.create(model="curious", input=[answer(request)])
    assert "Large" in client.responses.create(model="curious", input=[answer(request, reason="Large")]).output_text


def test_a_question_takes_the_number_of_an_option_and_a_later_reply_gets_a_notice(client):
    asking = Call("question", question="Size?", options=[{"label": "Small"}, {"label": "Large"}])
    [request] = requests_in(client.responses.create(model="curious", input=script(asking, Say("{result}"))))
    first, late = (client.responses.create(model="curious", input=[answer(request, reason=n)]) for n in "21")
    assert first.output_text == late.output_text == "The user answered: Large"
    assert "did not change it" in reasoning_of(late)[0]
