"""What real clients send in a tuning field is served."""

import pytest
from openai import BadRequestError, OpenAI

from tests.support.provider import Provider, said

MANIFEST = """
agents:
  desk: {model: {identifier: "openai:m", base_url: "${MODEL_URL}"}}
  sturdy: {model: {models: [{identifier: "openai:m", base_url: "${MODEL_URL}", temperature: 0}]}}
"""
TUNING = {"reasoning_effort", "max_tokens", "max_completion_tokens", "seed", "stop", "logit_bias", "temperature"}


@pytest.fixture(scope="module")
def provider():
    with Provider(said("ok")) as provider:
        yield provider


@pytest.fixture(scope="module")
def client(start_module_daemon, provider):
    daemon = start_module_daemon(MANIFEST, env={"MODEL_URL": provider.url})
    with OpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def chat(client, **fields):
    return client.chat.completions.create(model="desk", messages=[{"role": "user", "content": "hi"}], extra_body=fields)


def tuning_of(provider):
    return {name: value for name, value in provider.requests[-1].body.items() if name in TUNING}


@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        ({"reasoning_effort": "max"}, {"reasoning_effort": "high"}),
        ({"reasoning_effort": "extra-high"}, {"reasoning_effort": "high"}),
        ({"reasoning_effort": "Low"}, {"reasoning_effort": "low"}),
        ({"reasoning_effort": "off"}, {"reasoning_effort": "none"}),
        ({"reasoning_effort": "auto"}, {}),
        ({"reasoning_effort": ""}, {}),
        ({"max_tokens": -1, "seed": -1, "stop": "", "logit_bias": {}}, {}),
        ({"max_completion_tokens": 0, "stop": ["", "END"]}, {"stop": ["END"]}),
        ({"logit_bias": {"7": -99.6}}, {"logit_bias": {"7": -100}}),
    ],
)
def test_the_settings_of_a_chat_completion_reach_the_provider(client, provider, fields, sent):
    assert chat(client, **fields).choices[0].message.content == "ok"
    assert tuning_of(provider) == sent


def test_the_settings_of_a_response_reach_the_provider(client, provider):
    fields = {"reasoning": {"effort": "max", "summary": "none"}, "max_output_tokens": 0}
    assert client.responses.create(model="desk", input="hi", extra_body=fields).output_text == "ok"
    assert tuning_of(provider) == {"reasoning_effort": "high"}


def test_the_manifests_setting_wins_behind_a_fallback_too(client, provider):
    chat(client, model="sturdy", temperature=1, seed=3)
    assert tuning_of(provider) == {"temperature": 0, "seed": 3}


def test_a_word_that_is_no_effort_is_refused_by_name(client):
    with pytest.raises(BadRequestError, match="reasoning_effort"):
        chat(client, reasoning_effort="purple")


def test_a_clients_tool_is_reshaped_like_any_other(client, provider):
    forms = [{"type": "object", "properties": {name: {"type": "string"}}, "required": [name]} for name in "ab"]
    chat(client, tools=[{"type": "function", "function": {"name": "find", "parameters": {"anyOf": forms}}}])
    sent = provider.requests[-1].body["tools"][0]["function"]["parameters"]
    assert (sent["type"], list(sent["properties"]), "anyOf" in sent) == ("object", ["a", "b"], False)
