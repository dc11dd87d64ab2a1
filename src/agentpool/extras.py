"""The command that installs a missing extra."""

from __future__ import annotations

import shlex
import sys
from importlib.util import find_spec


def install_advice(extra: str) -> str:
    """The end of an error message about a feature whose extra is missing.

    The command names this interpreter and the extra's libraries, not agentpool. So it needs no index that has
    agentpool, and cannot install another project of that name.
    """
    from importlib.metadata import requires  # slow to import

    entries = (entry.partition(";") for entry in requires("agentpool") or ())
    libraries = [library.strip() for library, _, marker in entries if f"extra == '{extra}'" in marker.replace('"', "'")]
    with_pip, with_uv = [sys.executable, "-m", "pip", "install"], ["uv", "pip", "install", "--python", sys.executable]
    return f"needs the '{extra}' extra; run: {shlex.join([*(with_pip if find_spec('pip') else with_uv), *libraries])}"
