"""The routes that read and manage sessions, and the settings that a client stores with a session."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import AliasChoices, Field
from starlette.responses import JSONResponse, Response

from agentpool.errors import InvalidRequest, NotFound
from agentpool.messages import Message
from agentpool.records import Run, Session
from agentpool_server.protocols.opencode import views
from agentpool_server.protocols.opencode.request import OpenCodeModel, OpenCodeRequest, OpenCodeRoutes, publishes_errors
from agentpool_server.protocols.opencode.transcript import OpenCodeMessage, stored_messages
from agentpool_server.protocols.opencode.views import OWN_MODEL, PROVIDER, Json
from agentpool_server.shared.text_approvals import are_for_others

routes = OpenCodeRoutes()

_PAGE_SIZE = 200
_NOTE_KIND = "opencode"


class ModelChoice(OpenCodeModel):
    provider_id: str
    model_id: str = Field(validation_alias=AliasChoices("modelID", "id"))

    def variant(self, request: OpenCodeRequest) -> str | None:
        """Return the name of the chosen model variant, or None for the agent's own model."""
        names = request.service.models_for(request.caller)
        if self.provider_id != PROVIDER or self.model_id not in (OWN_MODEL, *names):
            available = ", ".join(f"{PROVIDER}/{name}" for name in (OWN_MODEL, *names))
            raise InvalidRequest(f"There is no model {self.provider_id}/{self.model_id}. Available: {available}.")
        return self.model_id if self.model_id in names else None


class PermissionRule(OpenCodeModel):
    permission: str
    action: Literal["allow", "deny", "ask"]


class NewSessionBody(OpenCodeModel):
    parent_id: str | None = None
    title: str | None = None
    agent: str | None = None
    model: ModelChoice | None = None
    metadata: dict[str, Any] | None = None
    permission: tuple[PermissionRule, ...] = ()


class SessionUpdateBody(OpenCodeModel):
    title: str | None = None
    metadata: dict[str, Any] | None = None
    permission: tuple[PermissionRule, ...] | None = None
    time: dict[str, Any] | None = None


class SessionListQuery(OpenCodeModel):
    start: float = 0
    search: str = ""
    limit: int = Field(default=100, gt=0)


class MessageListQuery(OpenCodeModel):
    limit: int = Field(default=0, ge=0)
    before: str | None = None


class MessageReference(OpenCodeModel):
    message_id: str | None = None


class RevertBody(OpenCodeModel):
    message_id: str
    part_id: str | None = None


@routes.on("POST", "/session")
async def create_session(request: OpenCodeRequest) -> Json:
    body = await request.body(NewSessionBody)
    if body.parent_id:
        raise InvalidRequest("Only members and subagents have child sessions here. Leave parentID out.")
    node = request.nodes[body.agent].name if body.agent else None
    model, unattended = body.model and body.model.variant(request), _denies_questions(body.permission)
    cwd = await request.directory()
    session = await request.service.sessions.create(
        request.caller, node=node, title=body.title, cwd=cwd, metadata=body.metadata
    )
    if model or unattended:
        await save_settings(request, session, model=model, unattended=unattended)
    return await _publish_session(request, session, "created", "updated")


@routes.on("GET", "/session")
async def list_sessions(request: OpenCodeRequest) -> list[Json]:
    """If the request names a folder, list that folder's sessions and the sessions without a folder."""
    query, default = request.query(SessionListQuery), await request.default_directory()
    folders = request.requested_directory and (None, request.requested_directory, await request.directory())
    found: list[Json] = []
    after = None
    while len(found) < query.limit:
        page = await request.service.sessions.recent(request.caller, after=after, limit=_PAGE_SIZE)
        in_folder = [views.session_view(s, default) for s in page.items if not folders or s.cwd in folders]
        found += [
            s for s in in_folder if s["time"]["updated"] >= query.start and query.search.lower() in s["title"].lower()
        ]
        if not (after := page.next) or views.milliseconds(page.items[-1].updated_at) < query.start:
            break
    return found[: query.limit]


@routes.on("GET", "/session/status")
async def statuses(request: OpenCodeRequest) -> Json:
    return {run.session_id: {"type": "busy"} for run in await active_runs(request)}


