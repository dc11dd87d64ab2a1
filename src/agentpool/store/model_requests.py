"""What each model request of a run sent and received.

A request names its content by digest. Content that is in a transcript is found there, and any other is stored once
in `request_contents`: for its session or, if it comes from the agent's definition, for all sessions.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic import TypeAdapter
from sqlalchemy import Connection, bindparam, select, text

from agentpool.errors import Failure
from agentpool.messages import Message, Usage
from agentpool.store.schema import messages, model_requests, request_contents, sessions
from agentpool.store.statements import PreparedStatement, is_among

RequestStatus = Literal["completed", "failed", "cancelled"]

ALL_SESSIONS = ""
"""The scope of content that holds nothing of a user's."""


@dataclass(frozen=True, slots=True, kw_only=True)
class StoredRequest:
    """One attempt at a model request. `input` and `output` are digests of items, joined without a separator."""

    id: str
    session_id: str
    node: str
    model: str
    attempt: int
    status: RequestStatus
    error: Failure | None = None
    finish_reason: str | None = None
    usage: Usage
    is_estimate: bool = False
    started_at: datetime
    ended_at: datetime
    prompt_version: str | None = None
    settings: dict[str, Any]
    instructions: str | None = None
    tools: str | None = None
    input_blocks: tuple[str, ...] = ()
    """The digests of the input's first items, in blocks that later requests share."""
    input: str
    output: str
    message_id: str | None = None
    """The message that the response became."""


class RequestRows(NamedTuple):
    """A request, and the JSON of the contents that it needs, by scope and digest."""

    run_id: str
    request: StoredRequest
    contents: dict[tuple[str, str], str]


_REQUEST = TypeAdapter(StoredRequest)
_INSERT = PreparedStatement(model_requests.insert())
_INSERT_CONTENT = PreparedStatement(
    text(
        "INSERT INTO request_contents (scope, digest, session_id, body) VALUES (:scope, :digest, :session_id, :body)"
        " ON CONFLICT (scope, digest) DO NOTHING"
    ).bindparams(*(bindparam(column.name, type_=column.type) for column in request_contents.c))
)


def append(connection: Connection, added: Sequence[RequestRows]) -> None:
    contents = {key: body for rows in added for key, body in rows.contents.items()}
    if contents:
        _INSERT_CONTENT.execute(
            connection,
            [
                {"scope": scope, "digest": digest, "session_id": scope or None, "body": body}
                for (scope, digest), body in sorted(contents.items())
            ],
        )
    _INSERT.execute(connection, [{"run_id": r.run_id, "body": _REQUEST.dump_json(r.request).decode()} for r in added])


def of_run(connection: Connection, run_id: str) -> list[StoredRequest]:
    query = select(model_requests.c.body).where(model_requests.c.run_id == run_id).order_by(model_requests.c.number)
    return [_REQUEST.validate_json(body) for body in connection.scalars(query)]


def contents(connection: Connection, session_id: str, digests: Collection[str]) -> dict[str, Any]:
    """The stored contents with these digests, for a run of this session."""
    columns = request_contents.c
    query = select(columns.digest, columns.body).where(
        columns.scope.in_([ALL_SESSIONS, session_id]), is_among(connection, columns.digest, digests)
    )
    return {digest: json.loads(body) for digest, body in connection.execute(query)}


def source_messages(connection: Connection, session_id: str) -> list[Message]:
    """All messages of a session and of the sessions above it, including the replaced ones."""
    lineage = [session_id]
    while parent := connection.scalar(select(sessions.c.parent_id).where(sessions.c.id == lineage[-1])):
        lineage.append(parent)
    return list(connection.scalars(select(messages.c.body).where(messages.c.session_id.in_(lineage))))
