"""The signed reasoning of gateways: OpenRouter's `reasoning_details` and LiteLLM's `thinking_blocks`.

The model behind the gateway refuses a tool's result, or reasons anew, unless they come back with the call. They are
kept in the details of one part of the response, because those are stored with the session.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

from pydantic_ai import messages as ai

_FIELDS = ("reasoning_details", "thinking_blocks")
_TEXT_KEYS = {"reasoning.text": "text", "reasoning.summary": "summary", "thinking": "thinking"}

_Block = dict[str, Any]


class ReasoningBlocks:
    """Those of one response."""

    def __init__(self) -> None:
        self._by_field: dict[str, list[_Block]] = {}

    def add(self, fields: Mapping[str, Any]) -> None:
        """Take the vendor's fields of a message or a delta. A delta's first block may continue the one before."""
        for name in _FIELDS:
            if not isinstance(given := fields.get(name), list):
                continue
            if new := [cast(_Block, block).copy() for block in cast(list[object], given) if isinstance(block, dict)]:
                blocks = self._by_field.setdefault(name, [])
                blocks += new[1:] if blocks and _merge(blocks[-1], new[0]) else new

    def attach(self, parts: Sequence[ai.ModelResponsePart], provider_name: str) -> None:
        carriers = [part for part in parts if isinstance(part, ai.ToolCallPart | ai.TextPart)]
        if self._by_field and carriers:
            part = carriers[-1]
            part.provider_name = part.provider_name or provider_name
            part.provider_details = {**(part.provider_details or {}), **self._by_field}


def blocks_of(response: ai.ModelResponse) -> dict[str, Any]:
    """The fields to send back with a response."""
    details = [part.provider_details or {} for part in response.parts]
    return {name: found[name] for found in details for name in _FIELDS if name in found}


def _merge(block: _Block, piece: _Block) -> bool:
    """Add a piece to a block, if it is the rest of it."""
    key = _TEXT_KEYS.get(str(block.get("type")))
    if key is None or any(
        None not in (block.get(name), piece.get(name)) and block[name] != piece[name]
        for name in ("type", "index", "id")
    ):
        return False
    before, text = block.get(key) or "", piece.get(key) or ""
    repeated = piece.get("signature") and text == before  # LiteLLM may send the whole text again with its signature
    if block.get("signature") and piece.get("signature") != block["signature"] and (text or piece.get("signature")):
        return False
    block |= {name: value for name, value in piece.items() if value or name not in block}
    block[key] = before if repeated else before + text
    return True
