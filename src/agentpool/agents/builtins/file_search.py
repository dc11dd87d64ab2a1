"""The work behind the tools `list`, `glob` and `grep`. It blocks, so call it in a thread.

Patterns run on Rust's regex engine, which never backtracks.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic_core import SchemaError, SchemaValidator, core_schema

from agentpool.decoding import lines_of, well_formed
from agentpool.environment.files import read_text
from agentpool.environment.folders import SEARCH_TIMEOUT, SessionFolder, is_folder
from agentpool.errors import Forbidden, InvalidRequest, NotFound

MAX_RESULTS = 200
_MAX_ENTRIES = 1000
_MAX_PATTERN_LENGTH = 1000
_MAX_SHOWN_LENGTH = 300
_PIECE_LENGTH = 10_000  # matching holds the GIL, so a long line is searched in pieces
_PIECE_OVERLAP = 1000
_ANCHOR = re.compile(r"(?<![\\\[])[\^$]|\\[Az]")
_GLOB_PARTS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]", "{": "(?:", "}": ")", ",": "|"}


def list_folder(folder: SessionFolder, name: str) -> str:
    try:
        entries = folder.entries(_resolve_folder(folder, name))
    except OSError as error:
        raise InvalidRequest(f"Cannot list {name}: {error.strerror}.") from error
    lines = [path.name + ("/" if is_folder(path) else "") for path in entries[:_MAX_ENTRIES]]
    if len(entries) > _MAX_ENTRIES:
        lines.append(f"({len(entries) - _MAX_ENTRIES} more are left out. Use a pattern to find them.)")
    return "\n".join(lines) or "The folder is empty."


def glob(folder: SessionFolder, pattern: str, name: str) -> str:
    files = _matching_files(folder, _resolve_folder(folder, name), pattern, time.monotonic() + SEARCH_TIMEOUT)
    return _format_results(map(folder.name_of, files), "No file matches.")


def grep(folder: SessionFolder, pattern: str, name: str, include: str | None) -> str:
    matches, deadline = _compile(pattern, pattern), time.monotonic() + SEARCH_TIMEOUT
    start = folder.resolve(name)
    if not is_folder(start) and read_text(start) is None:
        raise NotFound(f"There is no file or folder {name}.")
    skipped: list[Path] = []
    long_lines: list[Path] = []

    def matching_lines() -> Iterator[str]:
        for path in _matching_files(folder, start, include or "*", deadline) if is_folder(start) else [start]:
            try:
                text = read_text(folder.resolve(str(path)) if path.is_symlink() else path) or ""
            except (Forbidden, InvalidRequest):
                skipped.append(path)
                continue
            for number, line in enumerate([] if folder.has_secret(text) else lines_of(text), 1):
                _check_deadline(deadline)
                is_long = len(line) > _PIECE_LENGTH
                if any(map(matches, _pieces(line, pattern, deadline))) if is_long else matches(line):
                    shown = f"{line[:_MAX_SHOWN_LENGTH]}…" if len(line) > _MAX_SHOWN_LENGTH else line
                    yield f"{folder.name_of(path)}:{number}: {shown}"
                elif is_long:
                    long_lines.append(path)

    found = _format_results(matching_lines(), "No line matches.")
    if long_lines:
        found += (
            f"\n({len(long_lines)} very long lines were searched in pieces, so a long or anchored match may be missed.)"
        )
    return f"{found}\n(Not searched: {len(skipped)} binary, huge or unreadable files.)" if skipped else found


def _pieces(line: str, pattern: str, deadline: float) -> Iterator[str]:
    """Overlapping pieces of a line. An anchored pattern gets only the first, since it would match at any edge."""
    for start in range(0, 1 if _ANCHOR.search(pattern) else len(line) - _PIECE_OVERLAP, _PIECE_LENGTH - _PIECE_OVERLAP):
        _check_deadline(deadline)
        yield line[start : start + _PIECE_LENGTH]


def _resolve_folder(folder: SessionFolder, name: str) -> Path:
    if not is_folder(path := folder.resolve(name)):
        raise NotFound(f"There is no folder {name}.")
    return path


def _matching_files(folder: SessionFolder, start: Path, pattern: str, deadline: float) -> Iterator[Path]:
    """A pattern without a slash matches file names at any depth."""
    if pattern.startswith("/") or ".." in pattern.split("/"):
        raise InvalidRequest("A pattern starts at `path`, and cannot be absolute or hold `..`.")
    regex = re.sub(r"(?s)\*\*/?|\[[^]]+\]|.", _glob_part, pattern.removeprefix("./"))
    matches = _compile(f"^(?:{regex})$", pattern)
    for path in folder.walk(start):
        _check_deadline(deadline)
        name = path.relative_to(start).as_posix() if "/" in pattern else path.name
        if matches(well_formed(name)) and not is_folder(path):
            yield path


def _glob_part(match: re.Match[str]) -> str:
    part = match[0]
    if part.startswith("[") and len(part) > 1:
        return "[^" + part[2:] if part[1] == "!" else part
    return _GLOB_PARTS.get(part) or f"\\x{{{ord(part):x}}}"


def _compile(regex: str, pattern: str) -> Callable[[str], bool]:
    if len(pattern) > _MAX_PATTERN_LENGTH:
        raise InvalidRequest(f"A pattern may have {_MAX_PATTERN_LENGTH} characters.")
    try:
        return SchemaValidator(core_schema.str_schema(pattern=regex, regex_engine="rust-regex")).isinstance_python
    except SchemaError as error:
        reason = str(error).splitlines()[-1].strip().removeprefix("error: ").removeprefix("SchemaError: ")
        raise InvalidRequest(f"{pattern!r} cannot be used as a pattern: {reason}") from None


def _check_deadline(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError


def _format_results(results: Iterator[str], if_empty: str) -> str:
    lines: list[str] = []
    try:
        for result in results:
            if len(lines) == MAX_RESULTS:
                lines.append(f"(These are only the first {MAX_RESULTS}. Narrow the search to see others.)")
                break
            lines.append(result)
    except TimeoutError:
        lines.append(f"(The search was stopped after {SEARCH_TIMEOUT} s, before its end. Narrow it.)")
    return "\n".join(lines) or if_empty
