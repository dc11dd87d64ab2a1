"""Real `agentpool` processes. Tests get them from the `start_daemon` and `start_module_daemon` fixtures:

    daemon = start_daemon(MANIFEST, "--protocol", "openai", env={"KEY": "x"}, files={"prompt.md": "Be brief."})
    daemon.url, .port, .folder, .config, .pid, .log
    daemon.kill(), .terminate(), .restart()

A manifest reaches the scripted upstream with `base_url: ${UPSTREAM_URL}`. Beside it lie `shop.py` and `mcp_server.py`
(start that one with `"${PYTHON} mcp_server.py"`). A daemon that logged a traceback fails its test, unless it was
started with `allow_traceback=True`.

For other commands: `run_cli("run", write_manifest(tmp_path, MANIFEST), "desk", prompt)`. To start a process yourself,
as a client on stdio does, use `AGENTPOOL` and `child_env()`.

Callers without a key are admins, as with `--local-admin`. For the default, pass `env={"AGENTPOOL_LOCAL_ADMIN": "0"}`.

Daemons and commands are forks of a process that has done the imports. With `cold=True` they are the installed program.
"""

import http.client
import inspect
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import anyio

from tests.support.folders import socket_folder
from tests.support.fork_server import ADDRESS, ForkServer

AGENTPOOL = str(Path(sys.executable).with_name("agentpool"))
DEADLINE = 90  # seconds: generous, because only a failing test waits that long

_INHERITED = {"HOME", "LANG", "LC_ALL", "LD_LIBRARY_PATH", "SSL_CERT_DIR", "SYSTEMROOT", "TMPDIR", "UPSTREAM_URL"}
QUIET = {
    "DO_NOT_TRACK": "1",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "NO_UPDATE_NOTIFIER": "1",
    "OTEL_INSTRUMENTATION_A2A_SDK_ENABLED": "false",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}

STATE_HOME = Path(tempfile.gettempdir(), f"agentpool-tests-{os.getuid()}")
_LOCAL = {"XDG_STATE_HOME": str(STATE_HOME), "AGENTPOOL_LOCAL_ADMIN": "1"}

# Each xdist worker has a block of ports, below those that the system hands to outgoing connections. Starting at a
# place that depends on the process keeps two test sessions on one machine apart.
_BLOCK = 10_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 8 * 2_500
_ports = (_BLOCK + offset % 2_500 for offset in itertools.count(os.getpid() * 97))

QUICK_RESILIENCE = "resilience: {retry: {attempts: 3, initial_delay: 0}, circuit_breaker: {failures: 1000000}}"


def free_port():
    while True:
        port = next(_ports)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def child_env(extra=None):
    """An environment with no provider keys, no proxies and no telemetry."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    inherited = {name: value for name, value in os.environ.items() if name in _INHERITED}
    return {**inherited, **QUIET, **_LOCAL, "PATH": path, "PYTHON": sys.executable, "NO_COLOR": "1", **(extra or {})}


FORKS = ForkServer(AGENTPOOL, child_env(), socket_folder())


def shell_env(extra=None):
    """`child_env` for a shell in which `agentpool` starts a fork. With `--soak` it is the installed program."""
    env = child_env(extra)
    if "AGENTPOOL_TEST_SOAK" in os.environ:
        return env
    return {**env, ADDRESS: FORKS.listen(), "PATH": f"{Path(__file__).with_name('forking')}{os.pathsep}{env['PATH']}"}


def start_command(args, *, env=None, cwd=None, cold=False, **streams):
    """Start `agentpool ARGS` in a session of its own. The streams are open files."""
    args = [*map(str, args)]
    read_by_the_interpreter = any(name.startswith(("PYTHON", "LC_", "LANG")) for name in env or ())
    if cold or read_by_the_interpreter:
        return subprocess.Popen([AGENTPOOL, *args], env=child_env(env), cwd=cwd, start_new_session=True, **streams)
    descriptors = {name: stream.fileno() for name, stream in streams.items()}
    return FORKS.start(args, env=child_env(env), cwd=Path(cwd or "").absolute(), **descriptors)


def wait_until(predicate, deadline=DEADLINE):
    """Return the predicate's first true value, or fail after `deadline` seconds."""
    end = time.monotonic() + deadline
    while not (value := predicate()):
        assert time.monotonic() < end, f"still false after {deadline} s: {predicate}"
        time.sleep(0.02)
    return value


