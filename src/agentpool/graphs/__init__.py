"""Runs and draws teams, graphs and connections. Each is a `Plan`, which is compiled to a pydantic-graph."""
