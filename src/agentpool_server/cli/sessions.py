"""`agentpool sessions`"""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from agentpool_server.cli import console, loading
from agentpool_server.cli.options import Config, Db, Json, ListByDefault

if TYPE_CHECKING:
    from agentpool.messages import Message
    from agentpool.requests import Caller
    from agentpool.runs import Sessions
    from agentpool.runs.histories import History
    from agentpool.store import Session

T = TypeVar("T")

app = typer.Typer(cls=ListByDefault, no_args_is_help=True, help="List, read, fork and delete sessions.")

SessionName = Annotated[str, typer.Argument(metavar="SESSION", help="The session's id or alias.")]


@app.command("list")
def list_(config: Config, db: Db = None, as_json: Json = False) -> None:
    """List the sessions, the most recently used first (the default)."""
    from agentpool import messages

    async def read(sessions: Sessions, caller: Caller) -> list[Session]:
        return await loading.every_page(lambda after: sessions.recent(caller, after=after, limit=500))

    found = _with_sessions(config, db, read)
    if as_json:
        shown = ("id", "alias", "node", "title", "user", "forked_from", "created_at", "updated_at")
        console.say_json(messages.as_json([{key: getattr(session, key) for key in shown} for session in found]))
    elif not found:
        console.note("There are no sessions.")
    else:
        rows = ((s.id, s.alias or "-", s.node or "-", console.local_time(s.updated_at), s.title or "") for s in found)
        console.say_table(("SESSION", "ALIAS", "AGENT", "USED", "TITLE"), *rows)


@app.command()
def show(config: Config, session: SessionName, db: Db = None) -> None:
    """Print a session's messages."""
    from agentpool.runs.histories import read_history

    history = loading.in_store(config, db, lambda database, caller: read_history(database, caller, session))
    for heading, text in _passages(history):
        console.say(heading)
        for line in text.split("\n"):
            console.say(f"  {line}")


@app.command()
def fork(
    config: Config,
    session: SessionName,
    at: Annotated[str | None, typer.Option(metavar="MESSAGE", help="The id of the last message to keep.")] = None,
    db: Db = None,
) -> None:
    """Copy a session, and print the copy's id."""
    console.say(_with_sessions(config, db, lambda sessions, caller: sessions.fork(caller, session, at=at)).id)


@app.command()
def delete(config: Config, session: SessionName, db: Db = None) -> None:
    """Delete a session with its runs and approvals."""
    _with_sessions(config, db, lambda sessions, caller: sessions.delete(caller, session))
    console.note(f"Deleted {session}.")


def _with_sessions(config: Path, db: str | None, work: Callable[[Sessions, Caller], Awaitable[T]]) -> T:
    from agentpool.runs import Sessions

    return loading.in_store(config, db, lambda database, caller: work(Sessions(database), caller))


def _passages(history: History) -> Iterator[tuple[str, str]]:
    def failure_of(run_id: str | None) -> Iterator[tuple[str, str]]:
        if failure := history.failures.get(run_id or ""):
            yield f"failed ({run_id}, {failure.code})", failure.message

    for run_id, turn in groupby(history.messages, lambda message: message.run_id):
        for message in turn:
            author = message.node if message.role == "assistant" and message.node else message.role
            status = "" if message.status == "complete" else f", {message.status}"
            yield f"{author} ({message.id}{status})", "\n".join(_contents(message))
        yield from failure_of(run_id)
    for run in history.unheard:
        yield "user (not stored)", run.prompt
        yield from failure_of(run.id)


def _contents(message: Message) -> Iterator[str]:
    from agentpool.messages import as_text

    if message.text:
        yield message.text
    for file in message.files:
        yield f"[file] {file.name or file.media_type}"
    for call in message.calls:
        yield f"[{call.name}] {json.dumps(call.arguments, ensure_ascii=False)}"
    for result in message.results:
        yield f"[{result.name}] {result.outcome}: {as_text(result.content)}"
