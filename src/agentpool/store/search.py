"""Full-text search in sessions, and its index: an entry for each message, and one for a session's title and alias.

The index only lists candidates, which are then checked against their text. A run's writes just mark their rows as not
indexed. `index_continuously` indexes those in batches, and a search reads the few that are left directly. An entry is
deleted with its message or session.
"""

from __future__ import annotations

import asyncio
import logging
import time
import unicodedata
from bisect import bisect_left
from dataclasses import fields
from datetime import timedelta
from functools import lru_cache, partial
from itertools import accumulate, count, islice

from sqlalchemy import ColumnElement, Connection, Text, bindparam, exists, func, select, text, type_coerce, union_all

from agentpool.errors import Unavailable
from agentpool.ids import stable_id
from agentpool.messages import Message, now
from agentpool.records import FoundSession, Page, Session
from agentpool.requests import Caller
from agentpool.search_terms import fold, words
from agentpool.store import locks
from agentpool.store import sessions as session_rows
from agentpool.store.database import Database, announce
from agentpool.store.schema import NOT_INDEXED, SEARCH_VECTOR, messages, search_entries, sessions
from agentpool.store.statements import PreparedStatement, is_among

logger = logging.getLogger(__name__)

MAX_ENTRIES = 2500
"""For a phrase with more entries, it is quicker to try the sessions in their order until a page is full."""
SESSIONS_PER_SEARCH = 3000
"""The most sessions that are tried in that way for one page."""
MAX_UNINDEXED = 5000
"""The most rows that a search reads without the index. Only after an upgrade does the index lack so many."""
SHORT_WORD = 2
"""So many words begin with one this short that the index is slow to list them."""
SAMPLE_SIZE = 500
EXCERPT_MARGIN = 80

_FROM_FTS5 = text(
    "SELECT session_id FROM search_index CROSS JOIN search_entries ON number = search_index.rowid"
    " WHERE search_index MATCH :query LIMIT :limit"
)
_FROM_GIN = text(
    f"SELECT session_id FROM search_entries WHERE {SEARCH_VECTOR} @@ CAST(:query AS tsquery) AND terms LIKE :pattern"
    " LIMIT :limit"
)
_MAY_MATCH = union_all(
    select(search_entries.c.message_number).where(
        search_entries.c.session_id == bindparam("session"), search_entries.c.terms.like(bindparam("pattern"))
    ),
    select(messages.c.number).where(messages.c.session_id == bindparam("session"), ~messages.c.is_indexed),
)
_CANDIDATES = (
    select(messages.c.number, messages.c.body).where(messages.c.number.in_(_MAY_MATCH)).order_by(messages.c.number)
)


MAX_TEXT = 100_000
"""How many characters of a message or title are searched."""
BACKLOG = 100
"""A search reads up to this many new rows directly. With more, it has them indexed first."""
SEARCH_WAIT = 1
"""Seconds for which a search has rows indexed. After an upgrade, all of them would take minutes."""
ROWS_PER_BATCH = 400
CHARACTERS_PER_BATCH = 400_000
INDEX_INTERVAL = 2
SMALL_BATCH_EVERY = 5
"""A batch has a fixed cost, so a few new rows are indexed only after this many intervals."""
SETTLED_AFTER = timedelta(seconds=INDEX_INTERVAL)
"""Indexing a title locks its session, so it waits until the session's first turn is likely to be over."""

_INSERT = PreparedStatement(search_entries.insert())
_NEW_MESSAGES = select(messages.c.number).where(text(f"messages.{NOT_INDEXED}"))
_NEW_NAMES = select(sessions.c.id).where(text(NOT_INDEXED), sessions.c.updated_at < bindparam("settled"))
_IS_BEHIND = select(*(new.offset(bindparam("backlog")).limit(1).exists() for new in (_NEW_MESSAGES, _NEW_NAMES)))


class SearchPhrase:
    """A phrase matches text that holds it from the start of a word on, whatever the case and accents."""

    def __init__(self, phrase: str) -> None:
        self.words = words(phrase)
        self._folded = " ".join(fold(phrase).split())
        self._spaced = spaced_words(phrase)
        self.pattern = f"%{self._spaced or '%'.join(_spaced_symbols(phrase))}%"
        """For `LIKE` on an entry's terms: the phrase's words, or its symbols if it has no words."""

    def is_in(self, content: str) -> bool:
        return self._folded in " ".join(fold(content[:MAX_TEXT]).split()) and self._spaced in spaced_words(content)

    def excerpt(self, content: str) -> str:
        """The phrase's first occurrence, with some text on either side."""
        content = " ".join(content.split())
        folded = fold(content)
        start = max(folded.find(self._folded), 0)
        if len(folded) != len(content):
            start = bisect_left(range(len(content)), start, key=lambda end: len(fold(content[:end])))
        start, end = max(start - EXCERPT_MARGIN, 0), start + len(self._folded) + EXCERPT_MARGIN
        return f"{'…' if start else ''}{content[start:end]}{'…' if end < len(content) else ''}"


