"""A chat client sends its whole history each time, with the file or the message that was refused."""

import base64

import openai
import pytest

from tests.agents.memory.tools import FILES
from tests.support.provider import Provider, refusal
from tests.support.strict_provider import FORBIDDEN, StrictApi, files_in, words_in

pytestmark = pytest.mark.slow

MANIFEST = """
agents:
  desk:
    model: {{identifier: "openai:m", base_url: "{url}"}}
"""
NO_PROJECTOR = "image input is not supported - hint: if this is unexpected, you may need to provide the mmproj"


@pytest.fixture(scope="module")
def served(start_module_daemon):
    api = StrictApi("chat")

    def llama_cpp(request):
        return refusal(500, NO_PROJECTOR) if any("image" in kind for kind, _ in files_in(request)) else api(request)

    with Provider(llama_cpp) as provider:
        daemon = start_module_daemon(MANIFEST.format(url=provider.url))
        with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0) as client:
            yield client, api


def attached(kind):
    media_type, data = FILES[kind]
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    if kind == "png":
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"filename": f"upload.{kind}", "file_data": url}}


def ask(client, messages, session):
    headers = {"X-Session-Id": session} if session else {}
    return client.chat.completions.create(model="desk", messages=messages, extra_headers=headers).choices[0].message


@pytest.mark.sample("named")
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("kind", ["zip", "wav", "png", "csv"])
def test_the_turn_after_a_file_works(served, kind, named):
    client, api = served
    messages = [{"role": "user", "content": [{"type": "text", "text": "read this"}, attached(kind)]}]
    assert ask(client, messages, named and kind).content == "ok"
    messages += [{"role": "assistant", "content": "ok"}, {"role": "user", "content": "and now?"}]
    assert ask(client, messages, named and kind).content == "ok"
    assert ("Crème brûlée" if kind == "csv" else "You cannot see") in words_in(api.accepted[-1])


@pytest.mark.parametrize("session", [None, "policy"])
def test_the_turn_after_a_refused_message_works(served, session):
    client, _ = served
    messages = [{"role": "user", "content": FORBIDDEN}]
    with pytest.raises(openai.APIStatusError, match="content management policy"):
        ask(client, messages, session)
    assert ask(client, [*messages, {"role": "user", "content": "sorry"}], session).content == "ok"
