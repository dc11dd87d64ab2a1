"""The outbox table: messages that wait for delivery to a webhook.

A row holds an address, from which the sender looks the webhook up. It never holds the URL, which is a secret.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import datetime
from typing import Any, ClassVar, Literal, get_args

from sqlalchemy import Connection, Select, func, select, text

from agentpool.errors import NotFound
from agentpool.messages import now
from agentpool.store.schema import matching, outbox, runs


@dataclass(frozen=True, slots=True, kw_only=True)
class NoticeAddress:
    """The webhook of a node's alert, or the `notify` webhook of its trigger."""

    kind: ClassVar[str] = "notice"
    workspace: str
    node: str
    source: Literal["alert", "trigger"]
    name: str
    """The alert's id or the trigger's name."""


@dataclass(frozen=True, slots=True, kw_only=True)
class PushAddress:
    """The webhook of an A2A push subscription."""

    kind: ClassVar[str] = "a2a.push"
    session_id: str
    subscription: str
    """The key of the session note that holds the subscription."""
    version: str
    """A digest of the subscription, so that its replacement does not get these messages."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ApprovalAddress:
    """A webhook of `approvals.notify`."""

    kind: ClassVar[str] = "approval"
    name: str


@dataclass(frozen=True, slots=True, kw_only=True)
class BudgetAddress:
    """One of the webhooks that are told about budgets."""

    kind: ClassVar[str] = "budget"
    name: str
    """Its position in `limits.budgets.notify`."""


OutboxAddress = BudgetAddress | NoticeAddress | PushAddress | ApprovalAddress


@dataclass(frozen=True, slots=True, kw_only=True)
class OutboxMessage:
    """A message for a webhook, with the state of its delivery."""

    id: str
    """Derived from what is reported, so that two processes cannot both enqueue it."""
    address: OutboxAddress
    """Messages to one address are sent in order."""
    subject: str
    """What log lines call the message, such as "task run_1"."""
    run_id: str | None
    body: Any
    expires_at: datetime
    """No retry is made after this."""
    status: Literal["held", "pending", "sent", "failed"] = "pending"
    """A message that is `held` is not sent before `release`."""
    attempts: int = 0
    problem: str | None = None
    due_at: datetime = field(default_factory=now)


_ADDRESS_TYPES = {each.kind: each for each in get_args(OutboxAddress)}
_ADDRESS_FIELDS = {kind: [each.name for each in fields(address)] for kind, address in _ADDRESS_TYPES.items()}
_ADDRESS_COLUMNS = [outbox.c.kind, *outbox.c[*sorted({name for names in _ADDRESS_FIELDS.values() for name in names})]]
_FIELDS = [each.name for each in fields(OutboxMessage) if each.name != "address"]
_PENDING = text("outbox.status = 'pending'")  # a literal, or SQLite would not use the partial index


def insert(connection: Connection, message: OutboxMessage) -> None:
    """Store a message, unless its id is already stored. Raises `NotFound` if its run was deleted."""
    if existing_ids(connection, [message.id]):
        return
    if message.run_id and not connection.scalar(select(runs.c.id).where(runs.c.id == message.run_id)):
        raise NotFound(f"There is no run {message.run_id!r}.")
    row = {name: getattr(message, name) for name in _FIELDS}
    connection.execute(outbox.insert(), {**row, "kind": message.address.kind, **asdict(message.address)})


def existing_ids(connection: Connection, ids: Collection[str]) -> set[str]:
    return set(connection.scalars(select(outbox.c.id).where(outbox.c.id.in_(ids))))


def of_runs(connection: Connection, run_ids: Collection[str]) -> list[OutboxMessage]:
    return _fetch(connection, select(outbox).where(outbox.c.run_id.in_(run_ids)))


def next_to_send(connection: Connection, kinds: Collection[str], limit: int) -> list[OutboxMessage]:
    """The first pending message of each address of these kinds, ordered by when they are due."""
    firsts = select(func.min(outbox.c.number)).where(_PENDING).group_by(*_ADDRESS_COLUMNS)
    query = select(outbox).where(outbox.c.number.in_(firsts.correlate(None)), outbox.c.kind.in_(kinds))
    return _fetch(connection, query.order_by(outbox.c.due_at).limit(limit))


def pending_to(connection: Connection, address: OutboxAddress) -> list[OutboxMessage]:
    return _fetch(connection, select(outbox).where(_PENDING, matching(outbox, **asdict(address))))


def update(connection: Connection, message: OutboxMessage, **values: Any) -> OutboxMessage | None:
    """Update a pending message and return it, or return None if another process changed it since it was read."""
    unchanged = matching(outbox, id=message.id, attempts=message.attempts, due_at=message.due_at)
    updated = connection.execute(outbox.update().where(_PENDING, unchanged).values(**values)).rowcount
    return replace(message, **values) if updated else None


def release(connection: Connection, run_id: str, subject: str) -> None:
    """Let a run's held messages on this subject be sent."""
    held = matching(outbox, run_id=run_id, subject=subject, status="held")
    connection.execute(outbox.update().where(held).values(status="pending"))


def has_untried(connection: Connection, kind: str) -> bool:
    """Whether the next message for some address of this kind has yet to get its first attempt's result."""
    return any(message.problem is None for message in next_to_send(connection, [kind], limit=100))


def remove(connection: Connection, message_id: str) -> None:
    connection.execute(outbox.delete().where(outbox.c.id == message_id))


def fail_for_node(connection: Connection, workspace: str, node: str, problem: str) -> None:
    """Give up a node's pending notices."""
    statement = outbox.update().where(_PENDING, matching(outbox, workspace=workspace, node=node))
    connection.execute(statement.values(status="failed", problem=problem, body=None))


def prune(connection: Connection, before: datetime) -> None:
    """Delete old finished messages that have no run. The others are deleted with their runs."""
    finished = outbox.c.status != "pending", outbox.c.expires_at < before
    connection.execute(outbox.delete().where(outbox.c.run_id.is_(None), *finished))


def _fetch(connection: Connection, query: Select[*tuple[Any, ...]]) -> list[OutboxMessage]:
    return [
        OutboxMessage(
            address=_ADDRESS_TYPES[row["kind"]](**{name: row[name] for name in _ADDRESS_FIELDS[row["kind"]]}),
            **{name: row[name] for name in _FIELDS},
        )
        for row in connection.execute(query).mappings()
    ]
