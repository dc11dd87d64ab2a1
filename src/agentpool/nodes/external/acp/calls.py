"""The agent's tool calls. It tells of each in pieces, and a transcript holds it once, with one result."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from acp import schema

from agentpool.ids import new_id
from agentpool.messages import FileChange, Outcome, ToolCall, ToolKind, ToolResult, as_json, well_formed
from agentpool.nodes.external.acp.content import text_of
from agentpool.nodes.external.acp.terminals import AcpTerminal
from agentpool.nodes.external.calls import NOT_IN_A_NAME, edit_call, record_call
from agentpool.nodes.turn import Turn

Report = schema.ToolCallStart | schema.ToolCallUpdate

_KINDS: dict[str | None, ToolKind] = {
    "read": "read",
    "edit": "edit",
    "delete": "edit",
    "move": "edit",
    "search": "search",
    "execute": "execute",
    "fetch": "fetch",
}


@dataclass(slots=True)
class AcpRemoteCall:
    cwd: Path
    state: schema.ToolCallUpdate
    """All that the agent has said of it so far."""
    id: str = field(default_factory=lambda: new_id("call"))
    name: str | None = None
    recorded: ToolCall | None = None
    finished: bool = False
    changes: tuple[FileChange, ...] = ()

    def update(self, report: Report) -> None:
        fields = (name for name in schema.ToolCallUpdate.model_fields if getattr(report, name) not in (None, {}, []))
        self.state = self.state.model_copy(update={name: getattr(report, name) for name in fields})
        self.name = self.name or _name_of(self.state)  # a title changes as the call goes on
        diffs = [item for item in report.content or () if isinstance(item, schema.FileEditToolCallContent)]
        self.changes = tuple(map(self._change_of, diffs)) or self.changes

    @property
    def call(self) -> ToolCall:
        state = self.state
        given = as_json(state.raw_input)
        described = {"title": as_json(state.title)} if given is None and state.title else {}
        arguments = cast(dict[str, Any], given) if isinstance(given, dict) else {"input": given} if given else described
        paths = [self._path(place.path) for place in state.locations or ()] + [change.path for change in self.changes]
        kind = _KINDS.get(state.kind, "other")
        return ToolCall(self.id, self.name or "tool", arguments, kind=kind, paths=tuple(dict.fromkeys(paths)))

    def record(self, turn: Turn) -> None:
        """Put the call into the transcript, or bring it up to date there."""
        call = self.call
        if self.recorded is None:
            record_call(turn.transcript, call)
        elif self.recorded.arguments != call.arguments:
            edit_call(turn.transcript, call.id, call.arguments)
        self.recorded = call

    def finish(self, turn: Turn, terminals: Mapping[str, AcpTerminal]) -> None:
        """With the result that the agent has reported."""
        texts: list[str] = []
        exit_code = None
        for item in self.state.content or ():
            if isinstance(item, schema.ContentToolCallContent):
                texts.append(text_of(item.content))
            elif isinstance(item, schema.TerminalToolCallContent) and (terminal := terminals.get(item.terminal_id)):
                texts.append(terminal.output)
                exit_code = terminal.exit_code
        content = "\n".join(texts) or as_json(self.state.raw_output) or ""
        self.close(turn, content, "success" if self.state.status == "completed" else "failed", exit_code)

    def close(self, turn: Turn, content: Any, outcome: Outcome, exit_code: int | None = None) -> None:
        if self.finished:
            return
        self.finished = True
        self.record(turn)
        content = turn.run.host.redact(content) if isinstance(content, str) else content
        changes = self.changes if outcome == "success" else ()
        turn.transcript.finish_message()
        turn.transcript.add_result(ToolResult(self.id, self.call.name, content, outcome, (), changes, exit_code))

    def _change_of(self, diff: schema.FileEditToolCallContent) -> FileChange:
        return FileChange(
            self._path(diff.path), diff.old_text and well_formed(diff.old_text), well_formed(diff.new_text)
        )

    def _path(self, name: str) -> str:
        return well_formed(os.path.normpath(self.cwd / name))


def _name_of(state: schema.ToolCallUpdate) -> str:
    """Leave for the whole session is given by this name."""
    name = state.name or state.title or ""
    if not state.name and NOT_IN_A_NAME.search(name) and state.kind in _KINDS:
        return state.kind or name
    return NOT_IN_A_NAME.sub("_", name).strip("_")[:64] or state.kind or "tool"
