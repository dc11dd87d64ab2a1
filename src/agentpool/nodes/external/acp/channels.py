"""The two ways to reach an agent, as transports of the SDK that can say why they ended."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import re
import signal
from abc import ABC, abstractmethod
from typing import Any, cast

import httpx2
import psutil
from acp._transport import Transport
from acp.http.client import AcpHttpStatusError, create_http_stream
from acp.ws.client import _WebSocketTransport  # pyright: ignore[reportPrivateUsage]
from websockets import WebSocketException
from websockets.asyncio.client import connect

from agentpool.errors import Failure, FailureCode
from agentpool.manifest import redact
from agentpool.messages import well_formed
from agentpool.network import connection_problem
from agentpool.nodes.external.acp.setup import AcpLaunchSettings
from agentpool.tools.processes import environment_for

logger = logging.getLogger(__name__)

GRACE = 2
"""Seconds for a program to leave after its stdin is closed, and again after SIGTERM."""
MAX_MESSAGE = 64 * 2**20
MAX_STDERR = 16 * 2**20
"""Between two messages."""
MAX_STRAY_LINES = 10_000
"""Lines on stdout that are not ACP, between two messages."""

_TAIL_SIZE = 8192
_TAIL_LINES = 10
_STRAY_LINES_LOGGED = 20
_LEADING_ESCAPES = re.compile(r"^(?:\ufeff|\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\))+")
"""A byte order mark, or what sets a terminal's colour or title. These come without a line end of their own."""
_NETWORK_ERRORS = (OSError, ValueError, ImportError, httpx2.HTTPError, AcpHttpStatusError, WebSocketException)


class AcpTransport(ABC):
    def __init__(self, setup: AcpLaunchSettings) -> None:
        self.ended: asyncio.Future[Failure] = asyncio.get_running_loop().create_future()
        self._setup = setup
        self._inbox: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()

    @abstractmethod
    async def open(self) -> None:
        """If this fails, the channel has ended."""

    @abstractmethod
    async def send(self, message: dict[str, Any]) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def receive(self) -> dict[str, Any] | None:
        return await self._inbox.get()

    def end(self, cause: str, code: FailureCode = "model_unavailable") -> None:
        """`cause` goes on from the agent's name. Only the first one counts."""
        if not self.ended.done():
            self.ended.set_result(self.failure(cause, code))
            self._inbox.put_nowait(None)

    def failure(self, cause: str, code: FailureCode) -> Failure:
        return Failure(code, self.describe(cause))

    def describe(self, cause: str) -> str:
        return self._redact(f"{self._setup.name} {cause}")

    def _redact(self, text: str) -> str:
        return redact(well_formed(text), self._setup.manifest.secrets)


