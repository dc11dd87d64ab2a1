"""The options that `agentpool eval` and `agentpool optimize` share, and what they stand for."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from agentpool.errors import InvalidRequest, RunError

if TYPE_CHECKING:
    from pydantic_ai.models import Model

    from agentpool.evals import Metric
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


def running(concurrency: int, timeout: float | None, approve: bool) -> dict[str, Any]:
    return {"concurrency": concurrency, "timeout": timeout, "approve": approve, "progress": sys.stderr.isatty()}


async def node_named(pool: AgentPool, name: str, db: str) -> AnyNode:
    """A stored agent is read from the manifest's database, even though the runs are not kept there."""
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
        await pool.stored.load()
    return pool[name]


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
