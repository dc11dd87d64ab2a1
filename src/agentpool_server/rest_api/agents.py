"""The routes for agents: what there is to run, how it is configured, and the agents that callers store.

Every node counts as an agent here, including teams and graphs.
"""

from __future__ import annotations

import json
import shlex
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, ValidationError
from starlette.exceptions import HTTPException

from agentpool.errors import Failure, Forbidden, RunError
from agentpool.manifest.root import redacted_node_config
from agentpool.manifest.stored_agents import AgentDefinition, AgentStatus, PromptText, Schedule
from agentpool.manifest.triggers import TimeTriggerConfig, TimeZone
from agentpool.manifest.values import Category
from agentpool.messages import now
from agentpool.records import Page
from agentpool.service import Agent, CatalogueEntry, Draft, OutlineEdge, OutlineNode, SavedAgent
from agentpool_server.rest_api.operations import PREFIX, Paging, RestBody, RestCall, RestQuery
from agentpool_server.shared.addresses import program_path, use_chat_call
from agentpool_server.shared.web import invalid_body, is_served, public_url, status_of, while_connected

RUNS_FOR_HEALTH = 20


@dataclass(frozen=True, slots=True)
class AgentView:
    name: str
    display_name: str
    description: str | None
    kind: str


@dataclass(frozen=True, slots=True)
class ListedAgent(AgentView):
    """Only a stored agent has a `status`. It is `editable` by its creator and by admins."""

    status: AgentStatus | None
    editable: bool


@dataclass(frozen=True, slots=True)
class ToolView:
    name: str
    description: str | None
    parameters: dict[str, Any]
    requires_approval: bool


@dataclass(frozen=True, slots=True)
class AgentCard(AgentView):
    """`model` and `tools` are a native agent's, with those of its MCP servers. `output_schema` is null for text."""

    model: str | None
    tools: list[ToolView]
    output_schema: dict[str, Any] | None


@dataclass(frozen=True, slots=True)
class AgentHealth:
    """`status` is `failing` if the latest run to complete or fail has failed, or an alert could not check its answer.

    It is `unknown` if there is no such run.
    """

    name: str
    status: Literal["ok", "failing", "unknown"]
    recent_runs: dict[str, int]
    last_error: Failure | None


@dataclass(frozen=True, slots=True)
class AgentGraph:
    """A step's `id` is the `name` in its events."""

    name: str
    mermaid: str
    nodes: list[OutlineNode]
    edges: list[OutlineEdge]


@dataclass(frozen=True, slots=True)
class Me:
    """The caller, with the pool's name and the caller's default agent."""

    user: str
    workspace: str
    roles: tuple[str, ...]
    can_approve: bool
    can_name_end_users: bool
    pool: str | None
    default_agent: str | None


@dataclass(frozen=True, slots=True)
class AgentSettings:
    """`config` is null for a node that the manifest does not define."""

    name: str
    config: dict[str, Any] | None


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


@dataclass(frozen=True, slots=True)
class Snippet:
    """`text` is a command, a client's settings or a message. It names AGENTPOOL_KEY in place of a credential."""

    protocol: str
    client: str
    text: str


@dataclass(frozen=True, slots=True)
class ScheduleMeaning:
    """`label` is the schedule in plain words. If it is not valid, there is only the `problem`."""

    label: str | None = None
    next_run: datetime | None = None
    problem: str | None = None


class ScheduleQuery(RestQuery):
    cron: str
    timezone: str = "UTC"


class RevisionHeaders(BaseModel):
    revision: str | None = Field(
        default=None, alias="If-Match", description="The `revision` that you read. If it has changed, nothing is saved."
    )


class StatusChange(RestBody):
    status: AgentStatus


class Description(RestBody):
    description: PromptText
    """What the agent should do, in your own words."""
    timezone: TimeZone = "UTC"
    """The schedule's time zone, unless the description names one."""


class ToolFilter(Paging):
    category: Category | None = None
    q: Annotated[str, Field(max_length=200)] = ""
    """Words that must all be in the name or the description."""


async def list_agents(call: RestCall, query: Paging) -> Page[ListedAgent]:
    """List agents, teams and graphs."""
    page = query.of(list(call.nodes))
    return Page(await _listed_agents(call, page.items), page.next)


async def get_agent(call: RestCall, name: str) -> ListedAgent:
    """Get an agent, team or graph."""
    return (await _listed_agents(call, [name]))[0]


