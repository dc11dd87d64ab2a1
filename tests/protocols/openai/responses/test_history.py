from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.protocols.openai.chat.chat import order, unique, user
from tests.protocols.openai.responses.client import WEATHER, answer, of_type, requests_in, resent, seen
from tests.support.upstream import Call, HttpError, Say, script


def test_a_previous_response_hands_on_its_input_and_session_but_not_its_instructions(client, upstream):
    create, prompt = client.responses.with_raw_response.create, unique()
    history = [{"role": "developer", "content": "Rhyme."}, user("A"), {"role": "assistant", "content": "B"}, user("C")]
    first = create(model="desk", input=history, instructions="Only now.")
    second = create(model="desk", input=prompt, previous_response_id=first.parse().id)
    assert seen(upstream, prompt) == ["Rhyme.", "A", "B", "C", "desk says: C", prompt]
    assert first.headers["x-session-id"] == second.headers["x-session-id"]


def test_responses_that_follow_the_same_one_do_not_see_each_other(client, upstream):
    first = client.responses.create(model="desk", input="A")

    def branch(prompt):
        return client.responses.create(model="desk", input=prompt, previous_response_id=first.id)

    prompts = [unique() for _ in range(4)]
    with ThreadPoolExecutor() as threads:
        branches = list(threads.map(branch, prompts))
    assert [seen(upstream, prompt) for prompt in prompts] == [["A", "desk says: A", prompt] for prompt in prompts]
    for earlier, response in zip(prompts, branches, strict=True):
        client.responses.create(model="desk", input=(prompt := unique()), previous_response_id=response.id)
        assert seen(upstream, prompt)[2:] == [earlier, response.output_text, prompt]


def test_a_session_that_has_moved_on_is_branched_and_left_alone(client, upstream):
    name, prompt = unique(), unique()
    first = client.responses.create(model="desk", input="A", conversation=name)
    client.responses.create(model="desk", input="B", conversation=name)
    client.responses.create(model="desk", input=prompt, previous_response_id=first.id)
    assert seen(upstream, prompt) == ["A", "desk says: A", prompt]
    assert len(client.conversations.items.list(name).data) == 4


def test_a_conversation_is_created_changed_used_and_deleted(client, upstream):
    conversations, prompt = client.conversations, unique()
    items = [{"role": "system", "content": "Rhyme."}, user("A"), {"role": "assistant", "content": "B"}]
    name = conversations.create(items=items, metadata={"topic": "old"}).id
    conversations.update(name, metadata={"topic": "new"})
    assert conversations.retrieve(name).metadata == {"topic": "new"}
    kept, dropped = conversations.items.create(name, items=[user("C"), user("D")]).data
    assert conversations.items.retrieve(kept.id, conversation_id=name) == kept
    conversations.items.delete(dropped.id, conversation_id=name)
    response = client.responses.create(model="desk", input=prompt, conversation=name)
    assert "\n\n".join(seen(upstream, prompt)) == f"Rhyme.\n\nA\n\nB\n\nC\n\n{prompt}"
    listed = list(conversations.items.list(name, order="asc", limit=2))
    assert [item.content[0].text for item in listed] == ["Rhyme.", "A", "B", "C", prompt, response.output_text]
    assert listed[-1].id == response.output[0].id
    conversations.items.delete(listed[0].id, conversation_id=name)
    assert len(conversations.items.list(name).data) == 5
    assert conversations.delete(name).deleted
    with pytest.raises(openai.NotFoundError):
        conversations.retrieve(name)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(response.id)


def test_a_conversation_lists_only_the_clients_calls_as_function_calls(client):
    name = f"chats/{unique()}"
    prompt = script(Call("find_order", order_id=7), Call("weather", city="Oslo"), Say("{result}"))

    def kinds():
        return [item.type for item in client.conversations.items.list(name, order="asc")]

    response = client.responses.create(model="desk", input=prompt, conversation=name, tools=[WEATHER])
    assert kinds() == ["message", "mcp_call", "function_call"]
    [call] = of_type(response, "function_call")
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    client.responses.create(model="desk", input=[output], conversation=name, tools=[WEATHER])
    assert kinds() == ["message", "mcp_call", "function_call", "function_call_output", "message"]
    client.conversations.items.delete(call.id, conversation_id=name)
    assert kinds() == ["message", "mcp_call", "message"]


def test_the_messages_of_a_turn_that_failed_are_incomplete(client):
    conversation = client.conversations.create().id
    with pytest.raises(openai.InternalServerError):
        client.responses.create(model="desk", input=script(HttpError(400)), conversation=conversation)
    client.responses.create(model="desk", input="again", conversation=conversation)
    items = client.conversations.items.list(conversation, order="asc")
    assert [item.status for item in items] == ["incomplete", "completed", "completed"]


def test_a_waiting_conversation_shows_its_approval_and_refuses_changes(client):
    name = unique()
    response = client.responses.create(model="desk", input=script(Call("refund", order_id=order())), conversation=name)
    assert client.conversations.items.list(name).first_id == requests_in(response)[0].id
    with pytest.raises(openai.ConflictError):
        client.conversations.items.create(name, items=[user("A")])


def test_a_conversation_that_only_records_an_approval_does_not_answer_it(client):
    response = client.responses.create(model="desk", input=script(Call("refund", order_id=order()), Say("{result}")))
    [request] = requests_in(response)
    record = client.conversations.create(items=[user("A"), *resent(response), answer(request)])
    assert [item.type for item in client.conversations.items.list(record.id)] == ["message"]
    assert "rejected" in client.responses.create(model="desk", input=[answer(request, False)]).output_text


def test_what_belongs_to_another_caller_does_not_exist(client):
    name = client.conversations.create().id
    response = client.responses.create(model="desk", input=script(Call("refund", order_id=order())), conversation=name)
    stranger = client.with_options(default_headers={"Via": "1.1 proxy"})  # which makes it the anonymous user
    responses = stranger.responses
    for call in (responses.retrieve, responses.cancel, responses.delete, responses.input_items.list):
        with pytest.raises(openai.NotFoundError, match="no response"):
            call(response.id)
    for call in (stranger.conversations.retrieve, stranger.conversations.delete, stranger.conversations.items.list):
        with pytest.raises(openai.NotFoundError):
            call(name)
    for fields in ({"input": "Hi", "previous_response_id": response.id}, {"input": [answer(requests_in(response)[0])]}):
        with pytest.raises(openai.NotFoundError):
            responses.create(model="desk", **fields)


def test_an_output_without_its_call_cannot_join_a_conversation(client):
    with pytest.raises(openai.BadRequestError, match="no call"):
        client.conversations.create(items=[{"type": "function_call_output", "call_id": "c", "output": "x"}])
