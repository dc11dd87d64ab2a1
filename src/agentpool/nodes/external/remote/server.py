"""The server of a remote agent: connections to it, and its failures in words that a caller may see."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Generator, Mapping
from contextlib import contextmanager, suppress

import httpx2

from agentpool.errors import FailureCode, RunError
from agentpool.messages import well_formed
from agentpool.network import connection_problem

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"([!-~]([\t -~]*[!-~])?)?")
_MAX_QUOTE = 500
_LINGER = 1
"""Seconds that a server gets to close a stream after its last event."""


class RemoteServer:
    def __init__(self, agent: str, url: str, headers: Mapping[str, str], timeout: float) -> None:
        """Raises `RunError` for a header that cannot be sent. The HTTP library's own error would quote its value."""
        self.url = httpx2.URL(url)
        self.timeout = timeout
        self._agent = agent
        for name, value in headers.items():
            if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
                problem = f"cannot be sent the header {name!r}. Use ASCII, on one line, with no space at either end."
                raise self.error(problem, "misconfigured")
        # Each turn holds a connection for as long as it lasts, and a cancellation must never queue behind them.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2)
        self.http = httpx2.AsyncClient(headers=headers, timeout=timeout, limits=limits)

    def error(self, what: str, code: FailureCode = "model_misbehaved", words: str = "") -> RunError:
        """`words` are the remote's own."""
        quote = " ".join(well_formed(words).split())
        quote = quote if len(quote) <= _MAX_QUOTE else f"{quote[:_MAX_QUOTE].rpartition(' ')[0]} …"
        return RunError(f"{self._agent} {what.removesuffix('.')}{f': {quote}' if quote else '.'}", code)

    def silence(self) -> RunError:
        return self.error(f"was silent for {self.timeout:g} s", "timed_out")

    def cut(self, words: str = "") -> RunError:
        return self.error("cut its stream before it had finished", words=words)

    @contextmanager
    def explained(self, *wrappers: type[Exception]) -> Generator[None]:
        """Turn HTTP errors into `RunError`s, and likewise those of an SDK, which may wrap them."""
        try:
            yield
        except (httpx2.HTTPError, *wrappers) as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> RunError:
        if problem := connection_problem(error):
            return self.error(f"cannot be reached at {self.url.netloc.decode()}", "model_unavailable", problem)
        match cause := error.__cause__ if isinstance(error.__cause__, httpx2.HTTPError) else error:
            case httpx2.ConnectError() | httpx2.ConnectTimeout() | httpx2.ProxyError():
                reason = str(cause) or "the connection timed out"
                return self.error(f"cannot be reached at {self.url.netloc.decode()}", "model_unavailable", reason)
            case httpx2.TimeoutException():
                return self.silence()
            case httpx2.HTTPStatusError(response=response):
                status = response.status_code
                code = "model_unavailable" if status >= 500 else "model_refused"
                words = "" if "html" in response.headers.get("content-type", "") else response.text
                return self.error(
                    f"answered with HTTP {status}", "model_rate_limited" if status == 429 else code, words
                )
            case httpx2.NetworkError() | httpx2.RemoteProtocolError():
                return self.cut(str(cause))
            case _:
                return self.error("gave no usable answer", words=str(cause) or type(cause).__name__)


async def drain(stream: AsyncIterator[object]) -> None:
    """Read past the last event. A server may take a hang-up for a cancellation, and the connection can be reused."""
    with suppress(Exception):  # the answer is whole, so nothing that follows it can fail the turn
        async with asyncio.timeout(_LINGER):
            async for _ in stream:
                pass
