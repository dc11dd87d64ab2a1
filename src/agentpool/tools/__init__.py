"""What agents can call: Python functions, MCP servers, HTTP APIs and skills, and the policy for calling them."""
