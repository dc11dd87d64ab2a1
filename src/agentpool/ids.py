"""Identifiers, made of a prefix for the kind of object, a timestamp and 64 random bits."""

from __future__ import annotations

import hashlib
import json
import re
import secrets
import time
from typing import Literal


def new_id(prefix: Literal["ses", "run", "key", "fbk", "msg", "call", "int", "proc", "mem", "acct", "req"]) -> str:
    # The timestamp comes first, so that new rows are appended to an index. It includes a fraction of the
    # millisecond, so that ids sort in order of creation.
    milliseconds, nanoseconds = divmod(time.time_ns(), 1_000_000)
    return f"{prefix}_{milliseconds:012x}{nanoseconds >> 4:04x}{secrets.token_hex(8)}"


def is_session_id(name: str) -> bool:
    """Whether a name has the form of the id that `new_id` gives a session."""
    return re.fullmatch(r"ses_[0-9a-f]{32}", name) is not None


def timestamp_of(own_id: str) -> int:
    """The timestamp of an id from `new_id`, in milliseconds since 1970."""
    return int(own_id.partition("_")[2][:12], 16)


def stable_id(*parts: object) -> str:
    """An id that is the same in every process for the same JSON values."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
