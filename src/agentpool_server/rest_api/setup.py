"""How things are set up: who the caller is, and what the manifest says of an agent."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from agentpool.errors import Forbidden
from agentpool.manifest.disclosure import disclosed
from agentpool_server.rest_api.operations import RestCall


@dataclass(frozen=True, slots=True)
class Me:
    """The caller, and the pool as it sees it."""

    user: str
    workspace: str
    roles: tuple[str, ...]
    can_approve: bool
    pool: str | None
    default_agent: str | None


@dataclass(frozen=True, slots=True)
class AgentSettings:
    """`config` is null for a node that the manifest does not define."""

    name: str
    config: dict[str, Any] | None


async def get_me(call: RestCall) -> Me:
    """Get who the caller is."""
    caller, manifest = call.caller, call.pool.manifest
    default = call.nodes.default.name if call.nodes else None
    return Me(caller.user, caller.workspace, caller.roles, caller.can_approve, manifest.name, default)


async def get_config(call: RestCall, name: str) -> AgentSettings:
    """Get what the manifest says of an agent, team or graph, with secrets hidden.

    It takes an admin.
    """
    node = call.nodes[name]
    if not call.caller.is_admin:
        raise Forbidden("It takes an admin to read an agent's configuration.")
    return AgentSettings(node.name, disclosed(call.pool.manifest, node.name))
