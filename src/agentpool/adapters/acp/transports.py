"""The transports to an ACP agent: a child process, or the network. Unlike the SDK's, each reports why it ended."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import re
import signal
from abc import ABC, abstractmethod
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Any, cast

import httpx2
import psutil
from acp.http.client import AcpHttpStatusError, create_http_stream
from acp.ws.client import _WebSocketTransport  # pyright: ignore[reportPrivateUsage]
from websockets import WebSocketException
from websockets.asyncio.client import connect

from agentpool.adapters.acp.settings import AcpLaunchSettings
from agentpool.errors import Failure, FailureCode
from agentpool.manifest import redact
from agentpool.messages import parse_if_json
from agentpool.network import connection_problem
from agentpool.open_files import restore_limit

if TYPE_CHECKING:
    from acp._transport import Transport

logger = logging.getLogger(__name__)

GRACE_PERIOD = 2
"""Seconds for a program to exit after its stdin is closed, and again after SIGTERM."""
MAX_MESSAGE_SIZE = 64 * 2**20
MAX_STDERR_SIZE = 16 * 2**20
"""Bytes on stderr between two messages."""
MAX_STRAY_LINES = 10_000
"""Lines on stdout that are not ACP, between two messages."""

_STDERR_TAIL_SIZE = 8192
_STDERR_TAIL_LINES = 10
_STRAY_LINES_LOGGED = 20
_LEADING_ESCAPES = re.compile(r"^(?:\ufeff|\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\))+")
"""A byte order mark, or codes that set a terminal's colour or title. They share a line with the next message."""
_NETWORK_ERRORS = (OSError, ValueError, ImportError, httpx2.HTTPError, AcpHttpStatusError, WebSocketException)


class AcpTransport(ABC):
    """The SDK's `Transport`, with a future that holds the reason why it ended.

    A `problem` is the rest of a sentence that starts with the agent's name, such as "exited with status 1."
    """

    def __init__(self, settings: AcpLaunchSettings) -> None:
        self.ended: asyncio.Future[Failure] = asyncio.get_running_loop().create_future()
        self._settings = settings
        self._inbox: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()

    @abstractmethod
    async def open(self) -> None:
        """Connect. A failure ends the transport instead of raising."""

    @abstractmethod
    async def send(self, message: dict[str, Any]) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def receive(self) -> dict[str, Any] | None:
        return await self._inbox.get()

    def end(self, problem: str, code: FailureCode = "model_unavailable") -> None:
        """Stop receiving. Only the first problem is reported."""
        if not self.ended.done():
            self.ended.set_result(self.failure(problem, code))
            self._inbox.put_nowait(None)

    def failure(self, problem: str, code: FailureCode) -> Failure:
        return Failure(code, self.describe(problem))

    def describe(self, problem: str) -> str:
        return self._redact(f"{self._settings.name} {problem}")

    def _redact(self, text: str) -> str:
        return redact(text, self._settings.manifest.secrets)


