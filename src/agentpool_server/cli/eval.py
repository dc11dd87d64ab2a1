"""`agentpool eval`, and the options that `agentpool optimize` shares with it."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from agentpool.errors import InvalidRequest, RunError
from agentpool_server.cli import console, loading, process
from agentpool_server.cli.options import Config, Json, Name

if TYPE_CHECKING:
    from pydantic_ai.models import Model

    from agentpool.evals import Metric, Report
    from agentpool.nodes.node import AnyNode

CELL = 40
REPORT_TYPES = (".json", ".html", ".csv")

DatasetFile = Annotated[Path, typer.Argument(metavar="DATASET", help="The cases: a JSONL, CSV or YAML file.")]
Metrics = Annotated[
    list[str] | None,
    typer.Option(
        "--metric",
        metavar="METRIC",
        help="exact_match (default), key_match, contains_terms, tools_called, judge or module:function. Repeatable.",
    ),
]
JudgeModel = Annotated[
    str | None, typer.Option(metavar="VARIANT", help="The judge, one of model_variants. Default: the agent's model.")
]
Rubric = Annotated[str | None, typer.Option(metavar="TEXT", help="What the judge asks of an answer.")]
TestShare = Annotated[float, typer.Option(min=0, max=1, help="The share of cases without a split that are held out.")]
Concurrency = Annotated[int, typer.Option(min=1, help="How many cases run at once.")]
Timeout = Annotated[float | None, typer.Option(metavar="SECONDS", help="How long each case may take.")]
Approve = Annotated[bool, typer.Option("--approve-tools", help="Let gated tools run. Otherwise they are rejected.")]
RunsDb = Annotated[str, typer.Option("--db", metavar="URL", help="Where the runs are kept. Default: nowhere.")]


def evaluate(
    config: Config,
    name: Name,
    dataset: DatasetFile,
    metric: Metrics = None,
    judge_model: JudgeModel = None,
    rubric: Rubric = None,
    split: Annotated[Literal["all", "train", "test"], typer.Option(help="Which cases to run.")] = "all",
    test_share: TestShare = 0.3,
    prompt_version: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Default: the agent's default version.")
    ] = None,
    min_score: Annotated[float | None, typer.Option(min=0, max=1, help="Exit with 1 below this score.")] = None,
    report: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Also write a .json, .html or .csv report. Repeatable.")
    ] = None,
    concurrency: Concurrency = 4,
    timeout: Timeout = None,
    approve: Approve = False,
    db: RunsDb = "memory",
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

    async def score() -> Report:
        async with pool:
            node = at_version(pool[name], prompt_version)
            metrics = await metrics_of(node, metric, judge_model, rubric)
            return await evals.evaluate(node, cases, metrics, **running(concurrency, timeout, approve))

    with redirect_stdout(sys.stderr):
        pool = loading.build_pool(config, db)
        result = process.run(score())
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


def running(concurrency: int, timeout: float | None, approve: bool) -> dict[str, Any]:
    return {"concurrency": concurrency, "timeout": timeout, "approve": approve, "progress": sys.stderr.isatty()}


async def metrics_of(node: AnyNode, names: Sequence[str] | None, judge: str | None, rubric: str | None) -> list[Metric]:
    from agentpool import evals
    from agentpool.evals.metrics import RUBRIC
    from agentpool.manifest import ImportFailed, import_object

    known: dict[str, Metric] = {
        metric.__name__: metric
        for metric in (evals.exact_match, evals.key_match, evals.contains_terms, evals.tools_called)
    }
    if "judge" in (names or ()):
        known["judge"] = evals.Judge(await model_of(node, judge, "--judge-model"), rubric or RUBRIC)
    elif judge or rubric:
        raise InvalidRequest("--judge-model and --rubric need --metric judge.")
    for name in set(names or ()) - known.keys():
        if not {":", "."}.intersection(name):
            raise InvalidRequest(f"There is no metric {name!r}. Use {', '.join(known)}, judge or module:function.")
        try:
            known[name] = import_object(name, node.host_context.manifest.folder)
        except ImportFailed as error:
            raise InvalidRequest(str(error)) from error
    return [known[name] for name in dict.fromkeys(names or ())]


async def model_of(node: AnyNode, variant: str | None, option: str) -> Model:
    """One of the manifest's variants, or else the agent's own model."""
    from agentpool.nodes.agent import Agent

    if variant:
        try:
            return await node.host_context.models.get(variant)
        except RunError as error:
            raise InvalidRequest(str(error)) from error
    if not isinstance(node, Agent):
        raise InvalidRequest(f"{node.name} has no model of its own. Name one of model_variants with {option}.")
    return node.model


def cell(text: str, width: int = CELL) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 3] + "..."


def _print(report: Report) -> None:
    from agentpool.evals.documents import shown

    rows = [("CASE", "SCORE", "SECONDS", "EXPECTED", "OUTPUT", "REMARKS")]
    for result in report.cases:
        case = result.attempt.case
        texts = cell(shown(case.expected_output)), cell(shown(result.attempt.output)), cell(result.remarks, 3 * CELL)
        rows.append((cell(case.name), f"{result.score:.2f}", f"{result.seconds:.2f}", *texts))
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
