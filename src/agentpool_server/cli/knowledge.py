"""The `knowledge` commands. They need no model, and can run beside a daemon."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from agentpool_server.cli import console, loading, process
from agentpool_server.cli.options import Config, Db, Json

if TYPE_CHECKING:
    from agentpool.knowledge.bases import KnowledgeBases, KnowledgeBaseState, SearchResults

T = TypeVar("T")

_PROGRESS_INTERVAL = 0.2
_BAR_WIDTH = 30

knowledge_app = typer.Typer(no_args_is_help=True, help="Index and search the knowledge bases.")


@knowledge_app.command()
def index(
    config: Config,
    base: Annotated[str | None, typer.Argument(metavar="[BASE]", help="Default: all of them.")] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Index what has changed, and name the files that cannot be read.

    Without BASE, this also deletes the index of each base that the manifest no longer has.
    """

    async def index_all(bases: KnowledgeBases, process_id: str) -> list[KnowledgeBaseState]:
        for name in () if base else await bases.remove_unnamed():
            console.print_note(f"Deleted the index of {name}, which the manifest no longer has.")
        return [await _index(bases, name, process_id) for name in ([base] if base else bases.names)]

    states = _with_bases(config, db, index_all)
    if as_json:
        console.print_json(states)
    elif not states:
        console.print_note("The manifest has no `knowledge`.")
    for state in () if as_json else states:
        indexed = state.files - len(state.failures)
        console.print_result(f"{state.name}: {indexed} of {state.files} files indexed, in {state.chunks} chunks")
        for failure in state.failures:
            console.print_result(f"  {failure.source}: {failure.reason}")


@knowledge_app.command()
def search(
    config: Config,
    base: Annotated[str, typer.Argument(metavar="BASE", help="A name under `knowledge`.")],
    question: Annotated[str, typer.Argument(metavar="QUESTION", help="A question or keywords, as plain text.")],
    limit: Annotated[int, typer.Option(min=1, max=100, metavar="N", help="The most passages to show.")] = 5,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Show the passages that an agent would find. What has changed is indexed first."""

    async def index_and_search(bases: KnowledgeBases, process_id: str) -> SearchResults:
        await _index(bases, base, process_id)
        return await bases.search([base], question, limit)

    passages = _with_bases(config, db, index_and_search).passages
    if as_json:
        console.print_json(passages)
    elif passages:
        console.print_result("\n\n".join(f"{p.citation} (score {p.score:.2f})\n{p.text}" for p in passages))
    else:
        console.print_note("Nothing was found.")


def _with_bases(config: Path, db: str | None, work: Callable[[KnowledgeBases, str], Awaitable[T]]) -> T:
    """Run `work` with the manifest's bases and the id of this process, whose heartbeats keep others from indexing."""
    with process.starting_up():
        manifest = loading.read_manifest(config, allow_unset=True)
        from agentpool.ids import new_id
        from agentpool.knowledge.bases import KnowledgeBases
        from agentpool.pool import export_variables
        from agentpool.runs.runner import HEARTBEAT_INTERVAL
        from agentpool.spend.reservations import BudgetReservations
        from agentpool.store import processes
        from agentpool.store.location import database_for

    export_variables(manifest.environment)
    database, process_id = database_for(manifest, db), new_id("proc")
    bases, beat = KnowledgeBases(manifest, database), partial(processes.record_heartbeat, process_id=process_id)

    async def run() -> T:
        async with database, aclosing(bases):
            await database.write(beat)
            database.repeat(beat, HEARTBEAT_INTERVAL)
            try:
                with bases.meter(BudgetReservations(database, process_id)).charging():
                    return await work(bases, process_id)
            finally:
                database.repeat(None)
                await database.write(processes.unregister, process_id)

    return process.run(run())


async def _index(bases: KnowledgeBases, name: str, process_id: str) -> KnowledgeBaseState:
    """Index a base. On a terminal, a bar shows the files and then the vectors."""
    indexing, bar = asyncio.create_task(bases.index(name, process_id)), ""
    try:
        while sys.stderr.isatty() and not (await asyncio.wait([indexing], timeout=_PROGRESS_INTERVAL))[0]:
            bar = _progress_bar(await bases.state(name)).ljust(len(bar))
            sys.stderr.write(f"{bar}\r")  # so that a line of the log covers it
            sys.stderr.flush()
        await indexing
    finally:
        indexing.cancel()
        await asyncio.wait([indexing])
        sys.stderr.write(bar and f"{' ' * len(bar)}\r")
    return await bases.state(name)


def _progress_bar(state: KnowledgeBaseState) -> str:
    done, total, unit = state.files_done, state.files, "files"
    if done == total and state.embedded_chunks is not None:
        done, total, unit = state.embedded_chunks, state.chunks, "vectors"
    filled = "#" * (_BAR_WIDTH * done // max(total, 1))
    return f"{state.name} [{filled:-<{_BAR_WIDTH}}] {done:,} of {total:,} {unit}"