def find_sessions(
    connection: Connection, caller: Caller, wanted: str, *, node: str | None, after: str | None, limit: int
) -> Page[FoundSession]:
    """The matching sessions, most recently used first. A short page need not be the last.

    Raises:
        Unavailable: Too many of the caller's sessions are not indexed yet.
    """
    phrase = SearchPhrase(wanted)
    if (unindexed := _unindexed_matches(connection, caller, phrase)) is None:
        raise Unavailable("The sessions are still being indexed for search. Try again in a few minutes.")
    recent = partial(session_rows.recent, connection, caller, node=node, cwd=None, after=after, limit=limit)
    entry = search_entries.c.session_id == sessions.c.id, search_entries.c.terms.like(phrase.pattern)
    # Not EXISTS, for which PostgreSQL would read all entries once instead of those of each session.
    has_entry = select(search_entries.c.number).where(*entry).limit(1).scalar_subquery().is_not(None)
    matches = has_entry | is_among(connection, sessions.c.id, unindexed)
    # The index is slowest for the most common phrases, and for those the latest sessions fill a page.
    if (page := recent(where=matches & _is_among_latest(caller))).next is None:
        indexed = _indexed_candidates(connection, caller, phrase)
        if indexed is None:
            page = recent(where=matches, max_scanned=SESSIONS_PER_SEARCH)
        else:
            page = recent(among=indexed | unindexed)
    likely = _first_candidates(connection, [session.id for session in page.items], phrase)
    verified = (_verify(connection, session, phrase, likely.get(session.id)) for session in page.items)
    return Page([found for found in verified if found], page.next)


def candidate_sessions(connection: Connection, caller: Caller, wanted: str) -> set[str] | None:
    """The ids of the sessions that may hold a phrase, or None if there are too many to list."""
    phrase = SearchPhrase(wanted)
    indexed = _indexed_candidates(connection, caller, phrase)
    if indexed is None or (unindexed := _unindexed_matches(connection, caller, phrase)) is None:
        return None
    return indexed | unindexed


def _is_among_latest(caller: Caller) -> ColumnElement[bool]:
    """False for every session of a caller who has few."""
    times = select(sessions.c.updated_at).where(session_rows.visible_to(caller), sessions.c.parent_id.is_(None))
    cutoff = times.order_by(sessions.c.updated_at.desc()).offset(SAMPLE_SIZE).limit(1).correlate(None)
    return sessions.c.updated_at > cutoff.scalar_subquery()


def _unindexed_matches(connection: Connection, caller: Caller, phrase: SearchPhrase) -> set[str] | None:
    """The ids of the sessions that match in rows that the index lacks, or None if there are too many to read."""
    names = select(*sessions.c["id", "workspace", "user", "title", "alias"]).where(text(NOT_INDEXED))
    with connection.execute(names) as rows:
        named = list(islice((row for row in rows if caller.may_see(row.workspace, row.user)), MAX_UNINDEXED + 1))
    is_visible = exists().where(sessions.c.id == messages.c.session_id, session_rows.visible_to(caller))
    bodies = select(*messages.c["session_id", "body"]).where(text(NOT_INDEXED), is_visible)
    written = connection.execute(bodies.limit(MAX_UNINDEXED + 1 - len(named))).all()
    if len(named) + len(written) > MAX_UNINDEXED:
        return None
    by_name = {row.id for row in named if _is_named(phrase, row.title, row.alias)}
    return by_name | {row.session_id for row in written if phrase.is_in(searchable_text(row.body))}


def _indexed_candidates(connection: Connection, caller: Caller, phrase: SearchPhrase) -> set[str] | None:
    """The ids of the sessions that may match, or None if there are too many to list."""
    if not phrase.words or _is_common(connection, phrase):
        return None
    owner = owner_term(caller.workspace, None if caller.is_admin else caller.user)
    *whole, last = phrase.words
    if whole and len(last) <= SHORT_WORD and (found := _look_up(connection, owner, whole, phrase)) is not None:
        return found
    return _look_up(connection, owner, phrase.words, phrase)


def _look_up(connection: Connection, owner: str, wanted: list[str], phrase: SearchPhrase) -> set[str] | None:
    """Ask the index for the phrase's first words. If those are all of them, the last may be unfinished."""
    is_whole, limit = len(wanted) < len(phrase.words), MAX_ENTRIES + 1
    if connection.dialect.name == "sqlite":
        query = f'"{owner}" AND "{" ".join(wanted)}"{"" if is_whole else "*"}'
        found = connection.scalars(_FROM_FTS5, {"query": query, "limit": limit}).all()
    else:
        query = " & ".join(f"'{term}'" for term in (owner, *wanted)) + ("" if is_whole else ":*")
        # With a limit, the planner may expect to find enough rows early, and then read the whole table.
        connection.exec_driver_sql("SET LOCAL enable_seqscan = off")
        found = connection.scalars(_FROM_GIN, {"query": query, "pattern": phrase.pattern, "limit": limit}).all()
        connection.exec_driver_sql("SET LOCAL enable_seqscan TO DEFAULT")
    return set(found) if len(found) < limit else None


