"""The full-text index of sessions: an entry for each message, and one for each session's title and alias.

A run's writes only mark their rows as not indexed. `keep_up` indexes those in batches, and a search reads the few that
are left directly. An entry is deleted with its message or session.
"""

from __future__ import annotations

import asyncio
import logging
import time
from datetime import timedelta
from functools import lru_cache
from itertools import accumulate, count

from sqlalchemy import Connection, Text, bindparam, func, select, text, type_coerce

from agentpool.errors import Unavailable
from agentpool.ids import stable_id
from agentpool.messages import Message, now
from agentpool.search_terms import words
from agentpool.store import locks
from agentpool.store.database import Database, announce
from agentpool.store.schema import NOT_INDEXED, messages, search_entries, sessions
from agentpool.store.statements import PreparedStatement

logger = logging.getLogger(__name__)

MAX_TEXT = 100_000
"""How many characters of a message or title are searched."""
BACKLOG = 100
"""A search reads up to this many new rows directly. With more, it has them indexed first."""
SEARCH_WAIT = 1
"""Seconds for which a search has rows indexed. After an upgrade, all of them would take minutes."""
ROWS_PER_BATCH = 400
CHARACTERS_PER_BATCH = 400_000
INTERVAL = 2
SMALL_BATCH_EVERY = 5
"""A batch has a fixed cost, so a few new rows are indexed only after this many intervals."""
SETTLED_AFTER = timedelta(seconds=INTERVAL)
"""Indexing a title locks its session, so it waits until the session's first turn is likely to be over."""

_INSERT = PreparedStatement(search_entries.insert())
_NEW_MESSAGES = select(messages.c.number).where(text(f"messages.{NOT_INDEXED}"))
_NEW_NAMES = select(sessions.c.id).where(text(NOT_INDEXED), sessions.c.updated_at < bindparam("settled"))
_IS_BEHIND = select(*(new.offset(bindparam("backlog")).limit(1).exists() for new in (_NEW_MESSAGES, _NEW_NAMES)))


@lru_cache(maxsize=1024)
def owner_term(workspace: str, user: str | None = None) -> str:
    """The term that marks the entries of a workspace, or of one of its users. No word can equal it."""
    return f"§{stable_id(workspace, user)[:10]}"


def spaced_words(content: str) -> str:
    """The words of a text as an entry has them, each after a space."""
    return " ".join(["", *words(content[:MAX_TEXT])])


def searchable_text(message: Message) -> str:
    return "" if message.is_hidden else message.text[:MAX_TEXT]


async def keep_up(database: Database) -> None:
    """Index new rows, for ever."""
    for tick in count(1):
        await asyncio.sleep(INTERVAL)
        try:
            if await database.read(_is_behind, BACKLOG // 2 if tick % SMALL_BATCH_EVERY else 0):
                await database.write(_index_batch)
                await catch_up(database, in_background=True)
        except Exception as error:  # if this loop ended, searches would have to do the indexing
            if not database.is_unreachable:
                logger.error("Cannot index sessions: %s", error, exc_info=not isinstance(error, Unavailable))


async def catch_up(database: Database, *, seconds: float | None = None, in_background: bool = False) -> None:
    """Index until few rows are left, for at most `seconds` or `SEARCH_WAIT`.

    In the background there is no limit, and indexing takes half of the writer's time.
    """
    deadline = time.monotonic() + (seconds or SEARCH_WAIT)
    while await database.read(_is_behind, BACKLOG):
        began = time.monotonic()
        if not await database.write(_index_batch):
            return  # another process is at it
        if in_background:
            await asyncio.sleep(time.monotonic() - began)
        elif time.monotonic() > deadline:
            return


def _is_behind(connection: Connection, backlog: int) -> bool:
    return any(connection.execute(_IS_BEHIND, {"backlog": backlog, "settled": now() - SETTLED_AFTER}).one())


def _index_batch(connection: Connection) -> int:
    locks.skip_fallback(connection)
    announce(connection, "search")  # or every follower would wake
    return _index_messages(connection) + _index_names(connection)


def _index_messages(connection: Connection) -> int:
    sized = _NEW_MESSAGES.add_columns(func.length(type_coerce(messages.c.body, Text))).order_by(messages.c.number)
    new = connection.execute(sized.limit(ROWS_PER_BATCH).with_for_update(skip_locked=True)).all()
    sizes_before = accumulate((size for _, size in new), initial=0)
    numbers = [row.number for row, before in zip(new, sizes_before, strict=False) if before < CHARACTERS_PER_BATCH]
    if not numbers:
        return 0
    chosen = messages.c.number.in_(numbers)
    query = select(*messages.c["number", "session_id", "body"], *sessions.c["workspace", "user", "parent_id"])
    entries = [
        _entry(row.session_id, row.workspace, row.user, content, message_number=row.number)
        for row in connection.execute(query.join_from(messages, sessions).where(chosen))
        if not row.parent_id and (content := searchable_text(row.body))
    ]
    if entries:
        _INSERT.execute(connection, entries)
    connection.execute(messages.update().where(chosen).values(is_indexed=True))
    return len(numbers)


def _index_names(connection: Connection) -> int:
    query = _NEW_NAMES.add_columns(*sessions.c["workspace", "user", "parent_id", "title", "alias"])
    query = query.limit(ROWS_PER_BATCH // 2).with_for_update(skip_locked=True)
    if not (new := connection.execute(query, {"settled": now() - SETTLED_AFTER}).all()):
        return 0
    entries = [
        _entry(row.id, row.workspace, row.user, f"{row.alias or ''} {row.title or ''}")
        for row in new
        if not row.parent_id and (row.title or row.alias)
    ]
    if entries:
        _INSERT.execute(connection, entries)
    connection.execute(sessions.update().where(sessions.c.id.in_([row.id for row in new])).values(is_indexed=True))
    return len(new)


def _entry(
    session_id: str, workspace: str, user: str, content: str, message_number: int | None = None
) -> dict[str, object]:
    return {
        "session_id": session_id,
        "message_number": message_number,
        "named_session_id": None if message_number else session_id,
        "terms": f"{owner_term(workspace)} {owner_term(workspace, user)}{spaced_words(content)}",
    }
