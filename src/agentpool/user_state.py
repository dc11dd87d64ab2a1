"""Where agentpool keeps the files that belong to the operating system's user, and to no manifest."""

from __future__ import annotations

import os
from pathlib import Path


def _state_folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111 (never raises)
    return Path(state, "agentpool")


def admin_keys_folder() -> Path:
    return _state_folder() / "admin-keys"


def encryption_folder() -> Path:
    return _state_folder() / "encryption"


def models_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (never raises)
    return Path(cache, "agentpool", "models")
