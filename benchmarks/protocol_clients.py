"""A streaming client for each protocol. Each request begins a new session, as a request to Chat Completions does."""

from __future__ import annotations

import asyncio
import json
import uuid
from collections.abc import AsyncGenerator, Mapping
from contextlib import asynccontextmanager, closing
from typing import Any

from connection import BadReply, Connection
from harness import HERE
from load_client import Ask, Client, Load, Reply, chat, stateless

MCP_VERSION = "2026-07-28"


async def responses(connection: Connection, load: Load, prompt: str) -> Reply:
    reply = Reply()
    async for event in _events(connection, "/v1/responses", {"model": load.model, "input": prompt, "stream": True}):
        if event["type"] == "response.output_text.delta":
            reply.add_text(event["delta"])
        reply.finished = event["type"] == "response.completed"
    return reply


async def anthropic(connection: Connection, load: Load, prompt: str) -> Reply:
    reply, message = Reply(), {"role": "user", "content": prompt}
    body = {"model": load.model, "max_tokens": 4096, "messages": [message], "stream": True}
    async for event in _events(connection, "/v1/messages", body):
        if event["type"] == "content_block_delta":
            reply.add_text(event["delta"]["text"])
        reply.finished = event["type"] == "message_stop"
    return reply


async def vercel(connection: Connection, load: Load, prompt: str) -> Reply:
    reply, message = Reply(), {"id": "m1", "role": "user", "parts": [{"type": "text", "text": prompt}]}
    async for event in _events(connection, f"/vercel/{load.model}", {"id": uuid.uuid4().hex, "messages": [message]}):
        if event["type"] == "text-delta":
            reply.add_text(event["delta"])
        reply.finished = event["type"] == "finish"
    return reply


async def agui(connection: Connection, load: Load, prompt: str) -> Reply:
    reply, message = Reply(), {"id": "m1", "role": "user", "content": prompt}
    body = {"threadId": uuid.uuid4().hex, "runId": uuid.uuid4().hex, "messages": [message]}
    async for event in _events(connection, f"/agui/{load.model}", body):
        if event["type"] == "TEXT_MESSAGE_CONTENT":
            reply.add_text(event["delta"])
        reply.finished = event["type"] == "RUN_FINISHED"
    return reply


async def a2a(connection: Connection, load: Load, prompt: str) -> Reply:
    reply, message = Reply(), {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [{"text": prompt}]}
    async for event in _events(connection, f"/a2a/{load.model}", _call("SendStreamingMessage", message=message)):
        match event["result"]:
            case {"artifactUpdate": update}:
                reply.add_text(update["artifact"]["parts"][0]["text"])
            case {"statusUpdate": update}:
                reply.finished = update["status"]["state"] == "TASK_STATE_COMPLETED"
            case _:
                pass
    return reply


async def mcp(connection: Connection, load: Load, prompt: str) -> Reply:
    """The text streams as progress notifications, and is checked in the result."""
    meta: dict[str, Any] = {
        "progressToken": 1,
        "io.modelcontextprotocol/protocolVersion": MCP_VERSION,
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    headers = {
        "accept": "application/json, text/event-stream",
        "mcp-protocol-version": MCP_VERSION,
        "mcp-method": "tools/call",
        "mcp-name": load.model,
    }
    reply, body = Reply(), _call("tools/call", name=load.model, arguments={"prompt": prompt}, _meta=meta)
    async for event in _events(connection, "/mcp", body, headers):
        if result := event.get("result"):
            reply.add_text(result["structuredContent"]["output"])
            reply.finished = result["structuredContent"]["status"] == "completed"
    return reply


async def rest(connection: Connection, load: Load, prompt: str) -> Reply:
    reply = Reply()
    async for event in _events(connection, f"/api/v1/agents/{load.model}/invoke/stream", {"input": prompt}):
        if event["type"] == "text_delta":
            reply.add_text(event["text"])
        reply.finished = event["type"] == "run_completed"
    return reply


@asynccontextmanager
async def acp(port: int) -> AsyncGenerator[Ask]:
    """Each connection is an editor on a WebSocket, and uses the default agent."""
    initialized: set[Connection] = set()

    async def ask(connection: Connection, load: Load, prompt: str) -> Reply:
        reply = Reply()

        async def call(method: str, **params: Any) -> Any:
            connection.send_message(_call(method, **params))
            while "method" in (message := await connection.receive_message()):
                if (update := message["params"]["update"])["sessionUpdate"] == "agent_message_chunk":
                    reply.add_text(update["content"]["text"])
            if "error" in message:
                raise BadReply(message["error"])
            return message["result"]

        if connection not in initialized:
            initialized.add(connection)
            await connection.upgrade("/acp")
            await call("initialize", protocolVersion=1)
        session = await call("session/new", cwd=str(HERE), mcpServers=[])
        ending = await call("session/prompt", sessionId=session["sessionId"], prompt=[{"type": "text", "text": prompt}])
        reply.finished = ending["stopReason"] == "end_turn"
        return reply

    yield ask


@asynccontextmanager
async def opencode(port: int) -> AsyncGenerator[Ask]:
    """One stream of events serves all of a user's sessions."""
    waiting: dict[str, tuple[Reply, asyncio.Event]] = {}

    async def listen(events: AsyncGenerator[Any]) -> None:
        async for event in events:
            kind, fields = event["payload"]["type"], event["payload"]["properties"]
            if found := waiting.get(fields.get("sessionID")):
                reply, done = found
                if kind == "message.part.delta":
                    reply.add_text(fields["delta"])
                elif kind in ("session.idle", "session.error") and not done.is_set():
                    reply.finished = kind == "session.idle"
                    done.set()

    async def ask(connection: Connection, load: Load, prompt: str) -> Reply:
        session = (await connection.fetch("/opencode/session", {}))["id"]
        reply, done = waiting[session] = Reply(), asyncio.Event()
        body = {"agent": load.model, "parts": [{"type": "text", "text": prompt}]}
        await connection.fetch(f"/opencode/session/{session}/prompt_async", body)
        await done.wait()
        return reply

    with closing(await Connection.open(port)) as feed:
        events = _events(feed, "/opencode/global/event", None)
        await anext(events)
        listening = asyncio.create_task(listen(events))
        try:
            yield ask
        finally:
            listening.cancel()


async def _events(
    connection: Connection, path: str, body: object, headers: Mapping[str, str] | None = None
) -> AsyncGenerator[Any]:
    connection.send(path, body, headers)
    async for data in connection.events():
        if data != b"[DONE]":
            yield json.loads(data)


def _call(method: str, **params: Any) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


CLIENTS: dict[str, Client] = {
    "Chat Completions": stateless(chat),
    "Responses": stateless(responses),
    "Anthropic Messages": stateless(anthropic),
    "Vercel AI SDK": stateless(vercel),
    "AG-UI": stateless(agui),
    "A2A": stateless(a2a),
    "MCP": stateless(mcp),
    "ACP": acp,
    "OpenCode": opencode,
    "REST": stateless(rest),
}