async def async_wait_until(predicate, deadline=DEADLINE):
    """`wait_until` for async tests. The predicate may be async too."""
    end = time.monotonic() + deadline
    while True:
        value = predicate()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < end, f"still false after {deadline} s: {predicate}"
        await anyio.sleep(0.02)


def write_manifest(folder, text, files=None):
    """Write `agents.yml` and `files` into `folder`, beside the test tools, and return the manifest's path.

    Tests share models that they make fail, so a manifest that uses the upstream and says nothing of `resilience` gets
    retries without waits, and a breaker that stays closed.
    """
    text = textwrap.dedent(text)
    if "${UPSTREAM_URL}" in text and "\nagents:" in f"\n{text}" and "resilience" not in text:
        text = f"{text.rstrip()}\n{QUICK_RESILIENCE}\n"
    for name, content in {"agents.yml": text, **(files or {})}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(content), encoding="utf-8")
    for name in ("shop.py", "mcp_server.py"):
        shutil.copy(Path(__file__).with_name(name), folder)
    return folder / "agents.yml"


def demo_files():
    """The `files` that a copy of the demo's manifest needs."""
    configs = Path(__file__).parents[2] / "configs"
    paths = configs / "demo_shop.py", *configs.glob("demo_handbook/*")
    return {str(path.relative_to(configs)): path.read_text(encoding="utf-8") for path in paths}


def run_cli(*args, input="", env=None, cwd=None, cold=False):
    """Run `agentpool ARGS` to its end, and return the `CompletedProcess` with text output."""
    with ExitStack() as stack:
        stdin, stdout, stderr = (stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8")) for _ in range(3))
        stdin.write(input)
        stdin.seek(0)
        process = start_command(args, env=env, cwd=cwd, cold=cold, stdin=stdin, stdout=stdout, stderr=stderr)
        try:
            status = process.wait(DEADLINE)
        finally:
            process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(process.args, status, stdout.read(), stderr.read())


class Daemon:
    def __init__(self, config, *args, env=None, allow_traceback=False, cold=False):
        self.config = config
        self.folder = config.parent
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._args = ["serve", str(config), "--port", str(self.port), *map(str, args)]
        self._env = env
        self._cold = cold
        self._allow_traceback = allow_traceback
        self._log = self.folder / f"daemon-{self.port}.log"
        self._processes = []

    def __enter__(self):
        try:
            self.restart()
        except BaseException:
            self._kill_leftovers()
            raise
        return self

    def __exit__(self, *_):
        try:
            self.terminate()
        finally:
            self._kill_leftovers()
        assert self._allow_traceback or "Traceback" not in self.log, f"the daemon logged a traceback:\n{self.log}"

    @property
    def pid(self):
        return self._processes[-1].pid

    @property
    def log(self):
        """All that it has written to stdout and stderr, across restarts."""
        return self._log.read_text(encoding="utf-8", errors="replace")

    def kill(self):
        """Send SIGKILL, to the daemon alone, and wait for it to be gone."""
        self._processes[-1].kill()
        self._processes[-1].wait(DEADLINE)

    def terminate(self):
        """Send SIGTERM, and return the exit status."""
        self._processes[-1].terminate()
        return self._processes[-1].wait(DEADLINE)

    def restart(self):
        """Start on the same port and database, stopping first if it still runs, and wait until it is ready."""
        if self._processes:
            self.terminate()
        with self._log.open("ab") as log, Path(os.devnull).open("rb") as nothing:
            # Not in the manifest's folder, so that a path resolved from the working directory is noticed.
            process = start_command(
                self._args,
                env=self._env,
                cwd=self.folder.parent,
                cold=self._cold,
                stdin=nothing,
                stdout=log,
                stderr=log,
            )
        self._processes.append(process)
        wait_until(self._is_ready)

    def _is_ready(self):
        status = self._processes[-1].poll()
        assert status is None, f"the daemon exited with status {status}:\n{self.log}"
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)) as connection, suppress(OSError):
            connection.request("GET", "/readiness")
            return connection.getresponse().status == 200
        return False

    def _kill_leftovers(self):
        for process in self._processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
