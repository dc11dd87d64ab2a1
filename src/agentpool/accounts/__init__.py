"""Stored API keys, users' accounts at MCP servers, and the export and erasure of a user's data."""
