"""Models of providers. A provider's SDK is imported only when one of its models is built."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any, cast

from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model, infer_model, known_model_names
from pydantic_ai.profiles.openai import OpenAIModelProfile
from pydantic_ai.providers import Provider, infer_provider, infer_provider_class
from pydantic_ai.settings import ModelSettings

from agentpool.errors import AgentPoolError
from agentpool.extras import install_advice
from agentpool.manifest import ProviderModelConfig
from agentpool.models.tool_schemas import remember_tool_schemas
from agentpool.models.whole_streams import WholeStreamModel
from agentpool.models.wire import build_provider, trim_requests

_EXTRAS = {"bedrock", "cohere", "google", "groq", "huggingface", "mistral", "xai"}
_ANY_SERVER = "for any OpenAI-compatible server, use openai:MODEL with a base_url"


class ModelSetupError(AgentPoolError):
    """A model cannot be built. The message is one line, and says how to mend it."""


def provider_model(config: ProviderModelConfig) -> Model:
    kind, _, name = config.identifier.partition(":")
    base_url = config.base_url
    if kind.startswith("openai"):
        base_url = base_url or os.environ.get("OPENAI_BASE_URL")
    kind = _with_api_type(kind, config.api_type, base_url)
    try:
        provider = _provider(kind, base_url, config.api_key)
        stock = infer_model(f"{kind}:{name}", lambda _: provider)
        # `infer_model` knows which class suits a provider, but takes neither settings nor a profile.
        model = _model_class(stock, base_url)(
            name, provider=provider, settings=_settings(config, stock), profile=_profile(config, base_url)
        )
    except ImportError as error:
        raise ModelSetupError(f"'{config.identifier}' {_install_advice(kind, error)}") from error
    except UserError as error:
        raise ModelSetupError(f"'{config.identifier}' {_setup_advice(error)}") from error
    trim_requests(model)
    remember_tool_schemas(model)
    checks_itself = type(stock).__name__ == "OpenAIChatModel"  # as its profile tells it to
    return WholeStreamModel(model) if config.require_finish_reason and not checks_itself else model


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
        api_key = api_key or os.environ.get("OPENAI_API_KEY") or ("none" if base_url else None)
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
    if refused := arguments.keys() - accepted.keys():
        raise ModelSetupError(f"the provider '{kind}' takes no {' or '.join(sorted(refused))}; {_ANY_SERVER}")
    return build_provider(provider_class, arguments)


def _model_class(stock: Model, base_url: str | None) -> Callable[..., Model]:
    if base_url and type(stock).__name__ == "OpenAIChatModel":
        from agentpool.models.chat_completions import TolerantChatModel

        return TolerantChatModel
    return type(stock)


def _settings(config: ProviderModelConfig, stock: Model) -> ModelSettings:
    settings = config.model_dump(include=set(ModelSettings.__annotations__), exclude_none=True)
    if "max_retries" not in stock.unsupported_settings:
        settings["max_retries"] = 0  # the SDK's retries would multiply ours
    if config.reasoning_effort:
        settings["openai_reasoning_effort"] = config.reasoning_effort
    return cast("ModelSettings", settings)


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
    extra = kind.removeprefix("gateway/").partition("-")[0]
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
