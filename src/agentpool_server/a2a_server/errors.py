"""Our errors in A2A's shapes and codes."""

from __future__ import annotations

import logging
from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar

from a2a.utils.errors import A2AError, InternalError, InvalidParamsError, TaskNotFoundError, UnsupportedOperationError
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from agentpool.errors import AgentPoolError, Conflict, Forbidden, InvalidRequest, NotFound, TooManyRequests
from agentpool_server import jsonrpc
from agentpool_server.a2a_server.cards import PREFIX
from agentpool_server.web import UNEXPECTED

logger = logging.getLogger(__name__)

throttled: ContextVar[list[TooManyRequests]] = ContextVar("throttled")
"""A2A has no error of this kind, so it goes round the SDK, to be answered with HTTP's 429."""

_ERRORS: dict[type[AgentPoolError], type[A2AError]] = {
    InvalidRequest: InvalidParamsError,
    NotFound: TaskNotFoundError,
    Conflict: UnsupportedOperationError,
    Forbidden: UnsupportedOperationError,
}
_STATUS_NAMES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    405: "UNIMPLEMENTED",
    413: "RESOURCE_EXHAUSTED",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    503: "UNAVAILABLE",
}


def quieten_sdk() -> None:
    """The SDK logs each bad request with a traceback and its content, tokens too. `translated` logs real faults."""
    for name in ("a2a.server.routes", "a2a.compat", "a2a.utils.error_handlers", "a2a.utils.version_validator"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


@contextmanager
def translated() -> Generator[None]:
    """Let only A2A's own errors out: the SDK would send the text of any other to the client."""
    try:
        yield
    except A2AError:
        raise
    except AgentPoolError as error:
        if isinstance(error, TooManyRequests):
            throttled.get([]).append(error)
        kind = next((theirs for ours, theirs in _ERRORS.items() if isinstance(error, ours)), InternalError)
        raise kind(str(error)) from None
    except Exception:
        logger.exception("An A2A request failed.")
        raise InternalError(UNEXPECTED) from None


class A2aRefusal(JSONResponse):
    """The answer to a request that reached no method, in the shape of the binding that it was sent to."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(jsonrpc.refusal(status, message), status)
        self._message = message

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        after_name = scope["path"].partition(f"{PREFIX}/")[2].partition("/")[2]
        if after_name:
            name = _STATUS_NAMES.get(self.status_code, "INVALID_ARGUMENT")
            self.body = self.render({"error": {"code": self.status_code, "status": name, "message": self._message}})
            self.headers["content-length"] = str(len(self.body))
        await super().__call__(scope, receive, send)
