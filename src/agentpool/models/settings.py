"""Translates a model's settings from the manifest to its provider. A setting that cannot be sent is an error."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Literal, cast

from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.profiles.openai import OpenAIModelProfile
from pydantic_ai.settings import ModelSettings

from agentpool.manifest import ProviderModelConfig

_CACHING_PROVIDERS = ("anthropic", "bedrock", "openrouter")
_NON_REASONING_MODELS = re.compile(r"(chat)?gpt-[34]")


class UnsupportedSettingError(UserError):
    """A provider cannot take a setting. The message continues a sentence that begins with the model's identifier."""


def openai_api(model: Model) -> Literal["chat", "responses"] | None:
    """The API that a model uses through OpenAI's SDK, or None for a model on another SDK."""
    if inherits_from(type(model), "OpenAIChatModel"):
        return "chat"
    return "responses" if inherits_from(type(model), "OpenAIResponsesModel") else None


def inherits_from(cls: type, *names: str) -> bool:
    """`issubclass` by name, because importing an SDK that is not used would slow every start."""
    return any(base.__name__ in names for base in cls.__mro__)


def provider_settings(config: ProviderModelConfig, bare_model: Model, base_url: str | None) -> ModelSettings:
    """The settings for pydantic-ai. `bare_model` is the same model without settings, and says which it supports.

    Raises:
        UnsupportedSettingError: The provider cannot take one of the settings.
    """
    settings = config.model_dump(include=set(ModelSettings.__annotations__), exclude_none=True)
    unsupported = {*bare_model.unsupported_settings, *bare_model.profile.get("openai_unsupported_model_settings", ())}
    if _takes_top_k_in_body(bare_model, base_url):
        unsupported.discard("top_k")
    if "timeout" in settings.keys() & unsupported:
        settings["first_event_timeout"] = settings.pop("timeout")
    if settings.get("parallel_tool_calls") and "parallel_tool_calls" in unsupported:
        del settings["parallel_tool_calls"]  # such a provider always allows them
    if config.thinking and not (_supports_thinking(bare_model) or thinking_profile(config, bare_model, base_url)):
        unsupported.add("thinking")
    if refused := sorted(settings.keys() & unsupported):
        chat_would_accept = openai_api(bare_model) == "responses" and not {"top_k", "thinking"} & set(refused)
        advice = "remove that, or set api_type: chat" if chat_would_accept else "remove that"
        raise UnsupportedSettingError(f"takes no {' or '.join(map(repr, refused))}; {advice}")
    if "max_retries" not in unsupported:
        settings["max_retries"] = 0  # the SDK's retries would multiply ours
    if config.reasoning_effort:
        settings["openai_reasoning_effort"] = config.reasoning_effort
    return cast("ModelSettings", settings | _cache_settings(config, bare_model.system))


def thinking_profile(config: ProviderModelConfig, bare_model: Model, base_url: str | None) -> OpenAIModelProfile:
    """A profile that sends `thinking` as a reasoning effort. pydantic-ai drops it for models that it does not know."""
    is_known = _supports_thinking(bare_model) or _NON_REASONING_MODELS.match(bare_model.model_name)
    if is_known or not openai_api(bare_model) or (not base_url and config.thinking is None):
        return {}
    return OpenAIModelProfile(
        supports_thinking=True, openai_reasoning_efforts=frozenset(("none", "low", "medium", "high"))
    )


def adapt_request_settings(model: Model, base_url: str | None) -> None:
    """Make `model` translate `top_k` and `temperature` per request, since prompt versions and clients set them too."""
    prepare = model.prepare_request
    moves_top_k, caps_temperature = _takes_top_k_in_body(model, base_url), model.system == "anthropic"

    def prepare_request(
        model_settings: ModelSettings | None, model_request_parameters: ModelRequestParameters
    ) -> tuple[ModelSettings | None, ModelRequestParameters]:
        settings, parameters = prepare(model_settings, model_request_parameters)
        if settings and moves_top_k and "top_k" in settings:
            body = cast("Mapping[str, Any]", settings.get("extra_body") or {})
            settings = settings.copy()
            settings["extra_body"] = {"top_k": settings.pop("top_k"), **body}
        if settings and caps_temperature and settings.get("temperature", 0) > 1:  # OpenAI's clients go up to 2
            settings = settings | ModelSettings(temperature=1)
        return settings, parameters

    if moves_top_k or caps_temperature:
        model.prepare_request = prepare_request


def _supports_thinking(model: Model) -> bool:
    return model.profile.get("supports_thinking", False) or model.profile.get("thinking_always_enabled", False)


def _takes_top_k_in_body(model: Model, base_url: str | None) -> bool:
    """OpenAI has no `top_k`, but most compatible servers do."""
    if not openai_api(model) or "top_k" not in model.unsupported_settings or model.system == "azure":
        return False
    return model.system != "openai" or bool(base_url)


def _cache_settings(config: ProviderModelConfig, provider: str) -> dict[str, Any]:
    """The prompt cache's breakpoints, from the end of the prompt to its start. Anthropic's are on by default."""
    settings: dict[str, Any] = {}
    default: bool | str = provider == "anthropic"
    breakpoints = {
        "cache_messages": config.cache_messages,
        "cache_instructions": config.cache_instructions,
        "cache_tool_definitions": config.cache_tool_definitions,
    }
    for key, value in breakpoints.items():
        if value and provider not in _CACHING_PROVIDERS:
            raise UnsupportedSettingError(f"takes no '{key}'; remove that")
        if default == "1h" and value:
            value = "1h"  # Anthropic refuses a longer lifetime after a shorter one
        if value := default if value is None else value:
            settings[f"{provider}_{key}"] = value
        if value == "1h":
            default = value
    return settings
