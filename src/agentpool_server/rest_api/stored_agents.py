"""Agents that callers make while the daemon runs, and the tools that they are made of."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field
from starlette.exceptions import HTTPException

from agentpool.errors import RunError
from agentpool.manifest.stored_agents import AgentDefinition, AgentStatus, Prose
from agentpool.manifest.triggers import TimeZone
from agentpool.manifest.values import Category
from agentpool.records import Page
from agentpool.service import CatalogueEntry, Draft, SavedAgent
from agentpool_server.rest_api.inputs import Paging, RestBody
from agentpool_server.rest_api.operations import RestCall
from agentpool_server.shared.web import status_of, while_connected


class StatusChange(RestBody):
    status: AgentStatus


class Description(RestBody):
    description: Prose
    """What the agent should do, in your own words."""
    timezone: TimeZone = "UTC"
    """That of the schedule, unless the description names one."""


class ToolFilter(Paging):
    category: Category | None = None
    q: Annotated[str, Field(max_length=200)] = ""
    """Words that must all be in the name or the description."""


async def create_agent(call: RestCall, body: AgentDefinition) -> SavedAgent:
    """Store an agent in your workspace.

    It is served on every protocol at once.
    """
    return await call.service.stored_agents.create(call.caller, body)


async def get_definition(call: RestCall, name: str) -> SavedAgent:
    """Get a stored agent's definition."""
    return await call.service.stored_agents.get(call.caller, name)


async def replace_agent(call: RestCall, name: str, body: AgentDefinition) -> SavedAgent:
    """Replace a stored agent's definition."""
    return await call.service.stored_agents.replace(call.caller, name, body)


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
    service = call.service
    drafting = service.draft_agent(call.caller, body.description, body.timezone)
    try:
        return await while_connected(call.request.receive, drafting)
    except RunError as error:
        raise HTTPException(status_of(error.failure), str(error)) from None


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
