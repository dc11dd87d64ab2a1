"""Confines a command on macOS, with Seatbelt: under a profile that allows only what a `SandboxView` lists."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from agentpool.environment.execution import CommandPrefix
from agentpool.environment.folders import real_path
from agentpool.environment.sandbox.view import SandboxView
from agentpool.manifest.tools import SandboxConfig

PROGRAM = "/usr/bin/sandbox-exec"
ADVICE = "Start agentpool outside any other sandbox, because Seatbelt cannot nest. See docs/guides/sandbox.md."

_BASE_PROFILE = """
(version 1)
(deny default)
(allow process-exec process-fork file-read-metadata)
(allow signal process-info* (target same-sandbox))
(allow sysctl-read (sysctl-name-prefix "hw.") (sysctl-name-prefix "machdep.") (sysctl-name-prefix "kern.os")
    (sysctl-name "kern.argmax" "kern.hostname" "kern.maxfilesperproc" "kern.usrstack64" "kern.version"))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(allow file-read* (literal "/" "/dev/random" "/dev/urandom") (subpath "/private/var/db/timezone" "/private/var/select"))
(allow file-read* file-write-data (literal "/dev/null" "/dev/zero") (subpath "/dev/fd"))
"""
_NETWORK_PROFILE = """
(allow system-socket)
(allow network-bind network-inbound (local ip))
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))
(allow mach-lookup (global-name "com.apple.SystemConfiguration.DNSConfiguration" "com.apple.trustd.agent"))
"""
# macOS cannot tie a process to its parent, so a shell outside the sandbox ends the group when the daemon has gone.
_END_WITH_DAEMON = '(while kill -0 "$1" 2>/dev/null; do sleep 1; done; kill -9 0) & shift; exec "$@"'


@contextmanager
def prefix(program: str, view: SandboxView, config: SandboxConfig, cwd: Path) -> Generator[CommandPrefix]:
    with tempfile.TemporaryDirectory(prefix="agentpool-", ignore_cleanup_errors=True) as name:
        scratch = real_path(Path(name))
        # A later rule overrides an earlier one. So paths are sorted from the outside in, and a tie goes to the later.
        rules = dict.fromkeys([*view.toolchains.values(), *view.readable], "allow file-read*;deny file-write*")
        rules |= dict.fromkeys([*view.writable, scratch], "allow file-read* file-write*")
        rules |= dict.fromkeys(view.hidden, "deny file-read* file-write*")
        entries = [(rule, "subpath", path) for path, text in sorted(rules.items()) for rule in text.split(";")]
        entries += [("deny file-write-unlink", "literal", path) for path in view.unmovable]
        # Paths are parameters, so that a folder's name cannot change the profile.
        lines = [f'({rule} ({scope} (param "PATH{index}")))' for index, (rule, scope, _) in enumerate(entries)]
        parameters = [f"-DPATH{index}={path}" for index, (_, _, path) in enumerate(entries)]
        profile = _BASE_PROFILE + _NETWORK_PROFILE * view.network + "\n".join(lines)
        supervisor = ["/bin/sh", "-c", _END_WITH_DAEMON, "sh", str(os.getpid())]
        variables = ["/usr/bin/env", f"HOME={scratch}", f"TMPDIR={scratch}"]
        yield CommandPrefix([*supervisor, program, "-p", profile, *parameters, *variables])
