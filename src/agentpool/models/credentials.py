"""Which addresses get a provider's credentials from the environment."""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import urlsplit

NO_KEY = "none"
"""Given to an SDK in place of a key, so that it does not look for one in the environment."""

_ADDRESS_VARIABLES = {"azure": "AZURE_OPENAI_ENDPOINT", "cohere": "CO_BASE_URL", "google": "GOOGLE_GEMINI_BASE_URL"}
_HOSTS = {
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


def is_providers_address(family: str, base_url: str | None) -> bool:
    """Whether a model's `base_url` is where its provider's variables are meant to go."""
    if not base_url:
        return True
    if named := os.environ.get(_ADDRESS_VARIABLES.get(family, f"{family.upper()}_BASE_URL")):
        return base_url.rstrip("/") == named.rstrip("/")
    url = urlsplit(base_url)
    return url.scheme == "https" and family in _HOSTS and bool(re.fullmatch(_HOSTS[family], url.hostname or ""))


def remove_ambient_headers(client: Any, family: str | None) -> None:
    """Remove what the OpenAI and Anthropic SDKs read from the environment, unless the client talks to that `family`.

    Many providers use OpenAI's SDK, which would send them OpenAI's organization, project and custom headers.
    """
    sdk = type(client).__module__.partition(".")[0]
    if sdk not in ("openai", "anthropic") or sdk == family:
        return
    if sdk == "openai":
        client.organization = client.project = client.admin_api_key = None
    lines = os.environ.get(f"{sdk.upper()}_CUSTOM_HEADERS", "").split("\n")
    ambient = {(name.strip(), value.strip()) for name, _, value in (line.partition(":") for line in lines)}
    client._custom_headers = dict(header for header in client._custom_headers.items() if header not in ambient)
