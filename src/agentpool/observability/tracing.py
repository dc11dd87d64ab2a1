"""Spans for runs and members. pydantic-ai adds those of models and tools. Imported only if `tracing` is set."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Any, cast

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.metrics import NoOpMeterProvider
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExportResult
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from pydantic_ai.capabilities import Instrumentation
from pydantic_ai.models.instrumented import InstrumentationSettings

from agentpool.errors import RunError
from agentpool.manifest.settings import TracingConfig
from agentpool.observability.logs import redact_secrets

EXPORT_TIMEOUT = 5
"""Seconds. This also bounds how long an unreachable receiver delays the shutdown."""

_W3C = TraceContextTextMapPropagator()


class Tracing:
    """Exports spans through its own provider, leaving the global one to the program that embeds the pool."""

    def __init__(self, config: TracingConfig) -> None:
        self._config = config
        self._provider = TracerProvider(
            ParentBasedTraceIdRatio(config.sample_ratio),
            Resource.create({"service.name": config.service_name}),
            shutdown_on_exit=False,
        )
        self._tracer = self._provider.get_tracer("agentpool")
        self._settings = InstrumentationSettings(
            tracer_provider=self._provider,
            meter_provider=NoOpMeterProvider(),
            include_content=config.include_content,
            include_binary_content=False,
            include_model_request_parameters=config.include_content,
        )

    @asynccontextmanager
    async def exporting(self) -> AsyncGenerator[None]:
        endpoint = self._config.endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        exporter = _RedactingExporter(endpoint, headers=self._config.headers, timeout=EXPORT_TIMEOUT)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        try:
            yield
        finally:
            await asyncio.to_thread(self._provider.shutdown)

    def capability(self) -> Instrumentation:
        return Instrumentation(settings=self._settings)

    def traceparent(self) -> str | None:
        """The current span, as a W3C header."""
        carrier: dict[str, str] = {}
        _W3C.inject(carrier)
        return carrier.get("traceparent")

    def trace_id(self) -> str:
        return trace.format_trace_id(trace.get_current_span().get_span_context().trace_id)

    def parent_context(self, traceparent: str | None) -> Context:
        """The context that a W3C header names. If the header is missing or malformed, a new trace starts."""
        return _W3C.extract({"traceparent": traceparent} if traceparent else {}, Context())

    @contextmanager
    def continuing(self, traceparent: str) -> Generator[None]:
        with trace.use_span(trace.get_current_span(self.parent_context(traceparent))):
            yield

    @contextmanager
    def span(self, name: str, fields: Mapping[str, str], parent: Context | None = None) -> Generator[None]:
        attributes = {f"agentpool.{key}": value for key, value in fields.items()}
        with self._tracer.start_as_current_span(
            name, parent, attributes=attributes, record_exception=False, set_status_on_exception=False
        ):
            try:
                yield
            except RunError as error:
                self.record_status("failed", error.failure.code)
                raise

    def record_status(self, status: str, error_code: str | None) -> None:
        """Set the current span's status. An error's message is left out, since it may quote the prompt."""
        span = trace.get_current_span()
        span.set_attribute("agentpool.status", status)
        if error_code:
            span.set_attribute("error.type", error_code)
            span.set_status(trace.StatusCode.ERROR, error_code)


class _RedactingExporter(OTLPSpanExporter):
    """Redacts secrets in every span, whichever library made it. This runs in the exporting thread."""

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return super().export([_redact_span(span) for span in spans])


def _redact_span(span: ReadableSpan) -> ReadableSpan:
    status = span.status
    return ReadableSpan(
        name=redact_secrets(span.name),
        context=span.context,
        parent=span.parent,
        resource=span.resource,
        attributes=_redact_attributes(span.attributes),
        events=[Event(event.name, _redact_attributes(event.attributes), event.timestamp) for event in span.events],
        links=span.links,
        kind=span.kind,
        status=trace.Status(status.status_code, _redact_value(status.description)),
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )


def _redact_attributes(attributes: Mapping[str, Any] | None) -> dict[str, Any]:
    return {key: _redact_value(value) for key, value in (attributes or {}).items()}


def _redact_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_redact_value, cast("Sequence[Any]", value)))
    return redact_secrets(value) if isinstance(value, str) else value
