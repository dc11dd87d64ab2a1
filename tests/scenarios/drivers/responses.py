"""The Responses API, through the `openai` SDK, with the session as the `conversation`."""

import json
from contextlib import asynccontextmanager
from functools import partial

import openai

from tests.scenarios.driver import Approval, Driver, Outcome
from tests.support.daemon import DEADLINE


class Responses(Driver):
    def __init__(self, daemon, *, streamed):
        super().__init__(daemon)
        self._streamed = streamed

    @asynccontextmanager
    async def connect(self):
        url = f"{self.daemon.url}/v1"
        client = openai.AsyncOpenAI(base_url=url, api_key="unused", timeout=DEADLINE, _strict_response_validation=True)
        async with client as self._client:
            yield

    async def send(self, node, prompt, session=None):
        return await self._turn(node, prompt, session or (await self._client.conversations.create()).id)

    async def answer(self, node, session, approval, *, approved):
        answer = {"type": "mcp_approval_response", "approval_request_id": approval.id, "approve": approved}
        return await self._turn(node, [answer], session)

    async def _turn(self, node, input, session):
        try:
            response = await self._respond(model=node, input=input, conversation=session)
        except openai.APIError as error:
            return Outcome("failed", session, error=error.message)
        requests = [item for item in response.output if item.type == "mcp_approval_request"]
        if asked := tuple(Approval(item.name, json.loads(item.arguments), item.id) for item in requests):
            return Outcome("waiting", session, approvals=asked)
        return Outcome(response.status, session, response.output_text)

    async def _respond(self, **request):
        if not self._streamed:
            return await self._client.responses.create(**request)
        async with self._client.responses.stream(**request) as stream:
            return await stream.get_final_response()


DRIVERS = {
    "responses-whole": partial(Responses, streamed=False),
    "responses-streamed": partial(Responses, streamed=True),
}
