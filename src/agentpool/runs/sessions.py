"""Reading and managing sessions: listing, editing, forking and rewinding.

Rewinding sets `Session.rewound_to`. The undone messages stay in the transcript, and can be restored, until the session
gets a new message.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection

from agentpool.agents.builtins.interaction import latest_plan
from agentpool.environment.folders import SessionFolder, session_folder
from agentpool.environment.reverts import net_changes, restore_files
from agentpool.errors import AgentPoolError, Conflict, Failure, InvalidRequest, NotFound, Unavailable
from agentpool.events import PlanEntry
from agentpool.manifest import Manifest
from agentpool.messages import FileChange, Message, Usage
from agentpool.records import FoundSession, Page, Run, Session
from agentpool.requests import Caller
from agentpool.store import audit, files, runs, search, sessions, transcripts
from agentpool.store.database import Database
from agentpool.urls import UrlScreen, screen_files


@dataclass(frozen=True, slots=True)
class SessionHistory:
    messages: list[Message]
    failures: dict[str, Failure]
    """By run id. A transcript does not record failures."""
    unrecorded_runs: list[Run]
    """The latest runs, oldest first, if they failed before their prompts were added to the transcript."""

    @property
    def plan(self) -> tuple[PlanEntry, ...]:
        """The agent's latest plan, which is empty if it has made none."""
        return latest_plan(self.messages)


class SessionUsage(NamedTuple):
    total: Usage
    last_answer: Message | None
    """Its usage shows how full the model's context is."""


@dataclass(frozen=True, slots=True)
class SessionTotals:
    session: Session
    messages: int
    runs: int
    usage: Usage
    """The total of the session's runs, with their members and subagents."""
    nodes: tuple[str, ...]
    tool_calls: dict[str, int]
    last_prompt: str | None
    last_reply: str | None


@dataclass(frozen=True, slots=True)
class SessionRelatives:
    ancestors: list[Session]
    """The sessions that this one was spawned or forked from, the nearest first."""
    children: list[Session]
    forks: list[Session]


