"""Builds the model of a provider. A provider's SDK is imported only when one of its models is built."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from typing import Any
from urllib.parse import urlsplit

from pydantic_ai.embeddings import EmbeddingModel, infer_embedding_model
from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model, infer_model, known_model_names
from pydantic_ai.profiles.openai import OpenAIModelProfile
from pydantic_ai.providers import Provider, infer_provider_class

from agentpool.errors import AgentPoolError
from agentpool.extras import install_advice
from agentpool.manifest import ProviderModelConfig
from agentpool.manifest.knowledge import EmbedderConfig
from agentpool.models.bounds import BoundedModel
from agentpool.models.lowlevel.clients import (
    build_gateway_provider,
    build_provider,
    has_own_transport,
    remove_ambient_headers,
    tune_sdk_client,
)
from agentpool.models.lowlevel.responses import CheckedResponseModel
from agentpool.models.prices import ModelPricing
from agentpool.models.settings import (
    UnsupportedSettingError,
    adapt_request_settings,
    openai_api,
    provider_settings,
    thinking_profile,
)
from agentpool.models.tool_schemas import adapt_tool_schemas

NO_KEY = "none"
"""A placeholder key, which keeps an SDK from looking for one in the environment."""

_EXTRAS = {"bedrock", "cohere", "google", "groq", "huggingface", "mistral", "xai"}
_COMPATIBLE_SERVER_ADVICE = "for any OpenAI-compatible server, use openai:MODEL with a base_url"
_ADDRESS_VARIABLES = {"azure": "AZURE_OPENAI_ENDPOINT", "cohere": "CO_BASE_URL", "google": "GOOGLE_GEMINI_BASE_URL"}
_PROVIDER_HOSTS = {
    "alibaba": r"dashscope(-\w+)?\.aliyuncs\.com",
    "anthropic": r"api\.anthropic\.com",
    "azure": r"[\w.-]+\.(openai|cognitiveservices|ai)\.azure\.(com|us|cn)",
    "bedrock": r"([\w-]+\.)?bedrock-runtime(-fips)?\.[a-z]{2}(-[a-z]+)+-\d(\.vpce)?\.amazonaws\.com",
    "cohere": r"api\.cohere\.(com|ai)",
    "google": r"(generativelanguage|([\w-]+-)?aiplatform)\.googleapis\.com",
    "groq": r"api\.groq\.com",
    "huggingface": r"router\.huggingface\.co",
    "mistral": r"(api|codestral)\.mistral\.ai",
    "ollama": r"ollama\.com",
    "openai": r"(\w+\.)?api\.openai\.com",
}


class ModelSetupError(AgentPoolError):
    """A model cannot be built. The message is one line, and says how to fix it."""


class ModelEnvironmentError(ModelSetupError):
    """A key, an address or something else that the provider reads from the environment is missing."""


def provider_model(config: ProviderModelConfig) -> CheckedResponseModel:
    """Build a provider's model, without retries. Raises `ModelSetupError`."""
    kind, _, name = config.identifier.partition(":")
    base_url = _base_url(config)
    kind = _with_api_type(kind, config.api_type, base_url)
    with _setup_errors(config, kind):
        provider = _provider_for(config, kind, base_url)
        bare_model = infer_model(f"{kind}:{name}", lambda _: provider)
        # `infer_model` knows which class suits a provider, but takes neither settings nor a profile.
        profile = _profile(config, base_url) | thinking_profile(config, bare_model, base_url)
        model = _model_class(bare_model)(
            name, provider=provider, settings=provider_settings(config, bare_model, base_url), profile=profile
        )
    tune_sdk_client(model)
    adapt_tool_schemas(model)
    adapt_request_settings(model, base_url)
    pricing = ModelPricing(name, model.system, model.base_url, config.price, _reports_cost(kind))
    checked_by_profile = type(bare_model).__name__ == "OpenAIChatModel"  # see `_profile`
    require_ending = config.require_finish_reason and not checked_by_profile
    return CheckedResponseModel(model, pricing, require_ending=require_ending)


