"""`agentpool optimize`"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from agentpool.errors import InvalidRequest, RunError
from agentpool_server.cli import console, loading, process, scoring
from agentpool_server.cli.options import Config, Json

if TYPE_CHECKING:
    from agentpool.evals import Optimization, Optimizer
    from agentpool.evals.agents import PromptTuning
    from agentpool.pool import AgentPool


def optimize(
    config: Config,
    name: Annotated[str, typer.Argument(metavar="NAME", help="An agent with a model and a prompt.")],
    dataset: scoring.DatasetFile,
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
    metric: scoring.Metrics = None,
    judge_model: scoring.JudgeModel = None,
    rubric: scoring.Rubric = None,
    test_share: scoring.TestShare = 0.3,
    concurrency: scoring.Concurrency = 4,
    timeout: scoring.Timeout = None,
    approve: scoring.Approve = False,
    db: scoring.RunsDb = "memory",
    as_json: Json = False,
) -> None:
    """Look for a better prompt version, and add it to prompts.json."""
    with process.starting_up():
        from agentpool import evals
        from agentpool.evals.agents import PromptTuning

    if optimizer != "grid" and (prompt_version or model or setting):
        raise InvalidRequest("--prompt-version, --model and --setting need --optimizer grid.")
    if optimizer != "prompt" and fitter_model:
        raise InvalidRequest("--fitter-model needs --optimizer prompt.")
    cases = evals.Dataset.load(dataset, test_share=test_share)

    async def chosen(tuning: PromptTuning) -> Optimizer:
        if optimizer == "prompt":
            fitter = await scoring.model_of(tuning.agent, fitter_model, "--fitter-model")
            return evals.PromptFitter(fitter, max_trials or 5)
        if optimizer == "grid":
            return tuning.grid(prompt_version or (), model or (), _settings(setting or ()))
        return evals.NoOptimizer()

    async def search(pool: AgentPool) -> tuple[PromptTuning, Optimization]:
        tuning = PromptTuning(await scoring.node_named(pool, name, db))
        tuning.check_name(save_as)
        return tuning, await evals.optimize(
            tuning.build,
            tuning.start,
            cases,
            await chosen(tuning),
            await scoring.metrics_of(tuning.agent, metric, judge_model, rubric),
            budget=evals.Budget(max_trials, max_tokens, max_cost),
            **scoring.running(concurrency, timeout, approve),
        )

    tuning, result = loading.in_pool(config, db, search)
    version = None
    try:
        version = tuning.save(result, save_as, promote=promote) if result.changed else None
    finally:  # what was found is shown even if it cannot be saved
        if as_json:
            console.say_json({"version": version, **result.as_json()})
        else:
            _print(tuning, result, version, promote)
    if all(case.error for trial in result.trials for case in trial.report.cases):
        raise RunError(f"No case could be scored. The first: {result.trials[0].report.cases[0].error}")


def _settings(given: Sequence[str]) -> dict[str, list[Any]]:
    from agentpool.evals.datasets import parsed

    space: dict[str, list[Any]] = {}
    for text in given:
        name, _, values = text.partition("=")
        if not values:
            raise InvalidRequest(f"--setting takes a name and its values, such as temperature=0,0.7, not {text!r}.")
        space.setdefault(name.strip(), []).extend(map(parsed, values.split(",")))
    return space


def _print(tuning: PromptTuning, result: Optimization, version: str | None, promoted: bool) -> None:
    rows = [("TRIAL", "TRAIN", "SETTINGS", "PROMPT")]
    for number, trial in enumerate(result.trials):
        settings = " ".join(f"{key}={json.dumps(value)}" for key, value in trial.candidate.items() if key != "prompt")
        mark = f"{number}{'*' if trial.candidate == result.best else ''}"
        rows.append((mark, f"{trial.report.score:.3f}", settings or "-", console.brief(trial.candidate["prompt"], 80)))
    console.say_table(*rows)
    cost = "" if result.usage.cost is None else f", ${result.usage.cost:.4f}"
    console.say(f"\nThe search used {result.usage.total_tokens} tokens{cost}. {result.stopped or ''}".rstrip())
    console.say(f"Test split before: {result.before.summary}\nTest split after:  {result.after.summary}")
    if not result.changed:
        console.say("No candidate did better on the train split, so nothing was written.")
        return
    console.say(f"\n{result.best['prompt']}\n")
    if version:
        was = "the existing version" if version in tuning.versions.by_name else f"added to {tuning.file} as version"
        console.say(f"The best is {was} {version}{', and is now the default' if promoted else ''}.")
    if result.after.score < result.before.score:
        console.note("Warning: it does worse on the test split.")
