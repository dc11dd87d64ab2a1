"""What an editor can lend to a run: its buffers and its terminal.

Runs a shell command on the server, in a process group that does not outlive it.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import shutil
import signal
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from agentpool.errors import InvalidRequest
from agentpool.manifest import Manifest, redact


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
    Each method may raise `EnvironmentUnavailable`, and must once the editor has gone: a run that goes on, as after
    an approval from another client, then uses the server's disk and shell. So does a run that moves to another
    process. If the editor refuses, or goes in the middle of a call, raise an `AgentPoolError`: the model is told, and
    nothing is repeated.
    """

    async def read_text(self, path: Path) -> str:
        """The whole text, with unsaved changes. Raises `FileNotFoundError` if there is no such file."""
        ...

    async def write_text(self, path: Path, text: str) -> None: ...

    async def run(self, command: ShellCommand) -> CommandResult:
        """Kill the command when its timeout is over, and when this coroutine is cancelled."""
        ...


_PRIVATE = re.compile(
    r"^AGENTPOOL_|^OTEL_.*_HEADERS$|PASSWORD|(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWD|CREDENTIALS?)(_|$)", re.IGNORECASE
)
_NEEDED = re.compile(r"PATH|HOME|GIT_CONFIG_KEY_\d+")
_PROXY = re.compile(r"(https?|all)_proxy", re.IGNORECASE)
_CHUNK = 2**16
_PIPE_CHUNKS = 16  # the most that a pipe can hold


def environment_for(manifest: Manifest) -> dict[str, str]:
    """The server's environment without what `.env` adds, and without keys and other secrets."""

    def is_private(name: str, value: str) -> bool:
        if name in manifest.environment or _PRIVATE.search(name):
            return True
        # Without its proxy a command could reach nothing. The password is still blanked in what it prints.
        return not _PROXY.fullmatch(name) and redact(line := f"{name}={value}", manifest.secrets) != line

    return {name: value for name, value in os.environ.items() if _NEEDED.fullmatch(name) or not is_private(name, value)}


class CommandOutput:
    """Keeps the beginning and the end of a stream, however long it is."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._kept = bytearray()
        self.omitted = 0

    def add(self, data: bytes) -> None:
        self._kept += data
        if (excess := len(self._kept) - self._limit) > 0:
            del self._kept[self._limit // 2 : self._limit // 2 + excess]
            self.omitted += excess

    def __str__(self) -> str:
        gap = f"\n[{self.omitted:,} bytes are left out here]\n".encode() if self.omitted else b""
        kept = self._kept[: self._limit // 2] + gap + self._kept[self._limit // 2 :]
        return kept.decode(errors="replace").replace("\0", "\N{REPLACEMENT CHARACTER}")


async def run_command(
    command: ShellCommand, environment: Mapping[str, str], live: CommandOutput | None = None
) -> CommandResult:
    """`live` gets the output as it comes. Raises `InvalidRequest` if the command cannot be started."""
    loop, output = asyncio.get_running_loop(), live or CommandOutput(command.max_output)
    # A pipe of our own, since asyncio would wait for every background process that holds one of its pipes.
    reader, writer = os.pipe()
    os.set_blocking(reader, False)

    def read() -> None:
        with contextlib.suppress(BlockingIOError):
            output.add(os.read(reader, _CHUNK))

    loop.add_reader(reader, read)
    try:
        process = await _start(command, environment, writer)
        timed_out = False
        try:
            async with asyncio.timeout(command.timeout):
                await process.wait()
        except TimeoutError:
            timed_out = True
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            code = await process.wait()
        for _ in range(_PIPE_CHUNKS):
            read()
    finally:
        loop.remove_reader(reader)
        os.close(reader)
        os.close(writer)
    return CommandResult(str(output), code if code >= 0 else None, timed_out, truncated=output.omitted > 0)


async def _start(command: ShellCommand, environment: Mapping[str, str], output: int) -> asyncio.subprocess.Process:
    if "\0" in command.line:
        raise InvalidRequest("A command cannot hold a null character.")
    try:
        return await asyncio.create_subprocess_exec(
            *(shutil.which("bash") or "/bin/sh", "-c", command.line),
            cwd=command.cwd,
            env=dict(environment),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    except OSError as error:
        raise InvalidRequest(f"The command could not be started: {error.strerror}.") from error
