"""What chat UIs and agent frameworks really send, over Chat Completions, Responses and AG-UI."""

import httpx2
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.protocols.openai.chat.chat import WEATHER, Chat, approvals_in, connect, order, unique, user
from tests.support import shop
from tests.support.upstream import Call, Calls, Say, script, text_of

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: x}
agents:
  till: {model: house, tools: [shop.refund]}
  desk:
    model: house
    tools: [shop.find_order, {import_path: shop.refund, requires_confirmation: true}]
  boss: {model: house, toolsets: [{type: subagent, agents: [till]}]}
  shouter: {type: python, import_path: string.capwords}
  curious: {model: house, tools: [{type: question}]}
teams:
  pair: {mode: sequential, members: [till, desk]}
server:
  auth:
    api_keys: [{key: unused, user: ann}, {key: the-key-of-another-user, user: bob}]
"""

FUNCTION = {"type": "function", **WEATHER["function"]}
FRAMEWORK = {"User-Agent": "codex_cli_rs/1.0"}


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(MANIFEST, "--protocol", "openai", "--protocol", "agui")


@pytest.fixture(scope="module")
def client(daemon):
    with connect(daemon) as client:
        yield client


@pytest.fixture
def respond(client, streamed):
    """As a framework that knows no `mcp_approval_request`."""

    def respond(input, model="desk", **options):
        options = {"model": model, "input": input, "extra_headers": FRAMEWORK, **options}
        if not streamed:
            return client.responses.create(**options)
        with client.responses.create(stream=True, **options) as events:
            return list(events)[-1].response

    return respond


@pytest.fixture
def refunds(daemon):
    return lambda number: shop.ledger(daemon.folder).count(f"refund {number}")


def refunding(number, *then):
    return script(Call("refund", order_id=number), *then, Say("{results}"))


def result_for(call):
    return {"role": "tool", "tool_call_id": call.id, "content": "rain"}


def results_seen(upstream, prompt):
    return [text_of(m) for m in upstream.requests_for(prompt)[-1].messages if m["role"] == "tool"]


def resent(response):
    return [item.model_dump(exclude_none=True) for item in response.output]


def references(response):
    return [{"type": "item_reference", "id": item.id} for item in response.output]


def framework_agent(daemon, kind, name, **options):
    provider = OpenAIProvider(base_url=f"{daemon.url}/v1", api_key="unused")
    return pydantic_ai.Agent(kind(name, provider=provider), **options)


def test_own_tools_run_once_between_the_calls_of_a_client_without_a_session(client, streamed, refunds, upstream):
    chat, first, second = Chat(client, streamed=streamed, model="till"), order(), order()
    both = Calls(Call("weather", city="Rome"), Call("refund", order_id=second), text="And now")
    said = chat.send(user(prompt := refunding(first, Call("weather", city="Oslo"), both)), tools=[WEATHER])
    for _ in range(2):
        [call] = said.tool_calls
        said = chat.send(result_for(call), tools=[WEATHER])
    assert (said.content, refunds(first), refunds(second)) == (f"rain | refunded order {second}", 1, 1)
    chat.say(later := unique())
    expected = [f"refunded order {first}", "rain", "rain", f"refunded order {second}"]
    assert results_seen(upstream, prompt) == results_seen(upstream, later) == expected


@pytest.mark.parametrize("store", [True, False])
@pytest.mark.parametrize("again", [resent, references])
def test_own_tools_run_once_over_responses(respond, refunds, store, again):
    history = [user(refunding(number := order(), Call("weather", city="Oslo")))]
    first = respond(history, "till", tools=[FUNCTION], store=store)
    output = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "rain"}
    second = respond([*history, *again(first), output], "till", tools=[FUNCTION], store=store)
    assert (second.output_text, refunds(number)) == ("rain", 1)


def test_own_tools_run_once_through_the_loop_of_the_agents_sdk(respond, refunds, upstream):
    """It resends every output item with its id, then all the calls' outputs, and names no previous response."""
    first, second = order(), order()
    cities = Calls(Call("weather", city="Oslo"), Call("weather", city="Rome"), text="Two cities")
    history = [user(prompt := refunding(first, cities, Call("refund", order_id=second), Call("weather", city="Bern")))]
    for _ in range(3):
        response = respond(history, "till", tools=[FUNCTION], instructions="Be brief.", include=[])
        calls = [item for item in response.output if item.type == "function_call"]
        history += resent(response)
        history += [{"type": "function_call_output", "call_id": call.call_id, "output": "rain"} for call in calls]
    assert (calls, refunds(first), refunds(second)) == ([], 1, 1)
    expected = [f"refunded order {first}", "rain", "rain", f"refunded order {second}", "rain"]
    assert results_seen(upstream, prompt) == expected


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel])
async def test_a_framework_with_a_tool_of_its_own_gets_a_gated_call_through_once(daemon, refunds, kind):
    def weather(city: str) -> str:
        return f"rain in {city}"

    agent = framework_agent(daemon, kind, "desk", tools=[weather])
    async with agent:
        asked = await agent.run(refunding(number := order(), Call("weather", city="Oslo")))
        assert (len(approvals_in(asked.output)), refunds(number)) == (1, 0)
        done = await agent.run("approve", message_history=asked.all_messages())
    assert (done.output, refunds(number)) == ("rain in Oslo", 1)


