"""Teams, graphs and connections: each is described by a `Plan`, which one compiler turns into a pydantic-graph."""
