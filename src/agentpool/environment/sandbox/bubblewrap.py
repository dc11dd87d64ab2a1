"""Confines a command on Linux, with bubblewrap: in namespaces of its own, where only a `SandboxView` is mounted."""

from __future__ import annotations

import os
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from agentpool.environment.execution import CommandPrefix
from agentpool.environment.files import open_path
from agentpool.environment.sandbox.view import SandboxView, is_inside
from agentpool.manifest.tools import SandboxConfig

PROGRAM = "bwrap"
ADVICE = (
    "Install the package bubblewrap, version 0.10 or newer, or your distribution's current one. On Ubuntu, also allow "
    "it user namespaces in AppArmor. In a container, allow user namespaces. See docs/guides/sandbox.md."
)

_ISOLATION = "--unshare-all --die-with-parent --new-session --cap-drop ALL --proc /proc --dev /dev --setenv TMPDIR /tmp"
# The kernel applies both to each process, and the second not to root, so `watch_usage` checks the totals.
_SET_LIMITS = 'ulimit -d "$1" 2>/dev/null; ulimit -u "$2" 2>/dev/null; shift 2; exec "$@"'


@contextmanager
def prefix(program: str, view: SandboxView, config: SandboxConfig, cwd: Path) -> Generator[CommandPrefix]:
    """Raises `OSError` if a folder has gone, or has become a link."""
    arguments = [program, *_ISOLATION.split(), *["--share-net"] * view.network]
    for scratch in dict.fromkeys(["/tmp", "/dev/shm", str(Path.home())]):
        arguments += ["--size", str(int(config.max_memory)), "--tmpfs", scratch] * (scratch != "/")
    # A later mount covers an earlier one. So paths are sorted from the outside in, and a tie goes to the later entry.
    mounts = dict.fromkeys(view.toolchains, "toolchain") | dict.fromkeys(view.readable, "--ro-bind-fd")
    mounts |= dict.fromkeys([*view.writable, *view.unmovable], "--bind-fd") | dict.fromkeys(view.hidden, "hidden")
    descriptors: list[int] = []
    read_only = ["/", "/dev"]
    with ExitStack() as stack:
        for path, kind in sorted(mounts.items()):
            if kind == "toolchain" and (real := view.toolchains[path]) != path and is_inside(real, [Path("/usr")]):
                arguments += ["--symlink", str(real), str(path)]  # quicker than a mount
            elif kind == "toolchain" and path.parts[1] == "etc" and os.access(path, os.R_OK) and path.is_file():
                descriptors.append(os.open(path, os.O_RDONLY))
                stack.callback(os.close, descriptors[-1])
                arguments += ["--file", str(descriptors[-1]), str(path)]  # a copy is quicker than a mount too
            elif kind == "toolchain":
                arguments += ["--ro-bind-try", str(view.toolchains[path]), str(path)]
            elif kind != "hidden":
                # By descriptor, because another command could put a link in the folder's place before it is mounted.
                descriptors.append(open_path(path, os.O_PATH))
                stack.callback(os.close, descriptors[-1])
                arguments += [kind, str(descriptors[-1]), str(path)]
            elif path.is_dir():
                arguments += ["--tmpfs", str(path)]
                read_only.append(str(path))
            else:
                arguments += ["--ro-bind", os.devnull, str(path)]
        arguments += [word for path in read_only for word in ("--remount-ro", path)]
        limits = str(config.max_memory // 1024), str(config.max_processes)
        arguments += ["--chdir", str(cwd), "--", "/bin/bash", "-c", _SET_LIMITS, "bash", *limits]
        yield CommandPrefix(arguments, descriptors)
