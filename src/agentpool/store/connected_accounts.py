"""Users' accounts at MCP servers, and the encrypted OAuth records of each.

Every sign-in in a browser starts an account of its own. That account is pending, and is used for nothing, until it is
known that the user finished the sign-in and not someone else who had the link.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sqlalchemy import ColumnElement, Connection, select

from agentpool.errors import NotFound
from agentpool.ids import new_id
from agentpool.messages import now
from agentpool.records import Page
from agentpool.requests import Caller
from agentpool.store import audit, locks
from agentpool.store.schema import connected_accounts as accounts
from agentpool.store.schema import matching, oauth_records
from agentpool.store.statements import RowMapper, fetch_page

SIGN_IN_LIFETIME = timedelta(minutes=30)
CODE_LIFETIME = timedelta(minutes=15)
MAX_PENDING = 10
"""For each user and server. A further sign-in replaces the oldest."""


@dataclass(frozen=True, slots=True)
class AccountRecord:
    """One user's account at one MCP server. It is pending while it has no `connected_at`."""

    id: str
    workspace: str
    user: str
    server_id: str
    server: str
    """The server's name."""
    connected_at: datetime | None

    @property
    def owner(self) -> Caller:
        return Caller(self.user, self.workspace)


_ACCOUNTS = RowMapper(AccountRecord, accounts)
_CONNECTED = accounts.c.connected_at.is_not(None)


def begin(connection: Connection, owner: Caller, server_id: str, server: str) -> AccountRecord:
    """Store a pending account, in place of the owner's oldest if there are too many."""
    _lock(connection, owner)
    pending = select(accounts.c.id).where(_at_server(owner, server_id), ~_CONNECTED).order_by(accounts.c.number.desc())
    surplus = connection.scalars(pending.offset(MAX_PENDING - 1)).all()
    _discard(connection, accounts.c.id.in_(surplus))
    row = {"workspace": owner.workspace, "user": owner.user, "server_id": server_id, "server": server}
    account = AccountRecord(id=new_id("acct"), **row, connected_at=None)
    connection.execute(accounts.insert().values(**row, id=account.id, expires_at=now() + SIGN_IN_LIFETIME))
    return account


def set_code(connection: Connection, account: AccountRecord, code_hash: str) -> None:
    """Let the owner confirm a pending account with a code."""
    waiting = accounts.update().where(accounts.c.id == account.id, ~_CONNECTED, accounts.c.code_hash.is_(None))
    connection.execute(waiting.values(code_hash=code_hash, expires_at=now() + CODE_LIFETIME))


def confirm_by_code(connection: Connection, owner: Caller, server_id: str, code_hash: str) -> None:
    """Connect the owner's pending account that has this code, if there is one."""
    _lock(connection, owner)
    if account := _find_unexpired(connection, _at_server(owner, server_id) & (accounts.c.code_hash == code_hash)):
        confirm(connection, account)


def confirm(connection: Connection, account: AccountRecord) -> None:
    """Connect a pending account, in place of the owner's other accounts at its server."""
    owner = account.owner
    _lock(connection, owner)
    pending = accounts.update().where(accounts.c.id == account.id, ~_CONNECTED)
    if connection.execute(pending.values(connected_at=now(), code_hash=None, expires_at=None)).rowcount:
        _discard(connection, _at_server(owner, account.server_id) & (accounts.c.id != account.id))
        _audit(connection, "account.connected", owner, account)


def by_id(connection: Connection, account_id: str) -> AccountRecord | None:
    return _find_unexpired(connection, accounts.c.id == account_id)


def connected_to(connection: Connection, owner: Caller, server_id: str) -> AccountRecord | None:
    return _find_unexpired(connection, _at_server(owner, server_id) & _CONNECTED)


def get(connection: Connection, owner: Caller, account_id: str) -> AccountRecord:
    account = by_id(connection, account_id)
    if account and account.connected_at and (account.workspace, account.user) == (owner.workspace, owner.user):
        return account
    raise NotFound(f"There is no connected account {account_id!r}.")


def of_user(connection: Connection, owner: Caller) -> Sequence[AccountRecord]:
    """The owner's accounts, including those that are pending."""
    return _ACCOUNTS.where(connection, _owned_by(owner))


def expired(connection: Connection) -> Sequence[AccountRecord]:
    """The pending accounts that can no longer be confirmed."""
    return _ACCOUNTS.where(connection, accounts.c.expires_at <= now())


def recent(connection: Connection, owner: Caller, *, after: str | None, limit: int) -> Page[AccountRecord]:
    query = _ACCOUNTS.select.where(_owned_by(owner), _CONNECTED)
    return fetch_page(
        connection, query, accounts.c.number, _ACCOUNTS.from_row, after=after, limit=limit, newest_first=True
    )


def delete(connection: Connection, actor: Caller, account: AccountRecord) -> None:
    if connection.execute(accounts.delete().where(accounts.c.id == account.id)).rowcount and account.connected_at:
        _audit(connection, "account.disconnected", actor, account)


def read_record(connection: Connection, account_id: str, key: str) -> bytes | None:
    is_live = oauth_records.c.expires_at.is_(None) | (oauth_records.c.expires_at > now())
    found = matching(oauth_records, account=account_id, key=key)
    return connection.scalar(select(oauth_records.c.value).where(found, is_live))


def replace_record(
    connection: Connection, account: AccountRecord, key: str, old: bytes | None, new: bytes | None, ttl: int | None
) -> bool:
    """Replace or delete a record if it is still `old`. A write for an account that was deleted is dropped."""
    _lock(connection, account.owner)
    if read_record(connection, account.id, key) != old:
        return False
    connection.execute(oauth_records.delete().where(matching(oauth_records, account=account.id, key=key)))
    if new is not None and by_id(connection, account.id):
        expires_at = None if ttl is None else now() + timedelta(seconds=ttl)
        connection.execute(oauth_records.insert().values(account=account.id, key=key, value=new, expires_at=expires_at))
    return True


def _discard(connection: Connection, chosen: ColumnElement[bool]) -> None:
    """Delete accounts. One that waits for its code only expires, so that its tokens are revoked first."""
    connection.execute(accounts.delete().where(chosen, accounts.c.code_hash.is_(None)))
    connection.execute(accounts.update().where(chosen).values(expires_at=now()))


def _audit(connection: Connection, action: str, actor: Caller, account: AccountRecord) -> None:
    audit.record(connection, action, actor, account.id, user=account.user, details={"server": account.server})


def _lock(connection: Connection, owner: Caller) -> None:
    locks.lock(connection, "connected_accounts", owner.workspace, owner.user)


def _find_unexpired(connection: Connection, condition: ColumnElement[bool]) -> AccountRecord | None:
    return _ACCOUNTS.first(connection, condition, _CONNECTED | (accounts.c.expires_at > now()))


def _owned_by(owner: Caller) -> ColumnElement[bool]:
    return matching(accounts, workspace=owner.workspace, user=owner.user)


def _at_server(owner: Caller, server_id: str) -> ColumnElement[bool]:
    return _owned_by(owner) & (accounts.c.server_id == server_id)
