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
from agentpool.service import PoolService
from agentpool_server.protocols.openai.errors import with_error_params
from agentpool_server.protocols.openai.responses.items import (
    InstructionItem,
    Item,
    approval_item,
    instructions_in,
    item_id_of,
    items_of,
    list_response,
    page_response,
)
from agentpool_server.protocols.openai.responses.request import InputItem, messages_in
from agentpool_server.protocols.openai.responses.stored import (
    INSTRUCTION_NOTE,
    load_instructions,
    resolve_references,
    store_instructions,
)
from agentpool_server.shared.chat_approvals import without_approvals
from agentpool_server.shared.sessions import interrupts_to_answer
from agentpool_server.shared.web import InvalidBody, caller_of, json_response, read_chat_body


class NewConversation(BaseModel):
    items: list[InputItem] | None = None
    metadata: dict[str, str] | None = None


class ConversationUpdate(BaseModel):
    metadata: dict[str, str] | None


class NewConversationItems(BaseModel):
    items: list[InputItem] = Field(min_length=1)


class ConversationEndpoints:
    def __init__(self, service: PoolService) -> None:
        self._service = service
        self._sessions = service.sessions

    def routes(self) -> list[Route]:
        single = "/v1/conversations/{name:path}"  # an alias may hold a slash
        endpoints = [
            ("POST", "/v1/conversations", self.create),
            ("GET", f"{single}/items", self.list_items),
            ("POST", f"{single}/items", self.add_items),
            ("GET", f"{single}/items/{{item}}", self.retrieve_item),
            ("DELETE", f"{single}/items/{{item}}", self.delete_item),
            ("GET", single, self.retrieve),
            ("POST", single, self.update),
            ("DELETE", single, self.delete),
        ]
        return [Route(path, with_error_params(endpoint), methods=[method]) for method, path, endpoint in endpoints]

    async def create(self, request: Request) -> Response:
        body, caller = await read_chat_body(request, NewConversation), caller_of(request)
        instructions, messages = _parse_items(await resolve_references(self._service, caller, body.items or ()), ())
        session = await self._sessions.create(caller, metadata=body.metadata)
        try:
            await self._add(caller, session, instructions, messages)
        except InvalidRequest:
            await self._sessions.delete(caller, session.id)
            raise
        return _conversation_response(session)

    async def retrieve(self, request: Request) -> Response:
        return _conversation_response(await self._find(request))

    async def update(self, request: Request) -> Response:
        body, session = await read_chat_body(request, ConversationUpdate), await self._find(request)
        return _conversation_response(
            await self._sessions.update(caller_of(request), session.id, metadata=body.metadata or {})
        )

    async def delete(self, request: Request) -> Response:
        session = await self._find(request)
        await self._sessions.delete(caller_of(request), session.id)
        return json_response({"id": session.id, "object": "conversation.deleted", "deleted": True})

    async def list_items(self, request: Request) -> Response:
        return page_response(await self._items(caller_of(request), await self._find(request)), request)

    async def add_items(self, request: Request) -> Response:
        body, caller = await read_chat_body(request, NewConversationItems), caller_of(request)
        session = await self._find(request)
        sent = await resolve_references(self._service, caller, body.items)
        instructions, messages = _parse_items(sent, (await self._sessions.history(caller, session.id)).messages)
        await self._add(caller, session, instructions, messages)
        return list_response(_merged(items_of(messages), instructions))

    async def retrieve_item(self, request: Request) -> Response:
        return json_response(await self._item(request, await self._find(request)))

    async def delete_item(self, request: Request) -> Response:
        caller, session = caller_of(request), await self._find(request)
        item = await self._item(request, session)
        if item["type"] == "mcp_approval_request":
            raise Conflict("An open approval cannot be deleted. Answer it instead.")
        if item.get("role") in ("system", "developer"):
            await self._service.notes.put(session.id, INSTRUCTION_NOTE, item["id"], None)
        else:
            await self._sessions.revise(caller, session.id, lambda message: _without_item(message, item["id"]))
        return _conversation_response(session)

    async def _find(self, request: Request) -> Session:
        return await self._sessions.get(caller_of(request), request.path_params["name"])

    async def _add(
        self, caller: Caller, session: Session, instructions: list[InstructionItem], messages: list[Message]
    ) -> None:
        await self._sessions.append(caller, session.id, messages)
        await store_instructions(self._service, session.id, instructions)

    async def _item(self, request: Request, session: Session) -> Item:
        item_id = request.path_params["item"]
        for item in await self._items(caller_of(request), session):
            if item["id"] == item_id:
                return item
        raise NotFound(f"The conversation has no item {item_id!r}.")

    async def _items(self, caller: Caller, session: Session) -> list[Item]:
        history = await self._sessions.history(caller, session.id)
        runner, messages, failed = self._service.runs, history.messages, history.failures
        answered = {result.call_id for message in messages for result in message.results}
        unanswered = {m.run_id for m in messages if m.run_id and any(call.id not in answered for call in m.calls)}
        replies = [(await runner.get(caller, run_id)).reply for run_id in unanswered]
        client_calls = {call.id for reply in replies if reply for call in reply.client_calls}
        instructions = await load_instructions(self._service, caller, session.id)
        waiting = [approval_item(interrupt) for interrupt in await interrupts_to_answer(runner, caller, session.id)]
        return _merged(items_of(messages, client_calls, failed), instructions) + waiting


def _parse_items(
    sent: Sequence[InputItem], transcript: Sequence[Message]
) -> tuple[list[InstructionItem], list[Message]]:
    instructions = instructions_in(sent)
    messages = [m for m in without_approvals(messages_in(sent, transcript)) if m.parts or m.role != "assistant"]
    calls = {call.id for message in (*transcript, *messages) for call in message.calls}
    for result in (result for message in messages for result in message.results):
        if result.call_id not in calls:
            raise InvalidBody(f"items: The conversation has no call with the id {result.call_id!r}.", "items")
    return instructions, messages


def _merged(items: Iterable[tuple[datetime, Item]], instructions: Iterable[InstructionItem]) -> list[Item]:
    """Insert the instructions by their time. The items are not sorted, since queued messages are out of time order."""
    timed = list(items)
    for instruction in instructions:
        index_after = next(
            (index for index, (time, _) in enumerate(timed) if time > instruction.created_at), len(timed)
        )
        timed.insert(index_after, (instruction.created_at, instruction.item))
    return [item for _, item in timed]


def _without_item(message: Message, item_id: str) -> Message | None:
    """The message without the parts that make up an item, or None if nothing is left."""

    def belongs(part: Part) -> bool:
        if isinstance(part, ToolResult):  # deleted with its call, as providers refuse a lone result
            return item_id in (item_id_of(part), f"fc_{part.call_id}")
        return item_id == (item_id_of(part) if isinstance(part, ToolCall) else message.id)

    if not any(map(belongs, message.parts)):
        return message
    rest = replace(message, parts=tuple(part for part in message.parts if not belongs(part)))
    return rest if rest.text or rest.calls or rest.results else None


def _conversation_response(session: Session) -> Response:
    fields = {"created_at": int(session.created_at.timestamp()), "metadata": session.metadata}
    return json_response({"id": session.id, "object": "conversation", **fields})
