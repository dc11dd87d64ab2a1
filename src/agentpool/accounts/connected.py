"""`ConnectedAccountService`: users' accounts at MCP servers, and the part of a sign-in that happens in a browser."""

from __future__ import annotations

import logging
import secrets
from collections.abc import Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from agentpool.automation.polling import poll_forever
from agentpool.errors import Conflict, InvalidRequest, NotFound, Unavailable
from agentpool.interrupts import Answer, Interrupt
from agentpool.nodes.node import HostLookup
from agentpool.records import Page
from agentpool.requests import Caller
from agentpool.runs.runner import Runner
from agentpool.store import connected_accounts, interrupts, sessions
from agentpool.store.connected_accounts import AccountRecord
from agentpool.store.database import Database
from agentpool.store.journal import Journal, JournalKey
from agentpool.tools.mcp_accounts import SIGN_IN_PATH, challenge_key, code_for, hash_code

if TYPE_CHECKING:
    from agentpool.tools.mcp_oauth import OAuthServer

logger = logging.getLogger(__name__)

CLEANUP_INTERVAL = 60

_LINK_CLOSED = "This link is no longer open. Ask the agent again for a new one."
_OTHER_BROWSER = "This sign-in was started in another browser, or has expired. Open the agent's link again."


@dataclass(frozen=True, slots=True)
class ConnectedAccount:
    """A user's account at an MCP server."""

    id: str
    server: str
    scopes: tuple[str, ...]
    connected_at: datetime | None


@dataclass(frozen=True, slots=True)
class StartedSignIn:
    """The URL to send a browser to, and the cookie that it must keep until it returns with this `state`."""

    url: str
    state: str
    cookie: str


@dataclass(frozen=True, slots=True)
class FinishedSignIn:
    """The result of a sign-in. If it has a `code`, the account is connected only when the user sends that code."""

    server: str
    user: str
    code: str | None


