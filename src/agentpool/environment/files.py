"""Reads and writes a session's text files on the server's disk.

Only UTF-8 counts as text, and line endings and a byte order mark are kept, so that an edit changes no other byte.
`decoding.decode_text` is not used here, because a guessed encoding could not be written back safely.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
from pathlib import Path

from agentpool.errors import InvalidRequest

MAX_SIZE = 2 * 2**20
BOM = "\N{ZERO WIDTH NO-BREAK SPACE}"


def read_text(path: Path) -> str | None:
    """None if there is no such file. Raises `InvalidRequest` unless it is readable text of at most `MAX_SIZE`."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise InvalidRequest(f"{path} is {'a folder' if stat.S_ISDIR(status.st_mode) else 'not a regular file'}.")
        check_size(path, status.st_size)
        data = path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InvalidRequest(f"Cannot read {path}: {error.strerror}.") from error
    if b"\0" not in data:
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode()
    raise InvalidRequest(f"{path} is a binary file of {len(data):,} bytes, not UTF-8 text.")


def check_size(path: Path, size: int) -> None:
    if size > MAX_SIZE:
        raise InvalidRequest(f"{path} is too large: {size:,} bytes, and the limit is {MAX_SIZE:,}.")


def write_text(path: Path, text: str) -> None:
    """Replace or create a file atomically, keeping its mode. Raises `InvalidRequest` on failure."""
    temporary = path.with_name(f".agentpool-{secrets.token_hex(6)}.tmp")
    try:
        mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
        if mode is not None and not (mode & 0o222 and os.access(path, os.W_OK)):
            raise InvalidRequest(f"{path} is read-only.")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("xb") as file:
                if mode is not None:
                    temporary.chmod(mode)
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidRequest(f"Cannot write {path}: {error.strerror}.") from error


def match_line_endings(reference: str, text: str) -> str:
    """The text with the line ending that most lines of `reference` have."""
    if "\n" not in reference:
        return text
    text = text.replace("\r\n", "\n")
    return text.replace("\n", "\r\n") if 2 * reference.count("\r\n") > reference.count("\n") else text
