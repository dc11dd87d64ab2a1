"""The routes that read and manage sessions.

What a client chooses for a session or a prompt: the model, and whether anyone is there to answer questions.
"""

from __future__ import annotations

import asyncio
from typing import Any, Literal

from pydantic import AliasChoices, Field
from starlette.responses import JSONResponse, Response

from agentpool.errors import InvalidRequest, NotFound
from agentpool.messages import Message
from agentpool.records import Session
from agentpool.service import plan_in, split
from agentpool_server.protocols.opencode import thread, views
from agentpool_server.protocols.opencode.request import OpenCodeBody, OpenCodeRequest, OpenCodeRoutes, refusing_aloud
from agentpool_server.protocols.opencode.thread import OpenCodeMessage
from agentpool_server.protocols.opencode.views import OWN_MODEL, PROVIDER, Json

_NOTE = ("opencode", "settings")


class ModelChoice(OpenCodeBody):
    provider_id: str
    model_id: str = Field(validation_alias=AliasChoices("modelID", "id"))

    def variant(self, visit: OpenCodeRequest) -> str | None:
        """One of the manifest's `model_variants`, or None for the agent's own model."""
        names = visit.service.models_for(visit.caller)
        if self.provider_id != PROVIDER or self.model_id not in (OWN_MODEL, *names):
            available = ", ".join(f"{PROVIDER}/{name}" for name in (OWN_MODEL, *names))
            raise InvalidRequest(f"There is no model {self.provider_id}/{self.model_id}. Available: {available}.")
        return self.model_id if self.model_id in names else None


class PermissionRule(OpenCodeBody):
    permission: str
    action: Literal["allow", "deny", "ask"]


def denies_questions(rules: tuple[PermissionRule, ...]) -> bool:
    """`opencode run` denies questions, and a plan mode that no agent here has. No other rule can be kept."""
    for rule in rules:
        if rule.action != "deny" or rule.permission not in ("question", "plan_enter", "plan_exit"):
            raise InvalidRequest(
                f"A session cannot have a rule for {rule.permission!r}: the manifest says what needs approval."
            )
    return any(rule.permission == "question" for rule in rules)


async def remember(visit: OpenCodeRequest, session: Session, **settings: str | bool | None) -> None:
    def merge(known: Json | None) -> Json:
        return {**(known or {}), **settings}

    await visit.service.notes.update(session.id, *_NOTE, merge)


async def recall(visit: OpenCodeRequest, session: Session) -> Json:
    notes = await visit.service.notes.find(visit.caller, _NOTE[0], key=_NOTE[1], session_id=session.id)
    return notes[0].value if notes else {}


routes = OpenCodeRoutes()

PAGE = 200


class NewSessionBody(OpenCodeBody):
    parent_id: str | None = None
    title: str | None = None
    agent: str | None = None
    model: ModelChoice | None = None
    metadata: dict[str, Any] | None = None
    permission: tuple[PermissionRule, ...] = ()


class SessionUpdateBody(OpenCodeBody):
    title: str | None = None
    metadata: dict[str, Any] | None = None
    permission: tuple[PermissionRule, ...] | None = None
    time: dict[str, Any] | None = None


class SessionListQuery(OpenCodeBody):
    start: float = 0
    search: str = ""
    limit: int = Field(default=100, gt=0)


class MessageListQuery(OpenCodeBody):
    limit: int = Field(default=0, ge=0)
    before: str | None = None


class MessageReference(OpenCodeBody):
    message_id: str | None = None


class RevertBody(OpenCodeBody):
    message_id: str
    part_id: str | None = None


@routes.on("POST", "/session")
async def create(visit: OpenCodeRequest) -> Json:
    body = await visit.body(NewSessionBody)
    if body.parent_id:
        raise InvalidRequest("Only members and subagents have child sessions here. Leave parentID out.")
    node = visit.nodes[body.agent].name if body.agent else None
    model, unattended = body.model and body.model.variant(visit), denies_questions(body.permission)
    cwd = await visit.directory()
    session = await visit.service.sessions.create(
        visit.caller, node=node, title=body.title, cwd=cwd, metadata=body.metadata
    )
    if model or unattended:
        await remember(visit, session, model=model, unattended=unattended)
    return await _announce(visit, session, "created", "updated")


