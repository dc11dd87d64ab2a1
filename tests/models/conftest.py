import pytest
from pydantic_ai import Agent

from agentpool.manifest import ProviderModelConfig
from agentpool.models import build_model


@pytest.fixture(autouse=True)
def no_ambient_keys(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "ANTHROPIC_API_KEY", "DEEPSEEK_API_KEY", "OLLAMA_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def model_config(upstream):
    usual = {"identifier": "openai:alpha", "base_url": upstream.url, "resilience": {"retry": {"attempts": 1}}}
    return lambda **keys: ProviderModelConfig(**usual | keys)


@pytest.fixture
def ask(model_config):
    """Runs a new agent, streaming unless told otherwise. Text deltas and all other events go to `events`."""

    async def ask(prompt, config=None, *, stream=True, events=None, history=None, **agent_options):
        async def collect(_, stream):
            async for event in stream:
                if events is not None:
                    events.append(event)

        async with Agent(build_model(config or model_config()), **agent_options) as agent:
            return await agent.run(prompt, message_history=history, event_stream_handler=collect if stream else None)

    return ask
