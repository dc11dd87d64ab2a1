"""Finding sessions by what was said in them."""

from __future__ import annotations

import json
import re

from sqlalchemy import ColumnElement, Connection, Text, exists, select, type_coerce

from agentpool.requests import Caller
from agentpool.store import sessions as session_rows
from agentpool.store.records import Page, Session
from agentpool.store.schema import messages, sessions


def sessions_with(
    connection: Connection, caller: Caller, phrase: str, *, node: str | None, after: str | None, limit: int
) -> Page[Session]:
    """Those whose title, alias or messages' text holds the phrase. A page may be short, and still not the last."""
    named = _contains(sessions.c.title, phrase) | _contains(sessions.c.alias, phrase)
    likely = named | exists().where(messages.c.session_id == sessions.c.id, _in_body(phrase))
    page = session_rows.recent(connection, caller, node=node, cwd=None, after=after, limit=limit, where=likely)
    return Page([session for session in page.items if _holds(connection, session, phrase)], page.next)


def _in_body(phrase: str) -> ColumnElement[bool]:
    """It also holds for the stored JSON's own words and for what clients are not shown, so `_holds` looks again."""
    return _contains(type_coerce(messages.c.body, Text), json.dumps(phrase, ensure_ascii=False)[1:-1])


def _contains(column: ColumnElement[str], text: str) -> ColumnElement[bool]:
    """Whatever the case. SQLite's LIKE knows only that of ASCII letters."""
    if all(letter.isascii() or letter.lower() == letter.upper() for letter in text):
        return column.icontains(text, autoescape=True)
    cases = (sorted({form for form in (letter, letter.lower(), letter.upper()) if len(form) == 1}) for letter in text)
    pattern = "".join(f"[{''.join(forms)}]" if len(forms) > 1 else re.escape(forms[0]) for forms in cases)
    return column.regexp_match(pattern)


def _holds(connection: Connection, session: Session, phrase: str) -> bool:
    wanted = phrase.lower()
    if any(wanted in name.lower() for name in (session.title, session.alias) if name):
        return True
    query = select(messages.c.body).where(messages.c.session_id == session.id, _in_body(phrase))
    if session.rewound_to:  # the turns from that message on were undone
        start = select(messages.c.number).where(
            messages.c.session_id == session.id, messages.c.id == session.rewound_to
        )
        if (first_undone := connection.scalar(start)) is not None:
            query = query.where(messages.c.number < first_undone)
    with connection.scalars(query) as found:
        return any(wanted in message.text.lower() for message in found if not message.is_hidden)
