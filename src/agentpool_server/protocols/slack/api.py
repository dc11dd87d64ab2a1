"""A client for Slack's Web API that keeps to its rate limits."""

from __future__ import annotations

import asyncio
import json
from contextlib import suppress
from typing import Any, cast

import httpx2

from agentpool.errors import AgentPoolError, InvalidRequest, Unavailable
from agentpool.manifest.settings import SlackConfig
from agentpool.network import connection_problem
from agentpool.service import ChannelService

TIMEOUT = 30
MAX_RETRY_AFTER = 3600
MAX_REDIRECTS = 3
POSTS = (1.0, 3)
"""The interval in seconds and the burst for new messages in one channel."""
DRAFTS = (1.5, 5)
"""The same for edits that show a reply's progress. Of Slack's 50 edits a minute, this leaves some for final texts."""

_READS = ("conversations.history", "conversations.replies", "files.getUploadURLExternal")
"""The methods that take a form and no JSON."""
_TRANSIENT_ERRORS = ("internal_error", "fatal_error", "request_timeout", "service_unavailable")
_SETUP_ERRORS = {
    "invalid_auth": "Check the tokens in channels.slack.",
    "token_revoked": "Check the tokens in channels.slack.",
    "token_expired": "Check the tokens in channels.slack.",
    "not_in_channel": "Invite the app to the channel.",
    "channel_not_found": "Check the channel's id, and invite the app to it.",
}
"""The errors that end once someone has corrected the setup, so that a retry is worth it."""


class SlackRefusal(AgentPoolError):
    """Slack answered a call with an error that a retry would get too."""

    def __init__(self, method: str, code: str) -> None:
        super().__init__(f"Slack refused {method}: {code}.")
        self.code = code


class SlackApi:
    """A failed call raises `SlackRefusal`, or `Unavailable` if it is worth a retry. It may then have arrived."""

    def __init__(self, config: SlackConfig, http: httpx2.AsyncClient, limits: ChannelService) -> None:
        self._base = httpx2.URL(config.api_url.rstrip("/") + "/")
        self._bot_token = config.bot_token
        self._app_token = config.app_token
        self._http = http
        self._limits = limits
        self._bot: str | None = None

    async def call(self, method: str, **arguments: Any) -> dict[str, Any]:
        """Call a method, waiting for as long as the rate limits require."""
        while True:
            if wait := await self._limits.admit_request(f"slack {method}") or await self._turn_to_post(
                method, arguments
            ):
                await asyncio.sleep(wait)
            elif (result := await self._send(method, arguments)) is not None:
                return result

    async def may_edit_draft(self) -> bool:
        """Whether the rate limits leave room for an edit that could be left out."""
        return not (
            await self._limits.admit_request("slack chat.update")
            or await self._limits.admit_request("slack drafts", *DRAFTS)
        )

    async def bot_member(self) -> str:
        self._bot = self._bot or str((await self.call("auth.test")).get("user_id"))
        return self._bot

    async def download(self, address: str, limit: int) -> tuple[bytes, str]:
        """A file's content and media type. The request has the bot token, so it goes to no other host than Slack's.

        Raises:
            InvalidRequest: With the reason, as a clause.
        """
        try:
            url = httpx2.URL(address)
            for _ in range(MAX_REDIRECTS + 1):
                if not self._is_slack(url):
                    raise InvalidRequest("it is not stored in Slack")
                async with self._http.stream("GET", url, headers=_bearer(self._bot_token)) as response:
                    if not response.next_request:
                        return await _read_file(response, limit), response.headers.get("content-type", "")
                    url = response.next_request.url
        except httpx2.InvalidURL:
            raise InvalidRequest("its address is not valid") from None
        except httpx2.HTTPError as error:
            raise InvalidRequest(f"Slack could not be reached ({_problem(error)})") from None
        raise InvalidRequest("Slack redirected too often")

    async def upload(self, name: str, data: bytes) -> str:
        """Upload a file and return its id. No one sees it before `files.completeUploadExternal`."""
        ticket = await self.call("files.getUploadURLExternal", filename=name, length=len(data))
        try:
            (await self._http.post(ticket["upload_url"], content=data)).raise_for_status()  # the address needs no token
        except httpx2.HTTPError as error:
            raise Unavailable(f"An upload to Slack failed ({_problem(error)}).") from None
        return ticket["file_id"]

    def _is_slack(self, url: httpx2.URL) -> bool:
        is_configured = (url.scheme, url.netloc) == (self._base.scheme, self._base.netloc)
        return is_configured or (url.scheme == "https" and f".{url.host}".endswith(".slack.com"))

    async def _turn_to_post(self, method: str, arguments: dict[str, Any]) -> float:
        is_post = method == "chat.postMessage"
        return await self._limits.admit_request(f"slack posts {arguments['channel']}", *POSTS) if is_post else 0

    async def _send(self, method: str, arguments: dict[str, Any]) -> dict[str, Any] | None:
        """None if Slack asks for a pause."""
        headers = _bearer(self._app_token if method == "apps.connections.open" else self._bot_token)
        url, given = f"{self._base}{method}", {name: value for name, value in arguments.items() if value is not None}
        try:
            if method in _READS:
                response = await self._http.post(url, data=given, headers=headers)
            else:
                headers["content-type"] = "application/json; charset=utf-8"
                response = await self._http.post(url, content=json.dumps(given), headers=headers)
        except httpx2.HTTPError as error:
            raise Unavailable(f"Slack could not be reached ({_problem(error)}).") from None
        result = _json_object(response)
        if response.status_code == 429 or result.get("error") in ("ratelimited", "rate_limited"):
            seconds = response.headers.get("retry-after", "")
            await self._limits.delay_requests(
                f"slack {method}", min(int(seconds) if seconds.isdecimal() else 1, MAX_RETRY_AFTER)
            )
            return None
        if result.get("ok"):
            return result
        code = str(result.get("error") or f"HTTP {response.status_code}")
        if "error" not in result or code in (*_TRANSIENT_ERRORS, *_SETUP_ERRORS):
            raise Unavailable(f"Slack refused {method}: {code}. {_SETUP_ERRORS.get(code, '')}".strip())
        raise SlackRefusal(method, code)


async def _read_file(response: httpx2.Response, limit: int) -> bytes:
    if not response.is_success:
        raise InvalidRequest(f"Slack answered {response.status_code}")
    data = bytearray()
    async for piece in response.aiter_bytes():
        data += piece
        if len(data) > limit:
            raise InvalidRequest("the message's files are larger than server.max_body_size allows")
    return bytes(data)


def _json_object(response: httpx2.Response) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(result := response.json(), dict):
            return cast("dict[str, Any]", result)
    return {}


def _bearer(token: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {token}"}


def _problem(error: httpx2.HTTPError) -> str:
    return connection_problem(error) or type(error).__name__
