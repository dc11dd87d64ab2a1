"""Finding files by name and by content. Patterns run on Rust's regex engine, which never backtracks."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from pydantic_core import SchemaError, SchemaValidator, core_schema

from agentpool.environment.files import lines_of, read_text
from agentpool.environment.folders import SEARCH_TIME, SessionFolder, is_folder
from agentpool.errors import InvalidRequest, NotFound
from agentpool.messages import well_formed

MAX_RESULTS = 200
MAX_ENTRIES = 1000
_LONGEST_PATTERN = 1000
_SHOWN = 300
_SEARCHED = 10_000  # of a line: matching holds the interpreter's lock, so each match must be short
_OVERLAP = 1000
_ANCHOR = re.compile(r"(?<![\\\[])[\^$]|\\[Az]")
_GLOB_PARTS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]", "{": "(?:", "}": ")", ",": "|"}


def list_folder(folder: SessionFolder, name: str) -> str:
    try:
        entries = folder.entries(_subfolder(folder, name))
    except OSError as error:
        raise InvalidRequest(f"Cannot list {name}: {error.strerror}.") from error
    lines = [path.name + ("/" if is_folder(path) else "") for path in entries[:MAX_ENTRIES]]
    if len(entries) > MAX_ENTRIES:
        lines.append(f"({len(entries) - MAX_ENTRIES} more are left out. Use a pattern to find them.)")
    return "\n".join(lines) or "The folder is empty."


def glob(folder: SessionFolder, pattern: str, name: str) -> str:
    files = _files(folder, _subfolder(folder, name), pattern, time.monotonic() + SEARCH_TIME)
    return _gather(map(folder.name_of, files), "No file matches.")


def grep(folder: SessionFolder, pattern: str, name: str, include: str | None) -> str:
    matches, deadline = _compile(pattern, pattern), time.monotonic() + SEARCH_TIME
    start = folder.resolve(name)
    if not is_folder(start) and read_text(start) is None:
        raise NotFound(f"There is no file or folder {name}.")
    skipped: list[Path] = []
    long_lines: list[Path] = []

    def hits() -> Iterator[str]:
        for path in _files(folder, start, include or "*", deadline) if is_folder(start) else [start]:
            try:
                text = read_text(path) or ""
            except InvalidRequest:
                skipped.append(path)
                continue
            for number, line in enumerate([] if folder.withholds(text) else lines_of(text), 1):
                _check(deadline)
                if any(map(matches, _pieces(line, pattern, deadline))) if len(line) > _SEARCHED else matches(line):
                    yield f"{folder.name_of(path)}:{number}: {line[:_SHOWN]}{'…' * (len(line) > _SHOWN)}"
                elif len(line) > _SEARCHED:
                    long_lines.append(path)

    found = _gather(hits(), "No line matches.")
    if long_lines:
        found += (
            f"\n({len(long_lines)} very long lines were searched in pieces, so a long or anchored match may be missed.)"
        )
    return f"{found}\n(Not searched: {len(skipped)} binary, huge or unreadable files.)" if skipped else found


def _pieces(line: str, pattern: str, deadline: float) -> Iterator[str]:
    """Overlapping ones. A pattern with an anchor gets only the first, since it would match at the edge of any."""
    for start in range(0, 1 if _ANCHOR.search(pattern) else len(line) - _OVERLAP, _SEARCHED - _OVERLAP):
        _check(deadline)
        yield line[start : start + _SEARCHED]


def _subfolder(folder: SessionFolder, name: str) -> Path:
    if not is_folder(path := folder.resolve(name)):
        raise NotFound(f"There is no folder {name}.")
    return path


def _files(folder: SessionFolder, start: Path, pattern: str, deadline: float) -> Iterator[Path]:
    """A pattern without a slash is for a file's name, at any depth."""
    if pattern.startswith("/") or ".." in pattern.split("/"):
        raise InvalidRequest("A pattern starts at `path`, and cannot be absolute or hold `..`.")
    regex = re.sub(r"(?s)\*\*/?|\[[^]]+\]|.", _glob_part, pattern.removeprefix("./"))
    matches = _compile(f"^(?:{regex})$", pattern)
    for path in folder.walk(start):
        _check(deadline)
        name = path.relative_to(start).as_posix() if "/" in pattern else path.name
        if matches(well_formed(name)) and not is_folder(path):
            yield path


def _glob_part(match: re.Match[str]) -> str:
    part = match[0]
    if part.startswith("[") and len(part) > 1:
        return "[^" + part[2:] if part[1] == "!" else part
    return _GLOB_PARTS.get(part) or f"\\x{{{ord(part):x}}}"


def _compile(regex: str, written: str) -> Callable[[str], bool]:
    if len(written) > _LONGEST_PATTERN:
        raise InvalidRequest(f"A pattern may have {_LONGEST_PATTERN} characters.")
    try:
        return SchemaValidator(core_schema.str_schema(pattern=regex, regex_engine="rust-regex")).isinstance_python
    except SchemaError as error:
        reason = str(error).splitlines()[-1].strip().removeprefix("error: ").removeprefix("SchemaError: ")
        raise InvalidRequest(f"{written!r} cannot be used as a pattern: {reason}") from None


def _check(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError


def _gather(results: Iterator[str], nothing: str) -> str:
    lines: list[str] = []
    try:
        for result in results:
            if len(lines) == MAX_RESULTS:
                lines.append(f"(These are only the first {MAX_RESULTS}. Narrow the search to see others.)")
                break
            lines.append(result)
    except TimeoutError:
        lines.append(f"(The search was stopped after {SEARCH_TIME} s, before its end. Narrow it.)")
    return "\n".join(lines) or nothing
