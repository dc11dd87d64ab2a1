"""A node, as a tool."""

from __future__ import annotations

from typing import Any

from mcp_types import Tool
from pydantic import BaseModel, ConfigDict

from agentpool.nodes.node import AnyNode

_TEXT = {"type": "string"}

# Written out, because the nullable unions that pydantic would make of it are refused by some providers' models.
INPUT_SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        "prompt": {
            **_TEXT,
            "description": "The message to send. Leave it out, and give session_id, to pick up that session's "
            "unfinished run or get its last result.",
        },
        "session_id": {
            **_TEXT,
            "description": "The session to continue, from an earlier result. Leave it out to start a new one.",
        },
    },
    "additionalProperties": False,
}


class McpToolArguments(BaseModel):
    """Other names are refused: if a misspelt `session_id` were ignored, the message would lose its history."""

    model_config = ConfigDict(extra="forbid")

    prompt: str | None = None
    session_id: str | None = None


def tool_for(node: AnyNode) -> Tool:
    return Tool(
        name=node.name,
        title=node.display_name,
        description=node.description or f"Send a message to {node.display_name} and get its answer.",
        input_schema=INPUT_SCHEMA,
        output_schema=_result_schema(node),
    )


def _result_schema(node: AnyNode) -> dict[str, Any]:
    output = {"description": "The answer, once the run has completed.", **(node.output_schema or {})}
    # References start at the document's root, so that is where the node's definitions have to stand.
    definitions = {key: output.pop(key) for key in ("$defs", "definitions") if key in output}
    seconds = {"type": "integer", "description": "The seconds to wait before calling again."}
    approval = {"type": "object", "properties": {"id": _TEXT, "tool": _TEXT, "arguments": {"type": "object"}}}
    return {
        "type": "object",
        "properties": {
            "session_id": _TEXT,
            "run_id": _TEXT,
            "status": {**_TEXT, "enum": ["completed", "waiting", "failed", "cancelled", "refused"]},
            "output": output,
            "stop_reason": _TEXT,
            "error": {"type": "object", "properties": {"code": _TEXT, "message": _TEXT, "retry_after": seconds}},
            "approvals": {"type": "array", "items": approval},
        },
        "required": ["status"],
        **definitions,
    }
