"""Renders the metrics in Prometheus's text format."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from sqlalchemy import ColumnElement, Connection, func, select, text

from agentpool.observability.logs import redact_secrets
from agentpool.observability.observer import BUCKET_BOUNDS, Histogram, Metrics
from agentpool.store.database import Database
from agentpool.store.schema import UNFINISHED, interrupts, runs

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Series = Mapping[Any, float]
"""Values by their label, or by a tuple of labels."""


async def expose(metrics: Metrics, database: Database, breakers: Mapping[str, str]) -> str:
    """The text of one scrape. `breakers` gives the state of each model's circuit breaker."""
    unfinished, approvals = await database.read(_count_pending)
    return generate_latest(_Scrape(metrics, unfinished, approvals, breakers)).decode()


@dataclass(frozen=True)
class _Scrape(Collector):
    metrics: Metrics
    unfinished: Series
    approvals: Series
    breakers: Mapping[str, str]

    def collect(self) -> Iterator[Metric]:
        gauge = GaugeMetricFamily
        yield _family(gauge, "unfinished_runs", "Unfinished runs in the database.", "agent status", self.unfinished)
        yield _family(gauge, "open_approvals", "Open approvals in the database.", "agent", self.approvals)
        worker = {} if self.metrics.worker is None else {"worker": str(self.metrics.worker)}
        for family in self._process_metrics():
            family.samples = [sample._replace(labels={**sample.labels, **worker}) for sample in family.samples]
            yield family

    def _process_metrics(self) -> Iterator[Metric]:
        metrics, usage = self.metrics, self.metrics.usage.items()
        kinds = ("input", "output", "cached", "reasoning")
        tokens = {(node, kind): getattr(used, f"{kind}_tokens") for node, used in usage for kind in kinds}
        requests = {node: used.requests for node, used in usage}
        cost = dict(metrics.known_cost)
        states = {
            (model, state): float(state == current)
            for model, current in self.breakers.items()
            for state in ("closed", "open", "half_open")
        }
        counter, gauge = CounterMetricFamily, GaugeMetricFamily
        yield _family(counter, "runs_started", "Runs that began.", "agent", metrics.started)
        yield _family(counter, "runs", "Runs that ended.", "agent status", metrics.ended)
        yield _histogram("run_duration_seconds", "Work on a run, until it ends or waits.", metrics.duration)
        yield _histogram("time_to_first_token_seconds", "From a run's start to its first output.", metrics.first_token)
        yield _family(counter, "model_requests", "Requests that a model answered.", "agent", requests)
        yield _family(counter, "tokens", "Tokens used.", "agent kind", tokens)
        yield _family(counter, "cost_dollars", "The cost of models whose price is known.", "agent", cost)
        yield _family(counter, "tool_calls", "Tool calls with a result.", "agent tool outcome", metrics.tool_calls)
        yield _family(gauge, "breaker_state", "1 for the state of a model's circuit breaker.", "model state", states)
        yield from ProcessCollector(registry=None).collect()


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily], name: str, help_text: str, labels: str, series: Series
) -> Metric:
    family = kind(f"agentpool_{name}", help_text, labels=labels.split())
    for key, value in series.items():
        family.add_metric([redact_secrets(label) for label in ([key] if isinstance(key, str) else key)], value)
    return family


def _histogram(name: str, help_text: str, series: Mapping[str, Histogram]) -> Metric:
    family = HistogramMetricFamily(f"agentpool_{name}", help_text, labels=["agent"])
    for node, histogram in series.items():
        buckets = zip([*map(str, BUCKET_BOUNDS), "+Inf"], accumulate(histogram.counts), strict=True)
        family.add_metric([redact_secrets(node)], list(buckets), histogram.total)
    return family


def _count_pending(connection: Connection) -> tuple[Series, Series]:
    def count(condition: Any, *labels: ColumnElement[str]) -> Series:
        rows = connection.execute(select(*labels, func.count()).where(condition).group_by(*labels))
        return {tuple(row[:-1]): row[-1] for row in rows}

    approvals = text("status = 'open' AND kind = 'approval'")  # literal, so that the partial index applies
    return count(text(UNFINISHED), runs.c.node, runs.c.status), count(approvals, interrupts.c.node)
