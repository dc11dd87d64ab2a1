"""Anthropic Messages, through the `anthropic` SDK. Sessions and approvals work as on Chat Completions."""

from contextlib import asynccontextmanager
from functools import partial

import anthropic

from tests.scenarios.drivers.chat import Chat
from tests.support.daemon import DEADLINE


class Anthropic(Chat):
    api_error = anthropic.APIError

    @asynccontextmanager
    async def connect(self):
        options = {"api_key": "unused", "timeout": DEADLINE, "_strict_response_validation": True}
        async with anthropic.AsyncAnthropic(base_url=self.daemon.url, **options) as self._client:
            yield

    async def _complete(self, node, messages, session):
        headers = {"X-Session-Id": session} if session else {}
        request = {"model": node, "max_tokens": 1024, "messages": messages, "extra_headers": headers}
        if self._streamed:
            async with self._client.messages.stream(**request, thinking={"type": "adaptive"}) as stream:
                response, message = stream.response, await stream.get_final_message()
        else:
            response = await self._client.messages.with_raw_response.create(**request)
            message = await response.parse()
        assert message.stop_reason == "end_turn"
        return response.headers["x-session-id"], "".join(b.text for b in message.content if b.type == "text")


DRIVERS = {
    "anthropic-whole": partial(Anthropic, streamed=False),
    "anthropic-streamed": partial(Anthropic, streamed=True),
}
