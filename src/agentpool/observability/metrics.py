"""This process's counters and histograms, as plain numbers. Only a scrape imports the Prometheus client."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from agentpool.messages import ToolResult, Usage

BUCKET_BOUNDS = (0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0)
"""The upper bounds of histograms' buckets, in seconds."""

MAX_TOOLS = 500
"""The limit on distinct tool labels. Models and external agents choose the names, so they are unbounded."""


@dataclass(slots=True)
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_BOUNDS) + 1))
    total: float = 0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_BOUNDS, seconds)] += 1
        self.total += seconds


class Metrics:
    """Every key is, or begins with, the name of a node."""

    def __init__(self) -> None:
        self.worker: int | None = None
        """Set if several processes serve one address, to keep their series apart."""
        self.started = Counter[str]()
        self.ended = Counter[tuple[str, str]]()
        self.duration = defaultdict[str, Histogram](Histogram)
        self.first_token = defaultdict[str, Histogram](Histogram)
        self.usage = defaultdict[str, Usage](Usage)
        self.known_cost = defaultdict[str, float](float)
        self.tool_calls = Counter[tuple[str, str, str]]()
        self._tools: set[str] = set()

    def count_ending(self, node: str, status: str) -> None:
        self.ended[node, status] += 1

    def count_usage(self, node: str, usage: Usage) -> None:
        self.usage[node] += usage
        if usage.cost is not None:
            self.known_cost[node] += usage.cost

    def count_tool_call(self, node: str, result: ToolResult) -> None:
        name = result.name[:64]
        if len(self._tools) < MAX_TOOLS:
            self._tools.add(name)
        self.tool_calls[node, name if name in self._tools else "other", result.outcome] += 1
