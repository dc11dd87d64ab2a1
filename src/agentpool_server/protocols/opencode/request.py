"""One request, with what every route needs, and the table in which a module lists its routes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel
from starlette.requests import Request

from agentpool.errors import AgentPoolError
from agentpool.records import Session
from agentpool.requests import Caller
from agentpool.service import AnyNode, PoolService, SessionFolder, VisibleNodes
from agentpool_server.protocols.opencode import thread
from agentpool_server.protocols.opencode.feed import OpenCodeFeeds
from agentpool_server.protocols.opencode.thread import OpenCodeMessage
from agentpool_server.shared.web import caller_of, read_body, read_query


class OpenCodeBody(BaseModel):
    """A body or a query. Its `message_id` is OpenCode's `messageID`."""

    model_config = ConfigDict(alias_generator=lambda name: to_camel(name).replace("Id", "ID"), frozen=True)


S = TypeVar("S", bound=OpenCodeBody)


@dataclass(frozen=True, slots=True)
class OpenCodeRequest:
    service: PoolService
    feeds: OpenCodeFeeds
    request: Request

    @property
    def caller(self) -> Caller:
        return caller_of(self.request)

    @property
    def nodes(self) -> VisibleNodes[AnyNode]:
        return self.service.nodes_for(self.caller)

    @property
    def named_directory(self) -> str | None:
        query, header = self.request.query_params, self.request.headers.get("x-opencode-directory", "")
        return query.get("directory") or query.get("location[directory]") or unquote(header) or None

    async def folder(self, session: Session | None = None) -> SessionFolder:
        """A session's folder, or else the one that the request names. Raises if the caller may not work there."""
        return await self.service.session_folder(self.caller, session.cwd if session else self.named_directory)

    async def directory(self, session: Session | None = None) -> str:
        """For showing only, so a session can be read when its folder has gone."""
        return session.cwd if session and session.cwd else str((await self.folder(session)).root)

    async def default_directory(self) -> str:
        """Where a session works that has no folder of its own."""
        return str((await self.service.session_folder(self.caller, None)).root)

    async def session(self) -> Session:
        return await self.service.sessions.get(self.caller, self.request.path_params["session"])

    async def history(self, session: Session) -> list[OpenCodeMessage]:
        return await thread.load(self.service, self.caller, session, await self.directory(session))

    async def body(self, shape: type[S]) -> S:
        return await read_body(self.request, shape)

    def query(self, shape: type[S]) -> S:
        return read_query(self.request, shape)


Handler = Callable[[OpenCodeRequest], Awaitable[Any]]
"""Returns a response, or what to send as JSON."""


def refusing_aloud(handler: Handler) -> Handler:
    """For the routes of a session whose answer the terminal UI ignores: it shows a refusal only if that is an event."""

    async def handle(visit: OpenCodeRequest) -> Any:
        session = await visit.session()
        try:
            return await handler(visit)
        except AgentPoolError as error:
            failure = {"name": "UnknownError", "data": {"message": str(error)}}
            visit.feeds.announce(session, ("session.error", {"sessionID": session.id, "error": failure}))
            raise

    return handle


class OpenCodeRoutes(dict[tuple[str, str], Handler]):
    def on(self, method: str, path: str) -> Callable[[Handler], Handler]:
        return lambda handler: self.setdefault((method, path), handler)
