"""Reads the text of a document, and splits it into chunks: passages that stay within one page and one section.

A reader writes headings as Markdown does, and ends each paragraph with an empty line.
"""

from __future__ import annotations

import io
import math
import re
import threading
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import cache
from html.parser import HTMLParser
from importlib.util import find_spec
from typing import Any, NamedTuple

from agentpool.decoding import decode_text, well_formed
from agentpool.extras import install_advice
from agentpool.ids import stable_id
from agentpool.search_terms import terms
from agentpool.store.knowledge import Chunk

MAX_TEXT_SIZE = 200_000_000
"""The most bytes that a compressed file may unpack to."""

_ENCRYPTED = "It is encrypted. Save a copy without a password."
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_PDFIUM = threading.Lock()  # PDFium is not thread-safe

MAX_CHUNK_LENGTH = 1500
"""In characters. That is a few paragraphs, and about what a small embedder takes in."""

_MAX_HEADING_LENGTH = 120
_HEADING_OR_FENCE = re.compile(r"^(?:(?P<level>#{1,6})[ \t]+(?P<title>\S.*)|[ \t]*(?P<fence>```|~~~)[^`\n]*)$", re.M)
# From the best place for a cut to the worst: a paragraph, a sentence, a line, a word.
_BOUNDARIES = tuple(map(re.compile, (r"\n\s*\n", r"[.!?]\s|[\u3002\uff01\uff1f]", r"\n", r"\s")))


class UnreadableDocument(Exception):
    """The message says why, and what to do."""


class DocumentText(NamedTuple):
    pages: list[tuple[int | None, str]]
    """Each page's number, from 1, and its text. Only a PDF has numbers."""
    warning: str | None = None
    """Why some of the text may be missing or wrong."""


def _read_plain(data: bytes) -> DocumentText:
    if (decoded := decode_text(data)) is None:
        raise UnreadableDocument("It is not text. Save it as UTF-8.")
    guess = decoded.guessed_encoding
    warning = guess and f"It is not Unicode, and was read as {guess}. If letters look wrong, save it as UTF-8."
    return DocumentText([(None, decoded.text)], warning)


def _read_html(data: bytes) -> DocumentText:
    source = _read_plain(data)
    with closing(_HtmlText()) as parser:
        parser.feed(source.pages[0][1])
    text = re.sub(r" *\n[ |]*", "\n", re.sub(r" {2,}", " ", "".join(parser.pieces)))
    return DocumentText([(None, text)], source.warning)


class _HtmlText(HTMLParser):
    """Collects the text that a reader of the page sees, without its navigation."""

    _SKIPPED = frozenset(["script", "style", "template", "nav", "svg", "noscript"])
    _BLOCKS = re.compile("p|div|section|article|main|header|footer|aside|blockquote|pre|table|[oud]l|title|h[1-6]")

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._skipping: list[str] = []

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag in self._SKIPPED:
            self._skipping.append(tag)
        elif self._skipping:
            return
        elif re.fullmatch("h[1-6]|title", tag):
            self.pieces.append(f"\n\n{'#' * (1 if tag == 'title' else int(tag[1]))} ")
        elif self._BLOCKS.fullmatch(tag):
            self.pieces.append("\n\n")
        elif tag in ("br", "hr", "li", "tr", "dt", "dd", "option", "summary", "caption", "figcaption"):
            self.pieces.append("\n")
        elif tag in ("td", "th"):
            self.pieces.append(" | ")

    def handle_endtag(self, tag: str) -> None:
        if tag in self._skipping:
            self._skipping.remove(tag)
        elif self._BLOCKS.fullmatch(tag) and not self._skipping:
            self.pieces.append("\n\n")

    def handle_data(self, data: str) -> None:
        if not self._skipping:
            self.pieces.append(re.sub(r"\s+", " ", data))


