"""What the tests share: a scripted model provider, real daemons, tools, an MCP server and Node clients."""
