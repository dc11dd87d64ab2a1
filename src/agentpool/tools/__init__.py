"""What agents can call: Python functions, MCP servers, HTTP APIs and skills."""
