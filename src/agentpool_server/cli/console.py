"""Printing. Results go to stdout and all else to stderr; what users and models wrote stays text."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Sequence
from datetime import datetime
from typing import TextIO

# What could move the cursor, restyle the terminal or reorder a line.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_RESULTS = sys.stdout  # kept, for commands that send the prints of users' code to stderr


def say(text: str = "", end: str = "\n") -> None:
    _write(_RESULTS, text + end)


def note(text: str = "", end: str = "\n") -> None:
    _write(sys.stderr, text + end)


def say_json(data: object) -> None:
    say(json.dumps(data, indent=2))


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def say_workspace_table(heading: tuple[str, ...] | None, rows: list[tuple[str, tuple[str, ...]]]) -> None:
    """Each row comes with its workspace, which is shown unless all are in the default one."""
    if all(workspace == "default" for workspace, _ in rows):
        say_table(*([heading] if heading else []), *(row for _, row in rows))
    else:
        say_table(*([("WORKSPACE", *heading)] if heading else []), *((workspace, *row) for workspace, row in rows))


def say_table(*rows: Sequence[str]) -> None:
    """Aligned columns, and one line for each row."""
    cells = [[" ".join(cell.splitlines()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def brief(text: str, width: int) -> str:
    """On one line, and cut off with dots if that is longer than `width`."""
    line = " ".join(text.split())
    return line if len(line) <= width else f"{line[: width - 3]}..."


def fit_for(stream: TextIO, text: str) -> str:
    """Escape what the stream cannot encode and, on a terminal, control characters."""
    if stream.isatty():
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))
    return text.encode(stream.encoding, "backslashreplace").decode(stream.encoding)


def _write(stream: TextIO, text: str) -> None:
    stream.write(fit_for(stream, text))
    stream.flush()
