"""Runs a dataset's cases side by side, on pydantic-evals, and scores what comes of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import anyio
import pydantic_evals
from pydantic_evals.evaluators import EvaluationReason, Evaluator, EvaluatorContext
from pydantic_evals.reporting import ReportCase

from agentpool.errors import AgentPoolError, InvalidRequest
from agentpool.evals.attempts import attempt
from agentpool.evals.datasets import Case, Dataset
from agentpool.evals.metrics import Attempt, Metric, Score, exact_match
from agentpool.evals.reports import CaseResult, Report
from agentpool.messages import ChatMessage
from agentpool.nodes.graphs.functions import UserFunction
from agentpool.nodes.node import AnyNode, MessageNode

Target = AnyNode | Callable[[Any], Any]
"""A node of a running pool, or a sync or async function of a case's input. A `ChatMessage` also gives its usage."""

UNSCORED = "No metric applies to this case. Give it an expected_output, or the metadata that a metric reads."


async def evaluate(
    target: Target,
    dataset: Dataset,
    metrics: Sequence[Metric] = (),
    *,
    concurrency: int = 4,
    timeout: float | None = None,  # noqa: ASYNC109  (it is that of each case)
    approve: bool = False,
    progress: bool = False,
) -> Report:
    """Score a target on every case, by default with `exact_match`. A case that raises scores 0, and the rest go on.

    Args:
        timeout: Seconds for each case.
        approve: Let gated tools run. Otherwise their calls are rejected.
        progress: Show a progress bar.

    Raises:
        InvalidRequest: There are no cases, or an argument makes no sense.
    """
    if not dataset:
        raise InvalidRequest("There are no cases to evaluate.")
    if concurrency < 1 or not (timeout is None or timeout > 0):
        raise InvalidRequest("The concurrency and the timeout must be above 0.")
    node = cast(AnyNode, target) if isinstance(target, MessageNode) else None
    redact: Callable[[str], str] = node.host_context.redact if node else str

    async def answer(case: Case) -> Attempt:
        try:
            if node:
                return await attempt(node, case, approve=approve, time_limit=timeout)
            return await _call(cast("Callable[[Any], Any]", target), case, timeout)
        except Exception as error:  # whatever a case raises, the others go on
            return Attempt(case, error=_describe(error))

    scorers = _scorers(metrics or [exact_match])
    cases = [pydantic_evals.Case[Case, Attempt, None](name=str(i), inputs=case) for i, case in enumerate(dataset)]
    name = _name_of(cast(object, target))
    suite = pydantic_evals.Dataset[Case, Attempt, None](name=name, cases=cases, evaluators=scorers)
    report = await suite.evaluate(answer, task_name=name, max_concurrency=concurrency, progress=progress)
    assert not report.failures, report.failures
    return Report(name, tuple(scorer.name for scorer in scorers), tuple(_result(c, redact) for c in report.cases))


async def _call(function: Callable[[Any], Any], case: Case, time_limit: float | None) -> Attempt:
    with anyio.move_on_after(time_limit):
        output = await UserFunction.of(function)(case.input)
        if isinstance(output, ChatMessage):
            reply = cast("ChatMessage[Any]", output)
            return Attempt(case, reply.content, usage=reply.usage, run_id=reply.run_id)
        return Attempt(case, output)
    return Attempt(case, error=f"There was no answer within {time_limit:g} s.")


@dataclass(repr=False)
class _Scorer(Evaluator[Case, Attempt, None]):
    name: str
    metric: UserFunction

    def build_serialization_arguments(self) -> dict[str, Any]:
        return {"name": self.name}

    async def evaluate(self, ctx: EvaluatorContext[Case, Attempt, None]) -> dict[str, EvaluationReason]:
        """A metric's failure is a label, and its verdict a score."""
        try:
            verdict = None if ctx.output.error else await self.metric(ctx.output)
        except Exception as error:  # a metric is the user's code
            return {self.name: EvaluationReason(f"The metric {self.name} failed: {_describe(error)}")}
        if verdict is None:
            return {}
        value, reason = (verdict.value, verdict.reason) if isinstance(verdict, Score) else (verdict, None)
        if not (isinstance(value, int | float) and math.isfinite(value) and 0 <= value <= 1):
            return {self.name: EvaluationReason(f"The metric {self.name} gave {value!r}, not a score from 0 to 1.")}
        return {self.name: EvaluationReason(float(value), reason)}


def _scorers(metrics: Sequence[Metric]) -> list[_Scorer]:
    scorers: dict[str, _Scorer] = {}
    for number, metric in enumerate(metrics, 1):
        if not callable(metric):
            raise InvalidRequest(f"A metric is a function of an attempt, not {metric!r}.")
        name = _name_of(metric)
        name = f"{name}_{number}" if name in scorers else name
        scorers[name] = _Scorer(name, UserFunction.of(metric))
    return list(scorers.values())


def _result(case: ReportCase[Case, Attempt, None], redact: Callable[[str], str]) -> CaseResult:
    scores = {name: Score(score.value, score.reason) for name, score in case.scores.items()}
    errors = [label.value for label in case.labels.values()] + [f.error_message for f in case.evaluator_failures]
    error = case.output.error or " ".join(errors) or (None if scores else UNSCORED)
    return CaseResult(case.output, scores, error and redact(error), case.task_duration)


def _name_of(thing: object) -> str:
    return str(getattr(thing, "name", None) or getattr(thing, "__name__", type(thing).__name__))


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, AgentPoolError) else f"{type(error).__name__}: {error}"
