"""An ACP agent's tool calls, and what the agent requests for them: permission, file access and terminals."""

from __future__ import annotations

import asyncio
import io
import itertools
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from acp import RequestError, schema

from agentpool.adapters.turns import INVALID_IN_TOOL_NAME, edits_arguments, record_call, update_arguments
from agentpool.agents.builtins.files import SessionFile, overwrite, preview_write
from agentpool.agents.builtins.shell import describe_exit, execute_command, required_approval
from agentpool.decoding import well_formed
from agentpool.environment.execution import CommandOutput, CommandResult, ShellCommand
from agentpool.environment.folders import SessionFolder
from agentpool.errors import AgentPoolError, Forbidden
from agentpool.ids import new_id
from agentpool.interrupts import Answer
from agentpool.manifest import AcpAgentConfig
from agentpool.manifest.tools import SandboxConfig, ShellConfig
from agentpool.messages import FileChange, Outcome, ToolCall, ToolKind, ToolResult, as_json
from agentpool.nodes.node import Turn
from agentpool.nodes.turn import Suspended
from agentpool.tools.policy import EXTERNAL_RULE, Floor, ToolRule

ContentBlock = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)
_CallUpdate = schema.ToolCallStart | schema.ToolCallUpdate

_SHELLS = ("sh", "bash", "zsh")
_TOOL_KINDS: dict[str | None, ToolKind] = {
    "read": "read",
    "edit": "edit",
    "delete": "edit",
    "move": "edit",
    "search": "search",
    "execute": "execute",
    "fetch": "fetch",
}


