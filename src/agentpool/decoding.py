"""Turns bytes of unknown encoding, and strings that UTF-8 cannot encode, into valid text."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple


class DecodedText(NamedTuple):
    text: str
    guessed_encoding: str | None = None
    """The code page, for bytes that are not Unicode. The guess can be wrong, so whoever reads the text must be told."""


def decode_text(data: bytes) -> DecodedText | None:
    """Decode Unicode or a code page in current use, dropping a byte order mark. Returns None for binary data."""
    if b"\0" not in data:  # valid UTF-8 is never left to a guess
        with suppress(UnicodeDecodeError):
            return DecodedText(data.decode("utf-8-sig"))
    import chardet  # slow to import

    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(data, encoding_era=era, max_bytes=len(data), prefer_superset=True, no_match_encoding=None)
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
