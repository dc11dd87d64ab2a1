"""The messages table: each session's transcript. Messages that an edit replaced are read only where that is stated."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sqlalchemy import Connection, bindparam, func, select

from agentpool.messages import Message
from agentpool.records import Page
from agentpool.store.schema import messages, search_entries
from agentpool.store.statements import PreparedStatement, Row, fetch_page

MessageKind = Literal["summary", "handoff", "imported"]
"""The messages that can be found without reading a session. `imported` is a user's message that came without a run."""

TAIL_LENGTH = 64
"""How many messages a run starts with. Its nodes read more if they need them."""

_IDS_PER_QUERY = 500
_END, _NO_LIMIT = 2**62, 2**30
_IS_CURRENT = messages.c.replaced_by.is_(None)
_OF_SESSION = select(messages.c.body).where(messages.c.session_id == bindparam("session"))
_CURRENT = _OF_SESSION.where(_IS_CURRENT)
_INSERT = PreparedStatement(messages.insert())
_ALL = PreparedStatement(_CURRENT.order_by(messages.c.number))
_BACKWARDS = PreparedStatement(
    _CURRENT.add_columns(messages.c.number)
    .where(messages.c.number < bindparam("before"))
    .order_by(messages.c.number.desc())
    .limit(bindparam("limit"))
    .offset(bindparam("offset"))
)
_LAST_OF_KIND = _CURRENT.where(messages.c.kind == bindparam("kind")).order_by(messages.c.number.desc()).limit(1)


@dataclass(frozen=True, slots=True)
class MessageTail:
    """A session's latest messages, from the start of a turn. If its last summary is older, that comes first."""

    messages: list[Message]
    start: int | None = None
    """The position before which there are older messages. None if there are none."""

    def after(self, older: MessageTail) -> MessageTail:
        """This tail, extended by the messages that precede it."""
        summary = [message for message in self.messages[:1] if message.summarizes]
        unread = [message for message in summary if all(message.id != other.id for other in older.messages)]
        return MessageTail([*unread, *older.messages, *self.messages[len(summary) :]], older.start)


def load(connection: Connection, session_id: str, run_id: str | None = None) -> list[Message]:
    """A session's messages in order, or only those of one run. A run keeps its messages when they are replaced."""
    if run_id is None:
        return [row["body"] for row in _ALL.fetch(connection, session=session_id)]
    query = _OF_SESSION.where(messages.c.run_id == run_id).order_by(messages.c.number)
    return list(connection.scalars(query, {"session": session_id}))


def visible(connection: Connection, session_id: str, run_id: str | None = None) -> list[Message]:
    """Like `load`, without the messages that are hidden from clients."""
    return [message for message in load(connection, session_id, run_id) if not message.is_hidden]


def up_to_run(connection: Connection, session_id: str, run_id: str, *, before: int) -> list[Message]:
    """A run's messages in a session, after at most `before` of the messages that precede them."""
    in_session = messages.c.session_id == session_id
    start = select(func.min(messages.c.number)).where(in_session, messages.c.run_id == run_id).correlate(None)
    earlier = select(messages.c.body).where(in_session, messages.c.number < start.scalar_subquery(), _IS_CURRENT)
    newest_first = connection.scalars(earlier.order_by(messages.c.number.desc()).limit(before)).all()
    return [*reversed(newest_first), *load(connection, session_id, run_id)]


def tail(connection: Connection, session_id: str, run_ids: Sequence[str]) -> MessageTail:
    """A session's latest messages. They include all those of these runs, and the turn before them."""
    count = TAIL_LENGTH
    if run_ids:
        in_session = messages.c.session_id == session_id
        start = select(func.min(messages.c.number)).where(in_session, messages.c.run_id.in_(run_ids))
        since = select(func.count()).where(in_session, messages.c.number >= start.correlate(None).scalar_subquery())
        count += connection.execute(since).scalar_one()
    found = older(connection, session_id, _END, count)
    if found.start is None or any(message.summarizes for message in found.messages):
        return found
    summary = last_of_kind(connection, session_id, "summary")
    return replace(found, messages=[summary, *found.messages]) if summary and summary.summarizes else found


