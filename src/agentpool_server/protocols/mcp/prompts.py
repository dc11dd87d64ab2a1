"""Each node as an MCP prompt, which clients offer as a slash command that sends a message to that node's tool."""

from __future__ import annotations

from collections.abc import Mapping

from mcp import MCPError
from mcp_types import INVALID_PARAMS, GetPromptResult, Prompt, PromptArgument, PromptMessage, TextContent

from agentpool.service import AnyNode


def prompt_for(node: AnyNode) -> Prompt:
    argument = PromptArgument(name="prompt", description="The message to send.", required=True)
    description = f"Send a message to {node.display_name}."
    return Prompt(name=node.name, title=node.display_name, description=description, arguments=[argument])


def render_prompt(node: AnyNode, arguments: Mapping[str, str]) -> GetPromptResult:
    """Raises `MCPError` if the message is missing."""
    if not (message := arguments.get("prompt", "").strip()):
        raise MCPError(INVALID_PARAMS, "The argument `prompt` is missing.")
    text = f"Call the tool {node.name} with this prompt, and show me its answer:\n\n{message}"
    return GetPromptResult(messages=[PromptMessage(role="user", content=TextContent(text=text))])
