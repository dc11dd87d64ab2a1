"""A run while this process works on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai.toolsets import AbstractToolset

from agentpool.bus import RunLog
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import Usage
from agentpool.nodes.host import HostContext
from agentpool.requests import Caller
from agentpool.store import Session
from agentpool.tools.folders import SessionFolder
from agentpool.tools.workspace import ExecutionEnvironment


@dataclass(slots=True, kw_only=True)
class ActiveRun:
    """What all the turns of a run share."""

    host: HostContext
    log: RunLog
    caller: Caller
    session: Session
    state: Any
    journal: dict[str, Any]
    answers: dict[str, Answer]
    on_usage: Callable[[Usage], None]
    toolsets: Sequence[AbstractToolset[Any]] = ()
    """Lent by the caller's connection, such as an editor's MCP servers."""
    workspace: ExecutionEnvironment | None = None
    breakpoints: tuple[str, ...] = ()
    asked: dict[str, Interrupt] = field(default_factory=dict[str, Interrupt])

    async def folder(self) -> SessionFolder:
        return await self.host.folder(self.caller, self.session.cwd)

    def record(self, key: str, value: Any) -> None:
        """Put JSON into the journal, for this stretch of work and in the store."""
        self.journal[key] = self.log.changes.journal[key] = value
