"""Identifiers: a prefix that says what is named, the time, and enough randomness not to be guessed."""

from __future__ import annotations

import secrets
import time
from typing import Literal


def new_id(prefix: Literal["ses", "run", "fbk", "msg", "call", "int", "proc"]) -> str:
    # The time comes first, so that new rows land together at the end of an index, and to a fraction of the
    # millisecond, so that ids sort in the order in which they were made.
    milliseconds, nanoseconds = divmod(time.time_ns(), 1_000_000)
    return f"{prefix}_{milliseconds:012x}{nanoseconds >> 4:04x}{secrets.token_hex(8)}"


def made_at(own_id: str) -> int:
    """When one of these ids was made, in milliseconds since 1970."""
    return int(own_id.partition("_")[2][:12], 16)
