"""Builds A2A data and file parts, for both the A2A server and the A2A client."""

from __future__ import annotations

from typing import Any, cast

from a2a.types import Part
from google.protobuf.json_format import ParseDict

from agentpool.messages import File, as_json


def data_part(value: Any) -> Part:
    return ParseDict({"data": _quote_large_integers(as_json(value)), "mediaType": "application/json"}, Part())


def file_part(file: File) -> Part:
    if file.url:
        return Part(url=file.url, media_type=file.media_type, filename=file.name)
    return Part(raw=file.data, media_type=file.media_type, filename=file.name)


def _quote_large_integers(value: Any) -> Any:
    """A data part's numbers are doubles, so an integer that one would round becomes a string, as in ProtoJSON."""
    if isinstance(value, dict):
        return {key: _quote_large_integers(item) for key, item in cast("dict[str, Any]", value).items()}
    if isinstance(value, list):
        return [_quote_large_integers(item) for item in cast("list[Any]", value)]
    return str(value) if isinstance(value, int) and abs(value) >= 2**53 else value
