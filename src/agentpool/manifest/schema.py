"""The JSON Schema that editors check a manifest against."""

from typing import Any

from agentpool.manifest.root import Manifest


def manifest_schema() -> dict[str, Any]:
    return Manifest.model_json_schema()
