"""Maps tool call ids to ones that a model accepts, since a history may hold the calls of several providers."""

from __future__ import annotations

import re
from dataclasses import replace
from hashlib import sha256
from typing import Any

from pydantic_ai import messages as ai
from pydantic_ai.models import Model

# OpenAI allows at most 40 characters, and Anthropic and Bedrock allow only these.
_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
_MISTRAL_MODELS = re.compile(r"(mis|mix|codes|devs|magis|minis|pix)tral", re.IGNORECASE)
_ISSUER_KEY = "id_issuer"


class CallIdMapper:
    """Maps ids for one model. The model's own ids stay unchanged, since some encode a signature or the tool's name."""

    def __init__(self, model: Model) -> None:
        self._system = model.system
        self._allowed = _MISTRAL_ID if _MISTRAL_MODELS.search(model.model_name) else _PORTABLE_ID
        self._issuer = _digest(f"{model.model_name} {model.base_url}")  # an address may hold a secret

    def record_issuer(self, response: ai.ModelResponse) -> None:
        """Record on each call with a non-portable id that this model issued it. The record is stored with the call."""
        for call in response.tool_calls:
            if not self._allowed.fullmatch(call.tool_call_id):
                call.provider_name = call.provider_name or self._system
                call.provider_details = {**(call.provider_details or {}), _ISSUER_KEY: self._issuer}

    def map_ids(self, messages: list[ai.ModelMessage]) -> list[ai.ModelMessage]:
        """The messages with acceptable ids. Replacements are deterministic, so that prompt caches stay valid."""
        mapped: list[ai.ModelMessage] = []
        taken: set[str] = set()
        renamed: dict[str, str] = {}
        for message in messages:
            if isinstance(message, ai.ModelResponse):
                for call in message.tool_calls:
                    renamed.pop(call.tool_call_id, None)
                    # Some servers number each response's calls from zero, and Anthropic refuses a repeated id.
                    repeated = call.tool_call_id in taken and message.provider_name != self._system
                    if repeated or not self._accepts(call):
                        renamed[call.tool_call_id] = _digest(f"{call.tool_call_id} {len(taken)}")
                    taken.add(renamed.get(call.tool_call_id, call.tool_call_id))
            mapped.append(_with_ids(message, renamed) if renamed else message)
        return mapped

    def _accepts(self, call: ai.ToolCallPart) -> bool:
        own = (call.provider_details or {}).get(_ISSUER_KEY) == self._issuer
        return own or bool(self._allowed.fullmatch(call.tool_call_id))


def _with_ids(message: ai.ModelMessage, renamed: dict[str, str]) -> ai.ModelMessage:
    parts: list[Any] = [
        replace(part, tool_call_id=renamed[part.tool_call_id])
        if isinstance(part, ai.ToolCallPart | ai.ToolReturnPart) and part.tool_call_id in renamed
        else part
        for part in message.parts
    ]
    return replace(message, parts=parts)


def _digest(text: str) -> str:
    """Nine letters and digits: a form of id that every provider accepts."""
    return sha256(text.encode(errors="replace")).hexdigest()[:9]
