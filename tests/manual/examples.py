"""Running the manual's code blocks, and comparing what they print with what it shows."""

import ast
import inspect
import re
import subprocess

from tests.support.daemon import DEADLINE, child_env
from tests.test_docs import ROOT, blocks


def examples(page, language):
    return blocks(ROOT / "docs" / f"{page}.md", language)


def sh(commands, folder, daemon=None, **variables):
    """Run a block, which must succeed, against this daemon. Gives its stdout."""
    if daemon:
        commands = commands.replace("http://127.0.0.1:8000", daemon.url)
    assert ":8000" not in commands, "that port may be somebody's daemon"
    strict = 'set -eo pipefail; curl() { command curl --silent --show-error --fail-with-body "$@" && echo; }'
    done = subprocess.run(
        ["bash", "-c", f"{strict}\n{commands}"],
        cwd=folder,
        env=child_env(variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=2 * DEADLINE,
    )
    assert done.returncode == 0, f"{commands}\n{done.stdout}\n{done.stderr}"
    return done.stdout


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