class AcpClientServices:
    """Tracks the tool calls of one prompt, and handles the agent's requests.

    A request that needs an approval raises `Suspended`, and is handled again under the same `key` when the run resumes.
    A write or a command that no approved call covers gets a synthetic tool call, which needs an approval of its own.
    """

    def __init__(self, config: AcpAgentConfig, folder: SessionFolder, on_exit: Callable[[TerminalExit], None]) -> None:
        """`on_exit` is called when the command of a synthetic call ends."""
        self.terminals: dict[str, AcpTerminal] = {}
        self._config = config
        self._folder = folder
        self._on_exit = on_exit
        self._calls: dict[str, AcpToolCall] = {}
        """By the agent's id for the call, or for a synthetic call by the request's key."""
        self._permissions: list[AcpToolCall] = []
        """An approved call appears here once for each write or command that it may still request."""

    def update_call(self, turn: Turn, update: _CallUpdate) -> None:
        call = self._merge(update)
        if call.state.status in ("completed", "failed"):
            call.finish_as_reported(turn, self.terminals)
        elif not call.recorded and (call.state.raw_input or call.state.status == "in_progress"):
            call.record(turn)  # no earlier, since agents announce a call while the model is writing its arguments

    def record_calls(self, turn: Turn) -> None:
        """Record the calls that were announced but are not yet in the transcript."""
        for call in self._calls.values():
            if not call.recorded:
                call.record(turn)

    async def permit(self, turn: Turn, key: str, request: schema.RequestPermissionRequest) -> Any:
        if (known := self._calls.get(request.tool_call.tool_call_id)) and known.finished:
            del self._calls[request.tool_call.tool_call_id]  # the agent reuses the id
        call = self._merge(request.tool_call)
        await turn.run.refresh_grants()
        answer = self._ask(turn, key, call)
        options = {option.kind: option.option_id for option in reversed(request.options)}
        if answer.approved:
            # "Once" is preferred even for a whole session. The pool remembers that, and the agent keeps asking.
            # After "always" the agent would stop asking, and so its later calls would skip the rules.
            is_unconditional = (answer.for_session and not self._config.approval) or self._config.auto_approve
            always = options.get("allow_always") if is_unconditional else None
            if chosen := options.get("allow_once", always):
                self._permissions += [call] * max(1, len(call.changes))
            else:
                call.finish(turn, "The call did not run: the agent offered no way to allow it just once.", "rejected")
        else:
            chosen = options.get("reject_once", options.get("reject_always"))
        outcome = schema.AllowedOutcome(option_id=chosen) if chosen else schema.DeniedOutcome()
        return schema.RequestPermissionResponse(outcome=outcome)

    async def read_file(self, turn: Turn, key: str, request: schema.ReadTextFileRequest) -> Any:
        if (text := await (await self._open(turn, request.path)).read()) is None:
            raise RequestError.resource_not_found(request.path)
        first = max(request.line or 1, 1) - 1
        lines = itertools.islice(io.StringIO(text), first, None if request.limit is None else first + request.limit)
        return schema.ReadTextFileResponse(content="".join(lines))

    async def write_file(self, turn: Turn, key: str, request: schema.WriteTextFileRequest) -> Any:
        file = await self._open(turn, request.path)
        change = await preview_write(file, request.content)
        await turn.run.refresh_grants()
        if self._use_permission(lambda call: call.covers_write({change.path, request.path})):
            await overwrite(file, request.content, change.old)
        elif change.old != change.new or key in self._calls:
            arguments = {"filePath": change.path, "content": change.new}
            call = self._approve_synthetic_call(turn, key, "write", "edit", arguments, change)
            await overwrite(file, request.content, call.changes[0].old)
            call.finish(turn, f"Wrote {change.path}.", "success")
        return {}

    async def create_terminal(self, turn: Turn, key: str, request: schema.CreateTerminalRequest) -> Any:
        cwd = await asyncio.to_thread(self._folder.resolve, request.cwd or ".")
        await turn.run.refresh_grants()
        # Variables can change what an approved command does. A local program could set them without asking anyway.
        has_remote_env = request.env and self._config.url
        floor = partial(required_approval, self._config.sandbox)
        permitted = (
            None if has_remote_env or floor({}) else self._use_permission(lambda call: call.covers_command(request))
        )
        arguments: dict[str, Any] = {"command": _command_line(request)}
        arguments |= {"env": {v.name: v.value for v in request.env}} if request.env else {}
        arguments |= {"cwd": str(cwd)} if cwd != self._folder.root else {}
        call = permitted or self._approve_synthetic_call(turn, key, "bash", "execute", arguments, floor=floor)
        terminal_id = new_id("proc")
        terminal = self.terminals[terminal_id] = AcpTerminal(
            turn, call.id, request, self._folder, cwd, self._config.sandbox
        )
        if not permitted:
            terminal.task.add_done_callback(lambda _: self._on_exit(TerminalExit(call, terminal)))
        return schema.CreateTerminalResponse(terminal_id=terminal_id)

    def terminal(self, params: Mapping[str, Any]) -> AcpTerminal:
        """The terminal that a request names."""
        if terminal := self.terminals.get(terminal_id := str(params.get("terminalId"))):
            return terminal
        raise RequestError.resource_not_found(terminal_id)

    def fail_request(self, turn: Turn, key: str, error: AgentPoolError) -> None:
        """Fail the request's synthetic call, if it has one."""
        if call := self._calls.get(key):
            call.finish(turn, str(error), "failed")

    def _merge(self, update: _CallUpdate) -> AcpToolCall:
        if (call := self._calls.get(update.tool_call_id)) is None:
            state = schema.ToolCallUpdate(tool_call_id=update.tool_call_id)
            call = self._calls[update.tool_call_id] = AcpToolCall(self._folder.root, state)
        call.merge(update)
        return call

    async def _open(self, turn: Turn, path: str) -> SessionFile:
        return SessionFile(await asyncio.to_thread(self._folder.resolve, path), turn.run.environment)

    def _use_permission(self, covers: Callable[[AcpToolCall], bool]) -> AcpToolCall | None:
        if call := next(filter(covers, self._permissions), None):
            self._permissions.remove(call)
        return call

    def _approve_synthetic_call(
        self,
        turn: Turn,
        key: str,
        name: str,
        kind: schema.ToolKind,
        arguments: dict[str, Any],
        *changes: FileChange,
        floor: Floor | None = None,
    ) -> AcpToolCall:
        """Raises `Suspended` until the approval is answered, and `Forbidden` if it is rejected."""
        state = schema.ToolCallUpdate(tool_call_id=key, kind=kind, raw_input=arguments)
        call = self._calls.setdefault(key, AcpToolCall(self._folder.root, state, name=name, changes=changes))
        if not (answer := self._ask(turn, key, call, floor)).approved:
            raise Forbidden(answer.refusal)
        return call

    def _ask(self, turn: Turn, key: str, call: AcpToolCall, floor: Floor | None = None) -> Answer:
        """Ask the tool policy, or the user, about a call. Records a rejection. Raises `Suspended` until answered."""
        call.record(turn)
        tool_call = call.to_tool_call()
        title = " ".join((call.state.title or "").split())
        label = f"{tool_call.name} ({title[:200]})" if title not in ("", tool_call.name) else tool_call.name
        message = turn.run.host.redact(f"{turn.node.name} wants to run {label}.")
        rule = ToolRule.configured(self._config.approval, asks=not self._config.auto_approve)
        rule = replace(rule, permission_level=EXTERNAL_RULE.permission_level, floor=floor)
        if (answer := turn.ask(key, message, kind="approval", call=tool_call, preview=call.changes, rule=rule)) is None:
            raise Suspended
        if edits_arguments(answer, tool_call):
            answer = Answer(approved=False, note="An ACP agent cannot be given edited arguments.")
        if not answer.approved:
            call.finish(turn, answer.refusal, "rejected")
        return answer


