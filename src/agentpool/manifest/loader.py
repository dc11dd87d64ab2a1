"""From a file or a dict to a validated manifest."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentpool.manifest.root import Manifest


def load_manifest(path: str | Path, *, allow_unset: bool = False) -> Manifest:
    raise NotImplementedError


def parse_manifest(data: Mapping[str, Any], folder: str | Path) -> Manifest:
    raise NotImplementedError
