"""`item_reference`: an item of an earlier response, which a client names instead of sending it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from itertools import groupby

from pydantic import TypeAdapter

from agentpool.errors import NotFound
from agentpool.requests import Caller
from agentpool.service import PoolService, RunOutput
from agentpool_server.protocols.openai.chat.approvals import question
from agentpool_server.protocols.openai.responses.request import InputItem, InputMessage, ItemReference
from agentpool_server.protocols.openai.responses.stored import Item, ResponseState, items_of, message_item, output_text

_ITEM: TypeAdapter[InputItem] = TypeAdapter(InputItem)
_OWN_TEXT = re.compile(r"msg_([0-9a-f]{32})_(question|notice)")
# Reasoning, an approval request, and a later piece of a message whose first piece stands for all of it.
_PASSED_OVER = re.compile(r"(rs|msg)_[0-9a-f]{32}_\d+|int_[0-9a-f]{32}")


async def resolved(service: PoolService, caller: Caller, items: Sequence[InputItem]) -> list[InputItem]:
    """The items, with each reference replaced by what it names. Raises `NotFound` for one that is unknown."""
    if not (ids := [item.id.removeprefix("fc_") for item in items if isinstance(item, ItemReference)]):
        return list(items)
    outputs = await service.runs.outputs(caller, ids)
    whole: list[InputItem] = []
    for _, turn in groupby(items, lambda item: isinstance(item, InputMessage) and item.role == "user"):
        start = len(whole)
        unknown: list[str] = []
        for item in turn:
            if not isinstance(item, ItemReference):
                whole.append(item)
            elif found := _stored(item.id, outputs) or await _own_text(service, caller, item.id):
                whole.append(_ITEM.validate_python(found))
            elif not _PASSED_OVER.fullmatch(item.id):
                unknown.append(item.id)
        # A stream also had the messages that a retry made void. They are not stored, and the rest of their turn is.
        if unknown and len(whole) == start:
            raise NotFound(f"There is no item {unknown[0]!r}. Its session may have been deleted. Send the item itself.")
    return whole


def _stored(item_id: str, outputs: Mapping[str, RunOutput]) -> Item | None:
    if output := outputs.get(item_id.removeprefix("fc_")):
        return next((item for _, item in items_of(output.messages, output.client_calls) if item["id"] == item_id), None)
    return None


async def _own_text(service: PoolService, caller: Caller, item_id: str) -> Item | None:
    if not (named := _OWN_TEXT.fullmatch(item_id)):
        return None
    view = await ResponseState.find(service, caller, f"resp_{named[1]}")
    text = question(view.asked) if named[2] == "question" and view.asked else view.stretch.notice
    return message_item(item_id, [output_text(text)])
