"""Socket Mode: Slack sends its events over a WebSocket that the daemon opens, so that no public address is needed."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import BaseModel
from websockets import WebSocketException
from websockets.asyncio.client import connect

from agentpool.errors import AgentPoolError, InvalidRequest
from agentpool.network import connection_problem
from agentpool_server.protocols.slack.api import SlackApi

logger = logging.getLogger(__name__)

MAX_DELAY = 30
MIN_DELAY = 0.25


class _Envelope(BaseModel):
    type: str = ""
    envelope_id: str | None = None
    payload: dict[str, Any] = {}


async def receive_forever(api: SlackApi, store: Callable[[dict[str, Any]], Awaitable[None]]) -> None:
    """Pass each payload to `store`, and only then acknowledge it. Connects again whenever the connection ends."""
    delay = MIN_DELAY
    while True:
        try:
            async with connect((await api.call("apps.connections.open")).get("url", ""), close_timeout=1) as socket:
                async for frame in socket:
                    envelope = _Envelope.model_validate(json.loads(frame))
                    if envelope.type == "disconnect":
                        break
                    if envelope.type == "hello":
                        logger.info("Connected to Slack in Socket Mode")
                        delay = MIN_DELAY
                    if envelope.envelope_id:
                        try:
                            await store(envelope.payload)
                        except InvalidRequest as error:  # it would be no better the next time
                            logger.warning("Ignored an event from Slack. %s", error)
                        await socket.send(json.dumps({"envelope_id": envelope.envelope_id}))
        except (AgentPoolError, WebSocketException, OSError, ValueError) as error:
            # Other errors may quote the socket's address, which is a credential.
            problem = error if isinstance(error, AgentPoolError) else connection_problem(error) or type(error).__name__
            logger.warning("Socket Mode connects again in %g s: %s", delay, problem)
        await asyncio.sleep(delay)
        delay = min(2 * delay, MAX_DELAY)