class SessionService:
    """Access to sessions, where `name` is a session's id or its owner's alias for it.

    Every method raises `NotFound` for a session that does not exist or that the caller may not see.
    """

    def __init__(self, database: Database, manifest: Manifest | None = None) -> None:
        """The manifest limits the folders that sessions may use: setting a `cwd` raises as `session_folder` does."""
        self._database = database
        self._manifest = manifest or Manifest()

    async def create(
        self,
        caller: Caller,
        *,
        alias: str | None = None,
        node: str | None = None,
        title: str | None = None,
        cwd: str | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> Session:
        await self._check_folder(caller, cwd)
        values = {"node": node, "title": title, "cwd": cwd, "metadata": metadata or {}}
        return await self._database.write(sessions.create, caller, alias=alias, **values)

    async def get(self, caller: Caller, name: str) -> Session:
        session = await self._database.read(sessions.get, caller, name)
        if session.user != caller.user:
            await audit.record_reads(self._database, caller, session.id)
        return session

    async def recent(
        self,
        caller: Caller,
        *,
        node: str | None = None,
        cwd: str | None = None,
        after: str | None = None,
        limit: int = 50,
    ) -> Page[Session]:
        """The most recently used first, without the sessions of members and subagents."""
        page = await self._database.read(sessions.recent, caller, node=node, cwd=cwd, after=after, limit=limit)
        await audit.record_listing(self._database, caller, (session.id for session in page.items))
        return page

    async def search(
        self, caller: Caller, phrase: str, *, node: str | None = None, after: str | None = None, limit: int = 50
    ) -> Page[FoundSession]:
        """Like `recent`, but only the sessions whose title, alias or messages contain the phrase."""
        with suppress(Unavailable):  # what is not indexed is searched too, only more slowly
            await search.index_backlog(self._database)
        page = await self._database.read(search.find_sessions, caller, phrase, node=node, after=after, limit=limit)
        await audit.record_listing(self._database, caller, (session.id for session in page.items))
        return page

    async def update(self, caller: Caller, name: str, **values: Any) -> Session:
        """Set `title`, `metadata`, `node`, `cwd` or `state`."""
        await self._check_folder(caller, values.get("cwd"))
        if values.get("title"):
            values["title"] = values["title"].strip() or None
        await self._record_read(caller, name)

        def update(connection: Connection) -> Session:
            session_id = sessions.get(connection, caller, name).id
            sessions.update(connection, session_id, **values)
            return sessions.get(connection, caller, session_id)

        return await self._database.write(update)

    async def delete(self, caller: Caller, name: str) -> None:
        """Delete a session with its runs and child sessions, stopping any run in progress. Its forks stay."""

        def delete(connection: Connection) -> None:
            session = _root_session(connection, caller, name)
            sessions.delete(connection, session.id)
            audit.record(connection, "session.deleted", caller, session.id, user=session.user)

        await self._database.write(delete)
        self._database.on_change()

    async def messages(self, caller: Caller, name: str, *, run_id: str | None = None) -> list[Message]:
        """The whole transcript, or what one run added to it."""
        return await self._database.read(transcripts.visible, (await self.get(caller, name)).id, run_id)

    async def history(self, caller: Caller, name: str, *, with_undone: bool = False) -> SessionHistory:
        """A session as it is shown to a person: its messages, and the failures of its runs."""
        await self._record_read(caller, name)
        return await self._database.read(_history, caller, name, with_undone)

    async def messages_since(self, caller: Caller, name: str, run_id: str) -> list[Message]:
        """The messages of `history`, from some point before this run's first. It need not read the whole session."""

        def messages_since(connection: Connection) -> list[Message]:
            session = sessions.get(connection, caller, name)
            latest = [] if session.rewound_to else transcripts.tail(connection, session.id, [run_id]).messages
            if any(message.run_id == run_id for message in latest):
                return [message for message in latest if not message.is_hidden]
            return _split_at_rewind(transcripts.visible(connection, session.id), session.rewound_to).kept

        return await self._database.read(messages_since)

    async def page_of_messages(
        self, caller: Caller, name: str, *, after: str | None = None, limit: int = 50, newest_first: bool = False
    ) -> Page[Message]:
        found = (await self.get(caller, name)).id
        return await self._database.read(transcripts.page, found, after=after, limit=limit, newest_first=newest_first)

    async def append(self, caller: Caller, name: str, messages: Sequence[Message]) -> None:
        """Add messages to the transcript without a run. Raises `Conflict` while a run is unfinished."""
        server = self._manifest.server
        screen = UrlScreen(server.allow_private_urls)
        screened = await screen_files(messages, len(messages), screen, server.max_body_size)

        def append(connection: Connection) -> None:
            session = _idle_session(connection, caller, name)
            commit_rewind(connection, session)
            transcripts.append(connection, ((session.id, message) for message in screened))
            sessions.update(connection, session.id)  # sets `updated_at`

        await self._database.write(append)

    async def revise(self, caller: Caller, name: str, change: Callable[[Message], Message | None]) -> None:
        """Replace each message with `change(message)`, or remove it for None. Raises `Conflict` like `append`."""

        def revise(connection: Connection) -> None:
            session = _idle_session(connection, caller, name)
            session_id, changed = session.id, False
            for message in transcripts.load(connection, session_id):
                if message.is_hidden:
                    if changed:  # a later summary may quote what was changed
                        transcripts.revise(connection, session_id, message.id, None)
                elif (revised := change(message)) != message:
                    changed = True
                    transcripts.revise(connection, session_id, message.id, revised)
            if changed:
                audit.record(connection, "session.edited", caller, session_id, user=session.user)

        await self._database.write(revise)

    async def clear(self, caller: Caller, name: str) -> None:
        """Delete a session's messages, runs and child sessions. Raises `Conflict` while a run is unfinished."""

        def clear(connection: Connection) -> None:
            session = _idle_session(connection, caller, name)
            sessions.clear(connection, session.id)
            audit.record(connection, "session.cleared", caller, session.id, user=session.user)

        await self._database.write(clear)

    async def fork(
        self, caller: Caller, name: str, *, at: str | None = None, alias: str | None = None, title: str | None = None
    ) -> Session:
        """Create a session with a copy of the transcript, up to and including `at`. Grants are not copied."""

        def fork(connection: Connection) -> Session:
            source = sessions.get(connection, caller, name)
            messages = transcripts.load(connection, source.id)
            ids = [message.id for message in messages]
            if at is not None:
                if at not in ids:
                    raise NotFound(f"The session has no message {at!r}.")
                del messages[ids.index(at) + 1 :]
            else:
                messages = _split_at_rewind(messages, source.rewound_to).kept
            return create_fork(connection, caller, source, messages, alias=alias, title=title or source.title)

        return await self._database.write(fork)

    async def rewind(self, caller: Caller, name: str, to: str | None, folder: SessionFolder) -> Session:
        """Undo the user's message `to` and all later messages, with their changes to files. None restores them.

        The undone messages are removed once the session gets a new message, and a fork then keeps them.

        Raises:
            Conflict: The session has an unfinished run, or someone else changed one of the files. Nothing was changed.
        """

        def move(connection: Connection, to: str | None) -> tuple[Session, list[Message], bool]:
            session = _idle_session(connection, caller, name)
            return session, *_move_rewind_point(connection, caller, session, to)

        before, affected, is_undo = await self._database.write(move, to)
        try:
            await asyncio.to_thread(restore_files, folder, affected, undo=is_undo)
        except AgentPoolError:
            await self._database.write(move, before.rewound_to)
            raise
        return await self.get(caller, before.id)

    async def changes(
        self, caller: Caller, name: str, *, run_id: str | None = None, undone: bool = False
    ) -> list[FileChange]:
        """The net changes to files by a session and its members, or by one run. With `undone`, the undone changes."""

        def changes(connection: Connection) -> list[FileChange]:
            session = sessions.get(connection, caller, name)
            parts = _split_at_rewind(transcripts.load(connection, session.id), session.rewound_to)
            chosen = [m for m in (parts.undone if undone else parts.kept) if run_id in (None, m.run_id)]
            return net_changes(with_child_messages(connection, caller, session.id, chosen))

        await self._record_read(caller, name)
        return await self._database.read(changes)

    async def lineage(self, caller: Caller, name: str) -> SessionRelatives:
        await self._record_read(caller, name)
        return await self._database.read(_lineage, caller, name)

    async def summary(self, caller: Caller, name: str) -> SessionTotals:
        await self._record_read(caller, name)
        return await self._database.read(_summary, caller, name)

    async def usage(self, caller: Caller, name: str) -> SessionUsage:
        """Unlike `summary`, this need not read the whole transcript, so it can be asked after every turn."""
        return await self._database.read(_usage, caller, name)

    async def _record_read(self, caller: Caller, name: str) -> None:
        if caller.is_admin and name.isprintable():  # someone else's session can be named only by its id
            await audit.record_reads(self._database, caller, name)

    async def _check_folder(self, caller: Caller, cwd: str | None) -> None:
        if cwd is not None:
            await asyncio.to_thread(session_folder, self._manifest, caller, cwd)


def create_fork(
    connection: Connection, caller: Caller, source: Session, messages: Sequence[Message], **values: Any
) -> Session:
    """Create a session of the caller's with copies of these messages. `values` replace what it takes from `source`."""
    inherited = {"node": source.node, "cwd": source.cwd, "state": source.state, "title": source.title}
    origin = {"forked_from": source.id, "forked_at": messages[-1].id if messages else None}
    fork = sessions.create(connection, caller, **inherited | origin | values)
    _copy_messages(connection, messages, fork)
    audit.record_fork(connection, caller, source, fork)
    return fork


def _copy_messages(connection: Connection, messages: Sequence[Message], fork: Session) -> None:
    transcripts.append(connection, ((fork.id, message.forked()) for message in messages))
    files.copy(connection, messages, fork.id)


def commit_rewind(connection: Connection, session: Session) -> None:
    """Remove any undone messages, before new ones are added. A fork keeps the conversation as it was."""
    if session.rewound_to is None:
        return
    messages = transcripts.load(connection, session.id)
    sessions.update(connection, session.id, rewound_to=None)
    if not (undone := _split_at_rewind(messages, session.rewound_to).undone):
        return
    copied = {"node": session.node, "cwd": session.cwd, "title": f"{session.title or 'Session'} (before undo)"}
    fork = sessions.new(session.workspace, session.user, **copied, forked_from=session.id, forked_at=messages[-1].id)
    sessions.insert(connection, fork)
    _copy_messages(connection, messages, fork)
    for message in undone:
        transcripts.revise(connection, session.id, message.id, None)


def _root_session(connection: Connection, caller: Caller, name: str) -> Session:
    session = sessions.get(connection, caller, name)
    if session.parent_id:
        raise Conflict(f"{session.id} belongs to a member or subagent, and changes only with {session.parent_id}.")
    return session


def _idle_session(connection: Connection, caller: Caller, name: str) -> Session:
    session = _root_session(connection, caller, name)
    if unfinished := runs.unfinished_in_session(connection, session.id):
        raise Conflict(f"The session's run {unfinished[0].id} is {unfinished[0].status}. Cancel it first.")
    return session


def _lineage(connection: Connection, caller: Caller, name: str) -> SessionRelatives:
    session = sessions.get(connection, caller, name)
    offspring = sessions.children_and_forks(connection, caller, session.id)
    ancestors: list[Session] = []
    while source_id := session.parent_id or session.forked_from:
        source = sessions.find(connection, caller, source_id)
        if source is None or source.id != source_id:  # an alias equal to a deleted ancestor's id could form a loop
            break
        ancestors.append(session := source)
    return SessionRelatives(ancestors, [s for s in offspring if s.parent_id], [s for s in offspring if not s.parent_id])


def _summary(connection: Connection, caller: Caller, name: str) -> SessionTotals:
    session = sessions.get(connection, caller, name)
    messages = transcripts.visible(connection, session.id)
    if session.rewound_to:
        messages = _split_at_rewind(messages, session.rewound_to).kept
    usages = runs.usages(connection, session.id)
    last = {message.role: message.text for message in messages if message.text and message.status == "complete"}
    return SessionTotals(
        session,
        messages=len(messages),
        runs=len(usages),
        usage=_total_usage(usages, messages),
        nodes=tuple(dict.fromkeys(message.node for message in messages if message.node)),
        tool_calls=dict(Counter(call.name for message in messages for call in message.calls)),
        last_prompt=last.get("user"),
        last_reply=last.get("assistant"),
    )


def _usage(connection: Connection, caller: Caller, name: str) -> SessionUsage:
    session = sessions.get(connection, caller, name)
    usages = runs.usages(connection, session.id)
    if usages and not session.rewound_to:
        messages = [m for m in transcripts.tail(connection, session.id, []).messages if not m.is_hidden]
    else:
        messages = _split_at_rewind(transcripts.visible(connection, session.id), session.rewound_to).kept
    last_answer = next((message for message in reversed(messages) if message.role == "assistant"), None)
    return SessionUsage(_total_usage(usages, messages), last_answer)


def _total_usage(of_runs: Sequence[Usage], messages: Sequence[Message]) -> Usage:
    """A fork has its messages before it has any run."""
    return sum(of_runs or (message.usage for message in messages if message.usage), Usage())


def _history(connection: Connection, caller: Caller, name: str, with_undone: bool) -> SessionHistory:
    session = sessions.get(connection, caller, name)
    messages = transcripts.visible(connection, session.id)
    failed = list(_failed_runs(connection, caller, session.id))[::-1]
    failures = {run.id: run.error for run in failed if run.error}
    if session.rewound_to and not with_undone:
        return SessionHistory(_split_at_rewind(messages, session.rewound_to).kept, failures, [])
    unrecorded = [run for run in failed if run.error and run.error.may_precede_prompt]
    if unrecorded and messages:  # an earlier run without messages may have been undone
        last = runs.by_id(connection, messages[-1].run_id or "") or messages[-1]
        unrecorded = [run for run in unrecorded if run.created_at > last.created_at]
    return SessionHistory(messages, failures, unrecorded)


def _failed_runs(connection: Connection, caller: Caller, session_id: str) -> Iterator[Run]:
    """Newest first."""
    after = None
    while True:
        page = runs.recent(connection, caller, after=after, limit=500, session_id=session_id, status="failed")
        yield from page.items
        if (after := page.next) is None:
            return


class _RewoundTranscript(NamedTuple):
    kept: list[Message]
    undone: list[Message]


def _split_at_rewind(messages: Sequence[Message], rewound_to: str | None) -> _RewoundTranscript:
    cut = next((index for index, message in enumerate(messages) if message.id == rewound_to), len(messages))
    return _RewoundTranscript(list(messages[:cut]), list(messages[cut:]))


def _move_rewind_point(
    connection: Connection, caller: Caller, session: Session, to: str | None
) -> tuple[list[Message], bool]:
    """Set `rewound_to`. Returns the messages that this undoes or restores, and whether it undoes them."""
    messages = transcripts.load(connection, session.id)
    kept, undone = _split_at_rewind(messages, to)
    if to is not None and not undone:
        raise NotFound(f"The session has no message {to!r}.")
    if undone and undone[0].role != "user":
        raise InvalidRequest("A session can be taken back only to one of the user's messages.")
    sessions.update(connection, session.id, rewound_to=to)
    old, new = len(_split_at_rewind(messages, session.rewound_to).kept), len(kept)
    affected = messages[min(old, new) : max(old, new)]
    return with_child_messages(connection, caller, session.id, affected), new < old


def with_child_messages(
    connection: Connection, caller: Caller, session_id: str, messages: list[Message]
) -> list[Message]:
    """The messages, followed by those that members and subagents wrote in the same runs."""
    return [*messages, *child_messages(connection, caller, session_id, {message.run_id for message in messages})]


def child_messages(connection: Connection, caller: Caller, session_id: str, run_ids: set[str | None]) -> list[Message]:
    """The messages that members and subagents wrote in these runs of a session."""
    found: list[Message] = []
    for child in sessions.children_and_forks(connection, caller, session_id):
        if child.parent_id == session_id and child.metadata.get("run_id", "") in run_ids:
            found += with_child_messages(connection, caller, child.id, transcripts.load(connection, child.id))
    return found
