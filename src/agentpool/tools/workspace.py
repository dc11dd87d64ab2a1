"""What an editor can lend to a run: its buffers and its terminal."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


class EnvironmentUnavailable(Exception):
    """The workspace did nothing, because it lacks this ability or its editor has gone. The server does the work."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ShellCommand:
    line: str
    """For a shell: `bash -c LINE`."""
    cwd: Path
    timeout: float
    max_output: int
    """In bytes."""
    session_id: str
    call_id: str
    """The tool call that runs it, for showing the terminal there."""


@dataclass(frozen=True, slots=True)
class CommandResult:
    output: str
    """Both streams, as they were written."""
    exit_code: int | None
    """None if a signal ended it."""
    timed_out: bool = False
    truncated: bool = False


class ExecutionEnvironment(Protocol):
    """Pass one as `workspace=` to `Runner.submit` and `Runner.answer`. Members and subagents use it too.

    It only does the I/O: paths are absolute and already confined, and approvals and limits are already applied.
    Each method may raise `EnvironmentUnavailable`, and must once the editor has gone: a run that goes on, as after an approval from
    another client, then uses the server's disk and shell. So does a run that moves to another process. If the editor
    refuses, or goes in the middle of a call, raise an `AgentPoolError`: the model is told, and nothing is repeated.
    """

    async def read_text(self, path: Path) -> str:
        """The whole text, with unsaved changes. Raises `FileNotFoundError` if there is no such file."""
        ...

    async def write_text(self, path: Path, text: str) -> None: ...

    async def run(self, command: ShellCommand) -> CommandResult:
        """Kill the command when its timeout is over, and when this coroutine is cancelled."""
        ...