@routes.on("GET", "/session")
async def recent(visit: OpenCodeRequest) -> list[Json]:
    """A request that names a folder gets that folder's sessions, and those that have none."""
    listing, default = visit.query(SessionListQuery), await visit.default_directory()
    folders = visit.named_directory and (None, visit.named_directory, await visit.directory())
    found: list[Json] = []
    after = None
    while len(found) < listing.limit:
        page = await visit.service.sessions.recent(visit.caller, after=after, limit=PAGE)
        here = [views.session_view(s, default) for s in page.items if not folders or s.cwd in folders]
        found += [
            s for s in here if s["time"]["updated"] >= listing.start and listing.search.lower() in s["title"].lower()
        ]
        if not (after := page.next) or views.milliseconds(page.items[-1].updated_at) < listing.start:
            break
    return found[: listing.limit]


@routes.on("GET", "/session/status")
async def statuses(visit: OpenCodeRequest) -> Json:
    return {run.session_id: {"type": "busy"} for run in await visit.service.runs.unfinished(visit.caller)}


@routes.on("GET", "/session/{session}")
async def get(visit: OpenCodeRequest) -> Json:
    return await _describe(visit, await visit.session())


@routes.on("PATCH", "/session/{session}")
async def update(visit: OpenCodeRequest) -> Json:
    session, body = await visit.session(), await visit.body(SessionUpdateBody)
    if body.time:
        raise InvalidRequest("Sessions cannot be archived here.")
    if body.permission is not None:
        await remember(visit, session, unattended=denies_questions(body.permission))
    values = views.present(title=body.title, metadata=body.metadata)
    return await _announce(visit, await visit.service.sessions.update(visit.caller, session.id, **values), "updated")


@routes.on("DELETE", "/session/{session}")
async def delete(visit: OpenCodeRequest) -> bool:
    session = await visit.session()
    view = views.session_view(session, await visit.directory(session))
    await visit.service.sessions.delete(visit.caller, session.id)
    visit.feeds.announce(session, views.session_news("deleted", view))
    return True


@routes.on("GET", "/session/{session}/children")
async def children(visit: OpenCodeRequest) -> list[Json]:
    session = await visit.session()
    lineage, directory = await visit.service.sessions.lineage(visit.caller, session.id), await visit.directory(session)
    return [views.session_view(child, directory) for child in lineage.children]


@routes.on("GET", "/session/{session}/message")
async def messages(visit: OpenCodeRequest) -> Response:
    """The last `limit` messages. The header names the `before` for those that came earlier."""
    session, window = await visit.session(), visit.query(MessageListQuery)
    entries = await visit.history(session)
    mark_undone(visit, session, entries)
    earlier = entries[: _index(entries, window.before)] if window.before else entries
    shown = earlier[-window.limit :]
    headers = {"x-next-cursor": shown[0].info["id"]} if len(shown) < len(earlier) else None
    return JSONResponse([entry.view() for entry in shown], headers=headers)


@routes.on("GET", "/session/{session}/message/{message}")
async def message(visit: OpenCodeRequest) -> Json:
    entries = await visit.history(await visit.session())
    return entries[_index(entries, visit.request.path_params["message"])].view()


@routes.on("GET", "/session/{session}/todo")
async def todos(visit: OpenCodeRequest) -> list[Json]:
    session = await visit.session()
    transcript = await visit.service.sessions.messages(visit.caller, session.id)
    return views.todos_view(plan_in(split(transcript, session.rewound_to).kept))


@routes.on("GET", "/session/{session}/diff")
async def diff(visit: OpenCodeRequest) -> list[Json]:
    session, place = await visit.session(), visit.query(MessageReference)
    run_id = ((await _prompt_at(visit, session, place.message_id)).run_id or "") if place.message_id else None
    changes, directory = (
        await visit.service.sessions.changes(visit.caller, session.id, run_id=run_id),
        await visit.directory(session),
    )
    return await asyncio.to_thread(lambda: [views.diff_view(change, directory) for change in changes])


