"""The versions of an agent's prompt, and which of them a run gets."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection

from agentpool.manifest.prompts import BASE
from agentpool.store import notes

PROMPT_VERSION_KEY = "prompt_version"
"""The key of the chosen version, in a session's notes and in a turn's journal."""


@dataclass(frozen=True, slots=True)
class PromptVersion:
    """Overrides for an agent's prompt, model and settings."""

    prompt: str | None = None
    model: str | None = None
    """One of the manifest's `model_variants`."""
    settings: Mapping[str, Any] = field(default_factory=dict[str, Any])
    description: str | None = None


@dataclass(frozen=True, slots=True)
class PromptVersions:
    """An agent's versions. `split` gives their weights for a random choice, which replaces `default`."""

    by_name: Mapping[str, PromptVersion] = field(default_factory=lambda: {BASE: PromptVersion()})
    default: str = BASE
    split: Mapping[str, float] = field(default_factory=dict[str, float])

    def choose(self, connection: Connection, session_id: str, node: str) -> str:
        """The version for a request that names none. A session keeps its version while that has a weight."""
        if not self.split:
            return self.default

        def draw(earlier: str | None) -> str:
            if earlier and self.split.get(earlier):
                return earlier
            return random.choices(list(self.split), list(self.split.values()))[0]

        return notes.update(connection, session_id, PROMPT_VERSION_KEY, node, draw)
