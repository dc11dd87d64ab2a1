"""Metrics, which score an attempt from 0 to 1. A metric returns None for a case that it does not apply to."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, cast

from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_evals.evaluators.llm_as_a_judge import judge_input_output, judge_input_output_expected

from agentpool.evals.datasets import Case, parse_cell
from agentpool.messages import Usage, as_dict, as_json, as_text
from agentpool.models.message_conversion import stored_usage
from agentpool.models.metering import metered
from agentpool.runs.traces import Trace

RUBRIC = "The output answers the input correctly. If there is an expected output, it says the same in substance."


@dataclass(frozen=True, slots=True)
class Attempt:
    """The result of running one case. If `error` is set, there is no `output`."""

    case: Case
    output: Any = None
    error: str | None = None
    trace: Trace = field(default_factory=Trace)
    usage: Usage = field(default_factory=Usage)
    run_id: str | None = None
    charges: list[Usage] = field(default_factory=list[Usage])
    """A metric that calls a model appends that call's usage."""


@dataclass(frozen=True, slots=True)
class Score:
    """A score from 0 to 1, with an optional explanation."""

    value: float
    reason: str | None = None


Verdict = Score | float | bool | None
Metric = Callable[[Attempt], Verdict | Awaitable[Verdict]]


def exact_match(attempt: Attempt) -> bool | None:
    """Whether the output equals the expected output, ignoring surrounding whitespace. JSON text is parsed first."""
    answers = attempt.case.right_answers
    return any(_is_equal(attempt.output, answer) for answer in answers) if answers else None


def key_match(attempt: Attempt) -> Score | None:
    """The share of the expected map's keys that have the same value in the output."""
    expected, output = _as_map(attempt.case.expected_output), _as_map(attempt.output)
    wrong = [key for key in expected if key not in output or not _is_equal(output[key], expected[key])]
    return _fraction_score(len(expected), wrong, "wrong or missing")


def contains_terms(attempt: Attempt) -> Score | None:
    """The share of `metadata.terms`, or else of the expected output, found in the output, ignoring case."""
    case, text = attempt.case, _fold_case(as_text(attempt.output))
    if "terms" in case.metadata:
        terms = _cell_items(case.metadata["terms"])
    elif isinstance(parse_cell(case.expected_output), list):
        terms = _cell_items(case.expected_output)
    else:
        answers = [as_text(answer).strip() for answer in case.right_answers]
        terms = ([answer for answer in answers if _fold_case(answer) in text] or answers)[:1]
    return _fraction_score(len(terms), [term for term in terms if _fold_case(term) not in text], "missing")


def tools_called(attempt: Attempt) -> Score | None:
    """The share of `metadata.tools` that the model called, approved or not. An empty list allows no calls."""
    if "tools" not in attempt.case.metadata:
        return None
    called = dict.fromkeys(call.name for call in attempt.trace.tool_calls)
    if not (wanted := _cell_items(attempt.case.metadata["tools"])):
        return Score(0, f"called: {', '.join(called)}") if called else Score(1)
    return _fraction_score(len(wanted), [name for name in wanted if name not in called], "not called")


@dataclass(frozen=True, slots=True)
class Judge:
    """Asks a model whether the output meets the case's `metadata.rubric`, or else `rubric`."""

    model: Model
    rubric: str = RUBRIC
    name: str = "judge"

    async def __call__(self, attempt: Attempt) -> Score:
        case = attempt.case
        rubric = case.metadata.get("rubric", self.rubric)
        question, answer = as_text(case.input), as_text(attempt.output)
        model = _RecordingModel(metered(self.model))
        try:
            if case.expected_output is None:
                grade = await judge_input_output(question, answer, rubric, model)
            else:
                expected = "\n\nEqually right:\n\n".join(map(as_text, case.right_answers))
                grade = await judge_input_output_expected(question, answer, expected, rubric, model)
        finally:  # an invalid verdict costs tokens too
            attempt.charges.extend(stored_usage(response.usage) for response in model.responses)
        return Score(float(grade.pass_), grade.reason)


class _RecordingModel(WrapperModel):
    """Records the model's responses for their usage, since pydantic-evals' judges return only the verdict."""

    def __init__(self, wrapped: Model) -> None:
        super().__init__(wrapped)
        self.responses: list[ModelResponse] = []

    async def request(self, *args: Any, **kwargs: Any) -> ModelResponse:
        self.responses.append(response := await super().request(*args, **kwargs))
        return response


def _is_equal(one: Any, other: Any) -> bool:
    one, other = parse_cell(as_json(one)), parse_cell(as_json(other))
    if isinstance(one, str) and isinstance(other, str):
        return unicodedata.normalize("NFC", one) == unicodedata.normalize("NFC", other)
    return one == other and isinstance(one, bool) == isinstance(other, bool)


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _as_map(value: Any) -> dict[str, Any]:
    return as_dict(parse_cell(as_json(value)))


def _cell_items(value: Any) -> list[str]:
    """Read a list, or a spreadsheet cell whose items are separated by commas, semicolons or newlines."""
    listed = parse_cell(value)
    items = cast("list[Any]", listed) if isinstance(listed, list) else re.split(r"[,;\n]", as_text(value))
    return [text for item in items if (text := as_text(item).strip())]


def _fraction_score(total: int, missing: list[str], label: str) -> Score | None:
    if not total:
        return None
    return Score(1 - len(missing) / total, f"{label}: {', '.join(missing)}" if missing else None)
