"""What the Responses API stores as session notes, and the lookup of stored items by `item_reference`."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from typing import Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from agentpool.errors import NotFound
from agentpool.messages import now
from agentpool.requests import Caller
from agentpool.service import PoolService, RunOutput, RunSegment, SegmentStart
from agentpool_server.protocols.openai.responses.items import InstructionItem, Item, items_of, message_item, output_text
from agentpool_server.protocols.openai.responses.request import InputItem, InputMessage, ItemReference
from agentpool_server.shared.chat_approvals import interrupt_prompt

RESPONSE_NOTE = "responses.response"
INSTRUCTION_NOTE = "responses.guidance"

ApprovalForm = Literal["items", "text", "both"]
"""How approvals are shown: as `mcp_approval_request` items, as a message like in Chat Completions, or as both."""

_ITEM: TypeAdapter[InputItem] = TypeAdapter(InputItem)
_SERVER_MESSAGE_ID = re.compile(r"msg_([0-9a-f]{32})_(question|notice)")
# Reasoning, approval requests, and later pieces of a message, whose first piece resolves to the whole text.
_IGNORED_ID = re.compile(r"(rs|msg)_[0-9a-f]{32}_\d+|int_[0-9a-f]{32}")


class StoredResponse(BaseModel):
    """A response without its output, which is always read from the run segment that begins at `start`."""

    id: str = Field(default_factory=lambda: f"resp_{secrets.token_hex(16)}")
    created_at: datetime = Field(default_factory=now)
    start: SegmentStart
    echo: dict[str, Any]
    input: list[Item]
    """If middleware may rewrite or refuse the user's messages, it holds only references to them."""
    guidance: list[InstructionItem]
    """All the system and developer messages that apply, including those inherited from earlier responses."""
    notice: str = ""
    """Text that precedes the output, such as which approvals had already closed."""
    approval_form: ApprovalForm = "items"
    followers: int = 0
    """How many requests with new messages have named this response as their previous one."""

    @property
    def key(self) -> str:
        """The id without its prefix. It is part of the ids of the response's items."""
        return self.id.removeprefix("resp_")


async def load_response(service: PoolService, caller: Caller, response_id: str) -> tuple[StoredResponse, RunSegment]:
    if not (notes := await service.notes.find(caller, RESPONSE_NOTE, key=response_id)):
        raise NotFound(f"There is no response {response_id!r}.")
    stored = StoredResponse.model_validate(notes[0].value)
    return stored, await service.runs.segment(caller, stored.start)


def as_reference(item: Item) -> Item:
    return {"type": "item_reference", "id": item["id"]}


async def load_input(service: PoolService, caller: Caller, stored: StoredResponse, segment: RunSegment) -> list[Item]:
    """A response's input items. A referenced message is read from the session, and left out if that lacks it."""
    if all(item["type"] != "item_reference" for item in stored.input):
        return stored.input
    run = segment.run
    await service.runs.bus.flush(run.id)
    messages = await service.sessions.messages(caller, run.session_id, run_id=run.id)
    kept = {item["id"]: item for _, item in items_of(messages, with_data=False)}
    found = (kept.get(item["id"]) if item["type"] == "item_reference" else item for item in stored.input)
    return [item for item in found if item]


async def load_instructions(service: PoolService, caller: Caller, session_id: str) -> list[InstructionItem]:
    notes = await service.notes.find(caller, INSTRUCTION_NOTE, session_id=session_id)
    return [InstructionItem.model_validate(note.value) for note in notes]


async def store_instructions(service: PoolService, session_id: str, added: Iterable[InstructionItem]) -> None:
    for instruction in added:
        await service.notes.put(session_id, INSTRUCTION_NOTE, instruction.id, instruction.model_dump(mode="json"))


async def resolve_references(service: PoolService, caller: Caller, items: Sequence[InputItem]) -> list[InputItem]:
    """The items, with each `item_reference` replaced by the item that it names. Raises `NotFound`."""
    if not (ids := [item.id.removeprefix("fc_") for item in items if isinstance(item, ItemReference)]):
        return list(items)
    outputs = await service.runs.outputs(caller, ids)
    resolved: list[InputItem] = []
    for _, turn in groupby(items, lambda item: isinstance(item, InputMessage) and item.role == "user"):
        start = len(resolved)
        unknown: list[str] = []
        for item in turn:
            if not isinstance(item, ItemReference):
                resolved.append(item)
            elif found := _run_item(item.id, outputs) or await _server_message(service, caller, item.id):
                resolved.append(_ITEM.validate_python(found))
            elif not _IGNORED_ID.fullmatch(item.id):
                unknown.append(item.id)
        # Messages that a retry retracted were streamed but not stored. They are ignored if their turn has other items.
        if unknown and len(resolved) == start:
            raise NotFound(f"There is no item {unknown[0]!r}. Its session may have been deleted. Send the item itself.")
    return resolved


def _run_item(item_id: str, outputs: Mapping[str, RunOutput]) -> Item | None:
    if output := outputs.get(item_id.removeprefix("fc_")):
        return next((item for _, item in items_of(output.messages, output.client_calls) if item["id"] == item_id), None)
    return None


async def _server_message(service: PoolService, caller: Caller, item_id: str) -> Item | None:
    """A message that this server added to a response: the prompt for its interrupts, or its notice."""
    if not (match := _SERVER_MESSAGE_ID.fullmatch(item_id)):
        return None
    stored, segment = await load_response(service, caller, f"resp_{match[1]}")
    is_prompt = match[2] == "question" and segment.interrupts
    text = interrupt_prompt(segment.interrupts, caller) if is_prompt else stored.notice
    return message_item(item_id, [output_text(text)])
