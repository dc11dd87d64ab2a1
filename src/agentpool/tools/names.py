"""Tool names that every provider accepts."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

_MAX_LENGTH = 64


@dataclass(frozen=True, slots=True)
class ToolOrigin:
    server: str
    """Tells the server from the agent's other servers, and is the same after a restart."""
    server_name: str | None
    tool: str


def is_valid_name(name: str) -> bool:
    return name == _clean(name) and 0 < len(name) <= _MAX_LENGTH


def assign_names(origins: Sequence[ToolOrigin], taken: Collection[str]) -> list[str]:
    """A distinct name for each tool, which does not depend on their order.

    When two servers offer one name neither keeps it, so that a stored call never reaches the other's tool.
    """
    exact = Counter(origin.tool for origin in origins)
    cleaned = Counter(_clean(origin.tool) for origin in origins)

    def name_for(origin: ToolOrigin) -> str:
        name = _clean(origin.tool)
        rivals = exact if name == origin.tool else cleaned
        if rivals[name] == 1 and name not in taken and is_valid_name(name):
            return name
        prefix = f"{_clean(origin.server_name)}_" if origin.server_name else ""
        suffix = "_" + hashlib.sha256(repr((origin.server, origin.tool)).encode()).hexdigest()[:8]
        return (prefix + name)[: _MAX_LENGTH - len(suffix)] + suffix

    return [name_for(origin) for origin in origins]


def _clean(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)
