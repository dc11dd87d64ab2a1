"""What agentpool keeps for the user of the operating system, outside any manifest's folder."""

from __future__ import annotations

import os
from pathlib import Path


def admin_keys_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111 (never raises)
    return Path(state, "agentpool", "admin-keys")
