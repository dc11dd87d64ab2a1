"""Turns bytes of unknown encoding, and strings that UTF-8 cannot encode, into valid text."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
# Windows-1252 is the only Latin one. Beside a second, short texts such as "£5" and "Tromsø" are detected wrongly.
_CODE_PAGES = ("cp1252", "cp1251", "koi8-r", "cp1253", "cp1255", "cp1256", "cp932", "gb18030", "big5", "cp949")


class DecodedText(NamedTuple):
    text: str
    guessed_encoding: str | None = None
    """The code page, for bytes that are not Unicode. The guess can be wrong, so whoever reads the text must be told."""


def decode_text(data: bytes) -> DecodedText | None:
    """Decode Unicode or a common code page, dropping a byte order mark. Returns None for binary data."""
    if b"\0" not in data:  # valid UTF-8 is never left to a guess
        with suppress(UnicodeDecodeError):
            return DecodedText(data.decode("utf-8-sig"))
    import chardet  # slow to import

    found = chardet.detect(data, include_encodings=_UNICODE + _CODE_PAGES, max_bytes=len(data), no_match_encoding=None)
    if (encoding := found["encoding"]) is None:
        return None
    return DecodedText(data.decode(encoding, "replace"), None if encoding.lower().startswith("utf") else encoding)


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
