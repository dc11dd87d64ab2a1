"""The client behind one request, and what it can do."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any

import anyio
from mcp import MCPError
from mcp.server import ServerRequestContext
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from agentpool.interrupts import Answer, Interrupt
from agentpool.requests import Caller
from agentpool_server.mcp_server.forms import answer_in, form_for

logger = logging.getLogger(__name__)

Context = ServerRequestContext[Any, Any]


@dataclass(frozen=True, slots=True)
class McpCaller:
    context: Context
    caller: Caller
    rest_url: str | None = None
    """Where this client finds the REST API, if that is served."""
    left: anyio.Event = field(default_factory=anyio.Event)
    """Set by a transport that can lose a request's connection without the SDK cancelling its handler."""

    @property
    def can_elicit(self) -> bool:
        capabilities = self.context.session.client_capabilities
        modes = capabilities and capabilities.elicitation
        return modes is not None and (modes.form is not None or modes.url is None)  # naming no mode means forms

    @property
    def asks_by_result(self) -> bool:
        """Since 2026 a server sends no requests: it returns its questions, and is called again with the answers."""
        return self.context.protocol_version in MODERN_PROTOCOL_VERSIONS

    async def ask(self, asked: Interrupt) -> Answer | None:
        """The user's answer, or None if they gave none."""
        form = form_for(asked)
        try:
            reply = await self.context.session.elicit_form(form.message, form.requested_schema, self.context.request_id)
        except (MCPError, ValidationError) as error:
            logger.warning("An MCP client could not ask about %s: %s", asked.id, error)
            return None
        return answer_in(reply, asked)

    async def report(self, count: int, message: str | None) -> None:
        await self.context.session.report_progress(count, None, message)