class AcpProcessTransport(AcpTransport, asyncio.SubprocessProtocol):
    """A child process. The SDK's transport hides stray output, leaves stderr unread and leaks grandchildren."""

    def __init__(self, settings: AcpLaunchSettings, environment: dict[str, str]) -> None:
        super().__init__(settings)
        self._environment = environment
        self._process: asyncio.SubprocessTransport | None = None
        self._exited = asyncio.Event()
        self._partial_line = bytearray()
        self._stderr_tail = b""
        self._stderr_since_message = 0
        self._stray_lines = 0
        self._last_stray_line = ""

    async def open(self) -> None:
        settings, environment = self._settings, self._environment
        try:
            self._process, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: self, *settings.command, cwd=settings.start_folder, env=environment, start_new_session=True
            )
            restore_limit(self._process.get_pid())
        except (OSError, ValueError) as error:
            self.end(settings.start_problem(error), "misconfigured")

    async def send(self, message: dict[str, Any]) -> None:
        if not self.ended.done() and not self._stdin.is_closing():
            self._stdin.write(json.dumps(message).encode() + b"\n")

    async def close(self) -> None:
        if self._process is None:
            return
        # Listed first: a descendant in another process group cannot be traced once its parent has exited.
        descendants = [] if self._exited.is_set() else await asyncio.to_thread(_descendants, self._process.get_pid())
        for stop in (self._stdin.close, lambda: self._signal(signal.SIGTERM), lambda: self._signal(signal.SIGKILL)):
            if not self._exited.is_set():
                stop()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._exited.wait(), GRACE_PERIOD)
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        self._process.close()

    def failure(self, problem: str, code: FailureCode) -> Failure:
        """The failure, with the last stray line on stdout and the last lines of stderr."""
        stderr = self._redact(self._stderr_tail.decode(errors="replace"))
        if len(self._stderr_tail) == _STDERR_TAIL_SIZE:  # the first line is cut, perhaps in the middle of a secret
            stderr = stderr.partition("\n")[2]
        tail = "\n".join([line[:300] for line in stderr.splitlines() if line.strip()][-_STDERR_TAIL_LINES:])
        if self._stray_lines:
            problem = f"{problem} Its last line on stdout was not ACP: {self._last_stray_line!r}."
        return super().failure(f"{problem} The last lines of its stderr:\n{tail}" if tail else problem, code)

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        assert isinstance(data, bytes)
        if fd == 2:
            self._stderr_tail = (self._stderr_tail + data)[-_STDERR_TAIL_SIZE:]
            self._stderr_since_message += len(data)
            if self._stderr_since_message > MAX_STDERR_SIZE:
                self.end("flooded its stderr, and was stopped.", "model_misbehaved")
        elif not self.ended.done():
            *line_ends, rest = data.split(b"\n")
            for line_end in line_ends:
                self._read_line(self._partial_line + line_end)
                self._partial_line.clear()
            self._partial_line += rest
            if len(self._partial_line) > MAX_MESSAGE_SIZE:
                self.end(f"sent a message of more than {MAX_MESSAGE_SIZE:,} bytes.", "model_misbehaved")

    def process_exited(self) -> None:
        self._exited.set()
        self._signal(signal.SIGKILL)
        # Output may still be in the pipes, but they never close if a child that left the process group holds them.
        asyncio.get_running_loop().call_later(GRACE_PERIOD, self.connection_lost, None)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._process and (status := self._process.get_returncode()) is not None:
            self.end(f"exited with status {status}." if status >= 0 else f"was killed by signal {-status}.")

    @property
    def _stdin(self) -> asyncio.WriteTransport:
        assert self._process is not None
        return cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))

    def _signal(self, number: int) -> None:
        if self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.get_pid(), number)

    def _read_line(self, line: bytearray) -> None:
        if self.ended.done() or not (text := _LEADING_ESCAPES.sub("", line.decode(errors="replace")).strip()):
            return
        if isinstance(message := parse_if_json(text), dict) and "jsonrpc" in message:
            self._stderr_since_message = self._stray_lines = 0
            self._inbox.put_nowait(cast(dict[str, Any], message))
            return
        self._stray_lines += 1
        self._last_stray_line = text = self._redact(text)[:200]
        if self._stray_lines <= _STRAY_LINES_LOGGED:
            logger.warning("%s wrote a line that is not ACP to its stdout: %r", self._settings.name, text)
        elif self._stray_lines > MAX_STRAY_LINES:
            self.end("flooded its stdout, and was stopped.", "model_misbehaved")


def _descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


class AcpNetworkTransport(AcpTransport):
    """A WebSocket, or Streamable HTTP."""

    def __init__(self, settings: AcpLaunchSettings, url: str) -> None:
        super().__init__(settings)
        self._url = url
        self._transport: Transport | None = None
        self._resources = AsyncExitStack()

    async def open(self) -> None:
        headers, resources = self._settings.config.headers, self._resources
        try:
            if self._url.lower().startswith("ws"):
                self._transport = await _open_websocket(self._url, headers)
            else:
                http = await resources.enter_async_context(httpx2.AsyncClient(timeout=httpx2.Timeout(10, read=None)))
                self._transport = create_http_stream(self._url, client=http, headers=headers)
        except _NETWORK_ERRORS as error:
            self._end_with(error)
            return
        reader = asyncio.create_task(self._read_messages(self._transport))
        resources.push_async_callback(asyncio.wait, [reader])
        resources.callback(reader.cancel)
        resources.push_async_callback(self._transport.close)

    async def send(self, message: dict[str, Any]) -> None:
        if self._transport and not self.ended.done():
            try:
                await self._transport.send(message)
            except _NETWORK_ERRORS as error:
                self._end_with(error)

    async def close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(GRACE_PERIOD):
                await self._resources.aclose()

    async def _read_messages(self, transport: Transport) -> None:
        try:
            while (message := await transport.receive()) is not None:
                self._inbox.put_nowait(message)
        except _NETWORK_ERRORS as error:
            self._end_with(error)
        self.end("closed the connection.")

    def _end_with(self, error: Exception) -> None:
        reason = connection_problem(error) or str(error) or type(error).__name__
        self.end(f"cannot be reached: {reason.rstrip('.')}.")


class _ConnectWithoutRedirects(connect):
    """A redirect would send the prompts, and headers such as `X-API-Key`, to another host."""

    def process_redirect(self, exc: Exception) -> Exception:
        return exc


async def _open_websocket(url: str, headers: dict[str, str]) -> Transport:
    """Uses the SDK's private class: its `create_websocket_stream` follows redirects and caps messages at 1 MiB."""
    socket = await _ConnectWithoutRedirects(url, additional_headers=headers, max_size=MAX_MESSAGE_SIZE)
    return _WebSocketTransport(socket)
