"""Reading and managing sessions. Each is named by its id or by its owner's alias."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection

from agentpool.environment.folders import SessionFolder, session_folder
from agentpool.environment.reverts import net_changes, redo_changes, undo_changes
from agentpool.errors import AgentPoolError, Conflict, NotFound
from agentpool.manifest import Manifest
from agentpool.messages import FileChange, Message, Usage
from agentpool.records import Page, Session
from agentpool.requests import Caller
from agentpool.runs import history
from agentpool.runs.history import SessionHistory, read_history
from agentpool.store import runs, sessions, transcripts
from agentpool.store import sessions as search
from agentpool.store.database import Database
from agentpool.urls import UrlScreen, screen_files


@dataclass(frozen=True, slots=True)
class SessionTotals:
    session: Session
    messages: int
    runs: int
    usage: Usage
    """Of all its runs, with their members and subagents."""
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
    """Every method raises `NotFound` for a session that does not exist or that the caller may not see."""

    def __init__(self, database: Database, manifest: Manifest | None = None) -> None:
        """The manifest says where sessions may work: setting a `cwd` raises as `session_folder` does."""
        self._database = database
        self._manifest = manifest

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
        return await self._database.read(sessions.get, caller, name)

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
        return await self._database.read(sessions.recent, caller, node=node, cwd=cwd, after=after, limit=limit)

    async def search(
        self, caller: Caller, phrase: str, *, node: str | None = None, after: str | None = None, limit: int = 50
    ) -> Page[Session]:
        """As `recent`, but only those whose title, alias or messages hold the phrase."""
        return await self._database.read(search.sessions_with, caller, phrase, node=node, after=after, limit=limit)

    async def update(self, caller: Caller, name: str, **values: Any) -> Session:
        """Set `title`, `metadata`, `node`, `cwd` or `state`."""
        await self._check_folder(caller, values.get("cwd"))

        def update(connection: Connection) -> Session:
            session_id = sessions.get(connection, caller, name).id
            sessions.update(connection, session_id, **values)
            return sessions.get(connection, caller, session_id)

        return await self._database.write(update)

    async def delete(self, caller: Caller, name: str) -> None:
        """Delete a session with its runs and children; a run in progress stops. Its forks stay."""

        def delete(connection: Connection) -> None:
            sessions.delete(connection, _top_level(connection, caller, name).id)

        await self._database.write(delete)
        self._database.on_change()

    async def messages(self, caller: Caller, name: str, *, run_id: str | None = None) -> list[Message]:
        """The whole transcript, or what one run added to it."""
        return await self._database.read(transcripts.visible, (await self.get(caller, name)).id, run_id)

    async def history(self, caller: Caller, name: str, *, with_undone: bool = False) -> SessionHistory:
        """What a person is shown of a session: its messages, and the failures of its runs."""
        return await self._database.read(read_history, caller, name, with_undone)

    async def page_of_messages(
        self, caller: Caller, name: str, *, after: str | None = None, limit: int = 50, newest_first: bool = False
    ) -> Page[Message]:
        found = (await self.get(caller, name)).id
        return await self._database.read(transcripts.page, found, after=after, limit=limit, newest_first=newest_first)

    async def append(self, caller: Caller, name: str, messages: Sequence[Message]) -> None:
        """Add to the transcript without a run. Raises `Conflict` while the session has an unfinished one."""
        server = (self._manifest or Manifest()).server
        screened = await screen_files(
            messages, len(messages), UrlScreen(server.allow_private_urls), server.max_body_size
        )

        def append(connection: Connection) -> None:
            session = _idle(connection, caller, name)
            history.go_on(connection, session)
            transcripts.append(connection, ((session.id, message) for message in screened))
            sessions.update(connection, session.id)  # it counts as used

        await self._database.write(append)

    async def revise(self, caller: Caller, name: str, change: Callable[[Message], Message | None]) -> None:
        """Replace each message by what `change` makes of it, or for None remove it. Raises `Conflict` as `append`."""

        def revise(connection: Connection) -> None:
            session_id = _idle(connection, caller, name).id
            changed = False
            for message in transcripts.load(connection, session_id):
                if message.is_hidden:
                    if changed:  # it may tell of what is gone
                        transcripts.revise(connection, session_id, message.id, None)
                elif (revised := change(message)) != message:
                    changed = True
                    transcripts.revise(connection, session_id, message.id, revised)

        await self._database.write(revise)

    async def clear(self, caller: Caller, name: str) -> None:
        """Forget all that was said, with its runs and children. Raises `Conflict` while a run is unfinished."""

        def clear(connection: Connection) -> None:
            sessions.empty(connection, _idle(connection, caller, name).id)

        await self._database.write(clear)

    async def fork(
        self, caller: Caller, name: str, *, at: str | None = None, alias: str | None = None, title: str | None = None
    ) -> Session:
        """Start a new session with a copy of the transcript, up to and with the message `at`. Grants stay behind."""

        def fork(connection: Connection) -> Session:
            source = sessions.get(connection, caller, name)
            messages = transcripts.load(connection, source.id)
            ids = [message.id for message in messages]
            if at is not None:
                if at not in ids:
                    raise NotFound(f"The session has no message {at!r}.")
                del messages[ids.index(at) + 1 :]
            else:
                messages = history.split(messages, source.rewound_to).kept
            kept = {"node": source.node, "cwd": source.cwd, "state": source.state, "title": title or source.title}
            origin = {"forked_from": source.id, "forked_at": messages[-1].id if messages else None}
            created = sessions.create(connection, caller, alias=alias, **kept, **origin)
            transcripts.append(connection, ((created.id, replace(message, run_id=None)) for message in messages))
            return created

        return await self._database.write(fork)

    async def rewind(self, caller: Caller, name: str, to: str | None, folder: SessionFolder) -> Session:
        """Take back the user's message `to` and all after it, with what they did to files. None restores them all.

        When the session goes on they leave it, and a fork keeps the conversation as it was.

        Raises:
            Conflict: The session has an unfinished run, or someone else changed one of the files. Nothing was changed.
        """

        def mark(connection: Connection, to: str | None) -> tuple[Session, list[Message], bool]:
            session = _idle(connection, caller, name)
            return session, *history.mark(connection, caller, session, to)

        before, passed, back = await self._database.write(mark, to)
        try:
            await (undo_changes if back else redo_changes)(folder, passed)
        except AgentPoolError:
            await self._database.write(mark, before.rewound_to)
            raise
        return await self.get(caller, before.id)

    async def changes(
        self, caller: Caller, name: str, *, run_id: str | None = None, undone: bool = False
    ) -> list[FileChange]:
        """What a session and its members did to files, in all or in one run. `undone` gives what was taken back."""

        def changes(connection: Connection) -> list[FileChange]:
            session = sessions.get(connection, caller, name)
            parts = history.split(transcripts.load(connection, session.id), session.rewound_to)
            chosen = [m for m in (parts.undone if undone else parts.kept) if run_id in (None, m.run_id)]
            return net_changes(history.with_members(connection, caller, session.id, chosen))

        return await self._database.read(changes)

    async def lineage(self, caller: Caller, name: str) -> SessionRelatives:
        return await self._database.read(_lineage, caller, name)

    async def summary(self, caller: Caller, name: str) -> SessionTotals:
        return await self._database.read(_summary, caller, name)

    async def _check_folder(self, caller: Caller, cwd: str | None) -> None:
        if cwd is not None:
            await asyncio.to_thread(session_folder, self._manifest or Manifest(), caller, cwd)


def _top_level(connection: Connection, caller: Caller, name: str) -> Session:
    session = sessions.get(connection, caller, name)
    if session.parent_id:
        raise Conflict(f"{session.id} belongs to a member or subagent, and changes only with {session.parent_id}.")
    return session


def _idle(connection: Connection, caller: Caller, name: str) -> Session:
    session = _top_level(connection, caller, name)
    if line := runs.line_of(connection, session.id):
        raise Conflict(f"The session's run {line[0].id} is {line[0].status}. Cancel it first.")
    return session


def _lineage(connection: Connection, caller: Caller, name: str) -> SessionRelatives:
    session = sessions.get(connection, caller, name)
    offspring = sessions.offspring(connection, caller, session.id)
    ancestors: list[Session] = []
    while (above := session.parent_id or session.forked_from) and (session := sessions.find(connection, caller, above)):
        if session.id != above:  # an alias that reads like the id of a deleted ancestor, which could close a loop
            break
        ancestors.append(session)
    return SessionRelatives(ancestors, [s for s in offspring if s.parent_id], [s for s in offspring if not s.parent_id])


def _summary(connection: Connection, caller: Caller, name: str) -> SessionTotals:
    session = sessions.get(connection, caller, name)
    messages = transcripts.visible(connection, session.id)
    if session.rewound_to:
        messages = history.split(messages, session.rewound_to).kept
    usages = runs.usages(connection, session.id)
    last = {message.role: message.text for message in messages if message.text and message.status == "complete"}
    return SessionTotals(
        session,
        messages=len(messages),
        runs=len(usages),
        usage=sum(usages or (message.usage for message in messages if message.usage), Usage()),
        nodes=tuple(dict.fromkeys(message.node for message in messages if message.node)),
        tool_calls=dict(Counter(call.name for message in messages for call in message.calls)),
        last_prompt=last.get("user"),
        last_reply=last.get("assistant"),
    )
