"""Other tests lean on these behaviours of the scripted upstream, and would pass wrongly without them."""

import openai
import pytest

from tests.support.daemon import wait_until
from tests.support.upstream import Hold, script


@pytest.fixture
def create(upstream):
    with openai.OpenAI(base_url=upstream.url, api_key="none") as client:
        yield lambda *messages, **options: client.chat.completions.create(model="alpha", messages=messages, **options)


def user(text):
    return {"role": "user", "content": text}


def call(arguments):
    function = {"name": "refund", "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]}


RESULT = {"role": "tool", "tool_call_id": "a", "content": "done"}


@pytest.mark.parametrize(
    ("history", "fault"),
    [([call("{}")], "has no result"), ([RESULT], "answers no call"), ([call("{"), RESULT], "are not JSON")],
)
def test_a_broken_history_is_refused(create, history, fault):
    with pytest.raises(openai.BadRequestError, match=fault):
        create(user("first"), *history, user("second"))


def test_a_held_reply_goes_on_when_it_is_released(create, upstream):
    hold = Hold("so far", then=" so good")
    with create(user(script(hold)), stream=True) as stream:
        wait_until(lambda: upstream.is_holding(hold))
        upstream.release(hold)
        assert "".join(choice.delta.content or "" for chunk in stream for choice in chunk.choices) == "so far so good"
    assert not upstream.hung_up(hold)


def test_a_client_that_leaves_a_held_reply_is_noticed(create, upstream):
    hold = Hold()
    with create(user(script(hold)), stream=True):
        wait_until(lambda: upstream.is_holding(hold))
        assert not upstream.hung_up(hold)
    wait_until(lambda: upstream.hung_up(hold))
