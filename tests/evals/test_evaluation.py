"""Scoring functions and nodes, and choosing among candidates."""

import asyncio
import subprocess
import sys

import pytest

from agentpool import AgentPool
from agentpool.errors import InvalidRequest
from agentpool.evals import (
    Budget,
    Dataset,
    GridSearch,
    Judge,
    NoOptimizer,
    PromptFitter,
    contains_terms,
    evaluate,
    exact_match,
    key_match,
    optimize,
    tools_called,
)
from agentpool.extras import install_advice
from tests.support.daemon import DEADLINE, child_env, write_manifest
from tests.support.upstream import Call, Hold, HttpError, Output, Say, script

MANIFEST = """
model_variants:
  remote: {identifier: "openai:gpt-4o", base_url: "${UPSTREAM_URL}", api_key: none}
agents:
  desk:
    model: remote
    tools: [{import_path: till.refund, requires_confirmation: true}]
  echo: {model: {rules: [{reply: "{input}!"}]}}
teams:
  line: {mode: sequential, members: [desk, echo]}
"""
TILL = """
from pathlib import Path

def refund(order_id: int) -> str:
    Path(__file__).with_name(f"refunded-{order_id}").touch()
    return "refunded"
"""
NUMBERS = Dataset({"input": n, "expected_output": n * 3, "split": "test" if n > 3 else "train"} for n in range(1, 6))


@pytest.fixture(scope="module")
async def pool(tmp_path_factory):
    async with AgentPool(write_manifest(tmp_path_factory.mktemp("evals"), MANIFEST, {"till.py": TILL})) as pool:
        yield pool


def times(candidate):
    return lambda number: number * candidate["factor"]


@pytest.mark.parametrize(
    ("metric", "output", "case", "score"),
    [
        (exact_match, " Paris\n", {"expected_output": "Paris"}, 1),
        (exact_match, "paris", {"expected_output": "Paris"}, 0),
        (exact_match, {"a": 1}, {"expected_output": '{"a":1}'}, 1),
        (exact_match, True, {"expected_output": 1}, 0),
        (exact_match, "7", {"expected_output": "007"}, 0),
        (key_match, '{"a": 1, "b": 3, "c": 4}', {"expected_output": {"a": 1, "b": 2}}, 0.5),
        (key_match, "no map", {"expected_output": {"a": None}}, 0),
        (contains_terms, "Five DAYS", {"terms": "five; days, refund;free"}, 0.5),
        (contains_terms, "Yes, it is.", {"expected_output": "yes, it"}, 1),
        (tools_called, "", {"tools": []}, 1),
    ],
)
async def test_a_metric_scores_an_output(metric, output, case, score):
    report = await evaluate(lambda _: output, Dataset([{"input": "q", **case}]), [metric])
    assert (report.score, report.cases[0].error) == (score, None)


async def test_a_case_that_raises_fails_and_the_rest_go_on():
    async def triple(number):
        return number * 3 if number != 2 else 1 / 0

    report = await evaluate(triple, NUMBERS)
    assert [case.passed for case in report.cases] == [True, False, True, True, True]
    assert report.score == report.scores["exact_match"] == 0.8
    assert "ZeroDivisionError" in report.cases[1].error


@pytest.mark.parametrize(
    ("metric", "said"), [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: 7, "gave 7"), (lambda _: None, "No metric")]
)
async def test_a_metric_that_gives_no_valid_score_fails_the_case(metric, said):
    report = await evaluate(str, NUMBERS, [metric])
    assert report.score == 0 and said in report.cases[0].error


async def test_cases_run_concurrently_up_to_the_limit():
    together, running, most = asyncio.Barrier(2), set(), []

    async def meet(number):
        running.add(number)
        most.append(len(running))
        await together.wait()
        running.remove(number)
        return number * 3

    report = await evaluate(meet, Dataset(NUMBERS.cases[:4]), concurrency=2, timeout=60)
    assert (report.score, max(most)) == (1, 2)


@pytest.mark.parametrize(("approve", "order", "outcome"), [(False, 1, "rejected"), (True, 2, "success")])
async def test_a_gated_tool_runs_only_for_those_who_opt_in(pool, approve, order, outcome):
    case = {"input": script(Call("refund", order_id=order), Say("ok")), "expected_output": "ok!", "tools": "refund"}
    report = await evaluate(pool["line"], Dataset([case]), [exact_match, tools_called], approve=approve)
    trace = report.cases[0].attempt.trace
    assert report.scores == {"exact_match": 1, "tools_called": 1}
    assert [(call.agent, call.outcome) for call in trace.tool_calls] == [("desk", outcome)]
    assert [(step.name, step.status) for step in trace.steps] == [("desk", "completed"), ("echo", "completed")]
    assert (pool.manifest.folder / f"refunded-{order}").exists() is approve


