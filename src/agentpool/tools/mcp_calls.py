"""The tool calls on one MCP connection: the elicitations that their server makes, and the reading of their results.

Since protocol 2026-07-28, a server that asks ends the call, and the call is repeated with the answers. Before that, it
asks while the call stays open. Such a call is held in a task while its run waits, as a repeat could act twice.
"""

from __future__ import annotations

import asyncio
import base64
import logging
import secrets
import time
from typing import Any
from urllib.parse import unquote

import mcp_types as types
from mcp import Client
from mcp.client import MCPMessage, SendNext
from mcp.shared.exceptions import MCPError, UrlElicitationRequiredError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import TypeAdapter, ValidationError
from pydantic_ai import BinaryContent
from pydantic_ai.exceptions import ToolFailed

from agentpool.messages import UNKNOWN_TYPE, File, as_dict, as_list, as_text, parse_if_json
from agentpool.tools.mcp_dialog import InputNeeded, InputRound
from agentpool.tools.policy import tool_caller

MAX_HOLD = 3600.0
"""Seconds for which a call is held open for the answer to a question."""

_CANCEL_GRACE = 300.0  # seconds for which a server may go on with a call that it was told to cancel

_User = tuple[str, str] | None

logger = logging.getLogger(__name__)

_CONTENT_BLOCK = TypeAdapter[types.ContentBlock](types.ContentBlock)


class HeldCallLost(Exception):
    """The call that asked is no longer open in this process."""


class _OpenCall:
    def __init__(self, task: asyncio.Task[types.CallToolResult]) -> None:
        self.task = task
        self.questions = asyncio.Queue[tuple[types.ElicitRequestParams, asyncio.Future[types.ElicitResult]]]()
        caller = tool_caller.get()
        self.user: _User = caller and (caller.workspace, caller.user)