def with_bounds(model: Model, timeout: float | None) -> Model:
    """Limit a model's responses, unless it has our transport, which counts bytes and tells pings from output."""
    return model if has_own_transport(model.provider) else BoundedModel(model, timeout)


def embedding_model(config: EmbedderConfig) -> tuple[EmbeddingModel, Provider[Any]]:
    """Build a provider's embedder, by the same rules for keys as a model. Raises `ModelSetupError`."""
    kind = config.identifier.partition(":")[0]
    base_url = _base_url(config)
    with _setup_errors(config, kind):
        provider = _provider_for(config, _with_api_type(kind, None, base_url), base_url)
    try:
        return infer_embedding_model(config.identifier, provider_factory=lambda _: provider), provider
    except UserError:
        raise ModelSetupError(f"the provider '{kind}' has no embedders; {_COMPATIBLE_SERVER_ADVICE}") from None


def check_provider_model(config: ProviderModelConfig) -> None:
    """Raise `ModelSetupError` for a mistake in the manifest. A missing key or other variable is not one."""
    takes_key = not config.identifier.startswith("gateway/")
    with suppress(ModelEnvironmentError):
        provider_model(config.model_copy(update={"api_key": NO_KEY}) if takes_key else config)


def pricing_of(config: ProviderModelConfig) -> ModelPricing:
    """The pricing of a model that has not been built. It needs no key."""
    kind, _, name = config.identifier.partition(":")
    return ModelPricing(name, _family(kind), _base_url(config), config.price, _reports_cost(kind))


def has_listed_price(config: EmbedderConfig) -> bool:
    """Whether the provider's price for an embedder is known. This check needs no key."""
    kind, _, name = config.identifier.partition(":")
    return ModelPricing(name, _family(kind), _base_url(config), None).is_known


@contextmanager
def _setup_errors(config: ProviderModelConfig | EmbedderConfig, kind: str) -> Generator[None]:
    """Turn the errors of pydantic-ai and the SDKs into a `ModelSetupError` that says what to do."""
    try:
        yield
    except ImportError as error:
        raise ModelSetupError(f"'{config.identifier}' {_install_advice(kind, error)}") from error
    except UnsupportedSettingError as error:
        raise ModelSetupError(f"'{config.identifier}' {error.message}") from error
    except UserError as error:
        raise ModelEnvironmentError(f"'{config.identifier}' {_setup_advice(error)}") from error


def _provider_for(config: ProviderModelConfig | EmbedderConfig, kind: str, base_url: str | None) -> Provider[Any]:
    """A provider that has the environment's key and headers only if those are meant for its address."""
    family = _family(kind)
    use_ambient = _gets_ambient_credentials(family, config.base_url)
    provider = _create_provider(kind, base_url, config.api_key or (None if use_ambient else NO_KEY))
    remove_ambient_headers(provider.client, family if use_ambient else None)
    return provider


def _reports_cost(kind: str) -> bool:
    return kind == "openrouter" or kind.startswith("gateway/")


def _family(kind: str) -> str:
    """The provider's name without its API or gateway, such as `openai` for `gateway/openai-chat`."""
    return kind.removeprefix("gateway/").partition("-")[0]


def _gets_ambient_credentials(family: str, base_url: str | None) -> bool:
    """Whether a provider's key and headers from the environment may be sent to this `base_url`."""
    if not base_url:
        return True
    if configured := os.environ.get(_ADDRESS_VARIABLES.get(family, f"{family.upper()}_BASE_URL")):
        return base_url.rstrip("/") == configured.rstrip("/")
    url, hosts = urlsplit(base_url), _PROVIDER_HOSTS.get(family)
    return bool(url.scheme == "https" and hosts and re.fullmatch(hosts, url.hostname or ""))


def _base_url(config: ProviderModelConfig | EmbedderConfig) -> str | None:
    return config.base_url or (os.environ.get("OPENAI_BASE_URL") if config.identifier.startswith("openai") else None)


