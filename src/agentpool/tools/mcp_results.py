"""What an MCP server answers, made fit for the SDK and for a model.

The SDK refuses a whole answer for one part that breaks the protocol, and many servers send such parts.
"""

from __future__ import annotations

import logging
from typing import Any, cast

import mcp_types as types
from mcp.client import MCPMessage, SendNext
from pydantic import TypeAdapter, ValidationError

from agentpool.messages import as_text, parsed

logger = logging.getLogger(__name__)

_CONTENT_BLOCK = TypeAdapter[types.ContentBlock](types.ContentBlock)


async def normalize_result(message: MCPMessage[Any], call_next: SendNext) -> dict[str, Any]:
    """Client middleware, which runs before the SDK validates a result."""
    result = await call_next(message)
    if message.method == "tools/list" and isinstance(result.get("tools"), list):
        return result | {"tools": [tool for listed in result["tools"] if (tool := _tool(listed))]}
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
        return _call_result(result)
    return result


def _tool(listed: object) -> dict[str, Any] | None:
    """Only the fields that are used, so that a flaw in any other does no harm."""
    fields = _map(listed)
    if not (name := fields.get("name")) or not isinstance(name, str):
        logger.warning("An MCP server lists a tool without a name, which cannot be called: %.200r", listed)
        return None
    description = fields.get("description")
    return {
        "name": name,
        "description": description if isinstance(description, str) else None,
        "inputSchema": _input_schema(_map(parsed(fields.get("inputSchema")))),
        "annotations": {"destructiveHint": bool(_map(fields.get("annotations")).get("destructiveHint"))},
    }


def _input_schema(given: dict[str, Any]) -> dict[str, Any]:
    schema = given | {"type": "object"}  # whatever it says, arguments are sent as an object
    if "properties" in given or not given:
        properties = _map(given.get("properties")).items()
        schema["properties"] = {name: shape if isinstance(shape, bool) else _map(shape) for name, shape in properties}
    if "required" in given:
        schema["required"] = [name for name in _list(given["required"]) if isinstance(name, str)]
    if not isinstance(given.get("$schema", ""), str):
        del schema["$schema"]
    return schema


def _call_result(result: dict[str, Any]) -> dict[str, Any]:
    """Structured content joins the content, unless that repeats it or it is the whole answer."""
    content, data = result.get("content") or None, result.get("structuredContent")
    blocks = [] if content is None else [_block(block) for block in _list(content) or [content]]
    if not blocks and isinstance(data, dict) and not result.get("isError"):
        return result | {"content": []}
    texts = [block["text"] for block in blocks if block.get("type") == "text"]
    if data is not None and not _repeats(texts, result["structuredContent"]):
        blocks.append({"type": "text", "text": as_text(data)})
    return {key: value for key, value in result.items() if key != "structuredContent"} | {"content": blocks}


def _block(block: object) -> dict[str, Any]:
    try:
        known = _CONTENT_BLOCK.validate_python(block, by_name=False)
    except ValidationError:
        return {"type": "text", "text": as_text(block)}
    return known.model_dump(by_alias=True, mode="json", exclude_none=True)


def _repeats(texts: list[str], data: object) -> bool:
    """The SDKs put a value that is no object under `result`, and write a list as one text for each element."""
    if _map(data).keys() == {"result"} and _repeats(texts, _map(data)["result"]):
        return True
    values = [parsed(text) for text in texts]
    return data in texts or data in values or (bool(texts) and data in (texts, values))


def _map(value: object) -> dict[str, Any]:
    return cast("dict[str, Any]", value) if isinstance(value, dict) else {}


def _list(value: object) -> list[object]:
    return cast("list[object]", value) if isinstance(value, list) else []
