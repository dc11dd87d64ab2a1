"""The versions of an agent's prompt, and which of them a run gets."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from agentpool.errors import RunError
from agentpool.manifest.prompts import BASE
from agentpool.store import notes

if TYPE_CHECKING:
    from agentpool.nodes.node import Turn

_KEY = "prompt_version"


@dataclass(frozen=True, slots=True)
class PromptVersion:
    """What it leaves out is the agent's own."""

    prompt: str | None = None
    model: str | None = None
    """One of the manifest's `model_variants`."""
    settings: Mapping[str, Any] = field(default_factory=dict[str, Any])
    description: str | None = None


@dataclass(frozen=True, slots=True)
class PromptVersions:
    by_name: Mapping[str, PromptVersion] = field(default_factory=lambda: {BASE: PromptVersion()})
    default: str = BASE
    split: Mapping[str, float] = field(default_factory=dict[str, float])

    def choose(self, connection: Connection, session_id: str, node: str) -> str:
        """The version for a request that names none. A session keeps its draw while that has any weight."""
        if not self.split:
            return self.default

        def draw(earlier: str | None) -> str:
            if earlier and self.split.get(earlier):
                return earlier
            return random.choices(list(self.split), list(self.split.values()))[0]

        return notes.update(connection, session_id, _KEY, node, draw)

    async def of(self, turn: Turn) -> PromptVersion:
        """That of the run, for the node that was asked. A member or subagent gets its own."""
        run, node = turn.run.log.run, turn.node.name
        if run.prompt_version and (turn.session_id, node) == (run.session_id, run.node):
            name = run.prompt_version
        elif len(self.by_name) == 1:
            name = self.default
        elif (name := turn.recall(_KEY)) is None:
            name = await turn.run.host.storage.write(self.choose, run.session_id, node) if self.split else self.default
            turn.remember(_KEY, name)
        if name not in self.by_name:
            raise RunError(f"The prompt version {name} of {node} is gone, so this run cannot go on.", "misconfigured")
        return self.by_name[name]
