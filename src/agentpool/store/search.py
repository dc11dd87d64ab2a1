"""Finds the sessions whose title, alias or messages hold a phrase. The index proposes, and the text decides."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import fields
from functools import partial
from itertools import islice

from sqlalchemy import ColumnElement, Connection, bindparam, exists, func, select, text, union_all

from agentpool.errors import Unavailable
from agentpool.messages import Message
from agentpool.records import FoundSession, Page, Session
from agentpool.requests import Caller
from agentpool.search_terms import fold, words
from agentpool.store import sessions as session_rows
from agentpool.store.schema import NOT_INDEXED, SEARCH_VECTOR, messages, search_entries, sessions
from agentpool.store.search_index import MAX_TEXT, owner_term, searchable_text, spaced_words
from agentpool.store.statements import is_among

MAX_ENTRIES = 2500
"""For a phrase with more entries, it is quicker to try the sessions in their order until a page is full."""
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


class SearchPhrase:
    """A phrase matches text that holds it from the start of a word on, whatever the case and accents."""

    def __init__(self, phrase: str) -> None:
        self.words = words(phrase)
        self._folded = " ".join(fold(phrase).split())
        self._spaced = spaced_words(phrase)
        self.pattern = f"%{self._spaced}%"
        """For `LIKE` on an entry's terms. Words have no wildcards."""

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
        page = recent(where=matches) if indexed is None else recent(among=indexed | unindexed)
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
    if not phrase.words:
        return None
    owner = owner_term(caller.workspace, None if caller.is_admin else caller.user)
    *whole, last = phrase.words
    if len(last) <= SHORT_WORD:
        if whole and (found := _look_up(connection, owner, whole, phrase)) is not None:
            return found
        if _is_common(connection, phrase):
            return None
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
    """Whether a quarter of the latest entries hold the phrase."""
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
