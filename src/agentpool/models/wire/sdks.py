"""Providers on the OpenAI and Anthropic SDKs, with our HTTP client and without work that a request does not need."""

from __future__ import annotations

import inspect
from typing import Any, cast

from pydantic_ai.models import Model
from pydantic_ai.providers import Provider

from agentpool.models.wire.client import http_client
from agentpool.network import normalize_network_environment

# Known by name, because importing an SDK that is not used would slow every start.
_PROVIDERS = {"_OpenAISDKProvider", "AnthropicProvider"}
_OPENAI_HOSTS = ("api.openai.com", ".azure.com")


def build_provider(provider_class: Any, arguments: dict[str, Any]) -> Provider[Any]:
    """The provider, wired if its SDK is one of the two. It closes and renews our client as it would its own."""
    normalize_network_environment()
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
        from agentpool.models.wire.openai_calls import DirectCreate, TokenLimitCreate

        api, history = (
            (client.chat.completions, "messages") if "OpenAIChatModel" in lineage else (client.responses, "input")
        )
        api.create = DirectCreate(client, api.create, history)
        if history == "messages" and model.system != "azure" and not client.base_url.host.endswith(_OPENAI_HOSTS):
            api.create = TokenLimitCreate(api.create)
    elif "AnthropicModel" not in lineage:
        return
    elif model.settings and isinstance(body := model.settings.get("extra_body"), dict):
        from anthropic import omit

        fields = cast(dict[str, object], body).items()
        model.settings["extra_body"] = {name: omit if value is None else value for name, value in fields}
    # As a setting, it makes pydantic-ai copy the SDK's client for each request.
    if model.settings and "max_retries" in model.settings:
        client.max_retries = model.settings.pop("max_retries")


def _lineage(kind: type) -> set[str]:
    return {base.__name__ for base in kind.__mro__}
