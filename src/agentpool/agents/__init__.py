"""The native agent: a model with tools, run on pydantic-ai."""
