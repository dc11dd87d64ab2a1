"""What an answer is worth, from 0 to 1. A metric gives None for a case that it has nothing to say about."""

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

from agentpool.evals.datasets import Case, decoded
from agentpool.messages import Usage, as_json, as_text
from agentpool.models.message_conversion import usage_of
from agentpool.runs.traces import Trace

RUBRIC = "The output answers the input correctly. If there is an expected output, it says the same in substance."


@dataclass(frozen=True, slots=True)
class Attempt:
    """What came of one case. With an `error` there is no `output`."""

    case: Case
    output: Any = None
    error: str | None = None
    trace: Trace = field(default_factory=Trace)
    usage: Usage = field(default_factory=Usage)
    run_id: str | None = None
    charges: list[Usage] = field(default_factory=list[Usage])
    """A metric that asks a model appends what that used."""


@dataclass(frozen=True, slots=True)
class Score:
    value: float
    reason: str | None = None


Verdict = Score | float | bool | None
Metric = Callable[[Attempt], Verdict | Awaitable[Verdict]]


def exact_match(attempt: Attempt) -> bool | None:
    """The output is the expected one, but for the space around it. Text that holds JSON equals that value."""
    answers = attempt.case.right_answers
    return any(_same(attempt.output, answer) for answer in answers) if answers else None


def key_match(attempt: Attempt) -> Score | None:
    """The share of the expected map's keys that have the same value in the output."""
    expected, output = _map(attempt.case.expected_output), _map(attempt.output)
    wrong = [key for key in expected if key not in output or not _same(output[key], expected[key])]
    return _share(len(expected), wrong, "wrong or missing")


def contains_terms(attempt: Attempt) -> Score | None:
    """The share of `metadata.terms`, or else of the expected output, that the output holds in any letter case."""
    case, text = attempt.case, _folded(as_text(attempt.output))
    if "terms" in case.metadata:
        terms = _names(case.metadata["terms"])
    elif isinstance(decoded(case.expected_output), list):
        terms = _names(case.expected_output)
    else:
        answers = [as_text(answer).strip() for answer in case.right_answers]
        terms = ([answer for answer in answers if _folded(answer) in text] or answers)[:1]
    return _share(len(terms), [term for term in terms if _folded(term) not in text], "missing")


def tools_called(attempt: Attempt) -> Score | None:
    """The share of `metadata.tools` that the model asked for, approved or not. An empty list allows no call."""
    if "tools" not in attempt.case.metadata:
        return None
    called = dict.fromkeys(call.name for call in attempt.trace.tool_calls)
    if not (wanted := _names(attempt.case.metadata["tools"])):
        return Score(0, f"called: {', '.join(called)}") if called else Score(1)
    return _share(len(wanted), [name for name in wanted if name not in called], "not called")


@dataclass(frozen=True, slots=True)
class Judge:
    """A model decides whether the output meets the case's `metadata.rubric`, or else this one."""

    model: Model
    rubric: str = RUBRIC
    name: str = "judge"

    async def __call__(self, attempt: Attempt) -> Score:
        case = attempt.case
        rubric, asked, said = case.metadata.get("rubric", self.rubric), as_text(case.input), as_text(attempt.output)
        model = _Metered(self.model)
        try:
            if case.expected_output is None:
                grade = await judge_input_output(asked, said, rubric, model)
            else:
                expected = "\n\nEqually right:\n\n".join(map(as_text, case.right_answers))
                grade = await judge_input_output_expected(asked, said, expected, rubric, model)
        finally:  # an answer that is no verdict is paid for too
            attempt.charges.extend(usage_of(response.usage) for response in model.responses)
        return Score(float(grade.pass_), grade.reason)


class _Metered(WrapperModel):
    """Keeps its responses, since the judges of pydantic-evals give only their verdict."""

    def __init__(self, wrapped: Model) -> None:
        super().__init__(wrapped)
        self.responses: list[ModelResponse] = []

    async def request(self, *args: Any, **kwargs: Any) -> ModelResponse:
        self.responses.append(response := await super().request(*args, **kwargs))
        return response


def _same(one: Any, other: Any) -> bool:
    one, other = decoded(as_json(one)), decoded(as_json(other))
    if isinstance(one, str) and isinstance(other, str):
        return unicodedata.normalize("NFC", one) == unicodedata.normalize("NFC", other)
    return one == other and isinstance(one, bool) == isinstance(other, bool)


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _map(value: Any) -> dict[str, Any]:
    value = decoded(as_json(value))
    return cast("dict[str, Any]", value) if isinstance(value, dict) else {}


def _names(value: Any) -> list[str]:
    """A list, or a spreadsheet's cell with commas or semicolons."""
    listed = decoded(value)
    items = cast("list[Any]", listed) if isinstance(listed, list) else re.split(r"[,;\n]", as_text(value))
    return [text for item in items if (text := as_text(item).strip())]


def _share(total: int, lacking: list[str], label: str) -> Score | None:
    if not total:
        return None
    return Score(1 - len(lacking) / total, f"{label}: {', '.join(lacking)}" if lacking else None)
