"""A report as a page and as a spreadsheet. In both, what users and models wrote stays text."""

from __future__ import annotations

import csv
import io
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from agentpool.evals.reports import Report
from agentpool.messages import as_text

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def shown(value: Any) -> str:
    return "" if value is None else as_text(value)


def as_html(report: Report) -> str:
    """One file, which loads nothing and runs no script."""
    template = files("agentpool.evals").joinpath("report.html").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(report=report, shown=shown)


def as_csv(report: Report) -> str:
    """With the byte order mark by which a spreadsheet knows UTF-8."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    header = ["name", "split", "input", "expected_output", "output", "remarks", "score", *report.metrics]
    writer.writerow(map(_inert, [*header, "seconds", "tokens", "cost"]))
    for result in report.cases:
        case, usage = result.attempt.case, result.attempt.usage
        texts = case.name, case.split, case.input, case.expected_output, result.attempt.output, result.remarks
        scores = [result.scores[name].value if name in result.scores else None for name in report.metrics]
        spent = round(result.seconds, 3), usage.total_tokens, usage.cost
        writer.writerow([*(_inert(shown(value)) for value in texts), result.score, *scores, *spent])
    return "\ufeff" + text.getvalue()


def _inert(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
