"""Our errors in ACP's codes."""

from __future__ import annotations

import logging
from collections.abc import Generator
from contextlib import contextmanager

from acp import RequestError

from agentpool.errors import AgentPoolError, Forbidden, InvalidRequest, NotFound, TooManyRequests
from agentpool_server.jsonrpc import INTERNAL_ERROR, INVALID_PARAMS
from agentpool_server.web import UNEXPECTED

logger = logging.getLogger(__name__)

NOT_FOUND = -32002


@contextmanager
def translated(method: str) -> Generator[None]:
    """Let only `RequestError` out: the SDK would send the text of any other to the editor."""
    try:
        yield
    except RequestError:
        raise
    except NotFound as error:
        raise RequestError(NOT_FOUND, str(error)) from None
    except (InvalidRequest, Forbidden) as error:
        raise RequestError(INVALID_PARAMS, str(error)) from None
    except TooManyRequests as error:
        raise RequestError(INTERNAL_ERROR, str(error), {"code": error.code, "retryAfter": error.retry_after}) from None
    except AgentPoolError as error:
        raise RequestError(INTERNAL_ERROR, str(error)) from None
    except Exception:
        logger.exception("%s failed unexpectedly", method)
        raise RequestError(INTERNAL_ERROR, UNEXPECTED) from None
