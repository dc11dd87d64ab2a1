"""Slack: mentions, direct messages and buttons, over the Events API or Socket Mode.

An event becomes a stored task before it is acknowledged. `inbound` acts on such tasks, and adds those for `outbound`.
"""

from __future__ import annotations

import asyncio
import json
from functools import partial
from typing import Any, cast
from urllib.parse import parse_qs

import httpx2
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agentpool.cancellation import in_background
from agentpool.errors import InvalidRequest, NotFound, Unavailable
from agentpool.interrupts import Interrupt
from agentpool.manifest.settings import SlackConfig
from agentpool.response_limits import limit_response
from agentpool.service import ChannelTask, PoolService, is_signed_by_slack
from agentpool_server.protocols.slack import inbound, outbound, tasks
from agentpool_server.protocols.slack.api import TIMEOUT, SlackApi
from agentpool_server.shared.addresses import ClientAddress
from agentpool_server.shared.web import ProtocolRoutes

RELOAD_INTERVAL = 1
"""Seconds between checks of whether a reload has changed the tokens."""


def create_routes(service: PoolService) -> ProtocolRoutes:
    app = SlackApp(service)
    return ProtocolRoutes(
        prefixes=("/slack",),
        routes=(),
        open_routes=[Route(path, app.receive, methods=["POST"]) for path in ("/slack/events", "/slack/actions")],
        error=lambda status, message: JSONResponse({"ok": False, "error": message}, status),
        addresses=app.addresses,
        lifespan=lambda: in_background(app.work_forever()),
    )


class SlackApp:
    """Serves `channels.slack`, for as long as the manifest has it."""

    def __init__(self, service: PoolService) -> None:
        self._service = service

    @property
    def _config(self) -> SlackConfig | None:
        return self._service.manifest.channels.slack

    def addresses(self, url: str) -> list[ClientAddress]:
        if (config := self._config) is None:
            return []
        where = "Socket Mode" if config.app_token else f"{url}/slack/events and {url}/slack/actions"
        return [
            ClientAddress("Slack", where, f"Mention the app or send it a direct message, and {config.agent} answers.")
        ]

    async def receive(self, request: Request) -> Response:
        """Slack signs its requests, and that is their only credential."""
        if not (self._config and (secret := self._config.signing_secret)):
            raise NotFound("This server takes no requests from Slack. Set channels.slack.signing_secret.")
        body = await request.body()
        if not is_signed_by_slack(secret, request.headers, body):
            raise HTTPException(401, "The signature is wrong, or more than five minutes old.")
        payload = _read_payload(body)
        if payload.get("type") == "url_verification":
            return JSONResponse({"challenge": payload.get("challenge")})
        await self._store(payload)
        return Response()

    async def _store(self, payload: dict[str, Any]) -> None:
        if self._config and (task := tasks.task_for(self._config, payload)):
            await self._service.channels.add(task)

    async def work_forever(self) -> None:
        while True:
            if config := self._config:
                await self._work_with(config)
            else:
                await asyncio.sleep(RELOAD_INTERVAL)

    async def _work_with(self, config: SlackConfig) -> None:
        """Returns once a reload has changed how Slack is reached."""
        http = httpx2.AsyncClient(timeout=TIMEOUT, event_hooks={"response": [limit_response]})
        async with http, asyncio.TaskGroup() as group:
            api = SlackApi(config, http, self._service.channels)
            workers = [group.create_task(self._service.channels.serve(tasks.CHANNEL, partial(self._handle, api)))]
            if config.app_token:
                from agentpool_server.protocols.slack.socket_mode import receive_forever  # imports websockets

                workers.append(group.create_task(receive_forever(api, self._store)))
            while self._config and _access(self._config) == _access(config):  # noqa: ASYNC110
                await asyncio.sleep(RELOAD_INTERVAL)
            for worker in workers:
                worker.cancel()

    async def _handle(self, api: SlackApi, task: ChannelTask) -> Interrupt | None:
        if (config := self._config) is None:
            raise Unavailable("The manifest has no channels.slack.")
        service = self._service
        match state := tasks.TASK_STATE.validate_python(task.state):
            case tasks.IncomingMessage():
                return await inbound.MessageHandler(service, api, config, task, state).handle()
            case tasks.ButtonClick():
                return await inbound.handle_click(service, api, config, state)
            case tasks.RunReply():
                run = await service.runs.get(state.caller, task.run_id or "")
                return await outbound.ReplyWriter(service, api, task, state, run).write()
            case tasks.InterruptPost():
                return await outbound.post_interrupt(service, api, config, task, state)
            case tasks.ThreadNotice():
                return await outbound.post_notice(service, api, task, state)


def _access(config: SlackConfig) -> tuple[str | None, ...]:
    return config.api_url, config.bot_token, config.app_token


def _read_payload(body: bytes) -> dict[str, Any]:
    """An event is JSON. A click is a form with JSON in its field `payload`."""
    try:
        is_json = body.lstrip().startswith(b"{")
        payload = json.loads(body if is_json else parse_qs(body.decode("ascii")).get("payload", ["{}"])[0])
    except (ValueError, RecursionError):
        payload = None
    if not isinstance(payload, dict):
        raise InvalidRequest("The body is neither an event nor a form with a payload.")
    return cast("dict[str, Any]", payload)
