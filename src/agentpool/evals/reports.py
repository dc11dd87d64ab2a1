"""The results of an evaluation, and their export as JSON, HTML and CSV."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from statistics import fmean
from typing import Any

from jinja2 import Environment, StrictUndefined

from agentpool.evals.metrics import Attempt, Score
from agentpool.messages import Usage, as_json, as_text

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


@dataclass(frozen=True, slots=True)
class CaseResult:
    """One case's attempt and scores."""

    attempt: Attempt
    scores: Mapping[str, Score]
    """By metric name, for the metrics that apply."""
    error: str | None
    """Why the case has no score: its run or a metric failed."""
    seconds: float

    @property
    def score(self) -> float:
        return 0.0 if self.error else fmean(score.value for score in self.scores.values())

    @property
    def passed(self) -> bool:
        return self.score == 1

    @property
    def scoring_usage(self) -> Usage:
        """The model usage of its metrics, such as a judge."""
        return sum(self.attempt.charges, Usage())

    @property
    def remarks(self) -> str:
        """The error, or else the metrics' explanations."""
        return self.error or "; ".join(f"{name}: {s.reason}" for name, s in self.scores.items() if s.reason)

    def as_json(self) -> dict[str, Any]:
        attempt = self.attempt
        outcome = {"output": attempt.output, "score": self.score, "passed": self.passed, "scores": self.scores}
        cost = {"seconds": self.seconds, "usage": attempt.usage, "scoring_usage": self.scoring_usage}
        about = {"error": self.error, **cost, "run_id": attempt.run_id, "context": attempt.trace}
        return as_json(attempt.case) | as_json(outcome | about)


@dataclass(frozen=True, slots=True)
class Report:
    """The results of all cases of one evaluation."""

    name: str
    metrics: tuple[str, ...]
    cases: tuple[CaseResult, ...]
    """In the dataset's order."""

    @property
    def score(self) -> float:
        """The mean over all cases, with 0 for those that have an error."""
        return round(fmean(case.score for case in self.cases), 9)

    @property
    def scores(self) -> dict[str, float]:
        """Each metric's mean over the cases that it applies to, with 0 for those that have an error."""
        values = {
            name: [0 if c.error else c.scores[name].value for c in self.cases if c.error or name in c.scores]
            for name in self.metrics
        }
        return {name: fmean(found) for name, found in values.items() if found}

    @property
    def failures(self) -> list[CaseResult]:
        return [case for case in self.cases if not case.passed]

    @property
    def usage(self) -> Usage:
        return sum((case.attempt.usage for case in self.cases), Usage())

    @property
    def scoring_usage(self) -> Usage:
        """The model usage of the metrics, which is not included in `usage`."""
        return sum((case.scoring_usage for case in self.cases), Usage())

    def latency(self, percentile: float) -> float:
        """The latency in seconds at a percentile from 0 to 100."""
        seconds = sorted(case.seconds for case in self.cases)
        return seconds[max(math.ceil(len(seconds) * percentile / 100) - 1, 0)]

    @property
    def summary(self) -> str:
        errors = sum(case.error is not None for case in self.cases)
        scoring = f"; scoring {_format_usage(self.scoring_usage)}" if self.scoring_usage.total_tokens else ""
        return (
            f"score {self.score:.3f}, {len(self.cases) - len(self.failures)} of {len(self.cases)} passed, "
            f"{errors} with errors; {_format_usage(self.usage)}{scoring}; "
            f"latency {self.latency(50):.2f} s median, {self.latency(95):.2f} s p95"
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "score": self.score,
            "scores": self.scores,
            "passed": len(self.cases) - len(self.failures),
            "failed": len(self.failures),
            "usage": as_json(self.usage),
            "scoring_usage": as_json(self.scoring_usage),
            "latency": {"median": self.latency(50), "p95": self.latency(95)},
            "cases": [case.as_json() for case in self.cases],
        }


def cell_text(value: Any) -> str:
    return "" if value is None else as_text(value)


def as_html(report: Report) -> str:
    """A self-contained page without scripts. All text from users and models is escaped."""
    template = files("agentpool.evals").joinpath("report.html").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(report=report, cell_text=cell_text)


def as_csv(report: Report) -> str:
    """CSV with a byte order mark, which spreadsheets need in order to recognise UTF-8."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    header = ["name", "split", "input", "expected_output", "output", "remarks", "score", *report.metrics]
    writer.writerow(map(_escape_formula, [*header, "seconds", "tokens", "cost"]))
    for result in report.cases:
        case, usage = result.attempt.case, result.attempt.usage
        texts = case.name, case.split, case.input, case.expected_output, result.attempt.output, result.remarks
        scores = [result.scores[name].value if name in result.scores else None for name in report.metrics]
        spent = round(result.seconds, 3), usage.total_tokens, usage.cost
        writer.writerow([*(_escape_formula(cell_text(value)) for value in texts), result.score, *scores, *spent])
    return "\ufeff" + text.getvalue()


def _escape_formula(text: str) -> str:
    """Quote text that a spreadsheet would evaluate as a formula."""
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _format_usage(usage: Usage) -> str:
    return f"{usage.total_tokens} tokens, " + ("cost unknown" if usage.cost is None else f"${usage.cost:.4f}")
