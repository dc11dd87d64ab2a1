"""What there is to run. Any node counts as an agent here, a team or a graph too."""

from __future__ import annotations

from collections import Counter

from agentpool.nodes.agent import Agent
from agentpool.nodes.diagram import diagram_of_node
from agentpool.nodes.outline import outline_of
from agentpool.store import Page
from agentpool_server.rest_api.inputs import Paging
from agentpool_server.rest_api.operations import RestCall
from agentpool_server.rest_api.views import AgentCard, AgentGraph, AgentHealth, ListedAgent, ToolView

RUNS_FOR_HEALTH = 20


async def list_agents(call: RestCall, query: Paging) -> Page[ListedAgent]:
    """List agents, teams and graphs."""
    page = query.of(list(call.nodes))
    return Page(await _views(call, page.items), page.next)


async def get_agent(call: RestCall, name: str) -> ListedAgent:
    """Get an agent, team or graph."""
    return (await _views(call, [name]))[0]


async def get_card(call: RestCall, name: str) -> AgentCard:
    """Get what an agent can do, and the shape of its answer."""
    node = call.nodes[name]
    model, tools = (node.model.model_name, node.tools) if isinstance(node, Agent) else (None, [])
    return AgentCard(
        name=node.name,
        display_name=node.display_name,
        description=node.description,
        kind=node.kind,
        model=model,
        tools=[ToolView(tool.name, tool.description, tool.function_schema.json_schema) for tool in tools],
        output_schema=node.output_schema,
    )


async def get_health(call: RestCall, name: str) -> AgentHealth:
    """Get how an agent's recent runs went.

    No model is called.
    """
    node = call.nodes[name]
    await call.pool.runner.check_ready()
    runs = (await call.pool.runner.recent(call.caller, node=node.name, limit=RUNS_FOR_HEALTH)).items
    last = next((run for run in runs if run.status in ("completed", "failed")), None)
    return AgentHealth(
        name=node.name,
        status="unknown" if last is None else "failing" if last.error else "ok",
        recent_runs=dict(Counter(run.status for run in runs)),
        last_error=next((run.error for run in runs if run.error), None),
    )


async def get_graph(call: RestCall, name: str) -> AgentGraph:
    """Get an agent, team or graph as nodes and edges, and as a Mermaid flowchart."""
    outline = outline_of(node := call.nodes[name])
    return AgentGraph(name, diagram_of_node(node), outline.nodes, outline.edges)


async def _views(call: RestCall, names: list[str]) -> list[ListedAgent]:
    nodes, statuses = call.nodes, await call.pool.stored.statuses(call.caller, names)
    shown = [nodes[name] for name in names]
    return [ListedAgent(n.name, n.display_name, n.description, n.kind, statuses.get(n.name)) for n in shown]
