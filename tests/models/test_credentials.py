"""A provider's variables go to that provider, and to no other server."""

import pytest

from agentpool import AgentPool, RunError
from agentpool.manifest import ProviderModelConfig
from agentpool.models import build_model
from tests.models.stand_ins import desk
from tests.support.provider import Provider, refusal, said

VARIABLES = """OPENAI_API_KEY OPENAI_ADMIN_KEY OPENAI_ORG_ID OPENAI_PROJECT_ID ANTHROPIC_API_KEY ANTHROPIC_AUTH_TOKEN
AZURE_OPENAI_API_KEY AZURE_OPENAI_AD_TOKEN GOOGLE_API_KEY GEMINI_API_KEY CO_API_KEY OLLAMA_API_KEY VLLM_API_KEY"""
ONCE = {"retry": {"attempts": 1}}


@pytest.fixture(autouse=True)
def ambient(no_ambient_keys, monkeypatch):
    for name in VARIABLES.split():
        monkeypatch.setenv(name, f"ambient-{name}")
    for sdk in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{sdk}_CUSTOM_HEADERS", "Authorization: Bearer ambient-1\nX-Gateway-Key: ambient-2")
    monkeypatch.setenv("OPENAI_API_VERSION", "2026-01-01")


@pytest.mark.parametrize("key", [None, "", "own-key"])
@pytest.mark.parametrize(
    "kind", ["openai", "openai-responses", "anthropic", "azure", "google", "cohere", "ollama", "vllm", "litellm"]
)
async def test_a_base_url_gets_nothing_from_the_environment(kind, key):
    with Provider(refusal(401)) as provider:
        model = {"identifier": f"{kind}:m", "base_url": provider.url, "api_key": key}
        async with AgentPool({"agents": {"desk": {"model": model}}, "resilience": ONCE}, db="memory") as pool:
            with pytest.raises(RunError, match="api_key"):
                await pool["desk"].run("hi")
    [request] = provider.requests
    assert "ambient" not in str(request.headers) + provider.paths[0]
    assert ("own-key" in str(request.headers)) == bool(key)


async def test_a_fallback_with_a_base_url_does_not_get_the_first_models_ambient_key(monkeypatch):
    with Provider(refusal(503)) as named, Provider(said("ok")) as other:
        monkeypatch.setenv("OPENAI_BASE_URL", named.url)
        monkeypatch.delenv("OPENAI_CUSTOM_HEADERS")
        model = {"models": ["openai:m", {"identifier": "openai:m", "base_url": other.url}], "resilience": ONCE}
        async with AgentPool({"agents": {"desk": {"model": model}}}, db="memory") as pool:
            assert (await pool["desk"].run("hi")).content == "ok"
    sent = named.requests[0].headers
    assert sent["authorization"] == "Bearer ambient-OPENAI_API_KEY"
    assert sent["openai-organization"] == "ambient-OPENAI_ORG_ID"
    assert "ambient" not in str(other.requests[0].headers)


async def test_the_manifests_own_headers_are_still_sent():
    async with desk(extra_headers={"X-Gateway-Key": "mine"}) as (agent, provider):
        await agent.run("hi")
    assert provider.requests[0].headers["x-gateway-key"] == "mine"


@pytest.mark.parametrize(
    ("kind", "url", "keeps_key"),
    [
        ("openai", "https://api.openai.com/v1", True),
        ("openai", "https://api.openai.com.example/v1", False),
        ("openai", "http://api.openai.com/v1", False),
        ("anthropic", "https://api.anthropic.com", True),
        ("azure", "https://shop.openai.azure.com", True),
    ],
)
def test_a_base_url_at_the_provider_itself_keeps_its_key(kind, url, keeps_key, monkeypatch):
    """No request is made."""
    model = build_model(ProviderModelConfig(identifier=f"{kind}:m", base_url=url))
    assert model.client.api_key.startswith("ambient") == keeps_key


def test_another_provider_on_openais_sdk_gets_none_of_openais_headers():
    model = build_model(ProviderModelConfig(identifier="together:m", api_key="own-key"))
    assert "ambient" not in str(model.client.default_headers)
