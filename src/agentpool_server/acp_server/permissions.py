"""An approval, as a question to the editor's user."""

from __future__ import annotations

import logging

from acp import RequestError, schema
from pydantic import ValidationError

from agentpool.interrupts import Answer
from agentpool_server.acp_server.editor import Editor

logger = logging.getLogger(__name__)

_OPTIONS = [
    schema.PermissionOption(option_id="allow_once", kind="allow_once", name="Allow"),
    schema.PermissionOption(option_id="allow_always", kind="allow_always", name="Allow for this session"),
    schema.PermissionOption(option_id="reject_once", kind="reject_once", name="Reject"),
]
_ANSWERS = {
    "allow_once": Answer(approved=True),
    "allow_always": Answer(approved=True, for_session=True),
    "reject_once": Answer(approved=False),
}
_UNUSABLE = Answer(approved=False, note="The editor gave no usable answer.")


async def ask_permission(editor: Editor, call: schema.ToolCallUpdate) -> Answer | None:
    """The user's answer, or None if they stopped the turn instead. Raises `ConnectionError` if the editor has left."""
    try:
        chosen = await editor.request_permission(call, _OPTIONS)
    except (RequestError, ValidationError) as error:
        logger.warning("The editor could not ask about %s: %s", call.title, error)
        return _UNUSABLE
    return None if chosen is None else _ANSWERS.get(chosen, _UNUSABLE)
