"""Records as CSV that is safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from decimal import Decimal
from typing import Any

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # and their full-width forms


def csv_heading(columns: Sequence[str]) -> str:
    return ",".join(columns) + "\r\n"


def csv_rows(columns: Sequence[str], records: Iterable[Mapping[str, Any]]) -> str:
    """A line for each record. Text that a spreadsheet would evaluate gets a leading apostrophe."""
    lines = io.StringIO()
    csv.writer(lines).writerows([_cell(record[name]) for name in columns] for record in records)
    return lines.getvalue()


def plain_number(value: float | Decimal) -> str:
    """A number without an exponent, however small it is."""
    return f"{Decimal(str(value)):f}"


def _cell(value: object) -> str:
    match value:
        case None:
            return ""
        case str():
            is_formula = value.startswith(("\t", "\r")) or value.lstrip().startswith(_FORMULA_STARTS)
            return f"'{value}" if is_formula else value
        case date():
            return value.isoformat()
        case float() | Decimal():
            return plain_number(value)
        case _:
            return json.dumps(value, ensure_ascii=False, default=str)
