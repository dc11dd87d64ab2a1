"""The agent's tool calls. It tells of each in pieces, and a transcript holds it once, with one result.

Between a turn's input and ACP's content blocks.

Commands that the agent has us run, with the limits of the built-in shell.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote

from acp import schema

from agentpool.adapters.turns import NOT_IN_A_NAME, UnseenMessages, edit_call, record_call
from agentpool.agents.builtins.shell import carry_out, ending_of
from agentpool.environment.execution import CommandOutput, CommandResult, ShellCommand
from agentpool.errors import AgentPoolError, RunError
from agentpool.ids import new_id
from agentpool.manifest.tools import ShellConfig
from agentpool.messages import File, FileChange, Outcome, ToolCall, ToolKind, ToolResult, as_json, well_formed
from agentpool.nodes.node import Turn

Block = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)


def prompt_of(
    turn: Turn, missed: UnseenMessages, capabilities: schema.AgentCapabilities, notice: str | None
) -> list[Block]:
    """Raises `RunError` if the input holds a file that the agent cannot take."""
    takes = capabilities.prompt_capabilities or schema.PromptCapabilities()
    texts = (notice, turn.options.instructions, missed.text, turn.options.context, turn.input.text)
    blocks: list[Block] = [schema.TextContentBlock(text=text) for text in texts if text]
    blocks += filter(None, (_block_of(file, takes) for file in missed.files))  # an old file must not block a session
    for file in turn.input.files:
        if (block := _block_of(file, takes)) is None:
            raise RunError(f"{turn.node.name} does not take files of the type {file.media_type}.", "invalid_input")
        blocks.append(block)
    return blocks


def text_of(block: Block) -> str:
    match block:
        case schema.TextContentBlock():
            return well_formed(block.text)
        case schema.ResourceContentBlock():
            return well_formed(f"[{block.name}]({block.uri})")
        case schema.EmbeddedResourceContentBlock(resource=resource):
            return well_formed(resource.text if isinstance(resource, schema.TextResourceContents) else resource.uri)
        case _:
            return well_formed(f"[a file of the type {block.mime_type}]")


def _block_of(file: File, takes: schema.PromptCapabilities) -> Block | None:
    name, media_type = file.name or "file", file.media_type
    if file.data is None:
        return schema.ResourceContentBlock(name=name, uri=file.url or "", mime_type=media_type)
    data, uri = base64.b64encode(file.data).decode(), f"attachment:{quote(name)}"
    if media_type.startswith("image/"):
        return schema.ImageContentBlock(data=data, mime_type=media_type) if takes.image else None
    if media_type.startswith("audio/"):
        return schema.AudioContentBlock(data=data, mime_type=media_type) if takes.audio else None
    resource = schema.BlobResourceContents(blob=data, mime_type=media_type, uri=uri)
    with contextlib.suppress(UnicodeDecodeError):
        if media_type != "application/pdf":
            resource = schema.TextResourceContents(text=file.data.decode(), mime_type=media_type, uri=uri)
    if takes.embedded_context:
        return schema.EmbeddedResourceContentBlock(resource=resource)
    if isinstance(resource, schema.TextResourceContents):
        return schema.TextContentBlock(text=f"{name}:\n{resource.text}")
    return None


def line_of(request: schema.CreateTerminalRequest) -> str:
    """A command without arguments is a line for the shell, as agents mean it."""
    return well_formed(shlex.join([request.command, *request.args]) if request.args else request.command)


class AcpTerminal:
    def __init__(self, turn: Turn, call_id: str, request: schema.CreateTerminalRequest, cwd: Path) -> None:
        limits = ShellConfig()
        exports = "".join(f"export {shlex.quote(f'{v.name}={v.value}')}; " for v in request.env or ())
        self._command = ShellCommand(
            line=well_formed(exports) + line_of(request),
            cwd=cwd,
            timeout=limits.timeout,
            max_output=min(request.output_byte_limit or limits.max_output, limits.max_output),
            session_id=turn.session_id,
            call_id=call_id,
        )
        self._redact = turn.run.host.redact
        self._so_far = CommandOutput(self._command.max_output)
        self._result: CommandResult | None = None
        self.task = asyncio.create_task(self._run(turn))

    @property
    def exit_code(self) -> int | None:
        return self._result and self._result.exit_code

    @property
    def output(self) -> str:
        if self._result is None:
            return self._redact(str(self._so_far))
        ending = f"\n{ending_of(self._command, self._result)}" if self._result.timed_out else ""
        return self._redact(self._result.output) + ending

    def snapshot(self) -> schema.TerminalOutputResponse:
        truncated = self._result.truncated if self._result else self._so_far.omitted > 0
        status = schema.TerminalExitStatus(exit_code=self.exit_code, signal=self._signal) if self.task.done() else None
        return schema.TerminalOutputResponse(output=self.output, truncated=truncated, exit_status=status)

    async def wait(self) -> schema.WaitForTerminalExitResponse:
        await asyncio.wait([self.task])
        return schema.WaitForTerminalExitResponse(exit_code=self.exit_code, signal=self._signal)

    async def kill(self) -> None:
        if not self.task.cancelling():  # a second cancellation would interrupt its cleaning up
            self.task.cancel()
        await asyncio.wait([self.task])

    @property
    def _signal(self) -> str | None:
        return "SIGKILL" if self.exit_code is None else None

    async def _run(self, turn: Turn) -> None:
        try:
            self._result = await carry_out(turn, self._command, {}, self._so_far)
        except AgentPoolError as error:
            self._result = CommandResult(str(error), 126)  # a shell's status for what it cannot run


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