def older(connection: Connection, session_id: str, before: int, count: int | None) -> MessageTail:
    """At least `count` of the messages before a position, back to the start of a turn. With None, all of them."""
    rows: list[Row] = []
    start = count or _NO_LIMIT
    while True:
        limit = max(start + 8 - len(rows), len(rows))
        batch = _BACKWARDS.fetch(connection, session=session_id, before=before, limit=limit, offset=0)
        rows += batch
        if len(batch) < limit:
            return MessageTail([row["body"] for row in reversed(rows)])
        for end in range(start, len(rows)):
            if rows[end - 1]["body"].role == "user" and rows[end]["body"].role != "user":
                return MessageTail([row["body"] for row in reversed(rows[:end])], rows[end - 1]["number"])
        before = rows[-1]["number"]


def first(connection: Connection, session_id: str) -> Message | None:
    """The first message that clients see."""
    found = connection.scalars(_CURRENT.order_by(messages.c.number).limit(2), {"session": session_id}).all()
    return next((message for message in found if not message.is_hidden), None)


def last_of_kind(connection: Connection, session_id: str, kind: MessageKind) -> Message | None:
    return connection.scalar(_LAST_OF_KIND, {"session": session_id, "kind": kind})


def find(connection: Connection, session_id: str, message_id: str) -> Message | None:
    return connection.scalar(_CURRENT.where(messages.c.id == message_id).limit(1), {"session": session_id})


def ids(connection: Connection, session_id: str) -> set[str]:
    """The ids of a session's messages, including the replaced ones."""
    return set(connection.scalars(select(messages.c.id).where(messages.c.session_id == session_id)))


def page(
    connection: Connection, session_id: str, *, after: str | None, limit: int, newest_first: bool = False
) -> Page[Message]:
    """A page of the messages that clients see, including the replaced ones."""

    def body(row: Row) -> Message:
        return replace(row["body"], replaced=True) if row["replaced_by"] else row["body"]

    query = select(messages.c.body, messages.c.replaced_by).where(messages.c.session_id == session_id)
    found = fetch_page(connection, query, messages.c.number, body, after=after, limit=limit, newest_first=newest_first)
    return Page([message for message in found.items if not message.is_hidden], found.next)


def append(connection: Connection, additions: Iterable[tuple[str, Message]]) -> None:
    """Append messages, each given with the id of its session."""
    rows = [
        {"session_id": session, "id": m.id, "run_id": m.run_id, "kind": _kind_of(m), "body": m}
        for session, m in additions
    ]
    if rows:
        _INSERT.execute(connection, rows)


def revise(connection: Connection, session_id: str, message_id: str, revised: Message | None) -> None:
    """Overwrite a message, or remove it if `revised` is None."""
    named = messages.c.session_id == session_id, messages.c.id == message_id, _IS_CURRENT
    if revised is None:
        connection.execute(messages.delete().where(*named))
        return
    connection.execute(messages.update().where(*named).values(body=revised, kind=_kind_of(revised), is_indexed=False))
    numbers = select(messages.c.number).where(*named)
    connection.execute(search_entries.delete().where(search_entries.c.message_number.in_(numbers)))


def mark_replaced(connection: Connection, session_id: str, message_ids: Sequence[str], run_id: str) -> None:
    """Record that a run has replaced these messages."""
    statement = messages.update().values(replaced_by=run_id).where(messages.c.session_id == session_id, _IS_CURRENT)
    for start in range(0, len(message_ids), _IDS_PER_QUERY):
        connection.execute(statement.where(messages.c.id.in_(message_ids[start : start + _IDS_PER_QUERY])))


def restore_replaced(connection: Connection, session_id: str) -> None:
    connection.execute(messages.update().values(replaced_by=None).where(messages.c.session_id == session_id))


def _kind_of(message: Message) -> MessageKind | None:
    if message.summarizes:
        return "summary"
    if message.handoffs is not None:
        return "handoff"
    return "imported" if message.role == "user" and not (message.run_id or message.is_hidden) else None
