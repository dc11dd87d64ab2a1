"""API keys that are made at run time: `KeyService` manages them, and `KeyVerifier` authenticates them."""

from __future__ import annotations

import asyncio
import hashlib
import math
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import datetime, timedelta

from sqlalchemy import Connection

from agentpool.budgets import PeriodBudget
from agentpool.errors import Forbidden, InvalidRequest, NotFound, Unavailable
from agentpool.ids import new_id
from agentpool.messages import now
from agentpool.records import Page
from agentpool.requests import END_USER_PREFIX, MAX_USER_NAME, Caller
from agentpool.store import api_keys, locks
from agentpool.store.api_keys import ApiKey
from agentpool.store.database import Database

SECRET_PREFIX = "apk_"
MAX_STALENESS = 0.25
"""Seconds for which a process may rely on its last check for revocations."""
MAX_LIFETIME = timedelta(days=36500)
LAST_USE_PRECISION = timedelta(minutes=1)
LAST_USE_DELAY = 1
"""Seconds for which the uses of keys are collected, to be stored in one write."""


@dataclass(frozen=True, slots=True, kw_only=True)
class KeyRequest:
    """What a new key may do. For a field that is None, the key gets its maker's value."""

    user: str
    roles: tuple[str, ...] = ()
    agents: tuple[str, ...] | None = None
    can_approve: bool | None = None
    can_name_end_users: bool = False
    budget: str | None = None
    expires_at: datetime | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class IssuedKey(ApiKey):
    """A new API key. `key` is its secret, which is not stored and cannot be shown again."""

    key: str


class KeyService:
    """Lets an admin create, list and revoke the keys of their workspace. Anyone else gets `Forbidden`."""

    def __init__(self, database: Database) -> None:
        self.verifier = KeyVerifier(database)
        self._database = database

    async def create(self, caller: Caller, request: KeyRequest) -> IssuedKey:
        """Raises `InvalidRequest`, or `Forbidden` if the key would have a right that the caller lacks."""
        _check_admin(caller)
        _check_request(request)
        key_id, secret = new_id("key"), SECRET_PREFIX + secrets.token_urlsafe(32)

        def create(connection: Connection) -> ApiKey:
            key = _new_key(key_id, request, caller, _latest_expiry(connection, caller, request))
            api_keys.insert(connection, caller, key, _digest(secret))
            return key

        key = await self._database.sync(create)
        return IssuedKey(key=secret, **{field.name: getattr(key, field.name) for field in fields(key)})

    async def recent(
        self, caller: Caller, *, user: str | None = None, revoked: bool = False, after: str | None, limit: int
    ) -> Page[ApiKey]:
        """The newest first. `revoked` includes the revoked keys."""
        _check_admin(caller)
        with suppress(Unavailable):
            if storing := self.verifier.store_uses():
                await storing
        return await self._database.read(
            api_keys.recent, caller.workspace, user=user, revoked=revoked, after=after, limit=limit
        )

    async def revoke(self, caller: Caller, key_id: str) -> None:
        """Once this returns, no process accepts the key. Raises `NotFound`."""
        _check_admin(caller)

        def revoke(connection: Connection) -> None:
            locks.lock(connection, "keys", caller.workspace)
            if (key := api_keys.find(connection, caller.workspace, key_id)) is None:
                raise _unknown_key(key_id)
            api_keys.revoke(connection, caller, key)

        await self._database.sync(revoke)
        await asyncio.sleep(MAX_STALENESS)


class KeyVerifier:
    """Maps secrets to keys from memory. One query in each `MAX_STALENESS` tells whether any key was revoked."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._known: dict[str, ApiKey] = {}
        self._revocations: int = 0
        self._checked_at = -math.inf
        self._checking = asyncio.Lock()
        self._last_uses: dict[str, datetime] = {}
        self._unstored_uses: dict[str, datetime] = {}

    async def verify(self, secret: str) -> ApiKey | None:
        """The key, unless it is unknown, revoked or expired. Raises `Unavailable` if that cannot be checked."""
        if not secret.startswith(SECRET_PREFIX):
            return None
        digest, oldest = _digest(secret), time.monotonic() - MAX_STALENESS
        if self._checked_at < oldest or digest not in self._known:
            async with self._checking:
                if self._checked_at < oldest or digest not in self._known:  # or else another request has checked
                    await self._look_up(digest)
        if (key := self._known.get(digest)) is None or not key.is_active:
            return None
        self._note_use(key)
        return key

    def store_uses(self) -> asyncio.Future[None] | None:
        """Store the uses that are waiting, if any. If that fails, each key's next use is stored instead."""
        if not self._unstored_uses:
            return None
        uses, self._unstored_uses = self._unstored_uses, {}

        def forget_if_failed(writing: asyncio.Future[None]) -> None:
            if not writing.cancelled() and writing.exception():
                self._last_uses.clear()

        writing = self._database.write(api_keys.record_uses, uses)
        writing.add_done_callback(forget_if_failed)
        return writing

    async def _look_up(self, digest: str) -> None:
        started_at = time.monotonic()
        key, revocations = await self._database.read(api_keys.look_up, digest)
        if revocations != self._revocations:
            self._known.clear()
        self._revocations, self._checked_at = revocations, started_at
        if key:
            self._known[digest] = key

    def _note_use(self, key: ApiKey) -> None:
        used_at, last = now(), self._last_uses.get(key.id)
        if last is None or used_at - last >= LAST_USE_PRECISION:
            if not self._unstored_uses:
                asyncio.get_running_loop().call_later(LAST_USE_DELAY, self._store_uses_unless_stopped)
            self._last_uses[key.id] = self._unstored_uses[key.id] = used_at

    def _store_uses_unless_stopped(self) -> None:
        with suppress(Unavailable):
            self.store_uses()


