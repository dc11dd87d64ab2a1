"""Splits a document into chunks: passages that stay within one page and one section."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator

from agentpool.ids import stable_id
from agentpool.search_terms import terms
from agentpool.store.knowledge import Chunk

MAX_CHUNK_LENGTH = 1500
"""In characters. That is a few paragraphs, and about what a small embedder takes in."""

_MAX_HEADING_LENGTH = 120
_HEADING_OR_FENCE = re.compile(r"^(?:(?P<level>#{1,6})[ \t]+(?P<title>\S.*)|[ \t]*(?P<fence>```|~~~)[^`\n]*)$", re.M)
# From the best place for a cut to the worst: a paragraph, a sentence, a line, a word.
_BOUNDARIES = tuple(map(re.compile, (r"\n\s*\n", r"[.!?]\s|[\u3002\uff01\uff1f]", r"\n", r"\s")))


def chunks_of(title: str, pages: Iterable[tuple[int | None, str]], language: str) -> list[Chunk]:
    """A chunk is also found by the document's `title`, and by the headings above it."""
    return [
        Chunk(stable_id(page, section, text, language), page, section or None, text, " ".join(found))
        for page, page_text in pages
        for section, body in _sections(page_text)
        for text in _split(body)
        if (found := terms(f"{title} {section} {text}", language))
    ]


def _sections(text: str) -> Iterator[tuple[str, str]]:
    """Each section's path of headings, and its text. A heading with no text of its own joins the next section."""
    headings: dict[int, str] = {}
    start = body_start = 0
    fence = None
    for found in _HEADING_OR_FENCE.finditer(text):
        if found["fence"] and fence in (None, found["fence"]):
            fence = None if fence else found["fence"]
        if fence or not found["level"]:
            continue
        if text[body_start : found.start()].strip():
            yield " > ".join(headings.values()), text[start : found.start()]
            start = found.start()
        level, body_start = len(found["level"]), found.end()
        headings = {outer: title for outer, title in headings.items() if outer < level}
        headings[level] = found["title"].rstrip(" \t#")[:_MAX_HEADING_LENGTH]
    yield " > ".join(headings.values()), text[start:]


def _split(text: str) -> Iterator[str]:
    """Pieces of about equal length, so that none is a scrap."""
    text, start = text.strip(), 0
    while (rest := len(text) - start) > MAX_CHUNK_LENGTH:
        length = rest // math.ceil(rest / MAX_CHUNK_LENGTH)
        end = _cut(text, start + length * 2 // 3, start + length, start + min(length * 4 // 3, MAX_CHUNK_LENGTH))
        if piece := text[start:end].strip():
            yield piece
        start = end
    if piece := text[start:].strip():
        yield piece


def _cut(text: str, earliest: int, ideal: int, latest: int) -> int:
    for boundary in _BOUNDARIES:
        if places := [found.end() for found in boundary.finditer(text, earliest, latest)]:
            return min(places, key=lambda place: abs(place - ideal))
    return ideal
