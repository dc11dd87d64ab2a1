"""Providers on the OpenAI and Anthropic SDKs, with our HTTP client and without work that a request does not need."""

from __future__ import annotations

import inspect
from typing import Any

from pydantic_ai.models import Model
from pydantic_ai.providers import Provider

from agentpool.models.wire.client import http_client

# Known by name, because importing an SDK that is not used would slow every start.
_PROVIDERS = {"_OpenAISDKProvider", "AnthropicProvider"}


def build_provider(provider_class: Any, arguments: dict[str, Any]) -> Provider[Any]:
    """The provider, wired if its SDK is one of the two. It closes and renews our client as it would its own."""
    if not _PROVIDERS & _lineage(provider_class) or "http_client" not in inspect.signature(provider_class).parameters:
        return provider_class(**arguments)
    client = http_client()
    provider = provider_class(**arguments, http_client=client)
    provider._own_http_client, provider._http_client_factory = client, http_client
    return provider


def trim_requests(model: Model) -> None:
    """Spare the SDK what it would do for each request of a model that has a provider of its own."""
    client: Any = getattr(model, "client", None)
    lineage = _lineage(type(model))
    if {"OpenAIChatModel", "OpenAIResponsesModel"} & lineage:
        from agentpool.models.wire.openai_calls import Create

        api, history = (
            (client.chat.completions, "messages") if "OpenAIChatModel" in lineage else (client.responses, "input")
        )
        api.create = Create(client, api.create, history)
    elif "AnthropicModel" not in lineage:
        return
    # As a setting, it makes pydantic-ai copy the SDK's client for each request.
    if model.settings and "max_retries" in model.settings:
        client.max_retries = model.settings.pop("max_retries")


def _lineage(kind: type) -> set[str]:
    return {base.__name__ for base in kind.__mro__}
