"""Searches files of any size and type for the server's secrets. A file is read again only after it has changed."""

from __future__ import annotations

import errno
import os
import threading
import time
import zlib
from functools import lru_cache

from agentpool.environment.files import open_path

_CHUNK = 2**20
_TAIL = 4096


class SecretSearch:
    """The search of one file. It keeps its place, both past a deadline and in a log that grows."""

    def __init__(self, path: str, secrets: tuple[str, ...]) -> None:
        self._path = path
        self._secrets = secrets
        self._lock = threading.Lock()
        self._version: tuple[int, int] | None = None
        self._offset = self._tail_checksum = 0
        self._is_text = True
        self._found: bool | None = None

    def finds_secret(self, version: tuple[int, int], deadline: float) -> bool:
        """`version` is the file's inode, and a number that differs after each change.

        Raises:
            TimeoutError: The deadline passed. The next call continues the search.
            OSError: The file cannot be read.
        """
        with self._lock:
            if version != self._version or self._found is None:
                file = open_path(self._path)
                try:
                    if version != self._version and not self._was_appended_to(file, version):
                        self._offset, self._is_text = 0, True
                    self._version, self._found = version, None
                    self._found = self._search(file, deadline)
                    self._tail_checksum = self._checksum_before_offset(file)
                finally:
                    os.close(file)
            return self._found

    def _was_appended_to(self, file: int, version: tuple[int, int]) -> bool:
        """Only large text counts. Other formats, such as a database's, also change in place as they grow."""
        is_same_text = self._found is False and self._is_text and self._version and self._version[0] == version[0]
        has_grown = is_same_text and _CHUNK < self._offset < os.fstat(file).st_size
        return bool(has_grown) and self._checksum_before_offset(file) == self._tail_checksum

    def _checksum_before_offset(self, file: int) -> int:
        return zlib.crc32(os.pread(file, _TAIL, self._offset - _TAIL)) if self._offset > _CHUNK else 0

    def _search(self, file: int, deadline: float) -> bool:
        narrow, wide = _encoded(self._secrets)
        overlap = max(map(len, (*narrow, *wide)))
        while (start := _next_data(file, self._offset)) is not None:
            if time.monotonic() > deadline:
                raise TimeoutError
            repeated = min(start, overlap)
            data = os.pread(file, repeated + _CHUNK, start - repeated)
            if len(data) <= repeated:
                break
            is_text = b"\0" not in data
            if any(secret in data for secret in (narrow if is_text else (*narrow, *wide))):
                return True
            self._offset, self._is_text = start - repeated + len(data), self._is_text and is_text
        return False


@lru_cache(50_000)
def search_of(path: str, secrets: tuple[str, ...]) -> SecretSearch:
    return SecretSearch(path, secrets)


@lru_cache(8)
def _encoded(secrets: tuple[str, ...]) -> tuple[set[bytes], set[bytes]]:
    """The secrets in UTF-8, and in UTF-16. Without the outer zeros, ASCII is the same in both byte orders."""
    wide = (secret.encode(order, "surrogatepass") for secret in secrets for order in ("utf-16-le", "utf-16-be"))
    return {secret.encode(errors="surrogateescape") for secret in secrets}, {secret.strip(b"\0") for secret in wide}


def _next_data(file: int, offset: int) -> int | None:
    """Skips the holes of a sparse file, which a command can make of any size. None at the end."""
    try:
        return os.lseek(file, offset, os.SEEK_DATA)
    except OSError as error:
        return None if error.errno == errno.ENXIO else offset
