"""Where shell commands run: an `ExecutionEnvironment`, such as an editor's, or else the server itself."""

from __future__ import annotations

import asyncio
import contextlib
import os
import re
import shutil
import signal
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from agentpool.decoding import repair_fields
from agentpool.errors import InvalidRequest
from agentpool.manifest import Manifest, redact
from agentpool.open_files import with_original_limit

_SECRET_VARIABLE = re.compile(
    r"^AGENTPOOL_|^OTEL_.*_HEADERS$|PASSWORD|(^|_)(API_?KEY|KEY|TOKEN|SECRET|PASSWD|CREDENTIALS?)(_|$)", re.IGNORECASE
)
_REQUIRED_VARIABLE = re.compile(r"PATH|HOME|GIT_CONFIG_KEY_\d+")
_PROXY_VARIABLE = re.compile(r"(https?|all)_proxy", re.IGNORECASE)
_CHUNK_SIZE = 2**16
_PIPE_CHUNKS = 16  # the most that a pipe can hold


class EnvironmentUnavailable(Exception):
    """The environment did nothing, because it lacks the ability or its editor has gone. The server takes over."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ShellCommand:
    line: str
    """Run as `bash -c LINE`."""
    cwd: Path
    timeout: float
    max_output: int
    """In bytes."""
    session_id: str
    call_id: str
    """The tool call that runs the command, where an editor shows its terminal."""

    def __post_init__(self) -> None:
        repair_fields(self, "line")


@dataclass(frozen=True, slots=True)
class CommandResult:
    output: str
    """Standard output and standard error, interleaved as they were written."""
    exit_code: int | None
    """None if a signal ended it."""
    timed_out: bool = False
    truncated: bool = False
    passed_limit: str | None = None
    """The limit on memory or processes for which it was killed, in words."""


@dataclass(frozen=True, slots=True)
class CommandPrefix:
    """A program that starts a command in a sandbox, and the file descriptors that its arguments refer to."""

    arguments: Sequence[str]
    descriptors: Sequence[int] = ()


class ExecutionEnvironment(Protocol):
    """An editor's buffers and terminal, which a run and its subagents use in place of the server's disk and shell.

    It only does the I/O: paths are absolute and already confined, and approvals and limits are already applied.

    Each method may raise `EnvironmentUnavailable`, and must once the editor has gone. A run that continues, as after
    an approval from another client or in another process, then uses the server's disk and shell. If the editor
    refuses, or disconnects during a call, raise an `AgentPoolError`: the model is told, and nothing is repeated.
    """

    @property
    def has_terminal(self) -> bool:
        """Whether `run` is available."""
        ...

    async def read_text(self, path: Path) -> str:
        """The whole text, with unsaved changes. Raises `FileNotFoundError` if there is no such file."""
        ...

    async def write_text(self, path: Path, text: str) -> None: ...

    async def run(self, command: ShellCommand) -> CommandResult:
        """Kill the command when it times out, and when this coroutine is cancelled."""
        ...


def child_environment(manifest: Manifest) -> dict[str, str]:
    """The environment variables for a child process: the server's, without those from `.env` and without secrets."""

    def is_secret(name: str, value: str) -> bool:
        if _REQUIRED_VARIABLE.fullmatch(name):
            return False
        if name in manifest.environment or _SECRET_VARIABLE.search(name):
            return True
        # Without its proxy a command could reach nothing. The proxy's password is still redacted in the output.
        return not _PROXY_VARIABLE.fullmatch(name) and redact(line := f"{name}={value}", manifest.secrets) != line

    return {name: value for name, value in os.environ.items() if not is_secret(name, value)}


class CommandOutput:
    """A buffer that keeps the beginning and the end of a stream, up to `limit` bytes in all."""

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
    command: ShellCommand,
    variables: Mapping[str, str],
    live: CommandOutput | None = None,
    *,
    prefix: CommandPrefix | None = None,
    watch: Callable[[int], Coroutine[None, None, str]] | None = None,
) -> CommandResult:
    """Run a command on the server, in a process group that is killed when the command ends.

    `live` receives the output as it is written. `watch` gets the process id; if it returns, the command has passed
    that limit and is killed. Raises `InvalidRequest` if the command cannot be started.
    """
    loop, output = asyncio.get_running_loop(), live or CommandOutput(command.max_output)
    # Not asyncio's pipes, since it would wait for every background process that has inherited them.
    reader, writer = os.pipe()
    os.set_blocking(reader, False)

    def read() -> None:
        with contextlib.suppress(BlockingIOError):
            output.add(os.read(reader, _CHUNK_SIZE))

    loop.add_reader(reader, read)
    try:
        process = await _spawn(command, variables, writer, prefix)
        exiting = asyncio.create_task(process.wait())
        watching = asyncio.create_task(watch(process.pid)) if watch else loop.create_future()
        try:
            done, _ = await asyncio.wait([exiting, watching], timeout=command.timeout, return_when="FIRST_COMPLETED")
        finally:
            watching.cancel()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            code = await exiting
        for _ in range(_PIPE_CHUNKS):
            read()
    finally:
        loop.remove_reader(reader)
        os.close(reader)
        os.close(writer)
    passed_limit = watching.result() if watching in done else None
    return CommandResult(str(output), code if code >= 0 else None, not done, output.omitted > 0, passed_limit)


async def _spawn(
    command: ShellCommand, variables: Mapping[str, str], output: int, prefix: CommandPrefix | None
) -> asyncio.subprocess.Process:
    if "\0" in command.line:
        raise InvalidRequest("A command cannot hold a null character.")
    shell = [*prefix.arguments, "/bin/bash"] if prefix else [shutil.which("bash") or "/bin/sh"]
    try:
        return await asyncio.create_subprocess_exec(
            *with_original_limit([*shell, "-c", command.line]),
            pass_fds=prefix.descriptors if prefix else (),
            cwd=command.cwd,
            env=dict(variables),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    except OSError as error:
        raise InvalidRequest(f"The command could not be started: {error.strerror}.") from error
