"""What agents can call: Python functions, the tools of MCP servers, and what the built-in toolsets stand on.

Every tool carries its policy on its `ToolDefinition`: `kind == "unapproved"` if a call needs approval, and
`metadata["idempotent"]` if a call is safe to repeat.
"""

from agentpool.tools.functions import Confirm, ToolSetupError, function_tool
from agentpool.tools.mcp import McpServers

__all__ = ["Confirm", "McpServers", "ToolSetupError", "function_tool"]
