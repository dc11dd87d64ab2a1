"""Runs a dataset's cases concurrently with pydantic-evals, and scores the results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, aclosing, nullcontext
from dataclasses import dataclass, replace
from typing import Any, cast

import anyio
import pydantic_evals
from pydantic_evals.evaluators import EvaluationReason, Evaluator, EvaluatorContext
from pydantic_evals.reporting import ReportCase

from agentpool.errors import AgentPoolError, InvalidRequest
from agentpool.evals.datasets import Case, CaseConversation, Dataset
from agentpool.evals.metrics import Attempt, Metric, Score, exact_match
from agentpool.evals.reports import CaseResult, Report
from agentpool.events import RunWaiting, reply_of
from agentpool.interrupts import Answer, Interrupt
from agentpool.messages import ChatMessage, Message, as_json, as_text
from agentpool.nodes.node import AnyNode, MessageNode
from agentpool.nodes.plan import UserFunction
from agentpool.records import Run
from agentpool.requests import Caller, RunOptions, RunRequest
from agentpool.runs.runner import Runner
from agentpool.runs.traces import TraceBuilder

Target = AnyNode | Callable[[Any], Any]
"""A node of a running pool, or a sync or async function of a case's input. A returned `ChatMessage` adds usage."""
_UNSCORED = "No metric applies to this case. Give it an expected_output, or the metadata that a metric reads."


async def evaluate(
    target: Target,
    dataset: Dataset,
    metrics: Sequence[Metric] = (),
    *,
    concurrency: int = 4,
    timeout: float | None = None,  # noqa: ASYNC109  (applies to each case)
    approve: bool = False,
    progress: bool = False,
) -> Report:
    """Score a target on every case, by default with `exact_match`. A case that raises scores 0.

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

    async def run_case(case: Case) -> Attempt:
        try:
            if node:
                return await _run_node(node, case, approve=approve, time_limit=timeout)
            return await _run_function(cast("Callable[[Any], Any]", target), case, timeout)
        except Exception as error:  # one failing case must not stop the others
            return Attempt(case, error=_describe_error(error))

    scorers = _create_scorers(metrics or [exact_match])
    cases = [pydantic_evals.Case[Case, Attempt, None](name=str(i), inputs=case) for i, case in enumerate(dataset)]
    name = _display_name(cast(object, target))
    suite = pydantic_evals.Dataset[Case, Attempt, None](name=name, cases=cases, evaluators=scorers)
    with charging_for(node):
        report = await suite.evaluate(run_case, task_name=name, max_concurrency=concurrency, progress=progress)
    assert not report.failures, report.failures
    return Report(name, tuple(scorer.name for scorer in scorers), tuple(_case_result(c, redact) for c in report.cases))


def charging_for(target: object) -> AbstractContextManager[None]:
    """Charge the model requests that are not in a run, such as a judge's, to the local user and the target node."""
    if not isinstance(target, MessageNode):
        return nullcontext()
    host = cast(AnyNode, target).host_context
    return host.meter(host.local_caller, target.name).charging()


async def _run_node(node: AnyNode, case: Case, *, approve: bool, time_limit: float | None) -> Attempt:
    """Run one case in a new session."""
    host = node.host_context
    runner, caller = cast(Runner, host.runner), host.local_caller
    request = RunRequest(
        node=node.name,
        messages=(Message.user(as_text(case.input)),),
        data=None if isinstance(case.input, str) else as_json(case.input),
        caller=caller,
        origin="eval",
    )
    if conversation := CaseConversation.parse(case.input):
        options = RunOptions(instructions=conversation.instructions)
        request = replace(request, messages=conversation.messages, data=None, options=options)
    run = await runner.submit(request, node=None if node.is_registered else node)
    tracer, output, error = TraceBuilder(run), None, None
    try:
        with anyio.fail_after(time_limit):
            await _follow_to_end(runner, caller, run, tracer, approve)
        run = await runner.get(caller, run.id)
        output = node.restore(reply_of(run.ending)).content
    except TimeoutError:
        error = f"There was no answer within {time_limit:g} s."
    except AgentPoolError as failure:
        error = str(failure)
    finally:
        if not run.ending:
            with anyio.CancelScope(shield=True):
                run = await runner.cancel(caller, run.id)
    return Attempt(case, output, error, tracer.trace, run.usage, run.id)


