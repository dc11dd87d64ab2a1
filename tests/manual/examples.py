"""Running the manual's code blocks, and comparing what they print with what it shows."""

import ast
import inspect
import os
import re
import signal
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from importlib.metadata import metadata
from pathlib import Path
from types import SimpleNamespace

from tests.support.daemon import DEADLINE, child_env, free_port, shell_env, wait_until
from tests.test_docs import blocks, page_named

STRICT = 'set -eo pipefail; curl() { command curl --silent --show-error --fail-with-body "$@" && echo; }'

# What a reader does in a second terminal: the daemon goes on while the next lines run.
SERVE_IN_BACKGROUND = """
agentpool() {
    if [ "$1" != serve ]; then command agentpool "$@"; return; fi
    "$(type -P agentpool)" "$@" --host 127.0.0.1 --port "$PORT" </dev/null >"$LOG" 2>&1 &
    PID=$!
    until curl "http://127.0.0.1:$PORT/readiness" >/dev/null 2>&1; do kill -0 $PID; sleep 0.1; done
}
"""


def examples(page, language):
    return blocks(page_named(page), language)


def sh(commands, folder, daemon=None, *, typed="", **variables):
    """Run a block, which must succeed, against this daemon. Gives its stdout."""
    if daemon:
        commands = commands.replace("http://127.0.0.1:8000", daemon.url)
    done = subprocess.run(
        ["bash", "-c", _script(commands)],
        cwd=folder,
        env=shell_env(variables),
        input=typed,
        capture_output=True,
        encoding="utf-8",
        timeout=2 * DEADLINE,
    )
    assert done.returncode == 0, f"{commands}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@contextmanager
def serving(commands, folder, **variables):
    """Run a block that starts a daemon, on a free port of loopback. Gives `url`, `printed` and `log()`."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    script = _script(f"{SERVE_IN_BACKGROUND}{commands.replace('http://127.0.0.1:8000', url)}")
    with tempfile.TemporaryDirectory() as scratch:
        out, log, done = (Path(scratch, name) for name in ("out", "log", "done"))
        log.touch()
        env = child_env({**variables, "PORT": str(port), "LOG": str(log), "DONE": str(done)})
        command = ["bash", "-c", f'{script}\ntouch "$DONE"; read -r _ || kill $PID; wait $PID']
        with out.open("w") as file:
            streams = {"stdin": subprocess.PIPE, "stdout": file, "stderr": file}
            shell = subprocess.Popen(command, cwd=folder, env=env, start_new_session=True, **streams)
        with shell:
            try:
                wait_until(lambda: done.exists() or shell.poll() is not None, 2 * DEADLINE)
                assert done.exists(), f"{commands}\n{out.read_text()}\n{log.read_text()}"
                yield SimpleNamespace(url=url, printed=out.read_text(), log=log.read_text)
                shell.stdin.close()
                assert (shell.wait(DEADLINE), "Traceback" in log.read_text()) == (0, False), log.read_text()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)


def _script(commands):
    """The tests' environment already has the extras' libraries, so `pip install` only has to name real extras."""
    assert ":8000" not in commands, "that port may be somebody's daemon"
    assert not re.search(r"://(?!(\w+@)?127\.0\.0\.1:)", commands), "tests talk only to loopback"
    install = re.compile(r"^pip install '\.\[(.*)\]'$", re.MULTILINE)
    assert set(install.findall(commands)) <= set(metadata("agentpool").get_all("Provides-Extra"))
    return f"{STRICT}\n{install.sub('', commands)}"


async def execute(code, **names):
    """Run Python, which may await, and give its names."""
    result = eval(compile(code, "the manual", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.isawaitable(result):
        await result
    return names


def assert_shows(shown, actual):
    """`shown` is in `actual`, with `…` standing for any text within a line."""
    assert re.search(".*".join(map(re.escape, shown.strip().split("…"))), actual), f"{shown}\nis not in\n{actual}"


def outline(value):
    """The keys of a JSON value, at every depth."""
    if isinstance(value, dict):
        return {key: outline(item) for key, item in value.items()}
    return [outline(item) for item in value] if isinstance(value, list) else None
