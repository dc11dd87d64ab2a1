"""From a manifest's path to as much as a command needs of it."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from agentpool_server.cli import console, process

if TYPE_CHECKING:
    from agentpool.manifest import Manifest
    from agentpool.pool import AgentPool


def read_manifest(config: Path, *, allow_unset: bool = False) -> Manifest:
    """Load a manifest and print its warnings."""
    from agentpool.manifest import load_manifest

    manifest = load_manifest(config, allow_unset=allow_unset)
    for warning in manifest.warnings:
        console.note(str(warning))
    return manifest


def build_pool(config: Path, db: str | None) -> AgentPool:
    with process.starting_up():
        manifest = read_manifest(config)  # first, so that a mistake is reported without the wait for the runtime
        from agentpool.pool import AgentPool

        return AgentPool(manifest, db=db)
