"""Terminal output. Results go to stdout and everything else to stderr. Control characters are escaped."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, TextIO, cast

from agentpool.errors import InvalidRequest
from agentpool_server.shared.csv_export import csv_heading, csv_rows, plain_number

# Characters that could move the cursor, restyle the terminal or reorder a line.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_RESULTS = sys.stdout  # saved, because some commands redirect `sys.stdout` to stderr for user code


def print_result(text: str = "", end: str = "\n") -> None:
    _write(_RESULTS, text + end)


def print_note(text: str = "", end: str = "\n") -> None:
    _write(sys.stderr, text + end)


def print_json(data: object) -> None:
    """Print any value, such as a record of the pool, as JSON."""
    from agentpool.messages import as_json

    print_result(json.dumps(as_json(data), indent=2))


def print_records(
    records: Sequence[Mapping[str, Any]], columns: Sequence[str], *, as_json: bool, as_csv: bool = False, empty: str
) -> None:
    """Print records whole as JSON, or these columns of them as CSV or as a table. `empty` replaces an empty table."""
    if as_json and as_csv:
        raise InvalidRequest("Give --json or --csv, not both.")
    if as_json:
        print_json(records)
    elif as_csv:
        print_result(csv_heading(columns) + csv_rows(columns, records), end="")
    else:
        print_record_table([{name: record[name] for name in columns} for record in records], empty=empty)


def print_record_table(records: Sequence[Mapping[str, Any]], *, empty: str, with_heading: bool = True) -> None:
    """Print a column for each key of the records. That of `workspace` is left out if all are `default`."""
    if not records:
        print_note(empty)
        return
    shown = [name for name in records[0] if name != "workspace" or any(r[name] != "default" for r in records)]
    heading = [[name.replace("_", " ").upper() for name in shown]] if with_heading else []
    print_table(*heading, *([_table_cell(record[name]) for name in shown] for record in records))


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


def _table_cell(value: object) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case float():
            return plain_number(value)
        case datetime():
            return f"{value.astimezone():%Y-%m-%d %H:%M}"
        case tuple() | list():
            return ",".join(map(_table_cell, cast("Sequence[object]", value))) or "-"
        case dict():
            return truncate(json.dumps(value, ensure_ascii=False), 120)
        case _:
            return str(value)


def _write(stream: TextIO, text: str) -> None:
    stream.write(escape_for(stream, text))
    stream.flush()