@routes.on("GET", "/session/{session}")
async def get_session(request: OpenCodeRequest) -> Json:
    return await _session_view(request, await request.session())


@routes.on("PATCH", "/session/{session}")
async def update_session(request: OpenCodeRequest) -> Json:
    session, body = await request.session(), await request.body(SessionUpdateBody)
    if body.time:
        raise InvalidRequest("Sessions cannot be archived here.")
    if body.permission is not None:
        await save_settings(request, session, unattended=_denies_questions(body.permission))
    values = views.without_none(title=body.title, metadata=body.metadata)
    updated = await request.service.sessions.update(request.caller, session.id, **values)
    return await _publish_session(request, updated, "updated")


@routes.on("DELETE", "/session/{session}")
async def delete_session(request: OpenCodeRequest) -> bool:
    session = await request.session()
    view = views.session_view(session, await request.directory(session))
    await request.service.sessions.delete(request.caller, session.id)
    request.feeds.publish(session, views.session_event("deleted", view))
    return True


@routes.on("GET", "/session/{session}/children")
async def children(request: OpenCodeRequest) -> list[Json]:
    session = await request.session()
    lineage = await request.service.sessions.lineage(request.caller, session.id)
    directory = await request.directory(session)
    return [views.session_view(child, directory) for child in lineage.children]


@routes.on("GET", "/session/{session}/message")
async def messages(request: OpenCodeRequest) -> Response:
    """Return the last `limit` messages. `X-Next-Cursor` is the `before` value for the previous page."""
    session, query = await request.session(), request.query(MessageListQuery)
    entries = await request.history(session)
    mark_undone(request, session, entries)
    earlier = entries[: _index_of(entries, query.before)] if query.before else entries
    shown = earlier[-query.limit :]
    headers = {"x-next-cursor": shown[0].info["id"]} if len(shown) < len(earlier) else None
    return JSONResponse([entry.view() for entry in shown], headers=headers)


@routes.on("GET", "/session/{session}/message/{message}")
async def message(request: OpenCodeRequest) -> Json:
    entries = await request.history(await request.session())
    return entries[_index_of(entries, request.http.path_params["message"])].view()


@routes.on("GET", "/session/{session}/todo")
async def todos(request: OpenCodeRequest) -> list[Json]:
    session = await request.session()
    history = await request.service.sessions.history(request.caller, session.id)
    return views.todos_view(history.plan)


@routes.on("GET", "/session/{session}/diff")
async def diff(request: OpenCodeRequest) -> list[Json]:
    session, reference = await request.session(), request.query(MessageReference)
    run_id = ((await _prompt_at(request, session, reference.message_id)).run_id or "") if reference.message_id else None
    changes = await request.service.sessions.changes(request.caller, session.id, run_id=run_id)
    directory = await request.directory(session)
    return await asyncio.to_thread(lambda: [views.diff_view(change, directory) for change in changes])


@routes.on("POST", "/session/{session}/fork")
async def fork(request: OpenCodeRequest) -> Json:
    """The fork contains everything before the given message."""
    session, reference = await request.session(), await request.body(MessageReference)
    sessions, title = request.service.sessions, f"{session.title or 'Session'} (fork)"
    if not reference.message_id:
        forked = await sessions.fork(request.caller, session.id, title=title)
    elif kept := await _messages_before(request, session, reference.message_id):
        forked = await sessions.fork(request.caller, session.id, at=kept[-1].id, title=title)
    else:
        forked = await sessions.create(request.caller, node=session.node, title=title, cwd=session.cwd)
    return await _publish_session(request, forked, "created", "updated")


@routes.on("POST", "/session/{session}/revert")
@publishes_errors
async def revert(request: OpenCodeRequest) -> Json:
    session, body = await request.session(), await request.body(RevertBody)
    if body.part_id:
        raise InvalidRequest("Only whole turns can be reverted here. Leave partID out.")
    return await _rewind(request, session, (await _prompt_at(request, session, body.message_id)).id)


@routes.on("POST", "/session/{session}/unrevert")
@publishes_errors
async def unrevert(request: OpenCodeRequest) -> Json:
    return await _rewind(request, await request.session(), None)


