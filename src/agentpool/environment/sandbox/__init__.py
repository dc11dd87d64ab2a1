"""Runs a shell command so that it reaches only its folder and the system's toolchains."""

from __future__ import annotations

import asyncio
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from agentpool.environment.execution import CommandOutput, CommandResult, ShellCommand, run_command
from agentpool.environment.folders import SessionFolder
from agentpool.environment.sandbox import bubblewrap, seatbelt
from agentpool.environment.sandbox.view import SandboxView, is_inside, system_folders
from agentpool.errors import InvalidRequest
from agentpool.manifest import Manifest
from agentpool.manifest.tools import SandboxConfig

_backend = seatbelt if platform.system() == "Darwin" else bubblewrap
_PROBE_TIMEOUT = 20
_USAGE_INTERVAL = 0.2
"""Seconds between checks of a command's memory and processes."""


@cache
def sandbox_problem() -> str | None:
    """Why this machine cannot confine commands, and what to do about it. None if it can. The first call blocks."""
    if sys.platform not in ("linux", "darwin"):
        return "only Linux and macOS have a sandbox."
    if (program := _program()) is None:
        return f"{_backend.PROGRAM} is not installed. {_backend.ADVICE}"
    try:
        # The program can be there and still fail, as where user namespaces are forbidden.
        view = SandboxView(system_folders(), [Path("/usr/bin").resolve()], [])
        with _backend.prefix(program, view, SandboxConfig(), Path("/")) as prefix:
            command = [*prefix.arguments, "/bin/bash", "-c", "true"]
            subprocess.run(
                command,
                pass_fds=prefix.descriptors,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE if _backend is bubblewrap else subprocess.DEVNULL,
                start_new_session=True,
                timeout=_PROBE_TIMEOUT,
                check=True,
            )
    except (OSError, subprocess.SubprocessError) as error:
        printed = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip().partition("\n")[0]
        return f"{_backend.PROGRAM} does not work here ({printed or type(error).__name__}). {_backend.ADVICE}"
    return None


async def run_confined(
    command: ShellCommand,
    variables: Mapping[str, str],
    folder: SessionFolder,
    manifest: Manifest,
    config: SandboxConfig,
    live: CommandOutput | None = None,
) -> CommandResult:
    """Like `run_command`, inside the sandbox. If that cannot be set up, the command does not run."""
    if (program := _program()) is None or await asyncio.to_thread(sandbox_problem):
        raise InvalidRequest("The command did not run, because this server cannot confine it.")
    view = await asyncio.to_thread(SandboxView.of, folder, manifest, config, variables.get("PATH", ""))
    if is_inside(Path(program), view.writable):
        view.readable.append(Path(program))
    with ExitStack() as stack:
        try:
            prefix = stack.enter_context(_backend.prefix(program, view, config, command.cwd))
        except OSError as error:
            raise InvalidRequest(f"The sandbox could not be set up: {error.strerror}.") from error
        try:
            result = await run_command(command, variables, live, prefix=prefix, watch=partial(watch_usage, config))
        finally:
            created = await asyncio.to_thread(view.disable_new_server_files, folder)
    notices = [f"\n[{path} was renamed, because the server would load a file of that name.]" for path in created]
    return replace(result, output=result.output + "".join(notices))


async def watch_usage(config: SandboxConfig, pid: int) -> str:
    """Wait until the processes below `pid` pass a limit together, and return that limit in words."""
    while True:
        await asyncio.sleep(_USAGE_INTERVAL)
        tasks, memory = await asyncio.to_thread(_usage_below, pid)
        if tasks > config.max_processes:
            return f"{config.max_processes} processes and threads"
        if memory > config.max_memory:
            return f"{config.max_memory.human_readable()} of memory"


def _usage_below(pid: int) -> tuple[int, int]:
    """The number of threads, and the resident bytes."""
    import psutil

    tasks = memory = 0
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                tasks += process.num_threads()
                memory += process.memory_info().rss
    return tasks, memory


@cache
def _program() -> str | None:
    """Looked up once, so that no command can put another program in its place."""
    found = shutil.which(_backend.PROGRAM)
    return os.path.realpath(found) if found else None
