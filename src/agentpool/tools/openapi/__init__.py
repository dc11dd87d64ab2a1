"""The operations of an HTTP API as tools. This needs the `openapi` extra."""
