"""`agentpool eval` and `agentpool optimize`."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from agentpool.errors import InvalidRequest, RunError
from agentpool_server.cli import console, loading, process
from agentpool_server.cli.options import Config, Json, Name

if TYPE_CHECKING:
    from pydantic_ai.models import Model

    from agentpool.evals import Metric, Optimization, Optimizer, Report
    from agentpool.evals.optimization import PromptTuning
    from agentpool.nodes.node import AnyNode
    from agentpool.pool import AgentPool

DatasetFile = Annotated[Path, typer.Argument(metavar="DATASET", help="The cases: a JSONL, JSON, CSV or YAML file.")]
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


_CELL_WIDTH = 40
_REPORT_SUFFIXES = (".json", ".html", ".csv")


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
        from agentpool.evals.optimization import at_version

    for path in report or ():
        if (
            path.suffix.lower() not in _REPORT_SUFFIXES
            or not path.parent.is_dir()
            or path.resolve() == dataset.resolve()
        ):
            raise InvalidRequest(
                f"{path}: a report needs a folder that exists, and a name of its own that ends in .json, .html or .csv."
            )
    cases = evals.Dataset.load(dataset, test_share=test_share)
    cases = {"all": cases, "train": cases.train, "test": cases.test}[split]

    async def score(pool: AgentPool) -> Report:
        node = at_version(await _find_node(pool, name, db), prompt_version)
        metrics = await _resolve_metrics(node, metric, judge_model, rubric)
        return await evals.evaluate(node, cases, metrics, **_evaluation_options(concurrency, timeout, approve))

    result = loading.in_pool(config, db, score)
    if as_json:
        console.print_json(result.as_json())
    else:
        _print_report(result)
    for path in report or ():
        _write_report(result, path)
    if min_score is not None and not result.score >= min_score:
        raise RunError(f"The score {result.score:g} is below {min_score:g}.")
    if all(case.error for case in result.cases):
        raise RunError(f"No case could be scored. The first: {result.cases[0].error}")


def optimize(
    config: Config,
    name: Annotated[str, typer.Argument(metavar="NAME", help="An agent with a model and a prompt.")],
    dataset: DatasetFile,
    optimizer: Annotated[Literal["none", "grid", "prompt"], typer.Option(help="How to find candidates.")] = "prompt",
    prompt_version: Annotated[
        list[str] | None, typer.Option(metavar="VERSION", help="For grid: a version to try. Repeatable. Default: all.")
    ] = None,
    model: Annotated[
        list[str] | None, typer.Option(metavar="VARIANT", help="For grid: one of model_variants to try. Repeatable.")
    ] = None,
    setting: Annotated[
        list[str] | None, typer.Option(metavar="NAME=A,B", help="For grid: values of a setting to try. Repeatable.")
    ] = None,
    fitter_model: Annotated[
        str | None, typer.Option(metavar="VARIANT", help="For prompt: the model that rewrites. Default: the agent's.")
    ] = None,
    max_trials: Annotated[
        int | None, typer.Option(min=1, help="How many candidates to try. Default: 5 rewrites, or the whole grid.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Stop the search after this many tokens.")] = None,
    max_cost: Annotated[float | None, typer.Option(min=0, help="Stop the search after this many US dollars.")] = None,
    save_as: Annotated[
        str | None, typer.Option(metavar="VERSION", help="The new version's name. Default: v2, v3 and so on.")
    ] = None,
    promote: Annotated[bool, typer.Option("--promote", help="Make the best the default, and end any split.")] = False,
    metric: Metrics = None,
    judge_model: JudgeModel = None,
    rubric: Rubric = None,
    test_share: TestShare = 0.3,
    concurrency: Concurrency = 4,
    timeout: Timeout = None,
    approve: Approve = False,
    db: RunsDb = "memory",
    as_json: Json = False,
) -> None:
    """Look for a better prompt version, and add it to prompts.json."""
    with process.starting_up():
        from agentpool import evals
        from agentpool.evals.optimization import PromptTuning

    if optimizer != "grid" and (prompt_version or model or setting):
        raise InvalidRequest("--prompt-version, --model and --setting need --optimizer grid.")
    if optimizer != "prompt" and fitter_model:
        raise InvalidRequest("--fitter-model needs --optimizer prompt.")
    cases = evals.Dataset.load(dataset, test_share=test_share)

    async def create_optimizer(tuning: PromptTuning) -> Optimizer:
        if optimizer == "prompt":
            fitter = await _resolve_model(tuning.agent, fitter_model, "--fitter-model")
            return evals.PromptFitter(fitter, max_trials or 5)
        if optimizer == "grid":
            return tuning.grid(prompt_version or (), model or (), _parse_settings(setting or ()))
        return evals.NoOptimizer()

    async def search(pool: AgentPool) -> tuple[PromptTuning, Optimization]:
        tuning = PromptTuning(await _find_node(pool, name, db))
        tuning.check_name(save_as)
        return tuning, await evals.optimize(
            tuning.build,
            tuning.start,
            cases,
            await create_optimizer(tuning),
            await _resolve_metrics(tuning.agent, metric, judge_model, rubric),
            budget=evals.Budget(max_trials, max_tokens, max_cost),
            **_evaluation_options(concurrency, timeout, approve),
        )

    tuning, result = loading.in_pool(config, db, search)
    version = None
    try:
        version = tuning.save(result, save_as, promote=promote) if result.changed else None
    finally:  # show the result even if it cannot be saved
        if as_json:
            console.print_json({"version": version, **result.as_json()})
        else:
            _print_optimization(tuning, result, version, promote)
    if all(case.error for trial in result.trials for case in trial.report.cases):
        raise RunError(f"No case could be scored. The first: {result.trials[0].report.cases[0].error}")


def _print_report(report: Report) -> None:
    from agentpool.evals.reports import cell_text

    rows: list[tuple[str, ...]] = [("CASE", "SCORE", "SECONDS", "EXPECTED", "OUTPUT", "REMARKS")]
    for result in report.cases:
        case = result.attempt.case
        values = case.name, case.expected_output, result.attempt.output
        name, expected, output = (console.truncate(cell_text(value), _CELL_WIDTH) for value in values)
        remarks = console.truncate(result.remarks, 3 * _CELL_WIDTH)
        rows.append((name, f"{result.score:.2f}", f"{result.seconds:.2f}", expected, output, remarks))
    console.print_table(*rows)
    console.print_result()
    if len(report.metrics) > 1:
        console.print_result(", ".join(f"{name} {score:.3f}" for name, score in report.scores.items()))
    console.print_result(f"{report.name}: {report.summary}")


def _write_report(report: Report, path: Path) -> None:
    from agentpool.evals.reports import as_csv, as_html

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


def _evaluation_options(concurrency: int, timeout: float | None, approve: bool) -> dict[str, Any]:
    return {"concurrency": concurrency, "timeout": timeout, "approve": approve, "progress": sys.stderr.isatty()}


async def _find_node(pool: AgentPool, name: str, db: str) -> AnyNode:
    """Find a node. A stored agent is copied from the manifest's database if the runs are kept in memory."""
    from agentpool.store import stored_agents
    from agentpool.store.location import MEMORY, database_for

    if name in pool or db != MEMORY:
        return pool[name]
    source, host = database_for(pool.manifest), pool.get_context()
    if source.path and not source.path.exists():
        return pool[name]
    async with source:
        _, records = await source.read(stored_agents.changed_since, stored_agents.EMPTY) or (None, [])
    found = {record.owner.workspace: record for record in records if record.name == name}
    local = host.local_caller.workspace
    if len(found) > 1 and local not in found:
        raise InvalidRequest(
            f"The workspaces {', '.join(found)} each have an agent {name}. Choose one with server.local_user.workspace."
        )
    if record := found.get(local) or next(iter(found.values()), None):
        # As a draft, so that it has no schedule and sends no alert.
        draft = {**record.definition, "status": "draft"}
        copy = replace(record, owner=replace(record.owner, workspace=local), definition=draft)
        await host.storage.write(stored_agents.put, copy)
        await pool.service.stored_agents.load()
    return pool[name]