def _read_pdf(data: bytes) -> DocumentText:
    import pypdfium2  # pyright: ignore[reportMissingTypeStubs]

    pdfium: Any = pypdfium2
    pages: list[tuple[int | None, str]] = []
    scanned: list[str] = []
    with _PDFIUM:
        try:
            document = pdfium.PdfDocument(data)
        except pdfium.PdfiumError as error:
            if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                raise UnreadableDocument(_ENCRYPTED) from None
            raise
        with closing(document):
            for number in range(1, len(document) + 1):
                with closing(document[number - 1]) as page, closing(page.get_textpage()) as layer:
                    # PDFium marks the hyphen of a word that continues on the next line.
                    if text := re.sub("[\x02\ufffe]", "", layer.get_text_range()).strip():
                        pages.append((number, text))
                    elif any(page.get_objects()):
                        scanned.append(str(number))
    if scanned and not pages:
        raise UnreadableDocument("It has no text, and may be scanned. Run it through OCR.")
    listed = ", ".join(scanned[:10]) + ", ..." * (len(scanned) > 10)
    return DocumentText(pages, f"These pages have no text, and may be scanned: {listed}." if scanned else None)


def _read_docx(data: bytes) -> DocumentText:
    import docx

    if data.startswith(_OLE_SIGNATURE):
        raise UnreadableDocument("It is encrypted, or in Word's old format. Save it as DOCX, without a password.")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_TEXT_SIZE:
            raise UnreadableDocument(f"It unpacks to more than {MAX_TEXT_SIZE:,} bytes. Split it.")
    document: Any = docx.Document(io.BytesIO(data))
    styles = ((style.style_id, re.fullmatch(r"Title|Heading ([1-6])", style.name or "")) for style in document.styles)
    marks = {style_id: "#" * int(found[1] or 1) + " " for style_id, found in styles if found}
    # By XPath, since python-docx's own lists leave out tracked insertions, content controls and text boxes.
    blocks = document.element.xpath("w:body//*[self::w:p or self::w:tr][not(ancestor::w:p or ancestor::w:tr)]")
    texts = (marks.get("".join(block.xpath("w:pPr/w:pStyle/@w:val")), "") + _docx_text(block) for block in blocks)
    return DocumentText([(None, "\n\n".join(texts))])


def _docx_text(element: Any) -> str:
    """The text of a paragraph or of a table's row, as it reads with all tracked changes accepted."""
    match element.tag.rpartition("}")[2] if isinstance(element.tag, str) else "":
        case "t":
            return element.text or ""
        case "tab" | "br" | "cr":
            return " "
        case "noBreakHyphen":
            return "-"
        case "" | "pPr" | "del" | "moveFrom" | "Fallback":
            return ""
        case "tr":
            return " | ".join(filter(None, map(_docx_text, element)))
        case "tc" | "tbl" | "txbxContent":
            return " ".join(filter(None, map(_docx_text, element)))
        case _:
            return "".join(map(_docx_text, element))


READERS: dict[str, Callable[[bytes], DocumentText]] = {
    **dict.fromkeys((".md", ".markdown", ".mdx", ".txt", ".text", ".rst"), _read_plain),
    **dict.fromkeys((".html", ".htm", ".xhtml"), _read_html),
    ".pdf": _read_pdf,
    ".docx": _read_docx,
}
"""By the file's suffix, in lower case."""

_LIBRARIES = {".pdf": "pypdfium2", ".docx": "docx"}


@cache
def why_unsupported(suffix: str) -> str | None:
    """Why files with this suffix cannot be read on this machine, or None if they can."""
    if suffix not in READERS:
        return "Its format is not supported. Save it as Markdown, text, HTML, PDF or DOCX."
    if suffix in _LIBRARIES and not find_spec(_LIBRARIES[suffix]):
        return f"Reading it {install_advice('knowledge')}"
    return None


def read_document(suffix: str, data: bytes) -> DocumentText:
    """Raises `UnreadableDocument`."""
    try:
        document = READERS[suffix](data)
    except UnreadableDocument:
        raise
    except Exception as error:  # the libraries raise errors of many kinds for a damaged file
        raise UnreadableDocument(f"It is damaged, or is not a {suffix} file ({type(error).__name__}).") from error
    pages = [(page, _normalize_whitespace(text)) for page, text in document.pages]
    if not any(text.strip() for _, text in pages):
        raise UnreadableDocument("It has no text.")
    return DocumentText(pages, document.warning)


def _normalize_whitespace(text: str) -> str:
    return re.sub(r"\n{3,}", "\n\n", re.sub(r"\r\n?|\f", "\n", well_formed(text).replace("\0", "")))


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
    """Split a text into pieces of about equal length, so that the last is not very short."""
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
