"""The text of a file that a person wrote, however their editor saved it."""

from __future__ import annotations

import json
from pathlib import Path


def read_written(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, without a byte order mark and with `\\n` ending each line.

    Raises:
        OSError: The file cannot be read.
        UnicodeDecodeError: It has another encoding.
    """
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content))
    if "\0" in text:  # as when UTF-16 has no mark to be known by
        raise UnicodeDecodeError("utf-8", content, content.index(0), content.index(0) + 1, "a null character")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def line_of(error: UnicodeDecodeError) -> int:
    return error.object.count(b"\n", 0, error.start) + 1
