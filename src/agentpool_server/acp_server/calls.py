"""A tool call as an editor shows it: its title, kind and locations, and what came of it."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from acp import schema

from agentpool.events import ToolCallStarted
from agentpool.interrupts import Interrupt
from agentpool.messages import FileChange, ToolKind, ToolResult, as_text
from agentpool_server.acp_server.content import block_of, fenced

Embedded = schema.TerminalToolCallContent | schema.ToolCallContentSession
Content = schema.ContentToolCallContent | schema.FileEditToolCallContent | Embedded

_KINDS: dict[ToolKind, Literal["read", "edit", "search", "execute", "fetch", "think"]] = {
    "read": "read",
    "edit": "edit",
    "search": "search",
    "execute": "execute",
    "fetch": "fetch",
    "plan": "think",
    "delegate": "think",
}
_SUBJECTS: dict[ToolKind, str] = {"execute": "command", "search": "pattern", "fetch": "url", "question": "question"}
"""The argument that says most about a call of each kind."""


@dataclass(frozen=True, slots=True)
class AcpToolCall:
    id: str
    title: str
    kind: ToolKind = "other"
    arguments: dict[str, Any] | None = None
    paths: tuple[str, ...] = ()
    embedded: list[Embedded] = field(default_factory=list[Embedded])

    @classmethod
    def of(cls, event: ToolCallStarted, folder: Path, member: str | None) -> Self:
        title = _title(event, folder)
        return cls(event.call_id, f"{member}: {title}" if member else title, event.kind, event.arguments, event.paths)

    def start(self) -> schema.ToolCallStart:
        return schema.ToolCallStart(status="in_progress", raw_input=self.arguments, **self._heading())

    def proposal(self, interrupt: Interrupt) -> schema.ToolCallUpdate:
        """The whole call again, since some editors show a permission request apart from the conversation."""
        content = diffs_of(interrupt.preview) or None
        return schema.ToolCallUpdate(
            status="pending", raw_input=interrupt.arguments, content=content, **self._heading()
        )

    def finish(self, result: ToolResult) -> schema.ToolCallProgress:
        succeeded, text = result.outcome == "success", as_text(result.content)
        content = [*self.embedded, *diffs_of(result.changes)]
        if not content or (not succeeded and result.exit_code is None):  # else the terminal or the diff says it all
            content.append(text_content(text if self.kind == "delegate" else fenced(text)))
        content += (schema.ContentToolCallContent(content=block_of(file)) for file in result.files)
        status = "completed" if succeeded else "failed"
        return schema.ToolCallProgress(tool_call_id=self.id, status=status, content=content, raw_output=result.content)

    def _heading(self) -> dict[str, Any]:
        locations = [schema.ToolCallLocation(path=path) for path in self.paths] or None
        kind = _KINDS.get(self.kind, "other")
        return {"tool_call_id": self.id, "title": self.title, "kind": kind, "locations": locations}


def diffs_of(changes: Iterable[FileChange]) -> list[Content]:
    return [schema.FileEditToolCallContent(path=c.path, old_text=c.old, new_text=c.new) for c in changes]


def text_content(text: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(content=schema.TextContentBlock(text=text))


def _title(call: ToolCallStarted, folder: Path) -> str:
    subject = call.arguments.get(_SUBJECTS[call.kind]) if call.kind in _SUBJECTS else None
    if not isinstance(subject, str):
        paths = map(Path, call.paths)
        subject = ", ".join(str(path.relative_to(folder) if path.is_relative_to(folder) else path) for path in paths)
    if not subject.isprintable():  # nothing may hide from the person who decides
        subject = json.dumps(subject)
    return subject if subject and call.kind in ("execute", "question") else f"{call.name} {subject}".strip()
