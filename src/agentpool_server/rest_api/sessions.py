"""Sessions, each named by its id or its alias."""

from __future__ import annotations

from functools import partial

from agentpool.messages import Message
from agentpool.records import Page
from agentpool_server.rest_api.inputs import Fork, MessageOrder, NewSession, SessionChanges, SessionSearch
from agentpool_server.rest_api.operations import RestCall
from agentpool_server.rest_api.views import SessionLineage, SessionSummary, SessionView, session_view


async def create_session(call: RestCall, body: NewSession) -> SessionView:
    """Create an empty session."""
    created = await call.service.sessions.create(
        call.caller, alias=body.alias, node=_known(call, body.agent), title=body.title, metadata=body.metadata
    )
    return session_view(created)


async def list_sessions(call: RestCall, query: SessionSearch) -> Page[SessionView]:
    """List sessions, the most recently used first.

    Those of members and subagents are found through `lineage`.
    """
    sessions = call.service.sessions
    find = partial(sessions.search, phrase=query.q) if query.q else sessions.recent
    page = await find(call.caller, node=query.agent, after=query.after, limit=query.limit)
    return Page([session_view(session) for session in page.items], page.next)


async def get_session(call: RestCall, name: str) -> SessionView:
    """Get a session."""
    return session_view(await call.service.sessions.get(call.caller, name))


async def update_session(call: RestCall, name: str, body: SessionChanges) -> SessionView:
    """Change the fields that are given."""
    values = body.model_dump(exclude_unset=True)
    if "agent" in values:
        values["node"] = _known(call, values.pop("agent"))
    return session_view(await call.service.sessions.update(call.caller, name, **values))


async def delete_session(call: RestCall, name: str) -> None:
    """Delete a session with its runs and children.

    A run in progress stops. Forks stay.
    """
    await call.service.sessions.delete(call.caller, name)


async def list_messages(call: RestCall, name: str, query: MessageOrder) -> Page[Message]:
    """List a session's messages."""
    sessions = call.service.sessions
    page = await sessions.page_of_messages(
        call.caller, name, after=query.after, limit=query.limit, newest_first=query.order == "newest"
    )
    if not (await sessions.get(call.caller, name)).rewound_to:
        return page
    kept = {message.id for message in (await call.service.sessions.history(call.caller, name)).messages}
    return Page([message for message in page.items if message.id in kept], page.next)


async def clear_messages(call: RestCall, name: str) -> None:
    """Empty a session's transcript."""
    await call.service.sessions.clear(call.caller, name)


async def get_summary(call: RestCall, name: str) -> SessionSummary:
    """Get a session's counts, usage and last exchange."""
    summary = await call.service.sessions.summary(call.caller, name)
    return SessionSummary(
        session=session_view(summary.session),
        messages=summary.messages,
        runs=summary.runs,
        usage=summary.usage,
        agents=summary.nodes,
        tool_calls=summary.tool_calls,
        last_prompt=summary.last_prompt,
        last_reply=summary.last_reply,
    )


async def fork_session(call: RestCall, name: str, body: Fork) -> SessionView:
    """Start a new session with a copy of the transcript, up to any message."""
    fork = await call.service.sessions.fork(call.caller, name, at=body.at, alias=body.alias, title=body.title)
    return session_view(fork)


async def get_lineage(call: RestCall, name: str) -> SessionLineage:
    """Get a session's ancestors, children and forks."""
    lineage = await call.service.sessions.lineage(call.caller, name)
    groups = (lineage.ancestors, lineage.children, lineage.forks)
    return SessionLineage(*([session_view(session) for session in group] for group in groups))


async def id_of(call: RestCall, name: str | None) -> str | None:
    """The id of the session that a filter names, if it names one."""
    return None if name is None else (await call.service.sessions.get(call.caller, name)).id


def _known(call: RestCall, agent: str | None) -> str | None:
    return None if agent is None else call.nodes[agent].name