@dataclass(slots=True)
class AcpToolCall:
    """A tool call that the agent reports in several updates. The transcript gets it once, with one result."""

    cwd: Path
    state: schema.ToolCallUpdate
    """All updates so far, merged."""
    id: str = field(default_factory=lambda: new_id("call"))
    name: str | None = None
    recorded: ToolCall | None = None
    finished: bool = False
    changes: tuple[FileChange, ...] = ()

    def merge(self, update: _CallUpdate) -> None:
        fields = (name for name in schema.ToolCallUpdate.model_fields if getattr(update, name) not in (None, {}, []))
        self.state = self.state.model_copy(update={name: getattr(update, name) for name in fields})
        self.name = self.name or _tool_name(self.state)  # the first one stays, since titles change as a call runs
        diffs = [item for item in update.content or () if isinstance(item, schema.FileEditToolCallContent)]
        self.changes = tuple(FileChange(self._absolute(d.path), d.old_text, d.new_text) for d in diffs) or self.changes

    def to_tool_call(self) -> ToolCall:
        state = self.state
        raw = as_json(state.raw_input)
        fallback = {"title": as_json(state.title)} if raw is None and state.title else {}
        arguments = cast(dict[str, Any], raw) if isinstance(raw, dict) else {"input": raw} if raw else fallback
        paths = [self._absolute(place.path) for place in state.locations or ()] + [c.path for c in self.changes]
        kind = _TOOL_KINDS.get(state.kind, "other")
        return ToolCall(self.id, self.name or "tool", arguments, kind=kind, paths=tuple(dict.fromkeys(paths)))

    def covers_write(self, paths: set[str]) -> bool:
        """Whether approving this call showed an edit of the file that has these spellings."""
        call = self.to_tool_call()
        return call.kind == "edit" and not paths.isdisjoint(call.paths)

    def covers_command(self, request: schema.CreateTerminalRequest) -> bool:
        """Whether approving this call showed exactly this command."""
        spellings = {_command_line(request)}
        match request.args:
            case ["-c" | "-lc", line] if Path(request.command).name in _SHELLS:
                spellings.add(line)
            case _:
                pass
        return self.state.kind == "execute" and self._shown_command() in spellings

    def record(self, turn: Turn) -> None:
        """Add the call to the transcript, or update its arguments there."""
        call = self.to_tool_call()
        if self.recorded is None:
            record_call(turn.transcript, call)
        elif self.recorded.arguments != call.arguments:
            update_arguments(turn.transcript, call.id, call.arguments)
        self.recorded = call

    def finish_as_reported(self, turn: Turn, terminals: Mapping[str, AcpTerminal]) -> None:
        texts: list[str] = []
        exit_code = None
        for item in self.state.content or ():
            if isinstance(item, schema.ContentToolCallContent):
                texts.append(block_text(item.content))
            elif isinstance(item, schema.TerminalToolCallContent) and (terminal := terminals.get(item.terminal_id)):
                texts.append(terminal.output)
                exit_code = terminal.exit_code
        content = "\n".join(texts) or as_json(self.state.raw_output) or ""
        self.finish(turn, content, "success" if self.state.status == "completed" else "failed", exit_code)

    def finish(self, turn: Turn, content: Any, outcome: Outcome, exit_code: int | None = None) -> None:
        """Record the call's result, unless it has one."""
        if self.finished:
            return
        self.finished = True
        self.record(turn)
        content = turn.run.host.redact(content) if isinstance(content, str) else content
        changes = self.changes if outcome == "success" else ()
        turn.transcript.finish_message()
        turn.transcript.add_result(ToolResult(self.id, self.name or "tool", content, outcome, (), changes, exit_code))

    def _shown_command(self) -> str:
        arguments = self.to_tool_call().arguments
        command, args = arguments.get("command", arguments.get("cmd")), arguments.get("args")
        if isinstance(command, list):
            return shlex.join(map(str, cast(list[Any], command)))
        if isinstance(command, str) and args and isinstance(args, list):
            return shlex.join([command, *map(str, cast(list[Any], args))])
        return command if isinstance(command, str) else (self.state.title or "").strip("`")

    def _absolute(self, path: str) -> str:
        return well_formed(os.path.normpath(self.cwd / path))


