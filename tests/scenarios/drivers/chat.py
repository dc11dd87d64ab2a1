"""Chat Completions, through the `openai` SDK, used as a chat UI uses it: with a session, resending what it has seen."""

import json
import re
from contextlib import asynccontextmanager
from functools import partial

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.scenarios.driver import Approval, Driver, Outcome
from tests.support.daemon import DEADLINE

_ASKED = re.compile(r"wants to run (\S+) with (.+) \(approval (\w+)\)$", re.MULTILINE)


class Chat(Driver):
    api_error = openai.APIError

    def __init__(self, daemon, *, streamed):
        super().__init__(daemon)
        self._streamed = streamed
        self._histories = {}

    @asynccontextmanager
    async def connect(self):
        url = f"{self.daemon.url}/v1"
        client = openai.AsyncOpenAI(base_url=url, api_key="unused", timeout=DEADLINE, _strict_response_validation=True)
        async with client as self._client:
            yield

    async def send(self, node, prompt, session=None):
        history, said = self._histories.get(session, []), {"role": "user", "content": prompt}
        try:
            session_id, text = await self._complete(node, [*history, said], session)
        except self.api_error as error:
            return Outcome("failed", session, error=error.message)
        history += [said, {"role": "assistant", "content": text}]
        self._histories[session or session_id] = self._histories[session_id] = history
        if asked := tuple(Approval(tool, json.loads(given), id) for tool, given, id in _ASKED.findall(text)):
            return Outcome("waiting", session_id, approvals=asked)
        return Outcome("completed", session_id, text)

    async def answer(self, node, session, approval, *, approved):
        if not any(approval.id in last["content"] for last in self._histories.get(session, [])[-1:]):
            self._histories.pop(session, None)  # with no earlier messages, a reply answers what the session waits for
        return await self.send(node, f"{'approve' if approved else 'reject'} {approval.id}", session)

    async def _complete(self, node, messages, session):
        response = await self._client.chat.completions.with_raw_response.create(
            model=node,
            messages=messages,
            stream=self._streamed,
            extra_headers={"X-Session-Id": session} if session else {},
        )
        completion = await _assemble(response.parse()) if self._streamed else response.parse()
        [choice] = completion.choices
        assert choice.finish_reason == "stop"
        return response.headers["x-session-id"], choice.message.content or ""


async def _assemble(chunks):
    state = ChatCompletionStreamState()
    async with chunks:
        async for chunk in chunks:
            state.handle_chunk(chunk)
    return state.get_final_completion()


DRIVERS = {"chat-whole": partial(Chat, streamed=False), "chat-streamed": partial(Chat, streamed=True)}
