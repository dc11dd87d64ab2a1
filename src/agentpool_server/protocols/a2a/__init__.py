"""A2A 1.0 and 0.3, under `/a2a/{name}`. A task is a run, and a context is a session."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from agentpool.cancellation import in_background
from agentpool.errors import NotFound, Unavailable
from agentpool.service import OutboxMessage, PoolService, PushAddress, WebhookRequest
from agentpool_server.protocols.a2a.push_notes import POSITION_NOTE, SUBSCRIPTION_NOTE, TAKEOVER_INTERVAL
from agentpool_server.shared.addresses import ClientAddress, example_node
from agentpool_server.shared.jsonrpc import http_error_body
from agentpool_server.shared.lazy import LazyEndpoint
from agentpool_server.shared.web import ProtocolRoutes

if TYPE_CHECKING:
    from agentpool_server.protocols.a2a.server import A2aApp

PREFIX = "/a2a"

_CARD_PATH = "/.well-known/agent-card.json"
_ROUTES = {
    "": ["POST"],
    "/": ["POST"],
    "/rest/message:send": ["POST"],
    "/rest/message:stream": ["POST"],
    "/rest/tasks/{id}:cancel": ["POST"],
    "/rest/tasks/{id}:subscribe": ["GET", "POST"],
    "/rest/tasks/{id}": ["GET"],
    "/rest/tasks/{id}/pushNotificationConfigs/{push_id}": ["GET", "DELETE"],
    "/rest/tasks/{id}/pushNotificationConfigs": ["GET", "POST"],
    "/rest/tasks": ["GET"],
    "/rest/extendedAgentCard": ["GET"],
}
"""The SDK's routes under a node's address."""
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


def create_routes(service: PoolService) -> ProtocolRoutes:
    def prepare() -> AbstractAsyncContextManager[A2aApp]:
        from agentpool_server.protocols.a2a.server import A2aApp

        return A2aApp(service, PREFIX).serve()

    async def build_push_request(address: PushAddress, message: OutboxMessage) -> WebhookRequest | None:
        return await (await endpoint.load()).push.build_request(address, message)

    def addresses(url: str) -> list[ClientAddress]:
        card = f"{url}{PREFIX}/{example_node(service)}{_CARD_PATH}"
        return [ClientAddress("A2A", f"{url}{PREFIX}/NAME/", f"curl {card}")]

    endpoint, base = LazyEndpoint(prepare), f"{PREFIX}/{{name}}"

    @asynccontextmanager
    async def lifespan() -> AsyncGenerator[None]:
        async with endpoint.lifespan():
            service.outbox.register(PushAddress, build_push_request)
            async with in_background(_load_for_subscriptions(service, endpoint)):
                yield

    return ProtocolRoutes(
        prefixes=(PREFIX,),
        routes=[Route(base + path, endpoint, methods=methods) for path, methods in _ROUTES.items()],
        open_routes=[Route(path + _CARD_PATH, endpoint, methods=["GET"]) for path in ("", base)],
        error=A2aErrorResponse,
        coded_error=A2aErrorResponse,
        addresses=addresses,
        lifespan=lifespan,
    )


async def _load_for_subscriptions(service: PoolService, endpoint: LazyEndpoint[A2aApp]) -> None:
    """Load the endpoint once any run has a webhook, since this process may have to take over its notifications."""
    with suppress(Unavailable):
        await service.secret_notes.encrypt_earlier(SUBSCRIPTION_NOTE)
    while True:
        with suppress(NotFound, Unavailable):
            if await service.notes.find(None, POSITION_NOTE):
                await endpoint.load()
                return
        await asyncio.sleep(TAKEOVER_INTERVAL)


class A2aErrorResponse(JSONResponse):
    """The response to a request that reached no A2A method, in the format of the binding that it was sent to."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        body = http_error_body(status, message)
        self._error: dict[str, Any] = {"message": message}
        if code:  # the SDK's REST client shows the message only with one of A2A's reasons
            info = {"reason": "INVALID_REQUEST", "domain": "a2a-protocol.org", "metadata": {"code": code}}
            body["error"]["data"] = self._error["details"] = [
                {"@type": "type.googleapis.com/google.rpc.ErrorInfo", **info}
            ]
        super().__init__(body, status)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path_after_name = scope["path"].partition(f"{PREFIX}/")[2].partition("/")[2]
        if path_after_name:  # not JSON-RPC
            name = _STATUS_NAMES.get(self.status_code, "INVALID_ARGUMENT")
            self.body = self.render({"error": {"code": self.status_code, "status": name, **self._error}})
            self.headers["content-length"] = str(len(self.body))
        await super().__call__(scope, receive, send)