class ConnectedAccountService:
    """Connects, lists and disconnects users' accounts at MCP servers.

    Only its owner can list or use an account. An admin can remove it only by erasing the owner.
    """

    def __init__(self, database: Database, runner: Runner, host: HostLookup) -> None:
        self._database = database
        self._runner = runner
        self._host = host

    async def recent(self, caller: Caller, *, after: str | None, limit: int) -> Page[ConnectedAccount]:
        page = await self._database.read(connected_accounts.recent, caller, after=after, limit=limit)
        items = [ConnectedAccount(a.id, a.server, await self._scopes(a), a.connected_at) for a in page.items]
        return Page(items, page.next)

    async def disconnect(self, caller: Caller, account_id: str) -> None:
        """Delete an account's tokens, and ask their issuer to revoke them. Raises `NotFound`."""
        await self._delete(caller, await self._database.read(connected_accounts.get, caller, account_id))

    async def disconnect_all(self, actor: Caller, user: str) -> None:
        for account in await self._database.read(connected_accounts.of_user, Caller(user, actor.workspace)):
            await self._delete(actor, account)

    async def start_sign_in(self, interrupt_id: str, visitor: Caller | None, base_url: str) -> StartedSignIn:
        """Start the sign-in that a link is for. `visitor` is the browser's authenticated user, if it has one.

        Raises:
            NotFound: No run waits for it.
            InvalidRequest, Unavailable: The authorization server refused, or cannot be reached.
        """
        asked, owner, challenge = await self._database.read(_open_sign_in, interrupt_id)
        if not (server := self._server(asked.arguments["server_id"])):
            raise NotFound(_LINK_CLOSED)
        from mcp.client.oauth import Challenge

        earlier = await self._database.read(connected_accounts.connected_to, owner, server.id)
        account = await self._database.write(connected_accounts.begin, owner, server.id, asked.arguments["server"])
        secret = secrets.token_urlsafe(32)
        is_owner = visitor is not None and (visitor.workspace, visitor.user) == (owner.workspace, owner.user)
        with self._translating_errors(account):
            request = await (await server.auth_for(account)).start_authorization(
                Challenge(server_url=server.url, params=challenge) if challenge else None,
                session_id=secret,
                data={"is_owner": is_owner},
                additional_scopes=await self._scopes(earlier) if earlier else (),
                redirect_uri=f"{base_url}{SIGN_IN_PATH}/{{issuer_hash}}/callback",
            )
        return StartedSignIn(request.url, request.state, f"{account.id}.{secret}")

    async def finish_sign_in(self, callback_url: str, cookie: str) -> FinishedSignIn:
        """Get the tokens. If the browser was the owner's, connect the account and resume the runs that wait for it.

        Raises:
            InvalidRequest, Unavailable: The sign-in has to be started again.
        """
        account_id, _, secret = cookie.partition(".")
        account = await self._database.read(connected_accounts.by_id, account_id)
        if not (account and secret and (server := self._server(account.server_id))):
            raise InvalidRequest(_OTHER_BROWSER)
        with self._translating_errors(account):
            app = await server.app_for(account)
            result = await app.finish_authorization(callback_url, user_id=account.id, session_id=secret)
        if not (result.data["is_owner"] or account.connected_at):
            await self._database.sync(connected_accounts.set_code, account, hash_code(code := code_for(secret)))
            return FinishedSignIn(account.server, account.user, code)
        await self._database.sync(connected_accounts.confirm, account)
        for asked in await self._database.read(interrupts.open_sign_ins, account.owner):
            if asked.arguments["server_id"] == account.server_id:
                owner = replace(account.owner, participant_in=asked.session_id)  # the session may be another's
                with suppress(Conflict, NotFound):  # it has just been answered or deleted
                    await self._database.write(_mark_unseen, asked)
                    await self._runner.decide(owner, {asked.id: Answer(approved=True)})
        return FinishedSignIn(account.server, account.user, None)

    async def clean_up(self) -> None:
        """Revoke and delete the tokens of sign-ins that were never confirmed, until cancelled."""

        async def poll() -> float:
            if self._host().mcp_servers.has_oauth:
                for account in await self._database.read(connected_accounts.expired):
                    await self._delete_expired(account)
            return CLEANUP_INTERVAL

        await poll_forever("delete expired sign-ins", poll)

    async def _delete_expired(self, account: AccountRecord) -> None:
        """Delete an expired sign-in, and revoke its tokens unless that could end the user's connected account too.

        An issuer may revoke all of a person's tokens for one client at once.
        """
        server = self._server(account.server_id)
        connected = await self._database.read(connected_accounts.connected_to, account.owner, account.server_id)
        if connected and server and server.has_shared_client:
            await self._database.write(connected_accounts.delete, account.owner, account)
        else:
            await self._delete(account.owner, account)

    async def _delete(self, actor: Caller, account: AccountRecord) -> None:
        if server := self._server(account.server_id):
            with suppress(InvalidRequest, Unavailable), self._translating_errors(account):
                await (await server.auth_for(account)).delete_tokens()
        await self._database.sync(connected_accounts.delete, actor, account)

    async def _scopes(self, account: AccountRecord) -> tuple[str, ...]:
        if not (server := self._server(account.server_id)):
            return ()
        with self._translating_errors(account):
            return (await (await server.auth_for(account)).status()).scopes

    def _server(self, server_id: str) -> OAuthServer | None:
        return self._host().mcp_servers.oauth_server(server_id)

    @contextmanager
    def _translating_errors(self, account: AccountRecord) -> Generator[None]:
        """Turn the SDK's errors into ours. The details are for the operator, and go to the log."""
        from mcp.client.oauth import OAuthError, OAuthUnavailableError, PreRegistrationRequiredError

        try:
            yield
        except (OAuthError, InvalidRequest, ValueError) as error:
            reason = error.reason if isinstance(error, OAuthError) else None
            if reason == "access_denied":
                raise InvalidRequest(f"Access to {account.server} was not granted. Nothing was connected.") from None
            if reason in ("wrong_user", "wrong_session", "unknown_state"):
                raise InvalidRequest(_OTHER_BROWSER) from None
            problem = str(error)
            if isinstance(error, PreRegistrationRequiredError):
                problem = f"register {error.redirect_uri} with {error.issuer}, and set auth.issuer and auth.client_id"
            logger.warning("OAuth with the MCP server %r failed: %s", account.server, problem)
            kind = Unavailable if isinstance(error, OAuthUnavailableError) else InvalidRequest
            raise kind(f"The sign-in to {account.server} failed. The server's log has the details.") from None


def _mark_unseen(connection: Connection, asked: Interrupt) -> None:
    """Mark the resumed run as unseen, so a client that cannot follow the session gets its outcome in the next turn."""
    session = sessions.by_id(connection, asked.session_id)
    if session and session.user == asked.requested_by and asked.run_id not in session.unseen_runs:
        sessions.update(connection, session.id, unseen_runs=(*session.unseen_runs, asked.run_id))


def _open_sign_in(connection: Connection, interrupt_id: str) -> tuple[Interrupt, Caller, dict[str, Any]]:
    """The interrupt, its user, and the challenge of the server that it is for."""
    found = interrupt_id.isprintable() and interrupts.with_workspace(connection, interrupt_id)
    if not found or (asked := found[0]).kind != "sign_in" or not asked.is_open or not asked.requested_by:
        raise NotFound(_LINK_CLOSED)
    key = JournalKey.parse(asked.key)
    challenge = Journal.load(connection, asked.run_id).at(key.path).get(challenge_key(key.name))
    return asked, Caller(asked.requested_by, found[1]), challenge or {}
