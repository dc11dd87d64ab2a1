"""A mock provider on loopback: Chat Completions, streamed or not, and streamed text as Responses or Anthropic.

`key=value` words in the last user message say what to send, so one mock serves every workload through any server:

    tokens=200 delay_ms=20 seed=7 tool=1 hold=1

`seed` picks the text (see `reply_tokens`), so a client can tell its own reply from another's.
`tool=1` first calls `find_order`, and replies only once that call's result has come back.
`hold=1` stops half way through a stream until `POST /release`. `GET /stats` counts streams.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import re
import ssl
import time
from dataclasses import asdict, dataclass
from typing import Any

from mock_formats import Stream, anthropic_stream, chat_stream, dumps, http_chunk, responses_stream, usage

WORDS = (" the", " quick", " brown", " fox", ",", " jumps", " over", ' "a"', " café", " dog", ".\n")
OVERRIDE = re.compile(r"\b(tokens|delay_ms|seed|tool|hold)=(\d+)")
MAX_TOKENS = 1_000_000
SSE_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"


def reply_tokens(count: int, seed: int) -> list[str]:
    """The tokens of the reply for `seed`: the seed itself, words that need escaping, an end mark."""
    tokens = [WORDS[(seed + i) % len(WORDS)] for i in range(count)]
    if tokens:
        tokens[-1] = " end"
        tokens[0] = f"#{seed}"
    return tokens


@dataclass(frozen=True)
class Plan:
    """What to send for one request."""

    tokens: int = 20
    delay_ms: int = 0
    seed: int = 0
    tool: int = 0
    hold: int = 0


@dataclass
class Stats:
    requests: int = 0
    held_streams: int = 0
    finished_streams: int = 0
    last_message_count: int = 0


class MockUpstream:
    def __init__(self) -> None:
        self.stats = Stats()
        self.released = asyncio.Event()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer the requests of one keep-alive connection."""
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while not writer.is_closing():
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"(?im)^content-length:\s*(\d+)", head)
                body = await reader.readexactly(int(length[1])) if length else b""
                match path := head.split()[1].partition(b"?")[0].decode():
                    case "/v1/chat/completions" | "/v1/responses" | "/v1/messages":
                        await self.answer(path, json.loads(body), writer)
                    case "/stats":
                        send_json(writer, asdict(self.stats))
                    case "/release":
                        self.released.set()
                        self.released = asyncio.Event()
                        send_json(writer, {})
                    case _:
                        send_json(writer, {"error": {"message": "not found"}}, b"404 Not Found")
                await writer.drain()

    async def answer(self, path: str, request: dict[str, Any], writer: asyncio.StreamWriter) -> None:
        messages = request.get("messages") or request["input"]
        self.stats.requests += 1
        self.stats.last_message_count = len(messages)
        prompt = next((m["content"] for m in reversed(messages) if m.get("role") == "user"), "")
        plan = Plan(**{key: int(value) for key, value in OVERRIDE.findall(str(prompt))})
        tokens = reply_tokens(min(plan.tokens, MAX_TOKENS), plan.seed)
        if path == "/v1/chat/completions":
            await self.complete(request, plan, tokens, writer)
        else:
            in_format = responses_stream if path == "/v1/responses" else anthropic_stream
            await self.stream(in_format(request["model"], tokens), plan, tokens, writer)

    async def complete(
        self, request: dict[str, Any], plan: Plan, tokens: list[str], writer: asyncio.StreamWriter
    ) -> None:
        envelope = {
            "id": f"chatcmpl-{self.stats.requests:029d}",
            "object": "chat.completion.chunk" if request.get("stream") else "chat.completion",
            "created": int(time.time()),
            "model": request["model"],
            "service_tier": "default",
            "system_fingerprint": "fp_0123456789",
        }
        if plan.tool and f"order {plan.seed}: shipped" not in str(request["messages"][-1]["content"]):
            self.call_tool(plan.seed, envelope, bool(request.get("stream")), writer)
        elif request.get("stream"):
            options: dict[str, bool] = request.get("stream_options") or {}
            stream = chat_stream(envelope, tokens, with_usage=options.get("include_usage", False))
            await self.stream(stream, plan, tokens, writer)
        else:
            await asyncio.sleep(len(tokens) * plan.delay_ms / 1000)
            message: dict[str, object] = {"role": "assistant", "content": "".join(tokens), "refusal": None}
            choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
            send_json(writer, {**envelope, "choices": [choice], "usage": usage(len(tokens))})

    def call_tool(self, seed: int, envelope: dict[str, Any], stream: bool, writer: asyncio.StreamWriter) -> None:
        """Ask for `find_order`. It reports no output tokens, so the turn's usage is that of its text."""
        function = {"name": "find_order", "arguments": f'{{"order_id":{seed}}}'}
        call = {"index": 0, "id": f"call_{self.stats.requests}", "type": "function", "function": function}
        message = {"role": "assistant", "content": None, "tool_calls": [call]}
        choice = {"index": 0, "delta" if stream else "message": message, "finish_reason": "tool_calls"}
        body = {**envelope, "choices": [choice], "usage": usage(0)}
        if stream:
            writer.write(SSE_HEAD + http_chunk(dumps(body)) + http_chunk(b"[DONE]") + LAST_CHUNK)
        else:
            send_json(writer, body)

    async def stream(self, stream: Stream, plan: Plan, tokens: list[str], writer: asyncio.StreamWriter) -> None:
        for piece in (SSE_HEAD, *stream.opening):
            writer.write(piece)
        for sent, token in enumerate(tokens):
            if plan.delay_ms:
                await asyncio.sleep(plan.delay_ms / 1000)
            if plan.hold and sent == len(tokens) // 2:
                self.stats.held_streams += 1
                await self.released.wait()
                self.stats.held_streams -= 1
            writer.write(stream.delta(token))  # one send() per token: asyncio sets TCP_NODELAY
            await writer.drain()
        *closing, last = stream.closing()
        for piece in (*closing, last + LAST_CHUNK):
            writer.write(piece)
        self.stats.finished_streams += 1


def send_json(writer: asyncio.StreamWriter, value: object, status: bytes = b"200 OK") -> None:
    body = dumps(value)
    head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    writer.write(head % (status, len(body)) + body)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, default=9100)
    parser.add_argument("--tls", nargs=2, metavar=("CERTIFICATE", "KEY"))
    args = parser.parse_args()
    tls = None
    if args.tls:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(*args.tls)
    async with await asyncio.start_server(
        MockUpstream().serve, "127.0.0.1", args.port, backlog=2048, ssl=tls
    ) as server:
        await server.serve_forever()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
