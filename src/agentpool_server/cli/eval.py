"""`agentpool eval`"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from agentpool.errors import InvalidRequest, RunError
from agentpool_server.cli import console, loading, process, scoring
from agentpool_server.cli.options import Config, Json, Name

if TYPE_CHECKING:
    from agentpool.evals import Report
    from agentpool.pool import AgentPool

CELL = 40
REPORT_TYPES = (".json", ".html", ".csv")


def evaluate(
    config: Config,
    name: Name,
    dataset: scoring.DatasetFile,
    metric: scoring.Metrics = None,
    judge_model: scoring.JudgeModel = None,
    rubric: scoring.Rubric = None,
    split: Annotated[Literal["all", "train", "test"], typer.Option(help="Which cases to run.")] = "all",
    test_share: scoring.TestShare = 0.3,
    prompt_version: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Default: the agent's default version.")
    ] = None,
    min_score: Annotated[float | None, typer.Option(min=0, max=1, help="Exit with 1 below this score.")] = None,
    report: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Also write a .json, .html or .csv report. Repeatable.")
    ] = None,
    concurrency: scoring.Concurrency = 4,
    timeout: scoring.Timeout = None,
    approve: scoring.Approve = False,
    db: scoring.RunsDb = "memory",
    as_json: Json = False,
) -> None:
    """Score an agent, team or graph on a dataset."""
    with process.starting_up():
        from agentpool import evals
        from agentpool.evals.agents import at_version

    for path in report or ():
        if path.suffix.lower() not in REPORT_TYPES or not path.parent.is_dir() or path.resolve() == dataset.resolve():
            raise InvalidRequest(
                f"{path}: a report needs a folder that exists, and a name of its own that ends in .json, .html or .csv."
            )
    cases = evals.Dataset.load(dataset, test_share=test_share)
    cases = {"all": cases, "train": cases.train, "test": cases.test}[split]

    async def score(pool: AgentPool) -> Report:
        node = at_version(await scoring.node_named(pool, name, db), prompt_version)
        metrics = await scoring.metrics_of(node, metric, judge_model, rubric)
        return await evals.evaluate(node, cases, metrics, **scoring.running(concurrency, timeout, approve))

    result = loading.in_pool(config, db, score)
    if as_json:
        console.say_json(result.as_json())
    else:
        _print(result)
    for path in report or ():
        _write(result, path)
    if min_score is not None and not result.score >= min_score:
        raise RunError(f"The score {result.score:g} is below {min_score:g}.")
    if all(case.error for case in result.cases):
        raise RunError(f"No case could be scored. The first: {result.cases[0].error}")


def _print(report: Report) -> None:
    from agentpool.evals.documents import shown

    rows: list[tuple[str, ...]] = [("CASE", "SCORE", "SECONDS", "EXPECTED", "OUTPUT", "REMARKS")]
    for result in report.cases:
        case = result.attempt.case
        texts = (console.brief(shown(value), CELL) for value in (case.expected_output, result.attempt.output))
        figures = f"{result.score:.2f}", f"{result.seconds:.2f}"
        rows.append((console.brief(case.name, CELL), *figures, *texts, console.brief(result.remarks, 3 * CELL)))
    console.say_table(*rows)
    console.say()
    if len(report.metrics) > 1:
        console.say(", ".join(f"{name} {score:.3f}" for name, score in report.scores.items()))
    console.say(f"{report.name}: {report.summary}")


def _write(report: Report, path: Path) -> None:
    from agentpool.evals.documents import as_csv, as_html

    match path.suffix.lower():
        case ".html":
            text = as_html(report)
        case ".csv":
            text = as_csv(report)
        case _:
            text = json.dumps(report.as_json(), indent=2) + "\n"
    try:
        path.write_text(text, encoding="utf-8", errors="replace", newline="")
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}.") from error
