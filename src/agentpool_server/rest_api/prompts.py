"""The versions of an agent's prompt."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from agentpool.nodes.agent import Agent
from agentpool.store import Page
from agentpool_server.rest_api.operations import RestCall


@dataclass(frozen=True, slots=True)
class PromptView:
    """`share` is the part of new sessions that get this version, from 0 to 1. `prompt` is shown only to an admin."""

    name: str
    description: str | None
    default: bool
    share: float
    prompt: str | None
    model: str | None
    settings: dict[str, Any]


async def list_prompts(call: RestCall, name: str) -> Page[PromptView]:
    """List the versions of an agent's prompt.

    A node that has no prompt, such as a team, has none.
    """
    node = call.nodes[name]
    if not (isinstance(node, Agent) and (versions := node.prompt_versions)):
        return Page([], None)
    weights, redact = versions.split or {versions.default: 1}, call.pool.get_context().redact
    views = [
        PromptView(
            name=key,
            description=version.description,
            default=key == versions.default,
            share=weights.get(key, 0) / sum(weights.values()),
            prompt=redact(version.prompt or node.system_prompt) if call.caller.is_admin else None,
            model=version.model,
            settings=dict(version.settings),
        )
        for key, version in versions.by_name.items()
    ]
    return Page(views, None)
