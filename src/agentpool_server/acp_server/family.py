"""A session with its members and subagents. An editor that can show those as sessions gets them that way."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from acp import schema

from agentpool import events
from agentpool.errors import Failure
from agentpool_server.acp_server.converter import AcpConverter
from agentpool_server.acp_server.editor import Update
from agentpool_server.jsonrpc import INTERNAL_ERROR

Addressed = tuple[str, Iterable[Update]]
"""Updates, with the name of the session that they are for."""


class AcpSessionTree:
    def __init__(self, root: AcpConverter, *, subagents: bool) -> None:
        self.root = root
        self._subagents = subagents
        self._children: dict[str, AcpConverter] = {}
        self._parents: dict[str, AcpConverter] = {}

    def converter_for(self, session_id: str) -> AcpConverter:
        return self._children.get(session_id, self.root)

    def convert(self, event: events.Event) -> Iterator[Addressed]:
        about = event.interrupt.asking_session_id if isinstance(event, events.InterruptClosed) else event.session_id
        converter = self.converter_for(about)
        match event:
            case events.SpawnSessionStart() if self._subagents:
                yield from self._begin(converter, event)
            case events.SpawnSessionEnd() if event.child_session_id in self._children:
                if event.status == "waiting":
                    yield converter.name, [_update(event.child_session_id, {"state": "requires_action"})]
                else:
                    yield from self._end(event.child_session_id, event.status, event.error)
            case _:
                if isinstance(event, events.Ending):
                    for child_id in reversed(list(self._children)):
                        yield from self._end(child_id, "cancelled", None)
                yield converter.name, converter.convert(event)

    def _begin(self, parent: AcpConverter, event: events.SpawnSessionStart) -> Iterator[Addressed]:
        child_id = event.child_session_id
        self._children.setdefault(child_id, AcpConverter(child_id, parent.folder))
        self._parents[child_id] = parent
        yield parent.name, [_update(child_id, {"state": "running"}, title=event.node)]
        yield parent.name, parent.embed(event.call_id, schema.ToolCallContentSession(session_id=child_id))

    def _end(self, child_id: str, status: events.Progress, error: Failure | None) -> Iterator[Addressed]:
        reason = {"completed": "end_turn", "failed": "error"}.get(status, "cancelled")
        state: dict[str, Any] = {"state": "idle", "stopReason": reason}
        if error and status == "failed":
            state["error"] = {"code": INTERNAL_ERROR, "message": error.message}
        yield child_id, self._children.pop(child_id).close_calls()
        yield self._parents.pop(child_id).name, [_update(child_id, state)]


def _update(child_id: str, state: dict[str, Any], title: str | None = None) -> Update:
    return schema.SessionUpdateSubagentUpdate.model_validate({"sessionId": child_id, "state": state, "title": title})
