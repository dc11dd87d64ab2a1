"""What the agent asks of us in a turn: permission, files and commands.

A request that needs an approval raises `Suspended`, and is served again, under the same key, once the run goes on.
"""

from __future__ import annotations

import asyncio
import io
import itertools
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

from acp import RequestError, schema

from agentpool.adapters.acp.settings import AcpLaunchSettings
from agentpool.adapters.acp.tool_calls import AcpRemoteCall, AcpTerminal, Report, line_of
from agentpool.agents.builtins.files import SessionFile, overwrite, work_out_write
from agentpool.environment.folders import SessionFolder
from agentpool.errors import AgentPoolError, Forbidden
from agentpool.ids import new_id
from agentpool.interrupts import Answer
from agentpool.messages import FileChange, well_formed
from agentpool.nodes.node import Suspended, Turn

NOT_EDITABLE = "An ACP agent cannot be given edited arguments."

_SHELLS = ("sh", "bash", "zsh")


class AcpClientServices:
    def __init__(
        self, setup: AcpLaunchSettings, folder: SessionFolder, on_exit: Callable[[AcpRemoteCall, AcpTerminal], None]
    ) -> None:
        """`on_exit` is told when a command ends that has a call of our own making."""
        self.calls: dict[str, AcpRemoteCall] = {}
        self.terminals: dict[str, AcpTerminal] = {}
        self._setup = setup
        self._folder = folder
        self._on_exit = on_exit
        self._permitted: list[AcpRemoteCall] = []
        """Calls that were allowed, and have yet to make the write or run the command that they stand for."""

    def note(self, report: Report) -> AcpRemoteCall:
        if (call := self.calls.get(report.tool_call_id)) is None:
            state = schema.ToolCallUpdate(tool_call_id=report.tool_call_id)
            call = self.calls[report.tool_call_id] = AcpRemoteCall(self._folder.root, state)
        call.update(report)
        return call

    async def permit(self, turn: Turn, key: str, request: schema.RequestPermissionRequest) -> Any:
        if (known := self.calls.get(request.tool_call.tool_call_id)) and known.finished:
            del self.calls[request.tool_call.tool_call_id]  # it uses the id again
        call = self.note(request.tool_call)
        answer = self._ask(turn, key, call)
        offered = {option.kind: option.option_id for option in reversed(request.options)}
        if answer.approved:
            # Leave for a whole session is kept on our side, so that the agent goes on asking.
            lasting = offered.get("allow_always") if answer.for_session or self._setup.config.auto_approve else None
            if chosen := offered.get("allow_once", lasting):
                self._permitted += [call] * max(1, len(call.changes))
            else:
                call.close(turn, "The call did not run: the agent offered no way to allow it just once.", "rejected")
        else:
            chosen = offered.get("reject_once", offered.get("reject_always"))
        outcome = schema.AllowedOutcome(option_id=chosen) if chosen else schema.DeniedOutcome()
        return schema.RequestPermissionResponse(outcome=outcome)

    async def read(self, turn: Turn, key: str, request: schema.ReadTextFileRequest) -> Any:
        if (text := await (await self._open(turn, request.path)).read()) is None:
            raise RequestError.resource_not_found(request.path)
        first = max(request.line or 1, 1) - 1
        lines = itertools.islice(io.StringIO(text), first, None if request.limit is None else first + request.limit)
        return schema.ReadTextFileResponse(content="".join(lines))

    async def write(self, turn: Turn, key: str, request: schema.WriteTextFileRequest) -> Any:
        document = await self._open(turn, request.path)
        change = await work_out_write(document, request.content)
        names = {change.path, request.path}
        if self._use_permission(lambda call: call.call.kind == "edit" and not names.isdisjoint(call.call.paths)):
            await overwrite(document, request.content, change.old)
        elif change.old != change.new or key in self.calls:
            call = self._own_call(key, "write", "edit", {"filePath": change.path, "content": change.new}, change)
            self._require(turn, key, call)
            await overwrite(document, request.content, call.changes[0].old)
            call.close(turn, f"Wrote {change.path}.", "success")
        return {}

    async def run(self, turn: Turn, key: str, request: schema.CreateTerminalRequest) -> Any:
        cwd = await asyncio.to_thread(self._folder.resolve, request.cwd or ".")
        # Variables can change what a command does. A program on this machine could do that by itself.
        plain = not (request.env and self._setup.config.url)
        call = self._use_permission(lambda call: plain and _names_command(call, request))
        if is_own := call is None:
            arguments: dict[str, Any] = {"command": line_of(request)}
            arguments |= {"env": {v.name: v.value for v in request.env}} if request.env else {}
            arguments |= {"cwd": str(cwd)} if cwd != self._folder.root else {}
            self._require(turn, key, call := self._own_call(key, "bash", "execute", arguments))
        assert call is not None
        terminal_id = new_id("proc")
        terminal = self.terminals[terminal_id] = AcpTerminal(turn, call.id, request, cwd)
        if is_own:
            terminal.task.add_done_callback(lambda _: self._on_exit(call, terminal))
        return schema.CreateTerminalResponse(terminal_id=terminal_id)

    def fail(self, turn: Turn, key: str, error: AgentPoolError) -> None:
        """End the call that a request stood for, if it got so far."""
        if call := self.calls.get(key):
            call.close(turn, str(error), "failed")

    async def _open(self, turn: Turn, name: str) -> SessionFile:
        return SessionFile(await asyncio.to_thread(self._folder.resolve, name), turn.run.workspace)

    def _own_call(
        self, key: str, name: str, kind: schema.ToolKind, arguments: dict[str, Any], *changes: FileChange
    ) -> AcpRemoteCall:
        state = schema.ToolCallUpdate(tool_call_id=key, kind=kind, raw_input=arguments)
        return self.calls.setdefault(key, AcpRemoteCall(self._folder.root, state, name=name, changes=changes))

    def _use_permission(self, covers: Callable[[AcpRemoteCall], bool]) -> AcpRemoteCall | None:
        if call := next(filter(covers, self._permitted), None):
            self._permitted.remove(call)
        return call

    def _require(self, turn: Turn, key: str, call: AcpRemoteCall) -> None:
        if not (answer := self._ask(turn, key, call)).approved:
            raise Forbidden(answer.refusal)

    def _ask(self, turn: Turn, key: str, call: AcpRemoteCall) -> Answer:
        """A call that may not run gets its result here."""
        call.record(turn)
        if self._setup.config.auto_approve:
            return Answer(approved=True)
        asked = call.call
        title = " ".join((call.state.title or "").split())
        what = f"{asked.name} ({title[:200]})" if title not in ("", asked.name) else asked.name
        message = turn.run.host.redact(well_formed(f"{turn.node.name} wants to run {what}."))
        if (answer := turn.ask(key, message, kind="approval", call=asked, preview=call.changes)) is None:
            raise Suspended
        if answer.approved and answer.arguments not in (None, asked.arguments):
            answer = Answer(approved=False, note=NOT_EDITABLE)
        if not answer.approved:
            call.close(turn, answer.refusal, "rejected")
        return answer


def _names_command(call: AcpRemoteCall, request: schema.CreateTerminalRequest) -> bool:
    """Whether the approval of this call showed this very command."""
    spellings = {line_of(request)}
    match request.args:
        case ["-c" | "-lc", line] if Path(request.command).name in _SHELLS:
            spellings.add(line)
        case _:
            pass
    return call.call.kind == "execute" and not spellings.isdisjoint(_commands_in(call))


def _commands_in(call: AcpRemoteCall) -> Iterator[str]:
    arguments = call.call.arguments
    command, more = arguments.get("command", arguments.get("cmd")), arguments.get("args")
    if isinstance(command, list):
        yield shlex.join(map(str, cast(list[Any], command)))
    elif isinstance(command, str):
        yield shlex.join([command, *map(str, cast(list[Any], more))]) if more and isinstance(more, list) else command
    else:
        yield (call.state.title or "").strip("`")