async def _follow_to_end(runner: Runner, caller: Caller, run: Run, tracer: TraceBuilder, approve: bool) -> None:
    """Follow a run to its end, recording its trace and answering every interrupt."""
    async with aclosing(runner.follow(run)) as batches:
        async for batch in batches:
            for record in batch:
                tracer.add(record.event)
                if isinstance(record.event, RunWaiting):
                    interrupts = record.event.interrupts
                    # Rejecting runs no tool, so it may use the approver's role. Approving may not.
                    roles = () if approve else tuple(i.approver_role for i in interrupts if i.approver_role)
                    answers = {interrupt.id: _automatic_answer(interrupt, approve) for interrupt in interrupts}
                    await runner.answer(replace(caller, roles=caller.roles + roles), answers)


def _automatic_answer(interrupt: Interrupt, approve: bool) -> Answer:
    if interrupt.kind == "breakpoint" or (interrupt.kind == "approval" and approve):
        return Answer(approved=True)
    return Answer(approved=False, note="This is an evaluation, and no one is there to answer.")


async def _run_function(function: Callable[[Any], Any], case: Case, time_limit: float | None) -> Attempt:
    with anyio.move_on_after(time_limit):
        output = await UserFunction.of(function)(case.input)
        if isinstance(output, ChatMessage):
            reply = cast("ChatMessage[Any]", output)
            return Attempt(case, reply.content, usage=reply.usage, run_id=reply.run_id)
        return Attempt(case, output)
    return Attempt(case, error=f"There was no answer within {time_limit:g} s.")


@dataclass(repr=False)
class _Scorer(Evaluator[Case, Attempt, None]):
    """Adapts a metric to pydantic-evals."""

    name: str
    metric: UserFunction

    def build_serialization_arguments(self) -> dict[str, Any]:
        return {"name": self.name}

    async def evaluate(self, ctx: EvaluatorContext[Case, Attempt, None]) -> dict[str, EvaluationReason]:
        """Return the metric's result as a score, or its failure as a label."""
        try:
            verdict = None if ctx.output.error else await self.metric(ctx.output)
        except Exception as error:  # a metric is the user's code
            return {self.name: EvaluationReason(f"The metric {self.name} failed: {_describe_error(error)}")}
        if verdict is None:
            return {}
        value, reason = (verdict.value, verdict.reason) if isinstance(verdict, Score) else (verdict, None)
        if not (isinstance(value, int | float) and math.isfinite(value) and 0 <= value <= 1):
            return {self.name: EvaluationReason(f"The metric {self.name} gave {value!r}, not a score from 0 to 1.")}
        return {self.name: EvaluationReason(float(value), reason)}


def _create_scorers(metrics: Sequence[Metric]) -> list[_Scorer]:
    scorers: dict[str, _Scorer] = {}
    for number, metric in enumerate(metrics, 1):
        if not callable(metric):
            raise InvalidRequest(f"A metric is a function of an attempt, not {metric!r}.")
        name = _display_name(metric)
        name = f"{name}_{number}" if name in scorers else name
        scorers[name] = _Scorer(name, UserFunction.of(metric))
    return list(scorers.values())


def _case_result(case: ReportCase[Case, Attempt, None], redact: Callable[[str], str]) -> CaseResult:
    scores = {name: Score(score.value, score.reason) for name, score in case.scores.items()}
    errors = [label.value for label in case.labels.values()] + [f.error_message for f in case.evaluator_failures]
    error = case.output.error or " ".join(errors) or (None if scores else _UNSCORED)
    return CaseResult(case.output, scores, error and redact(error), case.task_duration)


def _display_name(source: object) -> str:
    return str(getattr(source, "name", None) or getattr(source, "__name__", type(source).__name__))


def _describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, AgentPoolError) else f"{type(error).__name__}: {error}"
