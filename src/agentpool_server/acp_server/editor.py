"""The other side of a connection: what it offers, what can be said to it, and what can be asked of it."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeVar

from acp import RequestError, schema
from acp.connection import Connection
from pydantic import BaseModel, ValidationError

from agentpool_server.jsonrpc import INTERNAL_ERROR

Response = TypeVar("Response", bound=BaseModel)

Update = (
    schema.UserMessageChunk
    | schema.AgentMessageChunk
    | schema.AgentThoughtChunk
    | schema.ToolCallStart
    | schema.ToolCallProgress
    | schema.AgentPlanUpdate
    | schema.AvailableCommandsUpdate
    | schema.CurrentModeUpdate
    | schema.ConfigOptionUpdate
    | schema.SessionInfoUpdate
    | schema.UsageUpdate
    | schema.SessionUpdateSubagentUpdate
    | dict[str, Any]  # as on the wire
)


class EditorConnection:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.offers = schema.ClientCapabilities()

    async def show(self, session_name: str, updates: Iterable[Update]) -> None:
        for update in updates:
            params = {"sessionId": session_name, "update": update if isinstance(update, dict) else _on_the_wire(update)}
            with suppress(ConnectionError):  # it has left, and the session is about to be closed
                await self.connection.send_notification("session/update", params)

    async def ask(self, method: str, request: BaseModel, response: type[Response]) -> Response:
        """Cancelling this withdraws the request.

        Raises:
            ConnectionError: The editor has left.
            RequestError: It answered with an error, or with nonsense.
        """
        answer = await self.connection.send_request(method, _on_the_wire(request))
        try:
            return response.model_validate(answer or {})
        except ValidationError:
            raise RequestError(INTERNAL_ERROR, f"The answer to {method} makes no sense") from None


def _on_the_wire(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True, exclude_unset=True)
