"""Turns bytes of unknown encoding, and strings that UTF-8 cannot encode, into valid text."""

from __future__ import annotations

import logging
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger(__name__)

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# One code page for each script. With a second Latin one, a quarter of short Windows-1252 texts are detected wrongly.
_CODE_PAGES = ("cp1252", "cp1251", "cp932", "gb18030", "big5", "cp949")


def decode_text(data: bytes, path: Path | None = None) -> str | None:
    """Decode Unicode or a common Windows code page, dropping a byte order mark. Returns None for binary data.

    A code page is only a guess, so if `path` is given, a warning names the file.
    """
    if b"\0" not in data:  # valid UTF-8 is never left to a guess
        with suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig")
    import chardet  # slow to import

    candidates = _UNICODE + _CODE_PAGES
    detected = chardet.detect(data, max_bytes=len(data), include_encodings=candidates, no_match_encoding=None)
    encoding = detected["encoding"]
    if path and encoding and not encoding.lower().startswith("utf"):
        logger.warning("%s is not UTF-8, and is read as %s. If that is wrong, save it as UTF-8.", path, encoding)
    return encoding and data.decode(encoding, errors="replace")


def well_formed(text: str) -> str:
    """Join surrogate pairs and replace lone surrogates, which UTF-8 cannot encode.

    Errors, `as_json`, the transcript and the parts of a message apply this themselves, so their callers need not.
    """
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def repair_fields(record: object, *names: str) -> None:
    """Apply `well_formed` to those of a frozen dataclass's named fields that hold text. For `__post_init__`."""
    for name in names:
        if isinstance(value := getattr(record, name), str) and not value.isascii():
            object.__setattr__(record, name, well_formed(value))


def lines_of(text: str) -> list[str]:
    """The lines as an editor numbers them. `str.splitlines` would also break at form feeds."""
    text = text.removeprefix("\N{BYTE ORDER MARK}").replace("\r\n", "\n")
    return text.removesuffix("\n").split("\n") if text else []