async def test_a_report_has_each_runs_cost_or_failure(pool):
    cases = [{"input": script(step), "expected_output": "ok"} for step in (Say("ok"), HttpError(400))]
    report = await evaluate(pool["desk"], Dataset(cases))
    assert (report.score, report.usage.total_tokens) == (0.5, 15)
    assert report.usage.cost > 0 and "400" in report.cases[1].error


async def test_a_case_that_takes_too_long_is_cancelled(pool):
    report = await evaluate(pool["desk"], Dataset([{"input": script(Hold()), "expected_output": "x"}]), timeout=0.2)
    assert "no answer within 0.2 s" in report.cases[0].error
    run = await pool.service.runs.get(pool.get_context().local_caller, report.cases[0].attempt.run_id)
    assert run.cancel_requested or run.status == "cancelled"


async def test_a_model_judges_by_the_rubric(pool, upstream):
    verdict = script(Output({"reason": "Rude.", "pass": False, "score": 0.2}))
    judge = Judge(await pool.get_context().models.get("remote"), "It is polite.")
    report = await evaluate(lambda _: "Go away", Dataset([{"input": verdict}]), [judge])
    assert (report.score, report.cases[0].remarks) == (0, "judge: Rude.")
    assert all(said in upstream.requests[-1].prompt for said in ("Go away", "It is polite."))


async def test_a_judges_tokens_are_reported_and_count_against_the_budget(pool):
    verdict = script(Output({"reason": "Rude.", "pass": False, "score": 0}))
    cases = Dataset({"input": f"{split} {verdict}", "split": split} for split in ("train", "test"))
    judge, grid = Judge(await pool.get_context().models.get("remote")), GridSearch({"factor": [2]})
    result = await optimize(lambda _: len, {"factor": 1}, cases, grid, [judge], budget=Budget(tokens=10))
    assert (result.usage.total_tokens, result.stopped) == (15, "The budget of 10 tokens is used up.")
    report = result.before
    assert (report.usage.total_tokens, report.scoring_usage.total_tokens) == (0, 15)
    assert report.as_json()["scoring_usage"]["cost"] > 0 and "; scoring 15 tokens, $" in report.summary


async def test_a_judges_tokens_count_even_without_a_verdict(pool):
    judge = Judge(await pool.get_context().models.get("remote"))
    report = await evaluate(len, Dataset([{"input": script(*[Output({"reason": 1})] * 2)}]), [judge])
    assert "judge failed" in report.cases[0].error and report.scoring_usage.total_tokens == 30


async def test_a_grid_chooses_on_the_train_split_even_if_the_test_split_disagrees():
    dataset = Dataset([*NUMBERS.train, {"input": 10, "expected_output": 20, "split": "test"}])
    result = await optimize(times, {"factor": 2}, dataset, GridSearch({"factor": [1, 2, 3, 4]}))
    assert [trial.candidate["factor"] for trial in result.trials] == [2, 1, 3, 4]
    assert (result.best, result.before.score, result.after.score) == ({"factor": 3}, 1, 0)


async def test_a_search_stops_at_its_budget_and_a_tie_changes_nothing():
    result = await optimize(times, {"factor": 0}, NUMBERS, GridSearch({"factor": [1, 2, 3]}), budget=Budget(trials=2))
    assert (len(result.trials), result.changed, result.stopped) == (3, False, "The budget of 2 trials is used up.")


async def test_the_fitters_own_tokens_count_against_the_budget(pool):
    fitter = PromptFitter(await pool.get_context().models.get("remote"))
    result = await optimize(lambda _: str, {"prompt": "Hm."}, NUMBERS, fitter, budget=Budget(tokens=10))
    assert (result.usage.total_tokens, result.stopped) == (15, "The budget of 10 tokens is used up.")


@pytest.mark.parametrize(
    ("cases", "said"), [(NUMBERS.train, "0 test cases"), ([*NUMBERS, {"input": 1, "split": "test"}], "in both splits")]
)
async def test_splits_that_cannot_show_an_improvement_are_refused(cases, said):
    with pytest.raises(InvalidRequest, match=said):
        await optimize(times, {"factor": 1}, Dataset(cases), NoOptimizer())


def test_without_the_extra_the_command_says_how_to_install_it():
    code = "import sys; sys.modules['pydantic_evals'] = None; from agentpool_server.cli import main; main()"
    command = [sys.executable, "-c", code, "eval", "agents.yml", "desk", "cases.jsonl"]
    done = subprocess.run(command, env=child_env(), capture_output=True, text=True, timeout=DEADLINE)
    assert (done.returncode, done.stderr) == (1, f"Error: Evaluation {install_advice('evals')}\n")