def _is_common(connection: Connection, phrase: SearchPhrase) -> bool:
    """Whether a quarter of the latest entries hold the phrase. The index would be slow to list them all."""
    latest = select(search_entries.c.terms).order_by(search_entries.c.number.desc()).limit(SAMPLE_SIZE).subquery()
    matches = connection.execute(select(func.count()).where(latest.c.terms.like(phrase.pattern))).scalar_one()
    return matches >= SAMPLE_SIZE // 4


def _first_candidates(connection: Connection, session_ids: list[str], phrase: SearchPhrase) -> dict[str, Message]:
    """Each session's first message that has the phrase's words. It is nearly always the hit."""
    matching = (
        is_among(connection, search_entries.c.session_id, session_ids),
        search_entries.c.terms.like(phrase.pattern),
    )
    firsts = select(func.min(search_entries.c.message_number)).where(*matching).group_by(search_entries.c.session_id)
    found = connection.execute(select(*messages.c["session_id", "body"]).where(messages.c.number.in_(firsts)))
    return {row.session_id: row.body for row in found}


def _verify(
    connection: Connection, session: Session, phrase: SearchPhrase, likely: Message | None
) -> FoundSession | None:
    is_hit = likely and not session.rewound_to and phrase.is_in(searchable_text(likely))
    message = likely if is_hit else _first_match(connection, session, phrase)
    if message is None and not _is_named(phrase, session.title, session.alias):
        return None
    values = {field.name: getattr(session, field.name) for field in fields(Session)}
    return FoundSession(**values, message=message, excerpt=message and phrase.excerpt(searchable_text(message)))


def _first_match(connection: Connection, session: Session, phrase: SearchPhrase) -> Message | None:
    first_undone = None
    if session.rewound_to:
        rewound_to = messages.c.session_id == session.id, messages.c.id == session.rewound_to
        first_undone = connection.scalar(select(messages.c.number).where(*rewound_to))
    with connection.execute(_CANDIDATES, {"session": session.id, "pattern": phrase.pattern}) as candidates:
        for number, message in candidates:
            if first_undone is not None and number >= first_undone:
                break
            if phrase.is_in(searchable_text(message)):
                return message
    return None


def _is_named(phrase: SearchPhrase, *names: str | None) -> bool:
    return any(phrase.is_in(name) for name in names if name)


@lru_cache(maxsize=1024)
def owner_term(workspace: str, user: str | None = None) -> str:
    """The term that marks the entries of a workspace, or of one of its users. No word can equal it."""
    return f"§{stable_id(workspace, user)[:10]}"


def spaced_words(content: str) -> str:
    """The words of a text as an entry has them, each after a space."""
    return " ".join(["", *words(content[:MAX_TEXT])])


def _spaced_symbols(content: str) -> list[str]:
    """A text's distinct symbols and punctuation marks, sorted and each after a space, without `LIKE`'s own."""
    characters = sorted(set(fold(content[:MAX_TEXT])).difference("%_\\"))
    return [f" {character}" for character in characters if unicodedata.category(character)[0] in "SP"]


def searchable_text(message: Message) -> str:
    return "" if message.is_hidden else message.text[:MAX_TEXT]


async def index_continuously(database: Database) -> None:
    """Index new rows until cancelled."""
    for tick in count(1):
        await asyncio.sleep(INDEX_INTERVAL)
        try:
            if await database.read(_is_behind, BACKLOG // 2 if tick % SMALL_BATCH_EVERY else 0):
                await database.write(_index_batch)
                await index_backlog(database, in_background=True)
        except Exception as error:  # if this loop ended, searches would have to do the indexing
            if not database.is_unreachable:
                logger.error("Cannot index sessions: %s", error, exc_info=not isinstance(error, Unavailable))


async def index_backlog(database: Database, *, seconds: float | None = None, in_background: bool = False) -> None:
    """Index until few rows are left, for at most `seconds` or `SEARCH_WAIT`.

    In the background there is no limit, and indexing takes half of the writer's time.
    """
    deadline = time.monotonic() + (seconds or SEARCH_WAIT)
    while await database.read(_is_behind, BACKLOG):
        began = time.monotonic()
        if not await database.write(_index_batch):
            return  # another process is indexing them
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
    chosen = is_among(connection, messages.c.number, numbers)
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
    indexed = is_among(connection, sessions.c.id, [row.id for row in new])
    connection.execute(sessions.update().where(indexed).values(is_indexed=True))
    return len(new)


def _entry(
    session_id: str, workspace: str, user: str, content: str, message_number: int | None = None
) -> dict[str, object]:
    owners = f"{owner_term(workspace)} {owner_term(workspace, user)}"
    return {
        "session_id": session_id,
        "message_number": message_number,
        "named_session_id": None if message_number else session_id,
        "terms": "".join([owners, spaced_words(content), *_spaced_symbols(content)]),
    }
