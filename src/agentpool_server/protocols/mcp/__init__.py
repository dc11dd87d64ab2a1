"""The Model Context Protocol, in both its eras: every node is a tool, over streamable HTTP or stdio."""

from agentpool_server.protocols.mcp.server import create_routes, serve_stdio

__all__ = ["create_routes", "serve_stdio"]
