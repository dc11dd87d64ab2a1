"""Data as a part of an A2A message, for our server and our client."""

from __future__ import annotations

from typing import Any, cast

from a2a.types import Part
from google.protobuf.json_format import ParseDict

from agentpool.messages import as_json


def data_part(value: Any) -> Part:
    return ParseDict({"data": _without_rounding(as_json(value)), "mediaType": "application/json"}, Part())


def _without_rounding(value: Any) -> Any:
    """The numbers of a data part are doubles. An integer too large for one becomes text, as in ProtoJSON."""
    if isinstance(value, dict):
        return {key: _without_rounding(item) for key, item in cast("dict[str, Any]", value).items()}
    if isinstance(value, list):
        return [_without_rounding(item) for item in cast("list[Any]", value)]
    return str(value) if isinstance(value, int) and abs(value) >= 2**53 else value
