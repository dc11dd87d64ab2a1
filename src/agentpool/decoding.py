"""Turns bytes of unknown encoding into text."""

from __future__ import annotations

# One code page for each script. With a second Latin one, a quarter of short Windows-1252 texts are taken for it.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252", "cp1251", "cp932", "gb18030", "big5", "cp949")


def decode_text(data: bytes) -> str | None:
    """The text in Unicode or in a common Windows code page, without a byte order mark. None if it is not text."""
    import chardet  # slow to import, and most runs have no file

    found = chardet.detect(data, max_bytes=len(data) or 1, include_encodings=_ENCODINGS, no_match_encoding=None)
    return found["encoding"] and data.decode(found["encoding"], errors="replace")
