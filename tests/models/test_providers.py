import importlib.util
import subprocess
import sys

import pytest
from pydantic_ai import Agent

from agentpool.manifest import FallbackModelConfig, ProviderModelConfig
from agentpool.models import ModelSetupError, build_model
from tests.support.upstream import HttpError, Say, script


@pytest.mark.parametrize("stream", [True, False])
async def test_a_base_url_speaks_chat_completions_and_needs_no_key(ask, stream):
    result = await ask("hello there", stream=stream)
    assert result.output == "alpha says: hello there"
    assert (result.usage.input_tokens, result.usage.output_tokens) == (10, 5)


async def test_settings_reach_the_provider(ask, model_config, upstream):
    prompt = script(Say("ok"))
    await ask(prompt, model_config(temperature=0, seed=3, extra_headers={"x-team": "a"}, extra_body={"mode": "fast"}))
    [request] = upstream.requests_for(prompt)
    assert (request.body["temperature"], request.body["seed"], request.body["mode"]) == (0, 3, "fast")
    assert request.headers["x-team"] == "a"


@pytest.mark.parametrize(
    ("ambient", "own", "sent"), [("ambient", "own", "own"), ("ambient", None, "none"), ("", None, "none")]
)
async def test_the_manifests_key_wins_over_the_ambient_one(
    ask, model_config, upstream, monkeypatch, ambient, own, sent
):
    monkeypatch.setenv("OPENAI_API_KEY", ambient)
    prompt = script(Say("ok"))
    await ask(prompt, model_config(api_key=own))
    assert upstream.requests_for(prompt)[0].headers["authorization"] == f"Bearer {sent}"


async def test_the_ambient_base_url_counts_as_a_base_url(ask, model_config, upstream, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    assert (await ask("hi", model_config(base_url=None))).output == "alpha says: hi"


async def test_the_gateway_gets_its_key_from_each_new_client(upstream, monkeypatch):
    monkeypatch.setenv("PYDANTIC_AI_GATEWAY_BASE_URL", upstream.url.removesuffix("/v1"))
    monkeypatch.setenv("PYDANTIC_AI_GATEWAY_API_KEY", "a-gateway-key")
    monkeypatch.setattr("pydantic_ai.providers.gateway._gateway_route", lambda *_: "v1")
    agent = Agent(build_model(ProviderModelConfig(identifier="gateway/openai-chat:alpha")))
    prompt = script(Say("ok"))
    for _ in range(2):
        async with agent:
            assert (await agent.run(prompt)).output == "ok"
    assert [sent.headers["authorization"] for sent in upstream.requests_for(prompt)] == ["Bearer a-gateway-key"] * 2


async def test_the_instructions_reach_the_provider_as_they_were_written(ask, upstream):
    prompt = script(Say("ok"))
    await ask(prompt, instructions="Be brief.")
    assert [message["content"] for message in upstream.requests_for(prompt)[0].messages] == ["Be brief.", prompt]


async def test_a_fallback_model_moves_on_to_the_next(ask, model_config):
    config = FallbackModelConfig(models=(model_config(), model_config(identifier="openai:beta")))
    assert (await ask(script(alpha=[HttpError(503)], beta=[Say("from beta")]), config)).output == "from beta"


async def test_leaving_the_agent_closes_its_http_client(model_config):
    model = build_model(model_config())
    async with Agent(model) as agent:
        await agent.run("hi")
        assert not model.client.is_closed()
    assert model.client.is_closed()


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"identifier": "opnai:gpt-5"}, "there is no provider 'opnai'; did you mean 'openai'?"),
        ({"identifier": "zzz:big"}, "use openai:MODEL with a base_url"),
        ({"identifier": "openai:gpt-5"}, "set OPENAI_API_KEY"),
        ({"identifier": "anthropic:claude"}, "set ANTHROPIC_API_KEY"),
        ({"identifier": "deepseek:chat"}, "set DEEPSEEK_API_KEY"),
        ({"identifier": "ollama:qwen"}, "set OLLAMA_BASE_URL, or give the model a base_url"),
        ({"identifier": "anthropic:claude", "api_type": "chat"}, "remove api_type"),
        ({"identifier": "gateway/openai:gpt-5", "api_key": "key"}, "takes no base_url or api_key"),
    ],
)
def test_a_model_that_cannot_be_built_says_how_to_fix_it(keys, advice):
    with pytest.raises(ModelSetupError) as raised:
        build_model(ProviderModelConfig(**keys))
    assert advice in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.skipif(importlib.util.find_spec("groq") is not None, reason="the groq extra is installed")
def test_a_missing_extra_gives_the_command_that_installs_it():
    with pytest.raises(ModelSetupError, match=r"pip install .*'pydantic-ai-slim\[groq\]'"):
        build_model(ProviderModelConfig(identifier="groq:llama"))


@pytest.mark.soak
def test_no_sdk_is_imported_until_it_is_used():
    program = (
        "import sys, pathlib, pydantic_ai, agentpool.models, agentpool.tools.mcp\n"
        "agentpool.tools.mcp.McpServers(pathlib.Path()).toolset([], confirm='per_tool')\n"
        "print(pydantic_ai.BANNER_ENABLED, sorted({'openai', 'anthropic', 'mcp', 'fastmcp'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False []\n"