def _with_api_type(kind: str, api_type: str | None, base_url: str | None) -> str:
    match kind, api_type:
        case "openai", None:
            return "openai-chat" if base_url else "openai-responses"
        case "openai", _:
            return f"openai-{api_type}"
        case "azure", "responses":
            return "azure-responses"
        case (_, None) | ("azure" | "openai-chat", "chat") | ("azure-responses" | "openai-responses", "responses"):
            return kind
        case _:
            raise ModelSetupError(f"the provider '{kind}' has no api_type '{api_type}'; remove api_type")


def _create_provider(kind: str, base_url: str | None, api_key: str | None) -> Provider[Any]:
    if kind in ("openai-chat", "openai-responses"):
        # An empty variable counts as unset, and a self-hosted server often needs no key.
        api_key = api_key or os.environ.get("OPENAI_API_KEY") or (NO_KEY if base_url else None)
        if not api_key:
            raise UserError("Set the `OPENAI_API_KEY` environment variable.")
    try:
        provider_class: Callable[..., Provider[Any]] = infer_provider_class(kind)
    except ValueError:
        known = {model.partition(":")[0] for model in known_model_names()}
        similar = get_close_matches(kind, known)
        advice = f"did you mean '{similar[0]}'?" if similar else _COMPATIBLE_SERVER_ADVICE
        raise ModelSetupError(f"there is no provider '{kind}'; {advice}") from None
    if kind.startswith("gateway/"):
        if base_url or api_key:
            raise ModelSetupError(f"'{kind}' takes no base_url or api_key; set PYDANTIC_AI_GATEWAY_API_KEY instead")
        return build_gateway_provider(provider_class, kind.removeprefix("gateway/"))

    accepted = inspect.signature(provider_class).parameters
    url_name = next((name for name in ("azure_endpoint", "api_base") if name in accepted), "base_url")
    arguments = {name: value for name, value in ((url_name, base_url), ("api_key", api_key)) if value}
    if api_key == NO_KEY and "api_key" not in accepted and not base_url:
        del arguments["api_key"]
    if refused := arguments.keys() - accepted.keys():
        names = " or ".join(sorted(refused))
        raise ModelSetupError(f"the provider '{kind}' takes no {names}; {_COMPATIBLE_SERVER_ADVICE}")
    return build_provider(provider_class, arguments)


def _model_class(bare_model: Model) -> Callable[..., Model]:
    if openai_api(bare_model) == "chat":
        from agentpool.models.lowlevel.chat_completions import tolerant_model_class

        return tolerant_model_class(type(bare_model))
    return type(bare_model)


def _profile(config: ProviderModelConfig, base_url: str | None) -> OpenAIModelProfile:
    profile = OpenAIModelProfile(openai_chat_streaming_requires_finish_reason=config.require_finish_reason)
    if config.context_window:
        profile["context_window"] = config.context_window
    if base_url:
        # Many chat templates allow only one system message, and many servers repeat the usage so far in each chunk.
        profile["supports_inline_system_prompts"] = False
        profile["openai_chat_supports_multiple_system_messages"] = False
        profile["openai_chat_streaming_repeats_usage_totals"] = True
    return profile


def _install_advice(kind: str, error: ImportError) -> str:
    if (extra := _family(kind)) in _EXTRAS:
        return install_advice(extra)
    return f"needs a package that is not installed: {' '.join(str(error).split())}"


def _setup_advice(error: UserError) -> str:
    first_sentence = " ".join(error.message.split()).partition(". ")[0]
    if variable := re.search(r"\b[A-Z][A-Z0-9_]*_(?:KEY|TOKEN)\b", first_sentence):
        return f"needs a key; set {variable[0]}, or give the model an api_key"
    if variable := re.search(r"\b[A-Z][A-Z0-9_]*_(?:BASE_URL|ENDPOINT)\b", first_sentence):
        return f"needs an address; set {variable[0]}, or give the model a base_url"
    return f"cannot be set up: {first_sentence}"
