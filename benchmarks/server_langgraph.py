"""The fastest peer measured: a LangGraph agent behind FastAPI, in OpenAI's format. Nothing is stored.

Needs: langchain langchain-openai fastapi uvicorn uvloop httptools
"""

from __future__ import annotations

import argparse
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_openai import ChatOpenAI
from shop_tools import TOOLS


def openai_usage(messages: list[Any]) -> dict[str, int]:
    used = [m.usage_metadata for m in messages if isinstance(m, AIMessage) and m.usage_metadata]
    prompt, completion = sum(u["input_tokens"] for u in used), sum(u["output_tokens"] for u in used)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


async def frames(agent: Any, messages: list[Any], envelope: dict[str, Any]) -> AsyncIterator[str]:
    def frame(delta: dict[str, str], finish_reason: str | None = None, **extra: object) -> str:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return f"data: {json.dumps({**envelope, 'choices': [choice], **extra})}\n\n"

    with_usage = []
    async for message, _ in agent.astream({"messages": messages}, stream_mode="messages"):
        if isinstance(message, AIMessage):
            if message.usage_metadata:
                with_usage.append(message)
            if message.content:
                yield frame({"content": message.text})
    yield frame({}, "stop", usage=openai_usage(with_usage))
    yield "data: [DONE]\n\n"


def create_app(agent: Any) -> FastAPI:
    app = FastAPI()

    @app.post("/v1/chat/completions")
    async def completions(request: Request) -> Response:
        body = await request.json()
        envelope = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": body["model"]}
        if body.get("stream"):
            return StreamingResponse(frames(agent, body["messages"], envelope), media_type="text/event-stream")
        messages = (await agent.ainvoke({"messages": body["messages"]}))["messages"]
        choice = {"index": 0, "message": {"role": "assistant", "content": messages[-1].text}, "finish_reason": "stop"}
        return JSONResponse({**envelope, "choices": [choice], "usage": openai_usage(messages)})

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, default=9200)
    parser.add_argument("--upstream", default="http://127.0.0.1:9100/v1")
    args = parser.parse_args()
    model = ChatOpenAI(model="gpt-4o-mini", base_url=args.upstream, api_key="unused", stream_usage=True)
    agent = create_agent(model, tools=TOOLS, system_prompt="You are a helpful assistant.")
    uvicorn.run(create_app(agent), host="127.0.0.1", port=args.port, log_level="warning", access_log=False)


if __name__ == "__main__":
    main()
