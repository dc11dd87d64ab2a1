"""The messages table: each session's transcript."""

from __future__ import annotations

from collections.abc import Iterable
from operator import itemgetter

from sqlalchemy import Connection, bindparam, func, select

from agentpool.messages import Message
from agentpool.records import Page
from agentpool.store.schema import messages
from agentpool.store.statements import PreparedStatement, fetch_page

_INSERT = PreparedStatement(messages.insert())
_OF_SESSION = select(messages.c.body).where(messages.c.session_id == bindparam("session")).order_by(messages.c.number)
_ALL = PreparedStatement(_OF_SESSION)


def load(connection: Connection, session_id: str, run_id: str | None = None) -> list[Message]:
    """A session's messages in order, or only those of one run."""
    if run_id is None:
        return [row["body"] for row in _ALL.fetch(connection, session=session_id)]
    return list(connection.scalars(_OF_SESSION.where(messages.c.run_id == run_id), {"session": session_id}))


def visible(connection: Connection, session_id: str, run_id: str | None = None) -> list[Message]:
    """Like `load`, without the messages that are hidden from clients."""
    return [message for message in load(connection, session_id, run_id) if not message.is_hidden]


def up_to_run(connection: Connection, session_id: str, run_id: str, *, before: int) -> list[Message]:
    """A run's messages in a session, after at most `before` of the messages that precede them."""
    in_session = messages.c.session_id == session_id
    first = select(func.min(messages.c.number)).where(in_session, messages.c.run_id == run_id).correlate(None)
    earlier = select(messages.c.body).where(in_session, messages.c.number < first.scalar_subquery())
    newest_first = connection.scalars(earlier.order_by(messages.c.number.desc()).limit(before)).all()
    return [*reversed(newest_first), *load(connection, session_id, run_id)]


def page(
    connection: Connection, session_id: str, *, after: str | None, limit: int, newest_first: bool = False
) -> Page[Message]:
    query, body = select(messages.c.body).where(messages.c.session_id == session_id), itemgetter("body")
    found = fetch_page(connection, query, messages.c.number, body, after=after, limit=limit, newest_first=newest_first)
    return Page([message for message in found.items if not message.is_hidden], found.next)


def append(connection: Connection, additions: Iterable[tuple[str, Message]]) -> None:
    """Append messages, each given with the id of its session."""
    if rows := [{"session_id": session, "id": m.id, "run_id": m.run_id, "body": m} for session, m in additions]:
        _INSERT.execute(connection, rows)


def revise(connection: Connection, session_id: str, message_id: str, revised: Message | None) -> None:
    """Replace a message, or remove it if `revised` is None."""
    statement = messages.update().values(body=revised) if revised else messages.delete()
    connection.execute(statement.where(messages.c.session_id == session_id, messages.c.id == message_id))
