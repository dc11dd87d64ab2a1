"""How to get an optional feature's libraries."""

from __future__ import annotations

import shlex
import sys
from importlib.util import find_spec


def install_advice(extra: str) -> str:
    """The end of a sentence about a feature whose extra is missing.

    The command names the libraries and this interpreter. So it needs neither our source nor an index that has us, and
    cannot bring in another project of our name.
    """
    from importlib.metadata import requires  # slow to import

    entries = (entry.partition(";") for entry in requires("agentpool") or ())
    libraries = [library.strip() for library, _, marker in entries if f"extra == '{extra}'" in marker.replace('"', "'")]
    with_pip, with_uv = [sys.executable, "-m", "pip", "install"], ["uv", "pip", "install", "--python", sys.executable]
    return f"needs the '{extra}' extra; run: {shlex.join([*(with_pip if find_spec('pip') else with_uv), *libraries])}"
