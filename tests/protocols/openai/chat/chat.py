"""A chat UI in miniature, on the `openai` SDK."""

import json
import re
import uuid

from openai import OpenAI
from openai.lib.streaming.chat import ChatCompletionStreamState

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: x}
  small: {identifier: "openai:clerk", base_url: "${UPSTREAM_URL}", api_key: x}
  gone: {identifier: "openai:desk", base_url: "http://127.0.0.1:${CLOSED_PORT}/v1", api_key: x}
agents:
  desk:
    description: Answers customers.
    model: house
    system_prompt: Be brief.
    tools: &tools
      - shop.find_order
      - shop.slow_async
      - {import_path: shop.refund, requires_confirmation: true}
    mcp_servers: ["${PYTHON} mcp_server.py"]
  clerk: {model: small, tools: *tools}
  boss: {model: house, toolsets: [{type: subagent, agents: [clerk]}]}
  offline: {model: gone}
teams:
  pair: {mode: sequential, members: [clerk, desk]}
"""

WITH_USAGE = {"include_usage": True}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}},
}


def connect(daemon):
    return OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", _strict_response_validation=True)


def user(content):
    return {"role": "user", "content": content}


def unique():
    return uuid.uuid4().hex


def order():
    """An order's id that no other test refunds."""
    return uuid.uuid4().int % 10**9


def approvals_in(text):
    return re.findall(r"\(approval (int_\w+)\)", text)


def frames_of(client, prompt, **options):
    """A streamed reply as it is on the wire, with each frame's data parsed."""
    create = client.chat.completions.with_streaming_response.create
    with create(model="desk", messages=[user(prompt)], stream=True, **options) as response:
        data = [line.removeprefix("data: ") for line in response.iter_lines() if line]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


class Chat:
    def __init__(self, client, *, streamed=False, model="desk", session=None, resends=True):
        self.client = client
        self.streamed = streamed
        self.model = model
        self.session = session
        self.resends = resends
        self.history = []
        self.last = None

    def say(self, content, **options):
        return self.send(user(content), **options).content

    def send(self, *messages, **options):
        messages = [*self.history, *messages]
        headers = {"X-Session-Id": self.session} if self.session else {}
        options = {"model": self.model, "messages": messages, "extra_headers": headers, **options}
        if self.streamed:
            state = ChatCompletionStreamState()
            with self.client.chat.completions.create(stream=True, stream_options=WITH_USAGE, **options) as chunks:
                for chunk in chunks:
                    state.handle_chunk(chunk)
            self.last = state.current_completion_snapshot
        else:
            self.last = self.client.chat.completions.create(**options)
        [choice] = self.last.choices
        assert choice.finish_reason
        if self.resends:
            self.history = [*messages, choice.message.model_dump(include={"role", "content", "tool_calls"})]
        return choice.message