@routes.on("POST", "/session/{session}/fork")
async def fork(visit: OpenCodeRequest) -> Json:
    """The fork holds what came before the message."""
    session, place, sessions = await visit.session(), await visit.body(MessageReference), visit.service.sessions
    title, last = f"{session.title or 'Session'} (fork)", None
    if place.message_id:
        ids = [message.id for message in await thread.transcript(visit.service, visit.caller, session)]
        shown = [views.message_id(own_id) for own_id in ids]
        cut = (
            shown.index(place.message_id)
            if place.message_id in shown
            else ids.index((await _prompt_at(visit, session, place.message_id)).id) + 1
        )
        if not (kept := (await sessions.messages(visit.caller, session.id))[:cut]):
            empty = await sessions.create(visit.caller, node=session.node, title=title, cwd=session.cwd)
            return await _announce(visit, empty, "created", "updated")
        last = kept[-1].id
    return await _announce(
        visit, await sessions.fork(visit.caller, session.id, at=last, title=title), "created", "updated"
    )


@routes.on("POST", "/session/{session}/revert")
@refusing_aloud
async def revert(visit: OpenCodeRequest) -> Json:
    session, body = await visit.session(), await visit.body(RevertBody)
    if body.part_id:
        raise InvalidRequest("Only whole turns can be reverted here. Leave partID out.")
    return await _rewind(visit, session, (await _prompt_at(visit, session, body.message_id)).id)


@routes.on("POST", "/session/{session}/unrevert")
@refusing_aloud
async def unrevert(visit: OpenCodeRequest) -> Json:
    return await _rewind(visit, await visit.session(), None)


def mark_undone(visit: OpenCodeRequest, session: Session, entries: list[OpenCodeMessage]) -> None:
    if session.rewound_to:
        ids, first = [entry.info["id"] for entry in entries], views.message_id(session.rewound_to)
        visit.feeds.mark_undone(session, ids[ids.index(first) :] if first in ids else [])


async def _rewind(visit: OpenCodeRequest, session: Session, to: str | None) -> Json:
    sessions, folder = visit.service.sessions, await visit.folder(session)
    stored = {None, *(message.id for message in await sessions.messages(visit.caller, session.id))}
    # A prompt that was never stored comes after all that was, so undoing it only leaves a mark.
    if not {session.rewound_to, to} <= stored:
        await sessions.rewind(visit.caller, session.id, None, folder)
    if to in stored:
        session = await sessions.rewind(visit.caller, session.id, to, folder)
    else:
        session = await sessions.update(visit.caller, session.id, rewound_to=to)
    visit.feeds.mark_undone(session, [])
    mark_undone(visit, session, await visit.history(session))
    changes = await sessions.changes(visit.caller, session.id)
    visit.feeds.announce(session, views.diff_news(session.id, changes, await visit.directory(session)))
    return await _announce(visit, session, "updated")


async def _prompt_at(visit: OpenCodeRequest, session: Session, message_id: str) -> Message:
    """The user's message that has this id, or to which the message with this id answers."""
    entries = await visit.history(session)
    info = entries[_index(entries, message_id)].info
    for stored in await thread.transcript(visit.service, visit.caller, session):
        if views.message_id(stored.id) == info.get("parentID", message_id):
            return stored
    raise NotFound(f"The message {message_id!r} answers no prompt of this session.")


def _index(entries: list[OpenCodeMessage], message_id: str) -> int:
    for index, entry in enumerate(entries):
        if entry.info["id"] == message_id:
            return index
    raise NotFound(f"The session has no message {message_id!r}.")


async def _describe(visit: OpenCodeRequest, session: Session) -> Json:
    view = views.session_view(session, await visit.directory(session))
    if session.rewound_to:
        undone = await visit.service.sessions.changes(visit.caller, session.id, undone=True)
        view["revert"]["diff"] = await asyncio.to_thread(views.patch_of, undone, view["directory"])
    return view


async def _announce(visit: OpenCodeRequest, session: Session, *kinds: str) -> Json:
    view = await _describe(visit, session)
    visit.feeds.announce(session, *(views.session_news(kind, view) for kind in kinds))
    return view