def test_the_id_of_another_users_call_restores_nothing(client, upstream):
    chat = Chat(client, model="till")
    [call] = chat.send(user(refunding(order(), Call("weather", city="Oslo"))), tools=[WEATHER]).tool_calls
    other = Chat(client.with_options(api_key="the-key-of-another-user"), model="till")
    other.send(user(prompt := unique()), chat.history[-1], result_for(call), tools=[WEATHER])
    assert results_seen(upstream, prompt) == ["rain"]


def test_a_clients_edit_of_the_text_is_kept_beside_the_restored_calls(client, upstream):
    chat = Chat(client, model="till")
    prompt = refunding(number := order(), Calls(Call("weather", city="Oslo"), text="Original"))
    [call] = chat.send(user(prompt), tools=[WEATHER]).tool_calls
    chat.history[-1]["content"] = "Edited"
    chat.send(result_for(call), tools=[WEATHER])
    shown = [text_of(message) for message in upstream.requests_for(prompt)[-1].messages]
    assert shown == [prompt, "", f"refunded order {number}", "Edited", "rain"]


def test_after_an_unanswered_question_the_model_knows_what_ran_and_what_waits(chat, upstream):
    chat.say(script(Call("find_order", order_id=7), Call("refund", order_id=order())))
    chat.say(prompt := unique())
    found, waiting = results_seen(upstream, prompt)
    assert (found, "has not run" in waiting) == ("order 7 has shipped", True)


def test_agui_in_a_new_thread_keeps_own_calls_once(daemon, upstream, refunds, client):
    chat = Chat(client, model="till")
    prompt = refunding(number := order(), Call("weather", city="Oslo"))
    [call] = chat.send(user(prompt), tools=[WEATHER]).tool_calls
    messages = [
        {"id": "1", **user(prompt)},
        {"id": "2", "role": "assistant", "toolCalls": [call.model_dump(include={"id", "type", "function"})]},
        {"id": "3", "role": "tool", "toolCallId": call.id, "content": "rain"},
    ]
    assert "RUN_FINISHED" in run_agui(daemon, messages)
    assert (results_seen(upstream, prompt), refunds(number)) == ([f"refunded order {number}", "rain"], 1)


def run_agui(daemon, messages, **fields):
    body = {"threadId": unique(), "runId": unique(), "messages": messages, **fields}
    return httpx2.post(
        f"{daemon.url}/agui/till", json=body, headers={"Authorization": "Bearer unused"}, timeout=60
    ).text


