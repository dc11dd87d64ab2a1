"""Reads and writes a session's text files on the server's disk.

Only UTF-8 counts as text, and line endings and a byte order mark are kept, so that an edit changes no other byte.
`decoding.decode_text` is not used here, because a guessed encoding could not be written back safely.

Every path here must be real, that is, free of links. No link is followed, because a shell command may have put one in
the place of a file or folder since the path was checked.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import stat
from collections.abc import Generator
from functools import partial
from pathlib import Path

from agentpool.errors import InvalidRequest

MAX_SIZE = 2 * 2**20
BOM = "\N{ZERO WIDTH NO-BREAK SPACE}"

_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)
_NO_WAIT = getattr(os, "O_NONBLOCK", 0)  # opening a pipe would wait for ever
_PASS_THROUGH = getattr(os, "O_PATH", os.O_RDONLY)  # on Linux this needs no permission to list the folder


@contextlib.contextmanager
def open_parent(path: Path, *, create: bool = False) -> Generator[tuple[int | None, str]]:
    """A descriptor of the path's folder, and the name in it. `create` makes missing folders. Raises `OSError`."""
    if os.open not in os.supports_dir_fd:  # Windows, where no shell command runs
        if create:
            path.parent.mkdir(parents=True, exist_ok=True)
        yield None, str(path)
        return
    folder = os.open(path.anchor, _PASS_THROUGH)
    try:
        for name in path.parts[1:-1]:
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            outer, folder = folder, os.open(name, _PASS_THROUGH | os.O_DIRECTORY | _NO_FOLLOW, dir_fd=folder)
            os.close(outer)
        yield folder, path.name or "."
    finally:
        os.close(folder)


def open_path(path: Path | str, flags: int = os.O_RDONLY) -> int:
    """A descriptor of a file or folder. Raises `OSError`."""
    with open_parent(Path(path)) as (folder, name):
        return os.open(name, flags | _NO_FOLLOW | _NO_WAIT, dir_fd=folder)


def list_entries(folder: Path) -> list[tuple[str, bool]]:
    """The sorted names in a folder, each with whether it is a folder and no link. Raises `OSError`."""
    with contextlib.ExitStack() as stack:
        source: Path | int = folder
        if os.scandir in os.supports_fd:
            stack.callback(os.close, source := open_path(folder))
        entries = stack.enter_context(os.scandir(source))
        return sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)


def read_text(path: Path) -> str | None:
    """None if there is no such file. Raises `InvalidRequest` unless it is readable text of at most `MAX_SIZE`."""
    try:
        with open(path, "rb", opener=open_path) as file:
            if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                raise InvalidRequest(f"{path} is not a regular file.")
            check_size(path, status.st_size)
            data = file.read()
    except FileNotFoundError:
        return None
    except IsADirectoryError:
        raise InvalidRequest(f"{path} is a folder.") from None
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
    try:
        with open_parent(path, create=True) as (folder, name):
            mode = None
            with contextlib.suppress(FileNotFoundError):
                mode = stat.S_IMODE(os.lstat(name, dir_fd=folder).st_mode)
                if not (mode & 0o222 and os.access(name, os.W_OK, dir_fd=folder)):
                    raise InvalidRequest(f"{path} is read-only.")
            _replace_file(folder, name, text.encode(), mode)
    except OSError as error:
        raise InvalidRequest(f"Cannot write {path}: {error.strerror}.") from error


def delete_file(path: Path) -> None:
    """Raises `InvalidRequest` on failure."""
    try:
        with open_parent(path) as (folder, name):
            os.unlink(name, dir_fd=folder)
    except OSError as error:
        raise InvalidRequest(f"Cannot delete {path}: {error.strerror}.") from error


def _replace_file(folder: int | None, name: str, data: bytes, mode: int | None) -> None:
    temporary = Path(name).with_name(f".agentpool-{secrets.token_hex(6)}.tmp")
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=0o666, dir_fd=folder)) as file:
            if mode is not None and folder is not None:
                os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary, dir_fd=folder)


def match_line_endings(reference: str, text: str) -> str:
    """The text with the line ending that most lines of `reference` have."""
    if "\n" not in reference:
        return text
    text = text.replace("\r\n", "\n")
    return text.replace("\n", "\r\n") if 2 * reference.count("\r\n") > reference.count("\n") else text