class AcpTerminal:
    """A command that runs for the agent, under the built-in shell tool's default limits."""

    def __init__(
        self,
        turn: Turn,
        call_id: str,
        request: schema.CreateTerminalRequest,
        folder: SessionFolder,
        cwd: Path,
        sandbox: SandboxConfig,
    ) -> None:
        limits = ShellConfig(sandbox=sandbox)
        exports = "".join(f"export {shlex.quote(f'{v.name}={v.value}')}; " for v in request.env or ())
        self._command = ShellCommand(
            line=exports + _command_line(request),
            cwd=cwd,
            timeout=limits.timeout,
            max_output=min(request.output_byte_limit or limits.max_output, limits.max_output),
            session_id=turn.session_id,
            call_id=call_id,
        )
        self._redact = turn.run.host.redact
        self._partial_output = CommandOutput(self._command.max_output)
        self._result: CommandResult | None = None
        self.task = asyncio.create_task(self._run(turn, limits, folder))

    @property
    def exit_code(self) -> int | None:
        return self._result and self._result.exit_code

    @property
    def output(self) -> str:
        if self._result is None:
            return self._redact(str(self._partial_output))
        was_killed = self._result.timed_out or self._result.passed_limit
        notice = f"\n{describe_exit(self._command, self._result)}" if was_killed else ""
        return self._redact(self._result.output) + notice

    def snapshot(self) -> schema.TerminalOutputResponse:
        truncated = self._result.truncated if self._result else self._partial_output.omitted > 0
        status = schema.TerminalExitStatus(exit_code=self.exit_code, signal=self._signal) if self.task.done() else None
        return schema.TerminalOutputResponse(output=self.output, truncated=truncated, exit_status=status)

    async def wait(self) -> schema.WaitForTerminalExitResponse:
        await asyncio.wait([self.task])
        return schema.WaitForTerminalExitResponse(exit_code=self.exit_code, signal=self._signal)

    async def kill(self) -> None:
        if not self.task.cancelling():  # a second cancellation would interrupt the clean-up
            self.task.cancel()
        await asyncio.wait([self.task])

    @property
    def _signal(self) -> str | None:
        return "SIGKILL" if self.exit_code is None else None

    async def _run(self, turn: Turn, config: ShellConfig, folder: SessionFolder) -> None:
        try:
            self._result = await execute_command(turn, self._command, config, folder, self._partial_output)
        except AgentPoolError as error:
            self._result = CommandResult(str(error), 126)  # a shell's status for a command that it cannot run


@dataclass(frozen=True, slots=True)
class TerminalExit:
    """The command of a synthetic call has ended. The agent does not know the call, so it will report no result."""

    call: AcpToolCall
    terminal: AcpTerminal

    def record(self, turn: Turn) -> None:
        exit_code = self.terminal.exit_code
        self.call.finish(turn, self.terminal.output, "success" if exit_code == 0 else "failed", exit_code)


def block_text(block: ContentBlock) -> str:
    match block:
        case schema.TextContentBlock():
            return block.text
        case schema.ResourceContentBlock():
            return f"[{block.name}]({block.uri})"
        case schema.EmbeddedResourceContentBlock(resource=resource):
            return resource.text if isinstance(resource, schema.TextResourceContents) else resource.uri
        case _:
            return f"[a file of the type {block.mime_type}]"


def _command_line(request: schema.CreateTerminalRequest) -> str:
    """A command without arguments is a whole shell line, which is how agents use it."""
    return shlex.join([request.command, *request.args]) if request.args else request.command


def _tool_name(state: schema.ToolCallUpdate) -> str:
    """The name that "allow for this session" is stored under. If the title is a sentence, the kind is used."""
    name = state.name or state.title or ""
    if not state.name and INVALID_IN_TOOL_NAME.search(name) and state.kind in _TOOL_KINDS:
        return state.kind or name
    return INVALID_IN_TOOL_NAME.sub("_", name).strip("_")[:64] or state.kind or "tool"
