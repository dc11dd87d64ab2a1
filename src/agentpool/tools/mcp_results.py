"""Reads what an MCP server returns, and repairs the parts that break the protocol."""

from __future__ import annotations

import base64
import logging
from typing import Any
from urllib.parse import unquote

import mcp_types as types
from mcp.client import MCPMessage, SendNext
from pydantic import TypeAdapter, ValidationError
from pydantic_ai import BinaryContent
from pydantic_ai.exceptions import ToolFailed

from agentpool.messages import File, as_dict, as_list, as_text, parse_if_json

logger = logging.getLogger(__name__)

_CONTENT_BLOCK = TypeAdapter[types.ContentBlock](types.ContentBlock)


def tool_output(result: types.CallToolResult) -> Any:
    items = [_block_output(block) for block in result.content]
    if result.is_error:
        raise ToolFailed("\n".join(item for item in items if isinstance(item, str)) or "The tool failed.")
    if not items:
        return result.structured_content
    return items[0] if len(items) == 1 else items


def resource_part(contents: types.TextResourceContents | types.BlobResourceContents) -> str | File:
    if isinstance(contents, types.TextResourceContents):
        return contents.text
    return File(contents.mime_type or "application/octet-stream", base64.b64decode(contents.blob))


def _block_output(block: types.ContentBlock) -> str | BinaryContent:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return BinaryContent(base64.b64decode(block.data), media_type=block.mime_type)
        case types.ResourceLink():
            return block.uri
        case types.EmbeddedResource(resource=resource):
            part = resource_part(resource)
            if isinstance(part, str):
                return part
            name = unquote(resource.uri.partition("?")[0].rpartition("/")[2])
            return BinaryContent(part.data or b"", media_type=part.media_type, identifier=name or None)


async def repair_result(message: MCPMessage[Any], call_next: SendNext) -> dict[str, Any]:
    """Client middleware that runs before the SDK validates a result.

    The SDK rejects a whole result if one part breaks the protocol, and many servers send such parts.
    """
    result = await call_next(message)
    if message.method == "tools/list" and isinstance(result.get("tools"), list):
        return result | {"tools": [tool for listed in result["tools"] if (tool := _repair_tool(listed))]}
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
        return _repair_call_result(result)
    return result


def _repair_tool(listed: object) -> dict[str, Any] | None:
    """Keeps only the fields that are used, so that a flaw in another field does no harm."""
    fields = as_dict(listed)
    if not (name := fields.get("name")) or not isinstance(name, str):
        logger.warning("An MCP server lists a tool without a name, which cannot be called: %.200r", listed)
        return None
    description = fields.get("description")
    return {
        "name": name,
        "description": description if isinstance(description, str) else None,
        "inputSchema": _repair_schema(as_dict(parse_if_json(fields.get("inputSchema")))),
        "annotations": {"destructiveHint": bool(as_dict(fields.get("annotations")).get("destructiveHint"))},
    }


def _repair_schema(given: dict[str, Any]) -> dict[str, Any]:
    schema = given | {"type": "object"}  # arguments are always sent as an object
    if "properties" in given or not given:
        properties = as_dict(given.get("properties")).items()
        schema["properties"] = {
            name: shape if isinstance(shape, bool) else as_dict(shape) for name, shape in properties
        }
    if "required" in given:
        schema["required"] = [name for name in as_list(given["required"]) if isinstance(name, str)]
    if not isinstance(given.get("$schema", ""), str):
        del schema["$schema"]
    return schema


def _repair_call_result(result: dict[str, Any]) -> dict[str, Any]:
    """Appends structured content as a text block, unless a block repeats it or there are no other blocks."""
    content, data = result.get("content") or None, result.get("structuredContent")
    blocks = [] if content is None else [_repair_block(block) for block in as_list(content) or [content]]
    if not blocks and isinstance(data, dict) and not result.get("isError"):
        return result | {"content": []}
    texts = [block["text"] for block in blocks if block.get("type") == "text"]
    if data is not None and not _texts_repeat(texts, result["structuredContent"]):
        blocks.append({"type": "text", "text": as_text(data)})
    return {key: value for key, value in result.items() if key != "structuredContent"} | {"content": blocks}


def _repair_block(block: object) -> dict[str, Any]:
    try:
        known = _CONTENT_BLOCK.validate_python(block, by_name=False)
    except ValidationError:
        return {"type": "text", "text": as_text(block)}
    return known.model_dump(by_alias=True, mode="json", exclude_none=True)


def _texts_repeat(texts: list[str], data: object) -> bool:
    """Servers' SDKs put a value that is not an object under `result`, and write one text for each item of a list."""
    if as_dict(data).keys() == {"result"} and _texts_repeat(texts, as_dict(data)["result"]):
        return True
    values = [parse_if_json(text) for text in texts]
    return data in texts or data in values or (bool(texts) and data in (texts, values))