@pytest.mark.sample("model")
@pytest.mark.parametrize("model", ["till", "desk", "boss", "pair"])
@pytest.mark.parametrize(
    ("system", "start"),
    [
        ("", "### Task:\nSuggest 3-5 relevant follow-up questions."),
        ("", "Provide a concise, 5-word-or-less title for the conversation, using title case conventions."),
        ("You are a title generator. You output ONLY a thread title. Nothing else.", ""),
        ("You are a professional conversation summarizer. Generate a concise title that captures it.", "user:"),
    ],
    ids=["open-webui", "librechat", "opencode", "lobechat"],
)
def test_a_request_for_a_title_gets_no_tools_members_or_delegates(client, upstream, refunds, model, system, start):
    prompt = refunding(number := order())  # the model calls the tool although it was not offered
    messages = [{"role": "system", "content": system}, user(f"{start}\n{prompt}")]
    said = client.chat.completions.create(model=model, messages=messages, tools=[WEATHER]).choices[0].message.content
    told = client.responses.create(model=model, input=messages, tools=[FUNCTION]).output_text
    assert (refunds(number), approvals_in(said + told)) == (0, [])
    assert {tuple(request.tools) for request in upstream.requests_for(prompt)} == {()}


def test_a_request_for_a_title_is_refused_by_a_node_without_a_model(client):
    assert Chat(client, model="shouter").say("a plain message") == "A Plain Message"
    messages = [user("### Task:\nGenerate a title.")]
    with pytest.raises(openai.BadRequestError, match="choose another model"):
        client.chat.completions.create(model="shouter", messages=messages)
    with pytest.raises(openai.BadRequestError, match="choose another model"):
        client.responses.create(model="shouter", input=messages)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "file", "file": {"filename": "dump", "file_data": "AAAA"}},
        {"type": "input_audio", "input_audio": {"format": "flac", "data": "AAAA"}},
        {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}},
        {"type": "input_file", "file_id": "file-1"},
    ],
    ids=lambda part: part["type"],
)
def test_a_resent_attachment_that_was_refused_fails_no_later_turn(client, upstream, part):
    def send(*messages):
        if part["type"] == "input_file":
            return client.responses.create(model="desk", input=messages)
        return client.chat.completions.create(model="desk", messages=messages)

    with pytest.raises(openai.BadRequestError):
        send(user("Hi"), user([part]))
    send(user([part]), user(prompt := unique()))
    assert "could not be read" in str(upstream.requests_for(prompt)[0].messages)


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("url", ["cat.png", "{upstream}/cat.png"], ids=["no URL", "a private link"])
def test_a_resent_tool_result_that_was_refused_fails_no_later_turn(client, upstream, api, url):
    url = url.format(upstream=upstream.url)
    called = {"name": "look", "arguments": "{}"}
    if api == "chat":
        call = {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": called}]}
        result = {"role": "tool", "tool_call_id": "c1", "content": [{"type": "image_url", "image_url": url}]}
    else:
        call = {"type": "function_call", "call_id": "c1", **called}
        output = [{"type": "input_image", "image_url": url}]
        result = {"type": "function_call_output", "call_id": "c1", "output": output}

    def send(*messages):
        if api == "chat":
            return client.chat.completions.create(model="desk", messages=messages)
        return client.responses.create(model="desk", input=messages)

    with pytest.raises(openai.BadRequestError):
        send(user("Look"), call, result)
    send(user("Look"), call, result, user(prompt := unique()))
    assert "could not be" in str(upstream.requests_for(prompt)[0].messages)


def test_a_request_for_suggestions_over_agui_gets_only_the_tool_that_takes_them(daemon, upstream):
    prompt = f"Suggest what the user could say next. You MUST call the `copilotkitSuggest` tool. {unique()}"
    run_agui(daemon, [{"id": "1", **user(prompt)}], tools=[{"name": "copilotkitSuggest", "description": "Suggest"}])
    assert [request.tools for request in upstream.requests_for(prompt)] == [["copilotkitSuggest"]]


def test_a_request_for_a_title_leaves_the_chats_approval_open(client, refunds):
    chat = Chat(client, session=unique(), resends=False)
    chat.say(refunding(number := order()))
    assert chat.say("### Task:\nGenerate a title.\nUSER: approve").startswith("desk says: ### Task:")
    assert (refunds(number), chat.say("approve")) == (0, f"refunded order {number}")


def test_item_references_resolve_to_the_earlier_turn(respond, upstream):
    history = [user(script(Call("find_order", order_id=7), Say("It has shipped.", reasoning="So.")))]
    respond([*history, *references(respond(history)), user(prompt := unique())])
    shown = [text_of(message) for message in upstream.requests_for(prompt)[-1].messages]
    assert shown[2:] == ["order 7 has shipped", "It has shipped.", prompt]


def test_a_reference_to_an_unknown_or_another_users_item_is_refused(client):
    first = client.responses.create(model="desk", input="Hi")
    other = client.with_options(api_key="the-key-of-another-user")
    for asking, named in (client, [{"id": "msg_1"}]), (other, references(first)):
        with pytest.raises(openai.NotFoundError, match="There is no item"):
            asking.responses.create(model="desk", input=[user("Hi"), *named, user("And?")])


@pytest.mark.sample("streamed")
@pytest.mark.parametrize("style", ["previous", "conversation", resent, references])
def test_a_client_that_knows_no_approval_item_is_asked_in_text(respond, refunds, style):
    history, name = [user(refunding(number := order()))], unique()

    def say(last, text):
        if callable(style):
            history.extend([*style(last), user(text)])
            return respond(history)
        return respond(text, **{"previous_response_id": last.id} if style == "previous" else {"conversation": name})

    first = respond(history, **{"conversation": name} if style == "conversation" else {})
    assert {item.type for item in first.output} == {"reasoning", "message"}
    again = say(first, "<user_query>approve</user_query>")
    assert (approvals_in(again.output_text), refunds(number)) == (approvals_in(first.output_text), 0)
    assert "on its own" in again.output_text
    done = say(again, "approve")
    assert (done.output_text, refunds(number)) == (f"refunded order {number}", 1)
    assert (say(done, "Thanks").output_text, refunds(number)) == ("desk says: Thanks", 1)


def test_a_question_is_answered_in_text_over_responses(respond):
    first = respond(script(Call("question", question="Size?"), Say("{result}")), "curious")
    assert "Size?" in first.output_text
    assert respond("Large", "curious", previous_response_id=first.id).output_text == "The user answered: Large"


def test_a_client_that_declares_an_mcp_tool_gets_only_the_item(respond):
    first = respond(refunding(order()), tools=[{"type": "mcp", "server_label": "agentpool"}])
    assert [item.type for item in first.output] == ["reasoning", "mcp_approval_request"]


def test_a_question_holds_nothing_like_a_tag(chat):
    calls = Call("refund", order_id=order()), Call("refund", order_id=order())
    assert "<" not in chat.say(script(Calls(*calls)))
    asking = Chat(chat.client, model="curious")
    assert "<think>" not in asking.say(script(Call("question", question="Keep <think> tags?"), Say("{result}")))
    assert asking.say("Yes") == "The user answered: Yes"


@pytest.fixture(params=["no session", "session", "session, only the new message"])
def any_chat(client, request):
    return Chat(client, session=None if request.param == "no session" else unique(), resends="," not in request.param)


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def test_approve_counts_as_a_text_part_of_its_own(any_chat, refunds):
    any_chat.say(refunding(number := order()))
    said = any_chat.say(parts("<environment>It is Monday.</environment>", "approve", "Open tabs: none"))
    assert (said, refunds(number)) == (f"refunded order {number}", 1)


@pytest.mark.sample("any_chat")
@pytest.mark.parametrize(
    "content",
    [
        "### Task:\nRespond to the user query using the context.\n<user_query>\napprove\n</user_query>",
        "[Monday 10:00] approve",
        "approve\n\nThe time is 10:00.",
        'The user said: "reject too much". Be brief.',
        parts("approve", "reject"),
    ],
)
def test_an_answer_inside_a_template_leaves_the_approval_open(any_chat, refunds, upstream, content):
    asked = approvals_in(any_chat.say(first := refunding(number := order())))
    again = any_chat.say(content)
    assert (approvals_in(again), "on its own" in again, refunds(number)) == (asked, True, 0)
    assert any_chat.say("approve") == f"refunded order {number}"
    any_chat.say(last := unique())
    assert [text_of(m) for m in upstream.requests_for(last)[-1].messages if m["role"] == "user"] == [first, last]
