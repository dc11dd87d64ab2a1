"""Observers, through which runs report to metrics, traces and logs."""

from __future__ import annotations

import logging
import time
from collections.abc import AsyncGenerator, Generator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from agentpool.errors import Failure, ManifestError
from agentpool.extras import install_advice
from agentpool.manifest import Manifest
from agentpool.messages import ToolResult
from agentpool.observability.logs import run_fields
from agentpool.observability.metrics import Metrics
from agentpool.records import Run

if TYPE_CHECKING:
    from pydantic_ai.capabilities import AbstractCapability

    from agentpool.observability.tracing import Tracing

logger = logging.getLogger(__name__)


class Observer:
    """A pool's metrics and tracing. It outlives reloads of the manifest."""

    def __init__(self, manifest: Manifest) -> None:
        """Raises `ManifestError` if the manifest asks for traces and the extra is missing."""
        self.metrics = Metrics()
        self.tracing = _tracing_for(manifest)

    @asynccontextmanager
    async def exporting(self) -> AsyncGenerator[None]:
        if self.tracing:
            self.tracing.start()
        try:
            yield
        finally:
            if self.tracing:
                await self.tracing.aclose()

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

    def record_stop(self, status: str, failure: Failure | None) -> None:
        """Record that the run has ended or is waiting. Call this once that status is stored."""
        seconds = time.monotonic() - self._began
        self._metrics.duration[self._run.node].observe(seconds)
        if status != "waiting":
            self._metrics.count_ending(self._run.node, status)
        if self._tracing:
            self._tracing.record_status(status, failure and failure.code)
        logger.info("Run %s", status, extra={"run_summary": {"origin": self._run.origin, "seconds": round(seconds, 3)}})


def _tracing_for(manifest: Manifest) -> Tracing | None:
    if manifest.tracing is None:
        return None
    try:
        from agentpool.observability.tracing import Tracing
    except ImportError as error:
        advice = f"tracing {install_advice('tracing')}"
        raise ManifestError([manifest.problem(("tracing",), advice)]) from error
    return Tracing(manifest.tracing)
