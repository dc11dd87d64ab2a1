"""This process's metrics, and the observers through which runs report to them, to traces and to the log.

The metrics are plain numbers, so that only a scrape imports the Prometheus client.
"""

from __future__ import annotations

import logging
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Generator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from agentpool.errors import Failure, ManifestError
from agentpool.extras import install_advice
from agentpool.manifest import Manifest
from agentpool.messages import ToolResult, Usage
from agentpool.observability.logs import run_fields
from agentpool.records import Run
from agentpool.requests import Caller

if TYPE_CHECKING:
    from pydantic_ai.capabilities import AbstractCapability

    from agentpool.observability.tracing import Tracing

logger = logging.getLogger(__name__)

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
    """This process's counters and histograms. Every key is, or begins with, the name of a node."""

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


class Observer:
    """A pool's metrics and tracing. It outlives reloads of the manifest."""

    def __init__(self, manifest: Manifest) -> None:
        """Raises `ManifestError` if the manifest asks for traces and the extra is missing."""
        self.metrics = Metrics()
        self.tracing = _tracing_for(manifest)

    def exporting(self) -> AbstractAsyncContextManager[None]:
        return self.tracing.exporting() if self.tracing else nullcontext()

    def capabilities(self) -> list[AbstractCapability[Any]]:
        """The instrumentation for one run of a pydantic-ai agent."""
        return [self.tracing.capability()] if self.tracing else []

    def member_span(self, node: str, session_id: str) -> AbstractContextManager[None]:
        """A span around the work of a member, step or subagent."""
        if not self.tracing:
            return nullcontext()
        return self.tracing.span(f"member {node}", {"agent": node, "session_id": session_id})


class RunObserver:
    """Observes a run from its start or resumption until it ends or waits."""

    def __init__(self, observer: Observer, run: Run, *, resumed: bool) -> None:
        self._metrics = observer.metrics
        self._tracing = observer.tracing
        self._run = run
        self._began = time.monotonic()
        self._awaits_output = not resumed
        self._metrics.started[run.node] += not resumed

    @contextmanager
    def run_span(self, traceparent: str | None) -> Generator[str | None]:
        """Enter this in the run's own task. With tracing on, it yields the `traceparent` of the run's span."""
        run = self._run
        fields = {"run_id": run.id, "session_id": run.session_id, "agent": run.node}
        run_fields.set(fields)
        if not (tracing := self._tracing):
            yield None
            return
        with tracing.span(f"run {run.node}", {**fields, "origin": run.origin}, tracing.parent_context(traceparent)):
            fields["trace_id"] = tracing.trace_id()
            yield tracing.traceparent()

    def record_first_token(self) -> None:
        """Record the time to the first token. Called for each message, not for each token."""
        if self._awaits_output:
            self._awaits_output = False
            self._metrics.first_token[self._run.node].observe(time.monotonic() - self._began)

    def tool_finished(self, node: str, result: ToolResult) -> None:
        self._metrics.count_tool_call(node, result)

    def record_stop(self, status: str, failure: Failure | None, caller: Caller, usage: Usage) -> None:
        """Record that the run has ended or is waiting. Call this once that status is stored."""
        seconds = time.monotonic() - self._began
        self._metrics.duration[self._run.node].observe(seconds)
        if status != "waiting":
            self._metrics.count_ending(self._run.node, status)
        if self._tracing:
            self._tracing.record_status(status, failure and failure.code)
        summary = {
            "origin": self._run.origin,
            "seconds": round(seconds, 3),
            "user": caller.user,
            "workspace": caller.workspace,
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cost": usage.cost and round(usage.cost, 9),
        }
        logger.info("Run %s", status, extra={"run_summary": summary})


def _tracing_for(manifest: Manifest) -> Tracing | None:
    if manifest.tracing is None:
        return None
    try:
        from agentpool.observability.tracing import Tracing
    except ImportError as error:
        advice = f"tracing {install_advice('tracing')}"
        raise ManifestError([manifest.problem(("tracing",), advice)]) from error
    return Tracing(manifest.tracing)