class McpCalls:
    """Makes tool calls. A call that needs input raises `InputNeeded`, and goes on when it is made with the answers."""

    def __init__(self) -> None:
        self._running: set[_OpenCall] = set()
        self._held: dict[str, tuple[_OpenCall, asyncio.Future[types.ElicitResult], asyncio.TimerHandle]] = {}
        self._abandoned_at: dict[_User, float] = {}

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    async def call(
        self, client: Client, tool: str, arguments: dict[str, Any], seconds: float, answered: InputRound | None
    ) -> types.CallToolResult:
        """Raises `InputNeeded`, `HeldCallLost`, `TimeoutError`, and as the SDK's client does."""
        responses = {key: types.ElicitResult(**each) for key, each in answered.responses.items()} if answered else {}
        if answered and answered.held:
            return await self._follow(self._release(answered.held, *responses.values()), seconds)
        if client.protocol_version in MODERN_PROTOCOL_VERSIONS:
            return await _call_modern(client, tool, arguments, seconds, responses, answered and answered.state)
        if any(response.action != "accept" for response in responses.values()):
            raise MCPError(types.INVALID_REQUEST, "The user did not open the server's page, so the tool did not run.")
        try:
            return await self._follow(_OpenCall(asyncio.create_task(client.call_tool(tool, arguments))), seconds)
        except MCPError as error:
            if error.code != types.URL_ELICITATION_REQUIRED:
                raise
            pages = UrlElicitationRequiredError.from_error(error.error).elicitations
            raise InputNeeded(InputRound({str(i): _as_json(page) for i, page in enumerate(pages)})) from None

    async def on_elicitation(self, context: object, params: types.ElicitRequestParams) -> types.ElicitResult:
        """Pass a server's question to its call. The request names no call, so it is cancelled if that is in doubt."""
        if len(self._running) != 1:
            return types.ElicitResult(action="cancel")
        [call] = self._running
        recent = time.monotonic() - _CANCEL_GRACE
        others = {user for user, at in self._abandoned_at.items() if at > recent}
        others |= {held.user for held, reply, _ in self._held.values() if reply.done() and not held.task.done()}
        if others - {call.user}:
            return types.ElicitResult(action="cancel")
        reply = asyncio.get_running_loop().create_future()
        call.questions.put_nowait((params, reply))
        return await reply

    def close(self) -> None:
        for name in list(self._held):
            self._give_up(name)

    async def _follow(self, call: _OpenCall, seconds: float) -> types.CallToolResult:
        asked = asyncio.create_task(call.questions.get())
        self._running.add(call)
        try:
            async with asyncio.timeout(seconds):
                await asyncio.wait([call.task, asked], return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            self._abandon(call)
            raise
        finally:
            self._running.discard(call)
            asked.cancel()
        if call.task.done():
            return call.task.result()
        (params, reply), name = asked.result(), secrets.token_hex(16)
        timer = asyncio.get_running_loop().call_later(MAX_HOLD, self._give_up, name)
        self._held[name] = call, reply, timer
        raise InputNeeded(InputRound({"question": _as_json(params)}, held=name))

    def _release(self, name: str, response: types.ElicitResult) -> _OpenCall:
        if name not in self._held:
            raise HeldCallLost
        call, reply, timer = self._held.pop(name)
        timer.cancel()
        if not reply.done():  # the server may have stopped waiting
            reply.set_result(response)
        return call

    def _give_up(self, name: str) -> None:
        self._abandon(self._release(name, types.ElicitResult(action="cancel")))

    def _abandon(self, call: _OpenCall) -> None:
        self._abandoned_at[call.user] = time.monotonic()
        call.task.cancel()
        call.task.add_done_callback(lambda task: task.cancelled() or task.exception())


async def _call_modern(
    client: Client,
    tool: str,
    arguments: dict[str, Any],
    seconds: float,
    responses: dict[str, Any],
    state: str | None,
) -> types.CallToolResult:
    async def send() -> types.CallToolResult | types.InputRequiredResult:
        return await client.session.call_tool(
            tool, arguments, seconds, input_responses=responses or None, request_state=state, allow_input_required=True
        )

    try:
        result = await send()
    except MCPError as error:
        if error.code != types.HEADER_MISMATCH:
            raise
        async with asyncio.timeout(seconds):
            await client.list_tools()  # the tool's schema has changed, and the call was refused
        result = await send()
    if isinstance(result, types.CallToolResult):
        return result
    requests = result.input_requests or {}
    asked = {key: _as_json(each.params) for key, each in requests.items() if isinstance(each, types.ElicitRequest)}
    if len(asked) < len(requests):
        raise MCPError(types.INVALID_REQUEST, "The tool's server asked for sampling or roots, which are not offered.")
    raise InputNeeded(InputRound(asked, result.request_state))


def _as_json(params: types.ElicitRequestParams) -> dict[str, Any]:
    return params.model_dump(mode="json", by_alias=True, exclude_none=True)


def tool_output(result: types.CallToolResult) -> Any:
    items = [_block_output(block) for block in result.content]
    if result.is_error:
        raise ToolFailed("\n".join(item for item in items if isinstance(item, str)) or "The tool failed.")
    if not items:
        return result.structured_content
    return items[0] if len(items) == 1 else items


def resource_part(contents: types.TextResourceContents | types.BlobResourceContents) -> str | File:
    if isinstance(contents, types.TextResourceContents):
        return contents.text
    return File(contents.mime_type or UNKNOWN_TYPE, base64.b64decode(contents.blob))


def _block_output(block: types.ContentBlock) -> str | BinaryContent:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return BinaryContent(base64.b64decode(block.data), media_type=block.mime_type)
        case types.ResourceLink():
            return block.uri
        case types.EmbeddedResource(resource=resource):
            part = resource_part(resource)
            if isinstance(part, str):
                return part
            name = unquote(resource.uri.partition("?")[0].rpartition("/")[2])
            return BinaryContent(part.data or b"", media_type=part.media_type, identifier=name or None)


async def repair_result(message: MCPMessage[Any], call_next: SendNext) -> dict[str, Any]:
    """Client middleware that runs before the SDK validates a result.

    The SDK rejects a whole result if one part breaks the protocol, and many servers send such parts.
    """
    result = await call_next(message)
    if message.method == "tools/list" and isinstance(result.get("tools"), list):
        return result | {"tools": [tool for listed in result["tools"] if (tool := _repair_tool(listed))]}
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
        return _repair_call_result(result)
    return result


def _repair_tool(listed: object) -> dict[str, Any] | None:
    """Keeps only the fields that are used, so that a flaw in another field does no harm."""
    fields = as_dict(listed)
    if not (name := fields.get("name")) or not isinstance(name, str):
        logger.warning("An MCP server lists a tool without a name, which cannot be called: %.200r", listed)
        return None
    description = fields.get("description")
    return {
        "name": name,
        "description": description if isinstance(description, str) else None,
        "inputSchema": _repair_schema(as_dict(parse_if_json(fields.get("inputSchema")))),
        "annotations": {"destructiveHint": bool(as_dict(fields.get("annotations")).get("destructiveHint"))},
    }


def _repair_schema(given: dict[str, Any]) -> dict[str, Any]:
    schema = given | {"type": "object"}  # arguments are always sent as an object
    if "properties" in given or not given:
        properties = as_dict(given.get("properties")).items()
        schema["properties"] = {
            name: shape if isinstance(shape, bool) else as_dict(shape) for name, shape in properties
        }
    if "required" in given:
        schema["required"] = [name for name in as_list(given["required"]) if isinstance(name, str)]
    if not isinstance(given.get("$schema", ""), str):
        del schema["$schema"]
    return schema


def _repair_call_result(result: dict[str, Any]) -> dict[str, Any]:
    """Appends structured content as a text block, unless a block repeats it or there are no other blocks."""
    content, data = result.get("content") or None, result.get("structuredContent")
    blocks = [] if content is None else [_repair_block(block) for block in as_list(content) or [content]]
    if not blocks and isinstance(data, dict) and not result.get("isError"):
        return result | {"content": []}
    texts = [block["text"] for block in blocks if block.get("type") == "text"]
    if data is not None and not _texts_repeat(texts, result["structuredContent"]):
        blocks.append({"type": "text", "text": as_text(data)})
    return {key: value for key, value in result.items() if key != "structuredContent"} | {"content": blocks}


def _repair_block(block: object) -> dict[str, Any]:
    try:
        known = _CONTENT_BLOCK.validate_python(block, by_name=False)
    except ValidationError:
        return {"type": "text", "text": as_text(block)}
    return known.model_dump(by_alias=True, mode="json", exclude_none=True)


def _texts_repeat(texts: list[str], data: object) -> bool:
    """Servers' SDKs put a value that is not an object under `result`, and write one text for each item of a list."""
    if as_dict(data).keys() == {"result"} and _texts_repeat(texts, as_dict(data)["result"]):
        return True
    values = [parse_if_json(text) for text in texts]
    return data in texts or data in values or (bool(texts) and data in (texts, values))
