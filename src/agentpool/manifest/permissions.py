"""What a tool does to the world, and whom it runs for."""

from __future__ import annotations

from typing import Literal

Category = Literal["read_only", "write", "external", "admin"]

PermissionLevel = Literal["basic", "standard", "admin"]
"""From the lowest to the highest."""

LEVEL_DESCRIPTION = "The least level that a caller needs. Default: basic to read, admin for that category, or standard."
