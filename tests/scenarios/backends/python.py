"""The user's own code: a function with its own model loop, and a LangChain agent, which is a LangGraph graph."""

from contextlib import contextmanager
from functools import partial

from tests.scenarios.backend import Backend

FUNCTION = """
import json
import os
from functools import partial

import shop
from openai import AsyncOpenAI

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("find_order", "refund")]


async def agent(prompt, ctx):
    messages = [{"role": message.role, "content": message.text} for message in ctx.history]
    messages.append({"role": "user", "content": prompt})
    async with AsyncOpenAI(base_url=os.environ["UPSTREAM_URL"], api_key="unused", max_retries=0) as client:
        ask = partial(client.chat.completions.stream, model="desk", extra_body={"tools": TOOLS})
        while True:
            async with ask(messages=messages) as stream:
                async for event in stream:
                    if event.type == "content.delta":
                        yield event.delta
                [choice] = (await stream.get_final_completion()).choices
            if choice.finish_reason is None:
                raise ConnectionError("the model's stream was cut")
            if not choice.message.tool_calls:
                return
            messages.append(choice.message.model_dump(exclude_none=True))
            for call in choice.message.tool_calls:
                name, arguments = call.function.name, json.loads(call.function.arguments)
                allowed = name != "refund" or ctx.approve(name, arguments)
                result = getattr(shop, name)(**arguments) if allowed else "rejected"
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
"""

LANGGRAPH = """
import os

import shop
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_openai import ChatOpenAI

model = ChatOpenAI(model="desk", base_url=os.environ["UPSTREAM_URL"], api_key="unused", max_retries=0)
agent = create_agent(model, [shop.find_order, shop.refund], middleware=[HumanInTheLoopMiddleware({"refund": True})])
"""


@contextmanager
def module(name, source, folder):
    (folder / f"{name}.py").write_text(source, encoding="utf-8")
    yield {"type": "python", "import_path": f"{name}.agent"}


BACKENDS = {
    "function": Backend(partial(module, "function_desk", FUNCTION)),
    "langgraph": Backend(partial(module, "graph_desk", LANGGRAPH)),
}
