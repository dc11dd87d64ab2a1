"""Starts `agentpool` commands as forks of one process that has done the imports, which take seconds.

A fork is a process of its own, with its own arguments, environment, folder, session and standard streams. Tests of
start-up itself run the installed program: see `cold` in `daemon.py`.
"""

import asyncio
import atexit
import gc
import importlib
import json
import os
import pkgutil
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

ADDRESS = "AGENTPOOL_TEST_FORK_SERVER"
"""The variable that names a running server's socket, so that pytest's workers share one."""
LIBRARIES = (
    "anyio._backends._asyncio",
    "genai_prices.data",
    "openai.resources.chat",
    "pydantic_ai.models.anthropic",
    "pydantic_ai.models.openai",
    "uvicorn.protocols.websockets.auto",
    "uvloop",
)
LEFT_OUT = ("__main__", ".migrations.", ".python.", "dbos", ".postgres", "agentpool.evals", ".openapi.", "tracing")
"""Modules that run when imported, or that few commands use and that need an extra."""


class ForkServer:
    """The tests' end. The server starts with the first command, and ends when this process does."""

    def __init__(self, program, env, socket_folder=None):
        self._command = [sys.executable, "-P", __file__, program]
        self._env = env
        self._socket_folder = socket_folder
        self._lock = threading.Lock()

    def preload(self, *modules):
        """Import these too. It has no effect after the first command."""
        self._command += modules

    def start(self, args, *, env, cwd, stdin, stdout, stderr):
        """The three streams are file descriptors, which stay the caller's to close."""
        request = json.dumps({"args": args, "env": env, "cwd": os.fspath(cwd or os.curdir)})
        status, reported = os.pipe()
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
            connection.connect(self.listen())
            socket.send_fds(connection, [request.encode()], [stdin, stdout, stderr, reported])
        os.close(reported)
        return ForkedProcess(args, status)

    def listen(self):
        """Start the server unless one runs, and return its address. Requests queue there until it is ready."""
        with self._lock:
            if ADDRESS not in os.environ:
                folder = tempfile.mkdtemp(prefix="agentpool-forks-", dir=self._socket_folder)
                with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as requests:
                    requests.bind(f"{folder}/socket")
                    env = {**self._env, "REQUESTS": str(requests.fileno())}
                    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "pass_fds": [requests.fileno()]}
                    server = subprocess.Popen(self._command, env=env, **streams)
                    os.environ[ADDRESS] = requests.getsockname()
                atexit.register(shutil.rmtree, folder)
                atexit.register(server.communicate)  # closes its input, which ends it
            return os.environ[ADDRESS]


class ForkedProcess:
    """The part of `subprocess.Popen` that tests use. The server reports the process id, and later the exit status."""

    def __init__(self, args, status):
        self.args = args
        self.returncode = None
        self._status = status
        self._lock = threading.Lock()
        self.pid = self._read()

    def poll(self):
        with self._lock:
            if self.returncode is None and self._has_report():
                self.returncode = self._read()
                os.close(self._status)
        return self.returncode

    def wait(self, timeout=None):
        end = time.monotonic() + (timeout or float("inf"))
        while self.poll() is None:
            if time.monotonic() > end:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _has_report(self):
        poller = select.poll()
        poller.register(self._status, select.POLLIN)
        return bool(poller.poll(0))

    def _read(self):
        report = os.read(self._status, 4)
        assert report, "the fork server has ended"
        return int.from_bytes(report, signed=True)


class AsyncForkedProcess:
    """The part of `asyncio.subprocess.Process` that tests use, with pipes to its input and output."""

    def __init__(self, process, stdin, stdout):
        self._process, self.stdin, self.stdout = process, stdin, stdout
        self.pid, self.terminate, self.kill = process.pid, process.terminate, process.kill

    @classmethod
    async def start(cls, server, args, *, env, cwd, stderr, limit):
        loop = asyncio.get_running_loop()
        (their_input, ours_to_write), (ours_to_read, their_output) = os.pipe(), os.pipe()
        streams = {"stdin": their_input, "stdout": their_output, "stderr": stderr}
        process = await asyncio.to_thread(server.start, args, env=env, cwd=cwd, **streams)
        os.close(their_input)
        os.close(their_output)
        stdout = asyncio.StreamReader(limit)
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(stdout), os.fdopen(ours_to_read, "rb"))
        writing = await loop.connect_write_pipe(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), os.fdopen(ours_to_write, "wb")
        )
        return cls(process, asyncio.StreamWriter(*writing, None, loop), stdout)

    @property
    def returncode(self):
        return self._process.poll()

    async def wait(self):
        while self.returncode is None:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        await asyncio.sleep(0)  # for the pipes to see their end
        return self.returncode


def _import_everything():
    gc.disable()
    for package in map(importlib.import_module, ("agentpool", "agentpool_server")):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not any(part in module.name for part in LEFT_OUT):
                importlib.import_module(module.name)
    for library in (*LIBRARIES, *sys.argv[2:]):
        importlib.import_module(library)
    _fill_caches()
    gc.freeze()
    gc.enable()


def _fill_caches():
    """Build the validators and the command line's parser, which each fork would otherwise build."""
    import typer

    from agentpool.manifest import parse_manifest
    from agentpool.store import schema
    from agentpool_server.cli import app

    parse_manifest({"agents": {"a": {"model": "scripted"}}}, Path.cwd())
    for table in schema.metadata.tables.values():
        for column in table.columns:
            getattr(column.type, "_adapter", None)
    typer.main.get_command = cache(typer.main.get_command)
    typer.main.get_command(app)


def _fork_for_requests():
    """Returns in each fork, with the request that it is for. The server itself exits when the tests do."""
    reports = {}

    def report_exits(*_):
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                report = reports.pop(ended[0])
                with suppress(BrokenPipeError):
                    os.write(report, os.waitstatus_to_exitcode(ended[1]).to_bytes(4, signed=True))
                os.close(report)

    signal.signal(signal.SIGCHLD, report_exits)
    with socket.socket(fileno=int(os.environ["REQUESTS"])) as requests:
        while sys.stdin not in select.select([requests, sys.stdin], [], [])[0]:
            request, (*streams, report), *_ = socket.recv_fds(requests, 2**20, 4)
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})
            pid = os.fork()
            if pid == 0:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})
                for number, stream in enumerate(streams):
                    os.dup2(stream, number)
                for descriptor in (*streams, report, *reports.values()):
                    os.close(descriptor)
                return json.loads(request)
            reports[pid] = report
            os.write(report, pid.to_bytes(4, signed=True))
            for stream in streams:
                os.close(stream)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})
    os._exit(0)


def _become(program, args, env, cwd):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    sys.argv, sys.orig_argv = [program, *args], [sys.executable, program, *args]
    for name, number, mode in (("stdin", 0, "r"), ("stdout", 1, "w"), ("stderr", 2, "w")):
        options = {"buffering": 1, "errors": "backslashreplace"} if name == "stderr" else {}
        stream = open(number, mode, encoding="utf-8", closefd=False, **options)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def main():
    status = []

    @atexit.register  # before any import, so that it runs after all other exit handlers
    def skip_teardown():
        """Freeing every module takes longer than most commands do."""
        if status:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status[0])

    importlib.import_module("agentpool_server.cli.process").call_on_large_stack(_import_everything)
    _become(sys.argv[1], **_fork_for_requests())
    try:
        importlib.import_module("agentpool_server.cli").main()
    except SystemExit as ending:
        if isinstance(ending.code, int):
            status.append(ending.code)
        raise


if __name__ == "__main__":
    main()
