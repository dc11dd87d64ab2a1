"""Lookups across workspaces, for the command line. Whoever can open the database may see all of each."""

from __future__ import annotations

from sqlalchemy import Connection, select

from agentpool.errors import InvalidRequest, NotFound
from agentpool.records import Session
from agentpool.requests import Caller
from agentpool.store import sessions as session_rows
from agentpool.store.schema import interrupts, sessions


def names(connection: Connection) -> list[str]:
    """The workspaces that have a session. For the command line, whose user may see the whole database."""
    return sorted(connection.scalars(select(sessions.c.workspace).distinct()))


def holding(connection: Connection, own_id: str) -> str | None:
    """The workspace of the session or interrupt that has this id."""
    if not own_id.isprintable():
        return None
    asking = select(interrupts.c.session_id).where(interrupts.c.id == own_id).scalar_subquery()
    return connection.scalar(select(sessions.c.workspace).where(sessions.c.id.in_([own_id, asking])))


def session_named(connection: Connection, local: Caller, name: str, only: str | None) -> Session:
    """Find a session by its id, by the local user's alias, or by an alias that only one session has.

    Raises:
        NotFound: There is no such session, or each is outside the workspace `only`.
        InvalidRequest: Several sessions have the alias.
    """
    query = select(sessions.c.id).where((sessions.c.id == name) | (sessions.c.alias == name))
    if only is not None:
        query = query.where(sessions.c.workspace == only)
    ids = connection.scalars(query).all() if name.isprintable() else ()
    found = [session for session_id in ids if (session := session_rows.by_id(connection, session_id))]
    own = [session for session in found if (session.workspace, session.user) == (local.workspace, local.user)]
    match [session for session in found if session.id == name] or own or found:
        case []:
            raise NotFound(f"There is no session {name!r}.")
        case [session]:
            return session
        case several:
            choices = ", ".join(f"{each.id} ({each.user} in {each.workspace})" for each in several)
            raise InvalidRequest(f"Several sessions have the alias {name!r}. Name one by its id: {choices}.")
