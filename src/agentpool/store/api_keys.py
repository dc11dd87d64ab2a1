"""The table of API keys that were made at run time. It holds the digest of each secret, and never the secret."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import Connection, bindparam, func, select, text

from agentpool.budgets import KeyBudget
from agentpool.messages import now
from agentpool.records import Page
from agentpool.requests import Caller
from agentpool.store import audit
from agentpool.store.database import announce
from agentpool.store.schema import api_keys
from agentpool.store.statements import RowMapper, fetch_page, filters_on

ID_PREFIX = "key_"


@dataclass(frozen=True, slots=True, kw_only=True)
class ApiKey:
    """An API key, without its secret. `agents` is null for all. `last_used_at` may be up to a minute behind.

    Its spending counts against its own `budget` and against `maker_budgets`, those of the keys that it came from.
    """

    id: str
    workspace: str
    user: str
    roles: tuple[str, ...]
    agents: tuple[str, ...] | None
    can_approve: bool
    can_name_end_users: bool
    budget: str | None
    maker_budgets: tuple[KeyBudget, ...]
    created_by: str
    created_at: datetime
    expires_at: datetime | None
    last_used_at: datetime | None = None
    revoked_at: datetime | None = None

    @property
    def is_active(self) -> bool:
        return self.revoked_at is None and (self.expires_at is None or self.expires_at > now())

    @property
    def caller(self) -> Caller:
        return Caller(self.user, self.workspace, key_id=self.id, **{name: getattr(self, name) for name in _RIGHTS})


_RIGHTS = ("roles", "agents", "can_approve", "can_name_end_users", "budget", "maker_budgets")
_KEYS = RowMapper(ApiKey, api_keys)
_BY_DIGEST = _KEYS.select.where(api_keys.c.digest == bindparam("digest"))
_UNREVOKED = api_keys.c.revoked_at.is_(None)
_REVOCATIONS = select(func.count()).select_from(api_keys).where(text("revoked_at IS NOT NULL"))


def insert(connection: Connection, maker: Caller, key: ApiKey, digest: str) -> None:
    connection.execute(api_keys.insert(), {"digest": digest, **_KEYS.to_row(key)})
    details = {name: getattr(key, name) for name in (*_RIGHTS, "expires_at")}
    audit.record(connection, "key.created", maker, key.id, user=key.user, details=details)


def find(connection: Connection, workspace: str | None, key_id: str) -> ApiKey | None:
    """The key with this id, in one workspace or for None in any."""
    return _KEYS.first(connection, *filters_on(api_keys, id=key_id, workspace=workspace))


def look_up(connection: Connection, digest: str) -> tuple[ApiKey | None, int]:
    """The key whose secret has this digest, and the number of keys that have been revoked in all."""
    row = connection.execute(_BY_DIGEST, {"digest": digest}).mappings().first()
    return _KEYS.from_row(row) if row else None, connection.execute(_REVOCATIONS).scalar_one()


def active(connection: Connection, workspace: str, user: str | None = None) -> list[ApiKey]:
    """The keys of a workspace, or of one of its users, that are neither revoked nor expired."""
    unrevoked = _KEYS.where(connection, _UNREVOKED, *filters_on(api_keys, workspace=workspace, user=user))
    return [key for key in unrevoked if key.is_active]


def recent(
    connection: Connection, workspace: str | None, *, user: str | None, revoked: bool, after: str | None, limit: int
) -> Page[ApiKey]:
    """The newest first, in one workspace or for None in all. `revoked` includes the revoked keys."""
    query = _KEYS.select.where(*filters_on(api_keys, workspace=workspace, user=user))
    if not revoked:
        query = query.where(_UNREVOKED)
    return fetch_page(connection, query, api_keys.c.number, _KEYS.from_row, after=after, limit=limit, newest_first=True)


def revoke(connection: Connection, caller: Caller, key: ApiKey) -> None:
    """A key that is already revoked stays as it is."""
    revocation = api_keys.update().where(api_keys.c.id == key.id, _UNREVOKED).values(revoked_at=now())
    if connection.execute(revocation).rowcount:
        audit.record(connection, "key.revoked", caller, key.id, user=key.user)


def record_uses(connection: Connection, times: Mapping[str, datetime]) -> None:
    """Set `last_used_at` of these keys, by id."""
    statement = api_keys.update().where(api_keys.c.id == bindparam("key"))
    connection.execute(statement, [{"key": key_id, "last_used_at": at} for key_id, at in sorted(times.items())])
    announce(connection, api_keys.name)  # a topic without followers, so that none is woken