async def get_card(call: RestCall, name: str) -> AgentCard:
    """Get what an agent can do, and the shape of its answer."""
    node = call.nodes[name]
    model, tools = (node.model.model_name, await _tools(call, node)) if isinstance(node, Agent) else (None, [])
    return AgentCard(
        name=node.name,
        display_name=node.display_name,
        description=node.description,
        kind=node.kind,
        model=model,
        tools=tools,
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
    failure = last and (last.error or await call.service.triggers.failed_check(last))
    return AgentHealth(
        name=node.name,
        status="unknown" if last is None else "failing" if failure else "ok",
        recent_runs=dict(Counter(run.status for run in runs)),
        last_error=failure or next((run.error for run in runs if run.error), None),
    )


async def get_graph(call: RestCall, name: str) -> AgentGraph:
    """Get an agent, team or graph as nodes and edges, and as a Mermaid flowchart."""
    outline = call.service.outline(node := call.nodes[name])
    return AgentGraph(name, call.service.diagram(node), outline.nodes, outline.edges)


async def get_me(call: RestCall) -> Me:
    """Get who the caller is."""
    caller, manifest = call.caller, call.service.manifest
    default = call.nodes.default.name if call.nodes else None
    rights = caller.roles, caller.can_approve, caller.can_name_end_users
    return Me(caller.user, caller.workspace, *rights, manifest.name, default)


async def get_config(call: RestCall, name: str) -> AgentSettings:
    """Get what the manifest says of an agent, team or graph, with secrets hidden.

    It takes an admin.
    """
    node = call.nodes[name]
    if not call.caller.is_admin:
        raise Forbidden("It takes an admin to read an agent's configuration.")
    return AgentSettings(node.name, redacted_node_config(call.service.manifest, node.name))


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


async def list_snippets(call: RestCall, name: str) -> Page[Snippet]:
    """List what to paste into a client to reach an agent, for each protocol that is served."""
    url, needs_key = public_url(call.service, call.request), call.service.manifest.server.auth is not None
    snippets = _snippets(url, call.nodes[name].name, needs_key=needs_key)
    if (slack := call.service.manifest.channels.slack) and name in (slack.agent, *slack.agents):
        snippets["/slack"] = Snippet("slack", "Slack, in a direct message to the app", f"agent:{name} Hello")
    return Page([found for path, found in snippets.items() if is_served(call.request, path)], None)


async def create_agent(call: RestCall, body: AgentDefinition) -> SavedAgent:
    """Store an agent in your workspace.

    It is served on every protocol at once.
    """
    return await call.service.stored_agents.create(call.caller, body)


async def get_definition(call: RestCall, name: str) -> SavedAgent:
    """Get a stored agent's definition."""
    return await call.service.stored_agents.get(call.caller, name)


async def replace_agent(call: RestCall, name: str, body: AgentDefinition, headers: RevisionHeaders) -> SavedAgent:
    """Replace a stored agent's definition."""
    revision = headers.revision and headers.revision.strip('"')
    return await call.service.stored_agents.replace(call.caller, name, body, revision=revision)


async def set_agent_status(call: RestCall, name: str, body: StatusChange) -> SavedAgent:
    """Activate or pause a stored agent, or make it a draft again."""
    return await call.service.stored_agents.set_status(call.caller, name, body.status)


async def delete_agent(call: RestCall, name: str) -> None:
    """Delete a stored agent.

    Its sessions stay. Its queued and waiting runs fail.
    """
    await call.service.stored_agents.delete(call.caller, name)


async def parse_description(call: RestCall, body: Description) -> Draft:
    """Have a model draft an agent.

    Nothing is saved. To confirm the draft, send its `agent` to `POST /agents`.
    """
    drafting = call.service.draft_agent(call.caller, body.description, body.timezone)
    try:
        return await while_connected(call.request.receive, drafting)
    except RunError as error:
        raise HTTPException(status_of(error.failure), str(error)) from None


async def list_models(call: RestCall) -> Page[str]:
    """List the models that your stored agents may use, their default first."""
    return Page(call.service.models_for_stored_agents(call.caller), None)


async def explain_schedule(call: RestCall, query: ScheduleQuery) -> ScheduleMeaning:
    """Put a schedule into words, or say what is wrong with it."""
    try:
        Schedule(cron=query.cron, timezone=query.timezone, prompt="Any")
    except ValidationError as error:
        return ScheduleMeaning(problem=str(invalid_body(error)))
    trigger = TimeTriggerConfig(schedule=query.cron, timezone=query.timezone, prompt="Any")
    return ScheduleMeaning(trigger.label, next(trigger.ticks(now()), None))


async def list_tools(call: RestCall, query: ToolFilter) -> Page[CatalogueEntry]:
    """List the catalogue's tools, by name."""
    entries = await call.service.tool_catalogue(call.caller)
    words = query.q.casefold().split()
    found = {
        entry.name: entry
        for entry in entries
        if query.category in (None, entry.category)
        and all(word in f"{entry.name} {entry.description or ''}".casefold() for word in words)
    }
    page = query.of(list(found))
    return Page([found[name] for name in page.items], page.next)


async def _tools(call: RestCall, agent: Agent[Any]) -> list[ToolView]:
    """The functions come first, in their own order. A catalogue has no entry for one that delegates."""
    tools = {
        t.name: ToolView(t.name, t.description, t.function_schema.json_schema, t.requires_approval) for t in agent.tools
    }
    for entry in await call.service.tools_of(agent, call.caller):
        tools[entry.name] = ToolView(entry.name, entry.description, entry.parameters, entry.requires_approval)
    return list(tools.values())


async def _listed_agents(call: RestCall, names: list[str]) -> list[ListedAgent]:
    nodes, stored = call.nodes, call.service.stored_agents
    statuses = await stored.statuses(call.caller, names)
    return [
        ListedAgent(
            n.name, n.display_name, n.description, n.kind, statuses.get(n.name), stored.owns(call.caller, n.name)
        )
        for n in (nodes[name] for name in names)
    ]


def _snippets(url: str, name: str, *, needs_key: bool) -> dict[str, Snippet]:
    """The snippets, by the path at which their protocol is served."""

    def curl(path: str, body: object, *headers: str) -> str:
        options = [f"-H '{header}'" for header in ("Content-Type: application/json", *headers)]
        options += ['-H "Authorization: Bearer $AGENTPOOL_KEY"'] * needs_key
        command = " \\\n  ".join([f"curl {shlex.quote(url + path)}", *options, f"-d {shlex.quote(json.dumps(body))}"])
        # A request with an id that was used before counts as a repeat, so the shell makes a new one each time.
        return "ID=$(mktemp -u XXXXXXXXXXXX)\n" * ("$ID" in command) + command.replace("$ID", "'$ID'")

    hello = {"role": "user", "content": "Hello"}
    chat = {"model": name, "messages": [hello]}
    thread = {"threadId": "t-$ID", "runId": "r-$ID", "messages": [{"id": "m-$ID", **hello}]}
    message = {"message": {"messageId": "m-$ID", "role": "ROLE_USER", "parts": [{"text": "Hello"}]}}
    mcp = {"type": "http", "url": f"{url}/mcp"}
    mcp |= {"headers": {"Authorization": "Bearer AGENTPOOL_KEY"}} if needs_key else {}
    editor = {
        "type": "custom",
        # The daemon's own path is of use only on its machine.
        "command": program_path() if urlsplit(url).hostname in ("localhost", "127.0.0.1", "::1") else "agentpool",
        "args": ["attach", url, "--agent", name, *["--key", "AGENTPOOL_KEY"] * needs_key],
    }
    opencode = shlex.join(["opencode", "run", "--attach", f"{url}/opencode", "--agent", name, "Hello"])
    return {
        PREFIX: Snippet("rest", "REST", curl(f"{PREFIX}/agents/{name}/invoke", {"input": "Hello"})),
        "/v1/chat": Snippet("openai", "OpenAI", curl("/v1/chat/completions", chat)),
        "/v1/messages": Snippet("anthropic", "Anthropic", curl("/v1/messages", chat | {"max_tokens": 1024})),
        "/vercel": Snippet("vercel", "Vercel AI SDK", use_chat_call(f"{url}/vercel/{name}", needs_key=needs_key)),
        "/agui": Snippet("agui", "AG-UI", curl(f"/agui/{name}", thread)),
        "/a2a": Snippet("a2a", "A2A", curl(f"/a2a/{name}/rest/message:send", message, "A2A-Version: 1.0")),
        "/mcp": Snippet("mcp", "MCP", json.dumps({"mcpServers": {"agentpool": mcp}}, indent=2)),
        "/acp": Snippet("acp", "Editors", json.dumps({"agent_servers": {"agentpool": editor}}, indent=2)),
        "/opencode": Snippet(
            "opencode", "OpenCode", 'OPENCODE_SERVER_PASSWORD="$AGENTPOOL_KEY" ' * needs_key + opencode
        ),
    }