async def save_settings(request: OpenCodeRequest, session: Session, **settings: str | bool | None) -> None:
    """Update the settings: `model`, and `unattended`, which dismisses the agent's questions."""
    await request.service.notes.update(session.id, _NOTE_KIND, "settings", lambda old: (old or Json()) | settings)


async def load_settings(request: OpenCodeRequest, session: Session) -> Json:
    notes = await request.service.notes.find(request.caller, _NOTE_KIND, key="settings", session_id=session.id)
    return notes[0].value if notes else {}


async def active_runs(request: OpenCodeRequest, session: Session | None = None) -> list[Run]:
    """The unfinished runs of one session or of all, without those that only wait for someone else."""
    unfinished = await request.runs.unfinished(request.caller, session and session.id)
    return [run for run in unfinished if not are_for_others(run.interrupts, request.caller)]


def mark_undone(request: OpenCodeRequest, session: Session, entries: list[OpenCodeMessage]) -> None:
    if session.rewound_to:
        ids, first = [entry.info["id"] for entry in entries], views.message_id(session.rewound_to)
        request.feeds.mark_undone(session, ids[ids.index(first) :] if first in ids else [])


async def _rewind(request: OpenCodeRequest, session: Session, to: str | None) -> Json:
    sessions, folder = request.service.sessions, await request.folder(session)
    stored = {None, *(message.id for message in await sessions.messages(request.caller, session.id))}
    # A prompt that was never stored follows all stored messages, so undoing it only sets `rewound_to`.
    if not {session.rewound_to, to} <= stored:
        await sessions.rewind(request.caller, session.id, None, folder)
    if to in stored:
        session = await sessions.rewind(request.caller, session.id, to, folder)
    else:
        session = await sessions.update(request.caller, session.id, rewound_to=to)
    request.feeds.mark_undone(session, [])
    mark_undone(request, session, await request.history(session))
    changes = await sessions.changes(request.caller, session.id)
    request.feeds.publish(session, views.diff_event(session.id, changes, await request.directory(session)))
    return await _publish_session(request, session, "updated")


async def _messages_before(request: OpenCodeRequest, session: Session, message_id: str) -> Sequence[Message]:
    ids = [message.id for message in await stored_messages(request.service, request.caller, session)]
    shown = [views.message_id(pool_id) for pool_id in ids]
    if message_id in shown:
        end = shown.index(message_id)
    else:  # a synthetic answer, such as a team member's: keep its prompt
        end = ids.index((await _prompt_at(request, session, message_id)).id) + 1
    return (await request.service.sessions.messages(request.caller, session.id))[:end]


async def _prompt_at(request: OpenCodeRequest, session: Session, message_id: str) -> Message:
    """Return the user message with this id, or the user message that the message with this id answers."""
    entries = await request.history(session)
    info = entries[_index_of(entries, message_id)].info
    for stored in await stored_messages(request.service, request.caller, session):
        if views.message_id(stored.id) == info.get("parentID", message_id):
            return stored
    raise NotFound(f"The message {message_id!r} answers no prompt of this session.")


def _index_of(entries: list[OpenCodeMessage], message_id: str) -> int:
    for index, entry in enumerate(entries):
        if entry.info["id"] == message_id:
            return index
    raise NotFound(f"The session has no message {message_id!r}.")


async def _session_view(request: OpenCodeRequest, session: Session) -> Json:
    view = views.session_view(session, await request.directory(session))
    if session.rewound_to:
        undone = await request.service.sessions.changes(request.caller, session.id, undone=True)
        view["revert"]["diff"] = await asyncio.to_thread(views.patch_of, undone, view["directory"])
    return view


async def _publish_session(request: OpenCodeRequest, session: Session, *kinds: str) -> Json:
    view = await _session_view(request, session)
    request.feeds.publish(session, *(views.session_event(kind, view) for kind in kinds))
    return view


def _denies_questions(rules: tuple[PermissionRule, ...]) -> bool:
    """Return whether the rules deny questions, as `opencode run` does. Rules that cannot be honoured are rejected.

    That command also denies plan mode, which no agent here has.
    """
    for rule in rules:
        if rule.action != "deny" or rule.permission not in ("question", "plan_enter", "plan_exit"):
            raise InvalidRequest(
                f"A session cannot have a rule for {rule.permission!r}: the manifest says what needs approval."
            )
    return any(rule.permission == "question" for rule in rules)
