"""`/v1/conversations`. A conversation is a session, and its items are the session's transcript."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from agentpool.errors import Conflict, InvalidRequest, NotFound
from agentpool.messages import Message, Part, ToolCall, ToolResult
from agentpool.records import Session
from agentpool.requests import Caller
from agentpool.service import PoolService, SessionHistory
from agentpool_server.protocols.openai.chat.approvals import without_approvals
from agentpool_server.protocols.openai.errors import naming_fields
from agentpool_server.protocols.openai.responses.references import resolved
from agentpool_server.protocols.openai.responses.request import InputItem, messages_in
from agentpool_server.protocols.openai.responses.stored import (
    InstructionItem,
    Item,
    approval_item,
    as_response,
    guidance_in,
    id_of,
    items_of,
    listing,
    page_of,
)
from agentpool_server.shared.web import InvalidBody, caller_of, read_body

_GUIDANCE = "responses.guidance"


class NewConversation(BaseModel):
    items: list[InputItem] | None = None
    metadata: dict[str, str] | None = None


class ConversationUpdate(BaseModel):
    metadata: dict[str, str] | None


class NewConversationItems(BaseModel):
    items: list[InputItem] = Field(min_length=1)


async def guidance_of(service: PoolService, caller: Caller, session_id: str) -> list[InstructionItem]:
    return [
        InstructionItem.model_validate(n.value)
        for n in await service.notes.find(caller, _GUIDANCE, session_id=session_id)
    ]


async def keep_guidance(service: PoolService, session_id: str, added: Iterable[InstructionItem]) -> None:
    for guidance in added:
        await service.notes.put(session_id, _GUIDANCE, guidance.id, guidance.model_dump(mode="json"))


class ConversationEndpoints:
    def __init__(self, service: PoolService) -> None:
        self._service = service
        self._sessions = service.sessions

    def routes(self) -> list[Route]:
        one = "/v1/conversations/{name:path}"  # an alias may hold a slash
        endpoints = [
            ("POST", "/v1/conversations", self.create),
            ("GET", f"{one}/items", self.list_items),
            ("POST", f"{one}/items", self.add_items),
            ("GET", f"{one}/items/{{item}}", self.retrieve_item),
            ("DELETE", f"{one}/items/{{item}}", self.delete_item),
            ("GET", one, self.retrieve),
            ("POST", one, self.update),
            ("DELETE", one, self.delete),
        ]
        return [Route(path, naming_fields(endpoint), methods=[method]) for method, path, endpoint in endpoints]

    async def create(self, request: Request) -> Response:
        body, caller = await read_body(request, NewConversation), caller_of(request)
        guidance, messages = _read(await resolved(self._service, caller, body.items or ()), ())
        session = await self._sessions.create(caller, metadata=body.metadata)
        try:
            await self._add(caller, session, guidance, messages)
        except InvalidRequest:
            await self._sessions.delete(caller, session.id)
            raise
        return _shown(session)

    async def retrieve(self, request: Request) -> Response:
        return _shown(await self._find(request))

    async def update(self, request: Request) -> Response:
        body, session = await read_body(request, ConversationUpdate), await self._find(request)
        return _shown(await self._sessions.update(caller_of(request), session.id, metadata=body.metadata or {}))

    async def delete(self, request: Request) -> Response:
        session = await self._find(request)
        await self._sessions.delete(caller_of(request), session.id)
        return as_response({"id": session.id, "object": "conversation.deleted", "deleted": True})

    async def list_items(self, request: Request) -> Response:
        return page_of(await self._items(caller_of(request), await self._find(request)), request)

    async def add_items(self, request: Request) -> Response:
        body, caller, session = (
            await read_body(request, NewConversationItems),
            caller_of(request),
            await self._find(request),
        )
        sent = await resolved(self._service, caller, body.items)
        guidance, messages = _read(sent, (await self._history(caller, session)).messages)
        await self._add(caller, session, guidance, messages)
        return listing(_in_order(items_of(messages), guidance))

    async def retrieve_item(self, request: Request) -> Response:
        return as_response(await self._item(request, await self._find(request)))

    async def delete_item(self, request: Request) -> Response:
        caller, session = caller_of(request), await self._find(request)
        item = await self._item(request, session)
        if item["type"] == "mcp_approval_request":
            raise Conflict("An open approval cannot be deleted. Answer it instead.")
        if item.get("role") in ("system", "developer"):
            await self._service.notes.put(session.id, _GUIDANCE, item["id"], None)
        else:
            await self._sessions.revise(caller, session.id, lambda message: _without(message, item["id"]))
        return _shown(session)

    async def _find(self, request: Request) -> Session:
        return await self._sessions.get(caller_of(request), request.path_params["name"])

    async def _history(self, caller: Caller, session: Session) -> SessionHistory:
        return await self._service.sessions.history(caller, session.id)

    async def _add(
        self, caller: Caller, session: Session, guidance: list[InstructionItem], messages: list[Message]
    ) -> None:
        await self._sessions.append(caller, session.id, messages)
        await keep_guidance(self._service, session.id, guidance)

    async def _item(self, request: Request, session: Session) -> Item:
        item_id = request.path_params["item"]
        for item in await self._items(caller_of(request), session):
            if item["id"] == item_id:
                return item
        raise NotFound(f"The conversation has no item {item_id!r}.")

    async def _items(self, caller: Caller, session: Session) -> list[Item]:
        history = await self._history(caller, session)
        runner, messages, failed = self._service.runs, history.messages, history.failures
        answered = {result.call_id for message in messages for result in message.results}
        unanswered = {m.run_id for m in messages if m.run_id and any(call.id not in answered for call in m.calls)}
        replies = [(await runner.get(caller, run_id)).reply for run_id in unanswered]
        client_calls = {call.id for reply in replies if reply for call in reply.client_calls}
        said = _in_order(items_of(messages, client_calls, failed), await guidance_of(self._service, caller, session.id))
        return said + [approval_item(i) for run in await runner.unfinished(caller, session.id) for i in run.interrupts]


def _read(sent: Sequence[InputItem], transcript: Sequence[Message]) -> tuple[list[InstructionItem], list[Message]]:
    guidance = guidance_in(sent)
    messages = [m for m in without_approvals(messages_in(sent, transcript)) if m.parts or m.role != "assistant"]
    calls = {call.id for message in (*transcript, *messages) for call in message.calls}
    if stray := next(
        (result for message in messages for result in message.results if result.call_id not in calls), None
    ):
        raise InvalidBody(f"items: The conversation has no call with the id {stray.call_id!r}.", "items")
    return guidance, messages


def _in_order(said: Iterable[tuple[datetime, Item]], guidance: Iterable[InstructionItem]) -> list[Item]:
    """The transcript keeps its own order, which is not that of time where a message was queued."""
    timed = list(said)
    for each in guidance:
        place = next((index for index, (time, _) in enumerate(timed) if time > each.created_at), len(timed))
        timed.insert(place, (each.created_at, each.item))
    return [item for _, item in timed]


def _without(message: Message, item_id: str) -> Message | None:
    def belongs(part: Part) -> bool:
        if isinstance(part, ToolResult):  # it goes with its call, since providers refuse a result alone
            return item_id in (id_of(part), f"fc_{part.call_id}")
        return item_id == (id_of(part) if isinstance(part, ToolCall) else message.id)

    if not any(map(belongs, message.parts)):
        return message
    rest = replace(message, parts=tuple(part for part in message.parts if not belongs(part)))
    return rest if rest.text or rest.calls or rest.results else None


def _shown(session: Session) -> Response:
    fields = {"created_at": int(session.created_at.timestamp()), "metadata": session.metadata}
    return as_response({"id": session.id, "object": "conversation", **fields})
