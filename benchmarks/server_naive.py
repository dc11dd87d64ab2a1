"""The baseline: Starlette + a stock pydantic-ai agent, written the obvious way.

`POST /v1/chat/completions` answers in OpenAI's format; `POST /agui` is pydantic-ai's own AG-UI
adapter. Only the last message is used as the prompt. Nothing is stored.

Needs: pydantic-ai-slim[openai,ag-ui] starlette sse-starlette uvicorn uvloop httptools
"""

from __future__ import annotations

import argparse
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

import uvicorn
from pydantic_ai import Agent, AgentRunResultEvent
from pydantic_ai.messages import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.usage import RunUsage
from shop_tools import TOOLS
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route


def openai_usage(usage: RunUsage) -> dict[str, int]:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
    }


async def chunks(agent: Agent[None, str], prompt: str, envelope: dict[str, Any]) -> AsyncIterator[str]:
    envelope = {**envelope, "object": "chat.completion.chunk"}

    def chunk(delta: dict[str, str], finish_reason: str | None = None) -> str:
        return json.dumps({**envelope, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    yield chunk({"role": "assistant", "content": ""})
    async with agent.run_stream_events(prompt) as events:
        async for event in events:
            if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
                yield chunk({"content": event.delta.content_delta})
            elif isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
                yield chunk({"content": event.part.content})
            elif isinstance(event, AgentRunResultEvent):
                yield chunk({}, "stop")
                yield json.dumps({**envelope, "choices": [], "usage": openai_usage(event.result.usage)})
    yield "[DONE]"


def create_app(agent: Agent[None, str]) -> Starlette:
    async def completions(request: Request) -> Response:
        body = await request.json()
        prompt = body["messages"][-1]["content"]
        envelope = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": body["model"]}
        if body.get("stream"):
            return EventSourceResponse(chunks(agent, prompt, envelope))
        result = await agent.run(prompt)
        choice = {"index": 0, "message": {"role": "assistant", "content": result.output}, "finish_reason": "stop"}
        return JSONResponse(
            {**envelope, "object": "chat.completion", "choices": [choice], "usage": openai_usage(result.usage)}
        )

    async def agui(request: Request) -> Response:
        from pydantic_ai.ui.ag_ui import AGUIAdapter  # here, to keep it out of the baseline's start time

        return await AGUIAdapter.dispatch_request(request, agent=agent)

    return Starlette(
        routes=[Route("/v1/chat/completions", completions, methods=["POST"]), Route("/agui", agui, methods=["POST"])]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, default=9200)
    parser.add_argument("--upstream", default="http://127.0.0.1:9100/v1")
    args = parser.parse_args()
    model = OpenAIChatModel("gpt-4o-mini", provider=OpenAIProvider(base_url=args.upstream, api_key="unused"))
    agent: Agent[None, str] = Agent(model, name="bench", instructions="You are a helpful assistant.", tools=TOOLS)
    uvicorn.run(create_app(agent), host="127.0.0.1", port=args.port, log_level="warning", access_log=False)


if __name__ == "__main__":
    main()
