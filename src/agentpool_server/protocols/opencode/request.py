"""The request object that OpenCode's handlers receive, and the table in which they are registered."""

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
from agentpool.service import AnyNode, PoolService, Runner, SessionFolder, VisibleNodes
from agentpool_server.protocols.opencode.feed import OpenCodeFeeds
from agentpool_server.protocols.opencode.transcript import OpenCodeMessage, load_messages
from agentpool_server.shared.web import caller_of, read_chat_body, read_query


class OpenCodeModel(BaseModel):
    """Base for bodies and queries. Fields have OpenCode's spelling as aliases: `message_id` is `messageID`."""

    model_config = ConfigDict(alias_generator=lambda name: to_camel(name).replace("Id", "ID"), frozen=True)


Model = TypeVar("Model", bound=OpenCodeModel)


@dataclass(frozen=True, slots=True)
class OpenCodeRequest:
    service: PoolService
    feeds: OpenCodeFeeds
    http: Request

    @property
    def caller(self) -> Caller:
        return caller_of(self.http)

    @property
    def runs(self) -> Runner:
        return self.service.runs

    @property
    def nodes(self) -> VisibleNodes[AnyNode]:
        return self.service.nodes_for(self.caller)

    @property
    def requested_directory(self) -> str | None:
        query, header = self.http.query_params, self.http.headers.get("x-opencode-directory", "")
        return query.get("directory") or query.get("location[directory]") or unquote(header) or None

    async def folder(self, session: Session | None = None) -> SessionFolder:
        """Return the session's folder, or else the requested folder. Raises if the caller may not use it."""
        return await self.service.session_folder(self.caller, session.cwd if session else self.requested_directory)

    async def directory(self, session: Session | None = None) -> str:
        """Return that folder's path for display. A session's path is not checked, as the folder may be gone."""
        return session.cwd if session and session.cwd else str((await self.folder(session)).root)

    async def default_directory(self) -> str:
        """Return the folder used by sessions that have none of their own."""
        return str((await self.service.session_folder(self.caller, None)).root)

    async def session(self) -> Session:
        return await self.service.sessions.get(self.caller, self.http.path_params["session"])

    async def history(self, session: Session) -> list[OpenCodeMessage]:
        return await load_messages(self.service, self.caller, session, await self.directory(session))

    async def body(self, model: type[Model]) -> Model:
        return await read_chat_body(self.http, model)

    def query(self, model: type[Model]) -> Model:
        return read_query(self.http, model)


Handler = Callable[[OpenCodeRequest], Awaitable[Any]]
"""Returns a `Response`, or a value to send as JSON."""


def publishes_errors(handler: Handler) -> Handler:
    """Also publish a handler's errors as `session.error`, for routes whose response the terminal UI ignores."""

    async def handle(request: OpenCodeRequest) -> Any:
        session = await request.session()
        try:
            return await handler(request)
        except AgentPoolError as error:
            failure = {"name": "UnknownError", "data": {"message": str(error)}}
            request.feeds.publish(session, ("session.error", {"sessionID": session.id, "error": failure}))
            raise

    return handle


class OpenCodeRoutes(dict[tuple[str, str], Handler]):
    """Handlers by method and path."""

    def on(self, method: str, path: str) -> Callable[[Handler], Handler]:
        return lambda handler: self.setdefault((method, path), handler)
