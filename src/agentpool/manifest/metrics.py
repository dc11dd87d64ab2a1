"""Whether an agent's answers can hold the metrics that its alerts name."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from agentpool.manifest.responses import response_model
from agentpool.manifest.root import Manifest
from agentpool.manifest.tree import Loc
from agentpool.manifest.triggers import metric_mistake


def metric_mistakes(manifest: Manifest, agent: str, schema: Mapping[str, Any] | None) -> Iterator[tuple[Loc, str]]:
    config = manifest.agents[agent]
    if schema is None and config.type != "native":  # it may answer with JSON all the same
        return
    for index, alert in enumerate(config.alerts):
        if mistake := metric_mistake(alert.metric, schema):
            yield ("agents", agent, "alerts", index, "metric"), f"metric: {mistake}"


def evident_metric_mistakes(manifest: Manifest, homes: Collection[str]) -> Iterator[tuple[Loc, str]]:
    """Those that show without importing any code. The others are found when the nodes are built."""
    for name, agent in manifest.agents.items():
        if agent.type != "native" or not agent.alerts or name in homes:
            continue
        if (response := agent.output_type) is None:
            yield from metric_mistakes(manifest, name, None)
            continue
        schema = response.response_schema
        if schema.type == "inline" and not any("${" in field.type for field in schema.fields.values()):
            model = response_model(response, manifest.folder)
            yield from metric_mistakes(manifest, name, model.model_json_schema(mode="serialization"))
