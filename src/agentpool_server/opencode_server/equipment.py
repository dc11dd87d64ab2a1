"""The skills and MCP servers of the agents that a caller may use."""

from __future__ import annotations

from agentpool.manifest import AgentConfig
from agentpool.manifest.builtins import SkillsConfig
from agentpool.nodes.builtins.toolsets import skills_of
from agentpool.nodes.node import with_parts
from agentpool.tools.skills import MAIN_FILE, Skill
from agentpool_server.opencode_server.catalogue import located
from agentpool_server.opencode_server.views import Json
from agentpool_server.opencode_server.visit import OpenCodeRequest, OpenCodeRoutes

routes = OpenCodeRoutes()

_CONNECTED: Json = {"status": "connected"}
_FAILED: Json = {"status": "failed", "error": "It cannot be reached. The server's log has the details."}


@routes.on("GET", "/skill")
async def skills(visit: OpenCodeRequest) -> list[Json]:
    found: dict[str, Skill] = {}
    for name, agent in _agents(visit).items():
        for tool in agent.tools:
            if isinstance(tool, SkillsConfig) and tool.enabled:
                found = await skills_of(tool, visit.pool.manifest.folder_of(name)).all() | found
    return [
        {
            "name": name,
            "description": skill.description,
            "location": skill.uri_of(MAIN_FILE),
            "content": skill.instructions,
        }
        for name, skill in sorted(found.items())
    ]


@routes.on("GET", "/api/skill")
async def skills_here(visit: OpenCodeRequest) -> Json:
    return await located(visit, await skills(visit))


@routes.on("GET", "/mcp")
async def mcp_servers(visit: OpenCodeRequest) -> Json:
    host = visit.pool.get_context()
    configs = [config for name in _agents(visit) for config in host.manifest.mcp_servers_of(name).values()]
    states = await host.mcp_servers.reachable(configs)
    return {host.redact(name): _CONNECTED if is_up else _FAILED for name, is_up in states.items()}


def _agents(visit: OpenCodeRequest) -> dict[str, AgentConfig]:
    """With the members of teams. An ACP agent connects to its servers by itself, so their state is not known here."""
    configs = ((node.name, visit.pool.manifest.agents.get(node.name)) for node in with_parts(visit.nodes.values()))
    return {name: config for name, config in configs if isinstance(config, AgentConfig)}
