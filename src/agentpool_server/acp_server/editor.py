"""What can be said to an editor, and asked of it, about one session."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from acp import schema
from acp.connection import Connection
from pydantic import BaseModel

Update = (
    schema.UserMessageChunk
    | schema.AgentMessageChunk
    | schema.AgentThoughtChunk
    | schema.ToolCallStart
    | schema.ToolCallProgress
    | schema.AgentPlanUpdate
)


@dataclass(frozen=True, slots=True)
class Editor:
    connection: Connection
    session_name: str
    """The id or alias by which the editor knows the session."""

    async def show(self, updates: Iterable[Update]) -> None:
        for update in updates:
            params = {"sessionId": self.session_name, "update": _on_the_wire(update)}
            with suppress(ConnectionError):  # it has left, and the session is about to be closed
                await self.connection.send_notification("session/update", params)

    async def request_permission(
        self, call: schema.ToolCallUpdate, options: list[schema.PermissionOption]
    ) -> str | None:
        """The id of the chosen option, or None if the user stopped the turn. Cancelling this withdraws the request.

        Raises:
            ConnectionError: The editor has left.
            RequestError, ValidationError: It answered with an error, or with nonsense.
        """
        request = schema.RequestPermissionRequest(session_id=self.session_name, tool_call=call, options=options)
        response = await self.connection.send_request("session/request_permission", _on_the_wire(request))
        outcome = schema.RequestPermissionResponse.model_validate(response).outcome
        return outcome.option_id if isinstance(outcome, schema.AllowedOutcome) else None


def _on_the_wire(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True, exclude_unset=True)
