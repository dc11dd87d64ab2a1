"""An MCP server that users sign in to: a connection for each account, and its OAuth client on the SDK's `OAuthApp`."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import httpx2
from mcp.client.oauth import InMemoryOAuthStore, OAuthApp, RegisteredClient, ServerSettings, StoreKey, UserAuth

from agentpool.errors import InvalidRequest
from agentpool.ids import stable_id
from agentpool.manifest import HttpMcpServerConfig
from agentpool.messages import File
from agentpool.requests import Caller
from agentpool.store import connected_accounts
from agentpool.store.connected_accounts import AccountRecord
from agentpool.tools.mcp_accounts import AccountStore
from agentpool.tools.mcp_connection import McpConnection
from agentpool.tools.policy import tool_caller
from agentpool.tools.resources import Resource
from agentpool.urls import UrlScreen

logger = logging.getLogger(__name__)

CLIENT_NAME = "agentpool"
IDLE_TIMEOUT = 300.0
"""Seconds after which an account's unused connection is closed."""


class OAuthServer(McpConnection):
    """The connection without a token, for users who have not signed in. It owns the connections of those who have."""

    def __init__(self, config: HttpMcpServerConfig, folder: Path, accounts: AccountStore) -> None:
        assert config.auth
        self.id = stable_id(config.url, config.auth.model_dump(exclude={"client_secret"}))
        """Entries with the same id share each user's account."""
        self.url = config.url
        self.has_shared_client = bool(config.auth.client_id)
        """Whether all accounts use one registered client. Otherwise each registers its own."""
        self.accounts = accounts
        self._oauth = config.auth
        self._by_account: dict[str, McpConnection] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        nobody = OAuthApp(CLIENT_NAME, store=InMemoryOAuthStore()).auth(config.url, user_id="nobody")
        super().__init__(config, folder, nobody)

    async def connection_for(self, caller: Caller | None) -> McpConnection:
        """The account is looked up each time, since any replica may have connected or disconnected it."""
        if caller is None or not caller.is_one_person:
            return self
        if not (account := await self.accounts.database.read(connected_accounts.connected_to, caller, self.id)):
            return self
        auth = None if account.id in self._by_account else await self.auth_for(account)
        if not self._is_open:
            return self
        if account.id not in self._by_account:
            self._by_account[account.id] = McpConnection(self._config, self._folder, auth)
            self._by_account[account.id].open()
        self._restart_timer(account.id)
        return self._by_account[account.id]

    async def auth_for(self, account: AccountRecord) -> UserAuth:
        return (await self.app_for(account)).auth(self.url, user_id=account.id)

    async def app_for(self, account: AccountRecord) -> OAuthApp:
        """An OAuth client that can read only this account's records."""
        oauth, client = self._oauth, None
        if oauth.client_id and oauth.issuer:
            client = RegisteredClient(issuer=oauth.issuer, client_id=oauth.client_id, client_secret=oauth.client_secret)
        return OAuthApp(
            CLIENT_NAME,
            store=_RecordStore(self.accounts, account),
            server_settings={self.url: ServerSettings(client=client, issuer=oauth.issuer, scopes=oauth.scopes)},
            http_client_factory=(await self._screen()).client,
        )

    async def list_resources(self) -> Sequence[Resource]:
        connection = await self.connection_for(tool_caller.get())
        return await (super() if connection is self else connection).list_resources()

    async def read_resource(self, uri: str) -> Sequence[str | File]:
        connection = await self.connection_for(tool_caller.get())
        return await (super() if connection is self else connection).read_resource(uri)

    async def close(self) -> None:
        for account_id in list(self._by_account):
            self._drop(account_id)
        await super().close()

    async def _screen(self) -> UrlScreen:
        """The server chooses where OAuth requests go. Only one on a private network may send them to one."""
        allow_private = self.accounts.manifest.server.allow_private_urls
        for url in filter(None, [self.url, self._oauth.issuer]):
            try:
                with suppress(httpx2.ConnectError):
                    await UrlScreen(allow_private).addresses(httpx2.URL(url))
            except InvalidRequest:
                allow_private = True
        return UrlScreen(allow_private)

    def _restart_timer(self, account_id: str) -> None:
        if timer := self._timers.get(account_id):
            timer.cancel()
        self._timers[account_id] = asyncio.get_running_loop().call_later(IDLE_TIMEOUT, self._on_idle, account_id)

    def _on_idle(self, account_id: str) -> None:
        if self._by_account[account_id].is_busy:
            self._restart_timer(account_id)
        else:
            self._drop(account_id)

    def _drop(self, account_id: str) -> None:
        self._timers.pop(account_id).cancel()
        self._await_at_close(asyncio.create_task(self._by_account.pop(account_id).close()))


class _RecordStore:
    """The SDK's `OAuthStore` for one account, encrypted in the database."""

    def __init__(self, accounts: AccountStore, account: AccountRecord) -> None:
        self._database = accounts.database
        self._cipher = accounts.cipher()
        self._account = account

    async def get(self, key: StoreKey, /) -> str | None:
        _, value = await self._read(key)
        return value

    async def compare_and_set(self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /) -> bool:
        old, current = await self._read(key)
        new = None if value is None else self._cipher.encrypt(self._name(key), value)
        replace = connected_accounts.replace_record  # synced, since a refresh token that is lost may not be used again
        return current == expected and await self._database.sync(replace, self._account, str(key), old, new, ttl)

    async def _read(self, key: StoreKey) -> tuple[bytes | None, str | None]:
        stored = await self._database.read(connected_accounts.read_record, self._account.id, str(key))
        if stored is None:
            return None, None
        if (value := self._cipher.decrypt(self._name(key), stored)) is None:
            logger.warning("The tokens of %s have another encryption key, so its user must sign in", self._account.id)
            return stored, None
        return stored, value

    def _name(self, key: StoreKey) -> str:
        account = self._account
        return stable_id(account.workspace, account.user, account.id, str(key))