def _unknown_key(key_id: str) -> NotFound:
    if key_id.startswith(SECRET_PREFIX):  # which must not be repeated in a message
        return NotFound(f"That is a key's secret. Give its id, which starts with {api_keys.ID_PREFIX}.")
    return NotFound(f"There is no stored key {key_id!r}. To revoke one of the manifest's, remove it and reload.")


def _check_admin(caller: Caller) -> None:
    if not caller.is_admin:
        raise Forbidden("Only an admin may manage keys.")


def _check_request(request: KeyRequest) -> None:
    for field, names in (("user", [request.user]), ("roles", request.roles), ("agents", request.agents or ())):
        if not all(name.strip() and len(name) <= MAX_USER_NAME and name.isprintable() for name in names):
            raise InvalidRequest(f"{field}: a name must be 1 to {MAX_USER_NAME} printable characters.")
    if request.user.startswith(END_USER_PREFIX):
        raise InvalidRequest(f"user: may not start with '{END_USER_PREFIX}', which marks the end users of a key.")
    if request.expires_at and not timedelta() < request.expires_at - now() < MAX_LIFETIME:
        raise InvalidRequest("expires_at: must be in the future, within a hundred years.")
    if request.budget is not None:
        try:
            PeriodBudget.parse(request.budget)
        except ValueError as error:
            raise InvalidRequest(f"budget: {error}.") from None


def _latest_expiry(connection: Connection, maker: Caller, request: KeyRequest) -> datetime | None:
    """When the maker loses the rights that the key is to have.

    A JWT's expiry limits only a key with roles, since it is the end of a sign-in and not of the user's account.

    Raises:
        Forbidden: The maker's own key was revoked since the request arrived.
    """
    if maker.roles_expire_at and {*request.roles} - {"basic"}:
        return maker.roles_expire_at
    locks.lock(connection, "keys", maker.workspace)
    own = api_keys.find(connection, maker.workspace, maker.key_id or "")
    if own and not own.is_active:
        raise Forbidden("Your own key has expired or was revoked.")
    return own and own.expires_at


def _new_key(key_id: str, request: KeyRequest, maker: Caller, maker_expiry: datetime | None) -> ApiKey:
    key = ApiKey(
        id=key_id,
        workspace=maker.workspace,
        user=request.user,
        roles=tuple(dict.fromkeys(request.roles)),
        agents=maker.agents if request.agents is None else tuple(dict.fromkeys(request.agents)),
        can_approve=maker.can_approve if request.can_approve is None else request.can_approve,
        can_name_end_users=request.can_name_end_users,
        budget=request.budget or maker.budget,
        maker_budgets=maker.key_budgets,
        created_by=maker.user,
        created_at=now(),
        expires_at=request.expires_at or maker_expiry,
    )
    if excess := _excess_right(key, maker, maker_expiry):
        raise Forbidden(f"A key cannot have more rights than its maker: {excess}.")
    return key


def _excess_right(key: ApiKey, maker: Caller, maker_expiry: datetime | None) -> str | None:
    if roles := {*key.roles} - {*maker.roles, "basic"}:  # `basic` only takes rights away
        return f"you lack the role {min(roles)!r}"
    if maker.agents is not None and (agents := {*(key.agents or ())} - {*maker.agents}):
        return f"you may not use {min(agents)!r}"
    if key.can_approve and not maker.can_approve:
        return "you may not approve"
    if key.can_name_end_users and not maker.can_name_end_users:
        return "you may not name end users"
    if maker.budget and key.budget:
        wanted, own = PeriodBudget.parse(key.budget), PeriodBudget.parse(maker.budget)
        if wanted.period != own.period or wanted.dollars > own.dollars:
            return f"its budget must be for a {own.period}, and at most your own, {own}"
    if maker_expiry and key.expires_at and key.expires_at > maker_expiry:
        ending = "your token, which gives you your roles," if maker.roles_expire_at else "your own key"
        return f"{ending} expires at {maker_expiry.isoformat()}"
    return None


def _digest(secret: str) -> str:
    """A plain hash is enough, since a secret has 256 random bits."""
    return hashlib.sha256(secret.encode()).hexdigest()
