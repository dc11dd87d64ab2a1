from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest

from tests.protocols.openai.chat.chat import Chat, connect, order, unique, user
from tests.support import shop
from tests.support.daemon import wait_until
from tests.support.upstream import Call, Hold, Say, script, text_of

SMALL = """
agents:
  desk:
    model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: x}
    tools: [shop.slow_async, {import_path: shop.refund, requires_confirmation: true}]
"""


def seen(upstream, prompt):
    """The conversation that the model was shown with this prompt."""
    return [text_of(m) for m in upstream.requests_for(prompt)[-1].messages if m["role"] != "system"]


def session_of(client, prompt, **options):
    response = client.chat.completions.with_raw_response.create(model="desk", messages=[user(prompt)], **options)
    response.http_response.read()
    return response.headers["x-session-id"]


@pytest.mark.parametrize(("in_session", "resends"), [(False, True), (True, True), (True, False)])
def test_the_model_sees_each_message_once(client, upstream, in_session, resends):
    chat = Chat(client, session=unique() if in_session else None, resends=resends)
    for prompt in ("one", "one", last := unique()):
        chat.say(prompt)
    assert seen(upstream, last) == ["one", "desk says: one", "one", "desk says: one", last]


def test_the_returned_id_continues_the_session(client, upstream, streamed):
    Chat(client, session=session_of(client, "one", stream=streamed)).say(prompt := unique())
    assert seen(upstream, prompt) == ["one", "desk says: one", prompt]


def test_an_alias_in_any_script_is_answered_with_our_id(daemon):
    alias = f"대화-{unique()}"
    body = {"model": "desk", "messages": [user("Hi")]}
    response = httpx2.post(f"{daemon.url}/v1/chat/completions", json=body, headers={"X-Session-Id": alias.encode()})
    assert response.headers["x-session-id"] == httpx2.get(f"{daemon.url}/api/v1/sessions/{alias}").json()["id"]


@pytest.mark.parametrize(
    ("text", "is_kept"),
    [
        ("### Task:\nGenerate a concise title.", False),
        ("Provide a concise, 5-word-or-less title for the conversation, in title case.", False),
        ("### Task:\nRespond to the user query using the provided context.", True),
    ],
)
def test_a_title_request_stays_outside_the_session(client, upstream, text, is_kept):
    chat = Chat(client, session=unique(), resends=False)
    chat.say("one")
    assert chat.say(text) == f"desk says: {text}"
    chat.say(prompt := unique())
    assert (text in seen(upstream, prompt)) is is_kept


def test_overlapping_messages_run_in_order(client, upstream):
    chat, hold, second = Chat(client, session=unique(), resends=False), Hold(), unique()
    with ThreadPoolExecutor() as threads:
        threads.submit(chat.say, first := script(hold))
        wait_until(lambda: upstream.is_holding(hold))
        headers = {"X-Session-Id": chat.session}
        with client.chat.completions.stream(model="desk", messages=[user(second)], extra_headers=headers) as stream:
            upstream.release(hold)
            stream.until_done()
    assert seen(upstream, second) == [first, "so far and the rest", second]


@pytest.mark.parametrize("turns", [10, pytest.param(200, marks=pytest.mark.soak)])
def test_a_session_takes_many_turns(client, upstream, turns):
    session = unique()
    prompts = [f"{session} turn {number}." for number in range(turns)]
    chat = Chat(client, model="clerk", session=session, resends=False)
    for prompt in prompts:
        chat.streamed = not chat.streamed
        assert chat.say(prompt) == f"clerk says: {prompt}"
    assert seen(upstream, prompts[-1])[::2] == prompts


@pytest.mark.soak
def test_sessions_and_approvals_survive_a_crash(start_daemon, upstream):
    daemon = start_daemon(SMALL, "--protocol", "openai")
    with connect(daemon) as client:
        session, waiting, number = session_of(client, "one"), Chat(client, streamed=True), order()
        waiting.say(script(Call("refund", order_id=number), Say("{result}")))
        busy = {"messages": [user(script(Call("slow_async")))], "extra_headers": {"X-Session-Id": "busy"}}
        with client.chat.completions.create(model="desk", stream=True, **busy) as cut_off:
            wait_until(lambda: "started slow" in shop.ledger(daemon.folder))
            daemon.kill()
            with pytest.raises((httpx2.TransportError, openai.APIConnectionError)):
                list(cut_off)
        daemon.restart()

        Chat(client, session=session).say(prompt := unique())
        assert seen(upstream, prompt) == ["one", "desk says: one", prompt]
        assert waiting.say("approve") == f"refunded order {number}"
        assert Chat(client, session="busy").say("Hi") == "desk says: Hi"
    assert shop.ledger(daemon.folder) == ["started slow", f"refund {number}"]
