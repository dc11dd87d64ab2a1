"""Serves a pool over the network and on stdio.

The names in `__all__` are the public API. They are imported on first use, so that the command line starts quickly.
"""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentpool_server.app import create_app

__all__ = ["create_app"]

# The A2A SDK reads this on import. Without it, the SDK traces every call and warns that its tracing is deprecated.
os.environ.setdefault("OTEL_INSTRUMENTATION_A2A_SDK_ENABLED", "false")


def __getattr__(name: str) -> Any:
    if name != "create_app":
        raise AttributeError(f"module 'agentpool_server' has no attribute {name!r}")
    return import_module("agentpool_server.app").create_app
