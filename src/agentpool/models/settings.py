"""A model's settings, as its provider takes them. One that cannot be sent is an error."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, cast

from pydantic_ai.exceptions import UserError
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.profiles.openai import OpenAIModelProfile
from pydantic_ai.settings import ModelSettings

from agentpool.manifest import ProviderModelConfig

_CACHING_PROVIDERS = ("anthropic", "bedrock", "openrouter")
_NEVER_REASONS = re.compile(r"(chat)?gpt-[34]")


class UnsupportedSettingError(UserError):
    """The message continues a sentence that begins with the model's identifier."""


def openai_api_of(model: Model) -> str | None:
    """`chat` or `responses`, for a model on OpenAI's SDK. By name, since importing the SDK would slow every start."""
    lineage = {kind.__name__ for kind in type(model).__mro__}
    return "chat" if "OpenAIChatModel" in lineage else "responses" if "OpenAIResponsesModel" in lineage else None


def settings_of(config: ProviderModelConfig, stock: Model, base_url: str | None) -> ModelSettings:
    """Raises `UnsupportedSettingError`."""
    settings = config.model_dump(include=set(ModelSettings.__annotations__), exclude_none=True)
    unsupported = {*stock.unsupported_settings, *stock.profile.get("openai_unsupported_model_settings", ())}
    if _takes_top_k_in_body(stock, base_url):
        unsupported.discard("top_k")
    if "timeout" in settings.keys() & unsupported:
        settings["first_event_timeout"] = settings.pop("timeout")
    if settings.get("parallel_tool_calls") and "parallel_tool_calls" in unsupported:
        del settings["parallel_tool_calls"]  # such a provider always allows them
    if config.thinking and not (_knows_thinking(stock) or thinking_profile(config, stock, base_url)):
        unsupported.add("thinking")
    if refused := sorted(settings.keys() & unsupported):
        over_chat = openai_api_of(stock) == "responses" and not {"top_k", "thinking"} & set(refused)
        advice = "remove that, or set api_type: chat" if over_chat else "remove that"
        raise UnsupportedSettingError(f"takes no {' or '.join(map(repr, refused))}; {advice}")
    if "max_retries" not in unsupported:
        settings["max_retries"] = 0  # the SDK's retries would multiply ours
    if config.reasoning_effort:
        settings["openai_reasoning_effort"] = config.reasoning_effort
    return cast("ModelSettings", settings | _cache_settings(config, stock.system))


def thinking_profile(config: ProviderModelConfig, stock: Model, base_url: str | None) -> OpenAIModelProfile:
    """pydantic-ai drops `thinking` for a model whose name it does not know. This has it sent as a reasoning effort."""
    if _knows_thinking(stock) or not openai_api_of(stock) or _NEVER_REASONS.match(stock.model_name):
        return {}
    if not base_url and config.thinking is None:
        return {}
    return OpenAIModelProfile(
        supports_thinking=True, openai_reasoning_efforts=frozenset(("none", "low", "medium", "high"))
    )


def adapt_request_settings(model: Model, base_url: str | None) -> None:
    """Translate settings for each request, since a prompt version or a client may give them too."""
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


def _knows_thinking(model: Model) -> bool:
    return model.profile.get("supports_thinking", False) or model.profile.get("thinking_always_enabled", False)


def _takes_top_k_in_body(model: Model, base_url: str | None) -> bool:
    """OpenAI has no `top_k`, but most servers that speak its APIs do."""
    if not openai_api_of(model) or "top_k" not in model.unsupported_settings or model.system == "azure":
        return False
    return model.system != "openai" or bool(base_url)


def _cache_settings(config: ProviderModelConfig, provider: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    default: bool | str = provider == "anthropic"
    from_end_to_start = {
        "cache_messages": config.cache_messages,
        "cache_instructions": config.cache_instructions,
        "cache_tool_definitions": config.cache_tool_definitions,
    }
    for key, value in from_end_to_start.items():
        if value and provider not in _CACHING_PROVIDERS:
            raise UnsupportedSettingError(f"takes no '{key}'; remove that")
        if default == "1h" and value:
            value = "1h"  # Anthropic refuses a longer lifetime after a shorter one
        if value := default if value is None else value:
            settings[f"{provider}_{key}"] = value
        if value == "1h":
            default = value
    return settings
