"""Terminal output. Results go to stdout and everything else to stderr. Control characters are escaped."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Sequence
from datetime import datetime
from typing import TextIO

# Characters that could move the cursor, restyle the terminal or reorder a line.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_RESULTS = sys.stdout  # saved, because some commands redirect `sys.stdout` to stderr for user code


def print_result(text: str = "", end: str = "\n") -> None:
    _write(_RESULTS, text + end)


def print_note(text: str = "", end: str = "\n") -> None:
    _write(sys.stderr, text + end)


def print_json(data: object) -> None:
    print_result(json.dumps(data, indent=2))


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def print_workspace_table(heading: tuple[str, ...] | None, rows: list[tuple[str, tuple[str, ...]]]) -> None:
    """Print rows that each come with a workspace. Its column is left out if all are `default`."""
    if all(workspace == "default" for workspace, _ in rows):
        print_table(*([heading] if heading else []), *(row for _, row in rows))
    else:
        print_table(*([("WORKSPACE", *heading)] if heading else []), *((workspace, *row) for workspace, row in rows))


def print_table(*rows: Sequence[str]) -> None:
    """Print aligned columns, one line for each row."""
    cells = [[" ".join(cell.splitlines()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print_result("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def truncate(text: str, width: int) -> str:
    """Collapse text to one line, and truncate it to `width`."""
    line = " ".join(text.split())
    return line if len(line) <= width else f"{line[: width - 3]}..."


def escape_for(stream: TextIO, text: str) -> str:
    """Escape what the stream cannot encode and, on a terminal, control characters."""
    if stream.isatty():
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))
    return text.encode(stream.encoding, "backslashreplace").decode(stream.encoding)


def _write(stream: TextIO, text: str) -> None:
    stream.write(escape_for(stream, text))
    stream.flush()
