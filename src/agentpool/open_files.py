"""The process's limit on open files: raising it, sharing it between runs and connections, and noticing a shortage."""

from __future__ import annotations

import errno
import os
import socket
import sys
from contextlib import suppress

if sys.platform != "win32":
    import resource

_MOST_FILES = 2**20
_MACOS_OPEN_MAX = 10_240
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)

_original_limit: int | None = None
"""The soft limit from before it was raised."""
_usable_files = _MOST_FILES


def raise_limit() -> int:
    """Raise the soft limit as far as the hard limit allows, and return it. Runs are bounded by it from now on."""
    global _original_limit, _usable_files
    if sys.platform == "win32":
        return _MOST_FILES
    soft, hard = (_MOST_FILES if n < 0 else min(n, _MOST_FILES) for n in resource.getrlimit(resource.RLIMIT_NOFILE))
    for wanted in (hard, min(hard, _MACOS_OPEN_MAX)):
        if wanted > soft:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
                _original_limit, soft = soft, wanted
    _usable_files = soft - min(max(soft // 16, 96), 256, soft // 2)  # the rest are for the database, tools and logs
    return soft


def max_runs(wanted: int, queued: int) -> int:
    """How many runs can be active. Each has a connection to its client and one to its model; a queued run has one."""
    return min(wanted, max((_usable_files - queued) // 2, _usable_files // 8, 1))


def max_connections(runs: int) -> int:
    """How many clients can be connected while this many runs are active."""
    return _usable_files - runs


def with_original_limit(command: list[str]) -> list[str]:
    """Wrap a command so that it starts with the usual soft limit. Programs that use `select` fail above 1,024."""
    if _original_limit is None:
        return command
    return ["/bin/sh", "-c", f'ulimit -Sn {_original_limit}; exec "$@"', "sh", *command]


def restore_limit(pid: int) -> None:
    """Give a child that has just started the usual soft limit. Only Linux can."""
    if sys.platform == "linux" and _original_limit is not None:
        with suppress(OSError):  # it has exited
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.prlimit(pid, resource.RLIMIT_NOFILE, (_original_limit, hard))


def is_shortage(error: BaseException) -> bool:
    """Whether an error means that this process or machine has run out of files or memory."""
    if isinstance(error, socket.gaierror):  # a resolver that cannot open its files reports an unknown name
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError as probe:
            error = probe
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _SHORTAGES)
