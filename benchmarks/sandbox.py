"""Measure the time that confinement adds to a shell command. Exits 1 if it is over the limit."""

from __future__ import annotations

import asyncio
import statistics
import tempfile
import time
from collections.abc import Awaitable
from pathlib import Path

from harness import print_table

from agentpool.environment.execution import CommandResult, ShellCommand, child_environment, run_command
from agentpool.environment.folders import SessionFolder
from agentpool.environment.sandbox import run_confined
from agentpool.manifest import load_manifest
from agentpool.manifest.tools import SandboxConfig
from agentpool.requests import Caller

LIMIT_MS = 50
ROUNDS = 51
MANIFEST = 'agents: {desk: {model: {identifier: "openai:gpt-4o-mini", api_key: "${BENCH_KEY}"}, tools: [{type: bash}]}}'
CALLERS = {"an admin": Caller("ops", roles=("admin",)), "another user": Caller("customer")}


def make_project(root: Path) -> Path:
    """500 files of its own, and 20,000 in 2,000 folders of a virtual environment."""
    for top, folders in (("src", 50), (".venv", 2000)):
        for folder in range(folders):
            (path := root / top / f"package{folder}").mkdir(parents=True)
            for file in range(10):
                (path / f"module{file}.py").write_text("x = 1\n" * 100)
    (root / ".env").write_text("BENCH_KEY=key-0123456789abcdef\n")
    (root / "agents.yml").write_text(MANIFEST)
    return root / "agents.yml"


async def milliseconds(running: Awaitable[CommandResult]) -> float:
    started = time.perf_counter()
    if (result := await running).output != "done\n":
        raise SystemExit(f"the command failed: {result}")
    return (time.perf_counter() - started) * 1000


async def added_time(path: Path, caller: Caller) -> float:
    manifest = load_manifest(path)
    folder, variables = SessionFolder.of(manifest, None, caller, None), child_environment(manifest)
    command = ShellCommand(line="echo done", cwd=folder.root, timeout=60, max_output=1000, session_id="", call_id="")
    return statistics.median(
        [
            await milliseconds(run_confined(command, variables, folder, manifest, SandboxConfig()))
            - await milliseconds(run_command(command, variables))
            for _ in range(ROUNDS)
        ]
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = make_project(Path(scratch))
        time.sleep(2)  # listings are cached only once their folders have stopped changing
        added = {name: asyncio.run(added_time(path, caller)) for name, caller in CALLERS.items()}
    rows = ([f"For {name}", f"{value:.0f} ms", f"{LIMIT_MS} ms"] for name, value in added.items())
    print_table(["Time that the sandbox adds", "Measured", "Limit"], *rows)
    if max(added.values()) > LIMIT_MS:
        raise SystemExit("Over the limit")


if __name__ == "__main__":
    main()
