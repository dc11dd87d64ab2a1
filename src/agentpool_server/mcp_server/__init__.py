"""The Model Context Protocol, in both its eras: every node is a tool, over streamable HTTP or stdio."""

from agentpool_server.mcp_server.http import create_routes
from agentpool_server.mcp_server.stdio import serve_stdio

__all__ = ["create_routes", "serve_stdio"]
