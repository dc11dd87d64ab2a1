"""Whether an agent's answers can hold the metrics that its alerts name."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from agentpool.manifest.responses import response_model
from agentpool.manifest.root import Manifest
from agentpool.manifest.tree import Loc
from agentpool.manifest.values import suggest


def metric_mistake(metric: str, schema: Mapping[str, Any] | None) -> str | None:
    """Why no answer with this JSON Schema, or for None no text, can hold the metric. None if one can."""
    if schema is None:
        return f"'{metric}' must be a field of a structured answer; give the agent an output_type"
    shapes = _shapes(schema, schema)
    for name in metric.split("."):
        if any(s.get("type", "object") == "object" and "properties" not in s for s in shapes):
            return None  # its keys are known only once there is an answer
        fields = {key: field for shape in shapes for key, field in shape.get("properties", {}).items()}
        if name not in fields:
            return f"the answer has no field '{name}'; {suggest(name, fields)}"
        shapes = _shapes(fields[name], schema)
    if not any(shape.get("type", "number") in ("number", "integer", "boolean") for shape in shapes):
        return f"the field '{metric}' is not a number; make it an int or a float"
    return None


def _shapes(shape: Mapping[str, Any], root: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    if "$ref" in shape:
        shape = root.get("$defs", {}).get(shape["$ref"].rpartition("/")[2], {})
    choices: Sequence[Mapping[str, Any]] = shape.get("anyOf") or shape.get("oneOf") or ()
    return [found for choice in choices for found in _shapes(choice, root)] or [shape]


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
