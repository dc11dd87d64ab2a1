"""What there is to run. Any node counts as an agent here, a team or a graph too.

How things are set up: who the caller is, and what the manifest says of an agent.

The versions of an agent's prompt.

What to paste into each kind of client to reach an agent.
"""

from __future__ import annotations

import json
import shlex
from collections import Counter
from dataclasses import dataclass
from typing import Any

from agentpool.errors import Forbidden
from agentpool.manifest.root import disclosed
from agentpool.records import Page
from agentpool.service import Agent, diagram_of_node, outline_of
from agentpool_server.rest_api.inputs import Paging
from agentpool_server.rest_api.operations import PREFIX, RestCall
from agentpool_server.rest_api.views import AgentCard, AgentGraph, AgentHealth, ListedAgent, ToolView
from agentpool_server.shared.web import is_served, public_url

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
    await call.service.runs.check_ready()
    runs = (await call.service.runs.recent(call.caller, node=node.name, limit=RUNS_FOR_HEALTH)).items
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
    nodes, statuses = call.nodes, await call.service.stored_agents.statuses(call.caller, names)
    shown = [nodes[name] for name in names]
    return [ListedAgent(n.name, n.display_name, n.description, n.kind, statuses.get(n.name)) for n in shown]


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
    caller, manifest = call.caller, call.service.manifest
    default = call.nodes.default.name if call.nodes else None
    return Me(caller.user, caller.workspace, caller.roles, caller.can_approve, manifest.name, default)


async def get_config(call: RestCall, name: str) -> AgentSettings:
    """Get what the manifest says of an agent, team or graph, with secrets hidden.

    It takes an admin.
    """
    node = call.nodes[name]
    if not call.caller.is_admin:
        raise Forbidden("It takes an admin to read an agent's configuration.")
    return AgentSettings(node.name, disclosed(call.service.manifest, node.name))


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
    weights, redact = versions.split or {versions.default: 1}, call.service.redact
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


@dataclass(frozen=True, slots=True)
class Snippet:
    """`text` is a shell command or a client's settings. It holds no credential, and names AGENTPOOL_KEY for one."""

    protocol: str
    client: str
    text: str


async def list_snippets(call: RestCall, name: str) -> Page[Snippet]:
    """List what to paste into a client to reach an agent, for each protocol that is served."""
    url, keyed = public_url(call.service, call.request), call.service.manifest.server.auth is not None
    snippets = _snippets(url, call.nodes[name].name, keyed=keyed)
    return Page([found for at, found in snippets.items() if is_served(call.request, at)], None)


def _snippets(url: str, name: str, *, keyed: bool) -> dict[str, Snippet]:
    """Each under the path at which its protocol is served."""

    def curl(path: str, body: object, *headers: str) -> str:
        options = [f"-H '{header}'" for header in ("Content-Type: application/json", *headers)]
        options += ['-H "Authorization: Bearer $AGENTPOOL_KEY"'] * keyed
        return " \\\n  ".join([f"curl {shlex.quote(url + path)}", *options, f"-d {shlex.quote(json.dumps(body))}"])

    hello = {"role": "user", "content": "Hello"}
    thread = {"threadId": "t1", "runId": "r1", "messages": [{"id": "m1", **hello}]}
    message = {"message": {"messageId": "m1", "role": "ROLE_USER", "parts": [{"text": "Hello"}]}}
    mcp = {"type": "http", "url": f"{url}/mcp"}
    mcp |= {"headers": {"Authorization": "Bearer AGENTPOOL_KEY"}} if keyed else {}
    editor = {"type": "custom", "command": "agentpool", "args": ["attach", url, *["--key", "AGENTPOOL_KEY"] * keyed]}
    opencode = shlex.join(["opencode", "run", "--attach", f"{url}/opencode", "--agent", name, "Hello"])
    return {
        PREFIX: Snippet("rest", "REST", curl(f"{PREFIX}/agents/{name}/invoke", {"input": "Hello"})),
        "/v1/": Snippet("openai", "OpenAI", curl("/v1/chat/completions", {"model": name, "messages": [hello]})),
        "/agui": Snippet("agui", "AG-UI", curl(f"/agui/{name}", thread)),
        "/a2a": Snippet("a2a", "A2A", curl(f"/a2a/{name}/rest/message:send", message, "A2A-Version: 1.0")),
        "/mcp": Snippet("mcp", "MCP", json.dumps({"mcpServers": {"agentpool": mcp}}, indent=2)),
        "/acp": Snippet("acp", "Editors", json.dumps({"agent_servers": {"agentpool": editor}}, indent=2)),
        "/opencode": Snippet("opencode", "OpenCode", 'OPENCODE_SERVER_PASSWORD="$AGENTPOOL_KEY" ' * keyed + opencode),
    }
