"""One connection to an agent, which is one process if the agent is a program. Several sessions share it."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any, TypeVar, cast

from acp import RequestError, schema
from acp.connection import Connection
from pydantic import BaseModel, ValidationError

from agentpool.errors import FailureCode, RunError
from agentpool.messages import as_text
from agentpool.nodes.external.acp.channels import AcpNetworkTransport, AcpProcessTransport, AcpTransport
from agentpool.nodes.external.acp.setup import AcpLaunchSettings

PROTOCOL_VERSION = 1
START_TIMEOUT = 120
"""The longest wait for anything but a prompt, however long the agent's own `timeout` is."""

AUTHENTICATION_REQUIRED = -32000
NOT_FOUND = -32002

_USES_KEY = re.compile("key|token|env", re.IGNORECASE)

Response = TypeVar("Response", bound=BaseModel)
Listener = Callable[[str, dict[str, Any]], Awaitable[Any]]


class AcpRequestRefused(RunError):
    """The agent answered with an error, and is still there. Its stderr would add only a stack trace."""

    def __init__(self, channel: AcpTransport, cause: str, code: FailureCode, rpc_code: int | None = None) -> None:
        super().__init__(channel.describe(cause), code)
        self.cause = cause
        self.rpc_code = rpc_code


class AcpConnection:
    def __init__(self, setup: AcpLaunchSettings) -> None:
        self.capabilities = schema.AgentCapabilities()
        self.listeners: dict[str, Listener] = {}
        """Who gets the agent's updates and requests, by its id for the session. The rest are dropped or refused."""
        self.sessions: dict[str, str] = {}
        """The sessions that are open here, the least recently used first, with the mark of what each has seen."""
        self.users = 0
        self._setup = setup
        self._auth_methods: list[str] = []
        """Those that the agent carries out by itself, without a terminal."""
        self._authenticating = asyncio.Lock()
        self._channel = AcpNetworkTransport(setup, setup.config.url) if setup.config.url else AcpProcessTransport(setup)
        self.ended = self._channel.ended
        self._connection = Connection(self._receive, self._channel)
        self._idle: asyncio.TimerHandle | None = None
        self._starting = asyncio.create_task(self._start())
        self.closed = asyncio.create_task(self._close_at_end())

    def hold(self) -> None:
        self.users += 1
        if self._idle:
            self._idle.cancel()

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self._idle = asyncio.get_running_loop().call_later(self._setup.config.idle_timeout, self.stop, "was idle.")

    def stop(self, cause: str, code: FailureCode = "model_unavailable") -> None:
        self._channel.end(cause, code)

    def error(self, cause: str, code: FailureCode) -> RunError:
        """With the last lines of stderr."""
        return RunError(self._channel.failure(cause, code).message, code)

    async def ready(self) -> None:
        """Raises `RunError`."""
        await asyncio.wait([self._starting])
        self._check()

    async def request(self, method: str, params: BaseModel, kind: type[Response]) -> Response:
        """Make a request that needs no model, and authenticate if the agent demands it. Raises as `exchange`."""
        try:
            return await self._request(method, params, kind)
        except AcpRequestRefused as refusal:
            await self.authenticate_after(refusal)
        return await self._request(method, params, kind)

    async def authenticate_after(self, refusal: AcpRequestRefused) -> None:
        """Authenticate if that is what the refusal demands and the agent offers a way. Otherwise raise `RunError`."""
        chosen, offered = self._setup.config.auth_method, self._auth_methods
        if refusal.rpc_code != AUTHENTICATION_REQUIRED or not (chosen or offered):
            raise refusal
        # A method that reads a key is preferred, since the others tend to wait for a person at a browser.
        methods = [chosen] if chosen else [method for method in offered if _USES_KEY.search(method)] or offered
        reasons: list[str] = []
        async with self._authenticating:
            for method in methods:
                try:
                    request = schema.AuthenticateRequest(method_id=method)
                    await self._request("authenticate", request, schema.AuthenticateResponse)
                except AcpRequestRefused as error:
                    reasons.append(f"With {method!r} it {error.cause}")
                else:
                    return
        advice = (
            f"Sign in to it, give it a key in `env`, or set `auth_method` (it offers {', '.join(offered) or 'none'})."
        )
        raise AcpRequestRefused(self._channel, " ".join([refusal.cause, *reasons, advice]), "model_refused")

    async def _request(self, method: str, params: BaseModel, kind: type[Response]) -> Response:
        """An agent that does not answer in time is stopped."""
        patience = min(self._setup.config.timeout, START_TIMEOUT)
        try:
            async with asyncio.timeout(patience):
                return await self.exchange(method, params, kind)
        except TimeoutError:
            self.stop(f"did not answer {method} within {patience:g} s.", "timed_out")
            raise self._loss() from None

    async def exchange(self, method: str, params: BaseModel, kind: type[Response]) -> Response:
        """Raises `RunError`, which is `AcpRequestRefused` unless the link has ended."""
        self._check()
        wire = params.model_dump(mode="json", by_alias=True, exclude_none=True, exclude_unset=True)
        try:
            return kind.model_validate(await self._connection.send_request(method, wire) or {})
        except ConnectionError:
            self.stop("sent a message that could not be read.", "model_misbehaved")
            raise self._loss() from None
        except RequestError as error:
            code = "model_refused" if error.code == AUTHENTICATION_REQUIRED else "model_unavailable"
            raise AcpRequestRefused(
                self._channel, f"failed at {method}: {_words_of(error)}.", code, error.code
            ) from None
        except ValidationError:
            raise AcpRequestRefused(self._channel, f"gave an invalid answer to {method}.", "model_misbehaved") from None

    async def cancel(self, session_id: str) -> None:
        await self._channel.send({"jsonrpc": "2.0", "method": "session/cancel", "params": {"sessionId": session_id}})

    async def _start(self) -> None:
        config = self._setup.config
        files = config.allow_file_operations
        offer = schema.InitializeRequest(
            protocol_version=PROTOCOL_VERSION,
            client_info=schema.Implementation(name="agentpool", version=version("agentpool")),
            client_capabilities=schema.ClientCapabilities(
                fs=schema.FileSystemCapabilities(read_text_file=files, write_text_file=files),
                terminal=config.allow_terminal,
            ),
        )
        await self._channel.open()
        try:
            agreed = await self._request("initialize", offer, schema.InitializeResponse)
        except RunError as error:
            if isinstance(error, AcpRequestRefused):
                self.stop(error.cause, error.failure.code)
            return
        if agreed.protocol_version != PROTOCOL_VERSION:
            self.stop(f"speaks version {agreed.protocol_version} of ACP, not {PROTOCOL_VERSION}.", "misconfigured")
        self.capabilities = agreed.agent_capabilities or self.capabilities
        # The SDK fills in the type `terminal` for a method that names no type.
        offered = agreed.auth_methods or ()
        self._auth_methods = [method.id for method in offered if "type" not in method.model_fields_set]

    async def _close_at_end(self) -> None:
        await asyncio.wait([self.ended])
        if isinstance(
            self._channel, AcpNetworkTransport
        ):  # it may hang in connecting, whereas a process must be known to be ended
            self._starting.cancel()
        await asyncio.wait([self._starting])
        await self._connection.close()

    async def _receive(self, method: str, params: Any, is_notification: bool) -> Any:
        fields = cast(dict[str, Any], params) if isinstance(params, dict) else {}
        if listener := self.listeners.get(str(fields.get("sessionId"))):
            if not is_notification or method == "session/update":
                return await listener(method, fields)
        elif not is_notification:
            raise RequestError(-32800, "No prompt is open in this session.")
        return None

    def _check(self) -> None:
        if self.ended.done():
            raise self._loss()

    def _loss(self) -> RunError:
        return RunError(self.ended.result().message, self.ended.result().code)


def _words_of(error: RequestError) -> str:
    data: Any = error.data
    details = cast(dict[str, Any], data).get("details", data) if isinstance(data, dict) else data
    return f"{error}: {as_text(details)}".rstrip(".") if details else str(error).rstrip(".")
