"""Commands that the agent has us run, with the limits of the built-in shell."""

from __future__ import annotations

import asyncio
import shlex
from pathlib import Path

from acp import schema

from agentpool.errors import AgentPoolError
from agentpool.manifest.builtins import ShellConfig
from agentpool.messages import well_formed
from agentpool.nodes.builtins.shell import carry_out, ending_of
from agentpool.nodes.turn import Turn
from agentpool.tools.processes import CommandOutput
from agentpool.tools.workspace import CommandResult, ShellCommand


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
