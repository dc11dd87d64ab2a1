"""Identifiers: a prefix that says what is named, the time, and enough randomness not to be guessed."""

from __future__ import annotations

import secrets
import time
from typing import Literal


def new_id(prefix: Literal["ses", "run", "msg", "call", "int", "proc"]) -> str:
    # The time comes first so that new rows land together at the end of an index.
    return f"{prefix}_{time.time_ns() // 1_000_000:012x}{secrets.token_hex(10)}"
