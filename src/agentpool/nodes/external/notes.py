"""What a node keeps beside a session, from one turn to the next."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from agentpool.nodes.turn import Turn
from agentpool.store.notes import SessionNotes


@dataclass(frozen=True, slots=True)
class NodeNote:
    """It holds no turn, so it may outlast one."""

    notes: SessionNotes
    session_id: str
    kind: str
    node: str

    @classmethod
    def of(cls, turn: Turn, kind: str) -> Self:
        return cls(SessionNotes(turn.run.host.storage), turn.session_id, kind, turn.node.name)

    async def read(self) -> dict[str, Any]:
        """Empty if there is none."""
        found = await self.notes.find(None, self.kind, key=self.node, session_id=self.session_id)
        return found[0].value if found else {}

    async def write(self, value: dict[str, Any] | None) -> None:
        await self.notes.put(self.session_id, self.kind, self.node, value)

    async def change(self, change: Callable[[dict[str, Any] | None], dict[str, Any] | None]) -> None:
        """In one transaction."""
        await self.notes.update(self.session_id, self.kind, self.node, change)
