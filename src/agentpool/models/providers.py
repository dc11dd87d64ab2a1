"""Models of providers. A provider's SDK is imported only when one of its models is built."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model, infer_model, known_model_names
from pydantic_ai.profiles.openai import OpenAIModelProfile
from pydantic_ai.providers import Provider, infer_provider, infer_provider_class
from pydantic_ai.usage import RequestUsage

from agentpool.errors import AgentPoolError
from agentpool.extras import install_advice
from agentpool.manifest import ProviderModelConfig
from agentpool.models.adapters import ResponseAdapterModel
from agentpool.models.credentials import NO_KEY, is_providers_address, remove_ambient_headers
from agentpool.models.prices import ModelPricing
from agentpool.models.settings import (
    UnsupportedSettingError,
    adapt_request_settings,
    openai_api_of,
    settings_of,
    thinking_profile,
)
from agentpool.models.tool_schemas import remember_tool_schemas
from agentpool.models.whole_streams import WholeStreamModel
from agentpool.models.wire import build_provider, trim_requests

_EXTRAS = {"bedrock", "cohere", "google", "groq", "huggingface", "mistral", "xai"}
_ANY_SERVER = "for any OpenAI-compatible server, use openai:MODEL with a base_url"


class ModelSetupError(AgentPoolError):
    """A model cannot be built. The message is one line, and says how to mend it."""


class ModelEnvironmentError(ModelSetupError):
    """A key, an address or something else that the provider reads from the environment is missing."""


def provider_model(config: ProviderModelConfig) -> Model:
    kind, _, name = config.identifier.partition(":")
    base_url = _base_url(config)
    kind = _with_api_type(kind, config.api_type, base_url)
    family = _family(kind)
    at_provider = is_providers_address(family, config.base_url)
    try:
        provider = _provider(kind, base_url, config.api_key or (None if at_provider else NO_KEY))
        remove_ambient_headers(provider.client, family if at_provider else None)
        stock = infer_model(f"{kind}:{name}", lambda _: provider)
        # `infer_model` knows which class suits a provider, but takes neither settings nor a profile.
        profile = _profile(config, base_url) | thinking_profile(config, stock, base_url)
        model = _model_class(stock)(
            name, provider=provider, settings=settings_of(config, stock, base_url), profile=profile
        )
    except ImportError as error:
        raise ModelSetupError(f"'{config.identifier}' {_install_advice(kind, error)}") from error
    except UnsupportedSettingError as error:
        raise ModelSetupError(f"'{config.identifier}' {error.message}") from error
    except UserError as error:
        raise ModelEnvironmentError(f"'{config.identifier}' {_setup_advice(error)}") from error
    trim_requests(model)
    remember_tool_schemas(model)
    adapt_request_settings(model, base_url)
    pricing = ModelPricing(name, model.system, model.base_url, config.price)
    model = ResponseAdapterModel(model, pricing, speaks_openai=bool(openai_api_of(model)))
    checks_itself = type(stock).__name__ == "OpenAIChatModel"  # as its profile tells it to
    return WholeStreamModel(model) if config.require_finish_reason and not checks_itself else model


def check_provider_model(config: ProviderModelConfig) -> None:
    """Raises `ModelSetupError` for what no key or other variable would put right."""
    takes_key = not config.identifier.startswith("gateway/")
    with suppress(ModelEnvironmentError):
        provider_model(config.model_copy(update={"api_key": NO_KEY}) if takes_key else config)


def has_known_price(config: ProviderModelConfig) -> bool:
    """Whether the cost of the model's responses can be told. It needs no key."""
    kind, _, name = config.identifier.partition(":")
    if config.price or kind == "openrouter" or kind.startswith("gateway/"):  # these report each response's cost
        return True
    sample = RequestUsage(input_tokens=1, output_tokens=1)
    return ModelPricing(name, _family(kind), _base_url(config), None).cost_of(sample) is not None


def _family(kind: str) -> str:
    """`openai` for `openai-chat`, and so on."""
    return kind.removeprefix("gateway/").partition("-")[0]


def _base_url(config: ProviderModelConfig) -> str | None:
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


def _provider(kind: str, base_url: str | None, api_key: str | None) -> Provider[Any]:
    if kind in ("openai-chat", "openai-responses"):
        # An empty variable is as good as none, and a server of one's own often needs no key.
        api_key = api_key or os.environ.get("OPENAI_API_KEY") or (NO_KEY if base_url else None)
        if not api_key:
            raise UserError("Set the `OPENAI_API_KEY` environment variable.")
    try:
        provider_class: Callable[..., Provider[Any]] = infer_provider_class(kind)
    except ValueError:
        known = {model.partition(":")[0] for model in known_model_names()}
        advice = next((f"did you mean '{close}'?" for close in get_close_matches(kind, known)), _ANY_SERVER)
        raise ModelSetupError(f"there is no provider '{kind}'; {advice}") from None
    if kind.startswith("gateway/"):
        if base_url or api_key:
            raise ModelSetupError(f"'{kind}' takes no base_url or api_key; set PYDANTIC_AI_GATEWAY_API_KEY instead")
        return infer_provider(kind)

    accepted = inspect.signature(provider_class).parameters
    url_name = next((name for name in ("azure_endpoint", "api_base") if name in accepted), "base_url")
    arguments = {name: value for name, value in ((url_name, base_url), ("api_key", api_key)) if value}
    if api_key == NO_KEY and "api_key" not in accepted and not base_url:
        del arguments["api_key"]
    if refused := arguments.keys() - accepted.keys():
        raise ModelSetupError(f"the provider '{kind}' takes no {' or '.join(sorted(refused))}; {_ANY_SERVER}")
    return build_provider(provider_class, arguments)


def _model_class(stock: Model) -> Callable[..., Model]:
    if any(kind.__name__ == "OpenAIChatModel" for kind in type(stock).__mro__):
        from agentpool.models.chat_completions import tolerant_class

        return tolerant_class(type(stock))
    return type(stock)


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
    extra = _family(kind)
    if extra in _EXTRAS:
        return install_advice(extra)
    return f"needs a package that is not installed: {' '.join(str(error).split())}"


def _setup_advice(error: UserError) -> str:
    first_sentence = " ".join(error.message.split()).partition(". ")[0]
    if variable := re.search(r"\b[A-Z][A-Z0-9_]*_(?:KEY|TOKEN)\b", first_sentence):
        return f"needs a key; set {variable[0]}, or give the model an api_key"
    if variable := re.search(r"\b[A-Z][A-Z0-9_]*_(?:BASE_URL|ENDPOINT)\b", first_sentence):
        return f"needs an address; set {variable[0]}, or give the model a base_url"
    return f"cannot be set up: {first_sentence}"