async def _resolve_metrics(
    node: AnyNode, names: Sequence[str] | None, judge: str | None, rubric: str | None
) -> list[Metric]:
    from agentpool import evals
    from agentpool.evals.metrics import RUBRIC
    from agentpool.manifest import ImportFailed, import_object

    known: dict[str, Metric] = {
        metric.__name__: metric
        for metric in (evals.exact_match, evals.key_match, evals.contains_terms, evals.tools_called)
    }
    if "judge" in (names or ()):
        known["judge"] = evals.Judge(await _resolve_model(node, judge, "--judge-model"), rubric or RUBRIC)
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


async def _resolve_model(node: AnyNode, variant: str | None, option: str) -> Model:
    """The named model variant, or else the agent's own model."""
    from agentpool.agents.agent import Agent

    if variant:
        try:
            return await node.host_context.models.get(variant)
        except RunError as error:
            raise InvalidRequest(str(error)) from error
    if not isinstance(node, Agent):
        raise InvalidRequest(f"{node.name} has no model of its own. Name one of model_variants with {option}.")
    return node.model


def _parse_settings(given: Sequence[str]) -> dict[str, list[Any]]:
    from agentpool.evals.datasets import parse_cell

    space: dict[str, list[Any]] = {}
    for text in given:
        name, _, values = text.partition("=")
        if not values:
            raise InvalidRequest(f"--setting takes a name and its values, such as temperature=0,0.7, not {text!r}.")
        space.setdefault(name.strip(), []).extend(map(parse_cell, values.split(",")))
    return space


def _print_optimization(tuning: PromptTuning, result: Optimization, version: str | None, promoted: bool) -> None:
    rows = [("TRIAL", "TRAIN", "SETTINGS", "PROMPT")]
    for number, trial in enumerate(result.trials):
        settings = " ".join(f"{key}={json.dumps(value)}" for key, value in trial.candidate.items() if key != "prompt")
        label = f"{number}{'*' if trial.candidate == result.best else ''}"
        rows.append(
            (label, f"{trial.report.score:.3f}", settings or "-", console.truncate(trial.candidate["prompt"], 80))
        )
    console.print_table(*rows)
    cost = "" if result.usage.cost is None else f", ${result.usage.cost:.4f}"
    console.print_result(f"\nThe search used {result.usage.total_tokens} tokens{cost}. {result.stopped or ''}".rstrip())
    console.print_result(f"Test split before: {result.before.summary}\nTest split after:  {result.after.summary}")
    if not result.changed:
        console.print_result("No candidate did better on the train split, so nothing was written.")
        return
    console.print_result(f"\n{result.best['prompt']}\n")
    if version:
        was = "the existing version" if version in tuning.versions.by_name else f"added to {tuning.file} as version"
        console.print_result(f"The best is {was} {version}{', and is now the default' if promoted else ''}.")
    if result.after.score < result.before.score:
        console.print_note("Warning: it does worse on the test split.")
