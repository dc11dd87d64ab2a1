"""Starts the servers under test, puts load on them, and prints what was measured."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import load_client
from load_client import Load, Result

HERE = Path(__file__).parent
START_TIMEOUT = 90
QUIET_ENV = {"PYDANTIC_AI_NO_VERSION_CHECK": "1", "PYDANTIC_AI_NO_BANNER": "1", "LANGSMITH_TRACING": "false"}


class Server(NamedTuple):
    port: int
    pid: int


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--agentpool", default=str(Path(sys.executable).with_name("agentpool")), help="the executable")
    return parser


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serving(command: Sequence[str], env: Mapping[str, str] | None = None) -> Generator[Server]:
    """Run `command --port N` until the block ends. The end of its log is shown if anything fails."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    port, env = free_port(), {**inherited, **QUIET_ENV, **(env or {})}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([*command, "--port", str(port)], env=env, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + START_TIMEOUT
            while not _is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"did not start: {' '.join(command)}")
                time.sleep(0.02)
            yield Server(port, process.pid)
        except BaseException:
            log.seek(0)
            sys.stderr.writelines(log.readlines()[-15:])
            raise
        finally:
            process.kill()


def mock(name: str, *args: str) -> contextlib.AbstractContextManager[Server]:
    return serving([sys.executable, str(HERE / f"mock_{name}.py"), *args])


def serve_command(agentpool: str, manifest: Path, database: Path, *protocols: str) -> list[str]:
    chosen = [word for protocol in protocols for word in ("--protocol", protocol)]
    return [agentpool, "serve", str(manifest), *chosen, "--db", f"sqlite:///{database}"]


def drive(name: str, load: Load, server: Server) -> Result:
    return checked(name, asyncio.run(load_client.run(replace(load, port=server.port), server.pid)))


def checked(name: str, result: Result) -> Result:
    if result.failed:
        raise SystemExit(f"{name} gave a wrong reply: {result.first_error}")
    return result


def print_table(*rows: Sequence[str]) -> None:
    """As Markdown, for docs/operating/performance.md. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    for first, *rest in (rows[0], rule, *rows[1:]):
        cells = [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