class AcpProcessTransport(AcpTransport, asyncio.SubprocessProtocol):
    """A child process. Not the SDK's, which hides noise, leaves stderr unread and lets grandchildren live on."""

    def __init__(self, setup: AcpLaunchSettings) -> None:
        super().__init__(setup)
        self._process: asyncio.SubprocessTransport | None = None
        self._exited = asyncio.Event()
        self._line = bytearray()
        self._stderr = b""
        self._stderr_since_message = 0
        self._stray_lines = 0
        self._last_stray_line = ""

    async def open(self) -> None:
        setup = self._setup
        environment = environment_for(setup.manifest) | setup.preset.asking_env | setup.config.env
        try:
            self._process, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: self, *setup.command, cwd=setup.home, env=environment, start_new_session=True
            )
        except (OSError, ValueError) as error:
            reason = "it is not installed, or not on the PATH" if isinstance(error, FileNotFoundError) else error
            self.end(f"cannot start the program {setup.command[0]!r}: {reason}.", "misconfigured")

    async def send(self, message: dict[str, Any]) -> None:
        if not self.ended.done() and not self._stdin.is_closing():
            self._stdin.write(json.dumps(message).encode() + b"\n")

    async def close(self) -> None:
        if self._process is None:
            return
        # Found first, since those in a process group of their own cannot be traced once their parent has gone.
        descendants = [] if self._exited.is_set() else await asyncio.to_thread(_descendants, self._process.get_pid())
        for stop in (self._stdin.close, lambda: self._signal(signal.SIGTERM), lambda: self._signal(signal.SIGKILL)):
            if not self._exited.is_set():
                stop()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(GRACE):
                        await self._exited.wait()
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.close()

    def failure(self, cause: str, code: FailureCode) -> Failure:
        text = self._redact(self._stderr.decode(errors="replace"))
        if len(self._stderr) == _TAIL_SIZE:  # the first line is cut, perhaps in the middle of a secret
            text = text.partition("\n")[2]
        tail = "\n".join([line[:300] for line in text.splitlines() if line.strip()][-_TAIL_LINES:])
        if self._stray_lines:
            cause = f"{cause} Its last line on stdout was not ACP: {self._last_stray_line!r}."
        return super().failure(f"{cause} The last lines of its stderr:\n{tail}" if tail else cause, code)

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if fd == 2:
            self._stderr = (self._stderr + data)[-_TAIL_SIZE:]
            self._stderr_since_message += len(data)
            if self._stderr_since_message > MAX_STDERR:
                self.end("flooded its stderr, and was stopped.", "model_misbehaved")
        elif not self.ended.done():
            *ends, rest = data.split(b"\n")
            for end in ends:
                self._read(self._line + end)
                self._line.clear()
            self._line += rest
            if len(self._line) > MAX_MESSAGE:
                self.end(f"sent a message of more than {MAX_MESSAGE:,} bytes.", "model_misbehaved")

    def process_exited(self) -> None:
        self._exited.set()
        self._signal(signal.SIGKILL)
        # Its last words may still be in the pipes. But those stay open if a child that left the group holds them.
        asyncio.get_running_loop().call_later(GRACE, self.connection_lost, None)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._process and (status := self._process.get_returncode()) is not None:
            self.end(f"exited with status {status}." if status >= 0 else f"was killed by signal {-status}.")

    @property
    def _stdin(self) -> asyncio.WriteTransport:
        assert self._process is not None
        return cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))

    def _signal(self, number: int) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.get_pid(), number)

    def _read(self, line: bytearray) -> None:
        if self.ended.done() or not (text := _LEADING_ESCAPES.sub("", line.decode(errors="replace")).strip()):
            return
        try:
            message = json.loads(text)
        except (ValueError, RecursionError):
            message = None
        if isinstance(message, dict) and "jsonrpc" in message:
            self._stderr_since_message = self._stray_lines = 0
            self._inbox.put_nowait(cast(dict[str, Any], message))
            return
        self._stray_lines += 1
        self._last_stray_line = self._redact(text)[:200]
        if self._stray_lines <= _STRAY_LINES_LOGGED:
            logger.warning("%s wrote a line that is not ACP to its stdout: %r", self._setup.name, self._last_stray_line)
        elif self._stray_lines > MAX_STRAY_LINES:
            self.end("flooded its stdout, and was stopped.", "model_misbehaved")


class _DirectWebSocketConnector(connect):
    """Follows no redirect, which would take headers such as `X-API-Key`, and the prompts, to another host."""

    def process_redirect(self, exc: Exception) -> Exception:
        return exc


class AcpNetworkTransport(AcpTransport):
    """A WebSocket, or Streamable HTTP."""

    def __init__(self, setup: AcpLaunchSettings, url: str) -> None:
        super().__init__(setup)
        self._url = url
        self._transport: Transport | None = None
        self._held = contextlib.AsyncExitStack()

    async def open(self) -> None:
        headers = self._setup.config.headers
        try:
            if self._url.lower().startswith("ws"):
                socket = await _DirectWebSocketConnector(self._url, additional_headers=headers, max_size=MAX_MESSAGE)
                self._transport = _WebSocketTransport(socket)
            else:
                http = await self._held.enter_async_context(httpx2.AsyncClient(timeout=httpx2.Timeout(10, read=None)))
                self._transport = create_http_stream(self._url, client=http, headers=headers)
        except _NETWORK_ERRORS as error:
            self._lose(error)
            return
        self._held.push_async_callback(asyncio.wait, [pump := asyncio.create_task(self._pump(self._transport))])
        self._held.callback(pump.cancel)
        self._held.push_async_callback(self._transport.close)

    async def send(self, message: dict[str, Any]) -> None:
        if self._transport and not self.ended.done():
            try:
                await self._transport.send(message)
            except _NETWORK_ERRORS as error:
                self._lose(error)

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(GRACE):
                await self._held.aclose()

    async def _pump(self, transport: Transport) -> None:
        try:
            while (message := await transport.receive()) is not None:
                self._inbox.put_nowait(message)
        except _NETWORK_ERRORS as error:
            self._lose(error)
        self.end("closed the connection.")

    def _lose(self, error: Exception) -> None:
        reason = connection_problem(error) or str(error) or type(error).__name__
        self.end(f"cannot be reached: {reason.rstrip('.')}.")


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []
