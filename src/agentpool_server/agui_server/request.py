"""Reads a `RunAgentInput`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ag_ui import core as ag

from agentpool.errors import InvalidRequest
from agentpool.messages import File, Message, Text, ToolCall, ToolResult, as_json
from agentpool.requests import Caller, ClientTool, RunOptions, RunRequest
from agentpool_server.agui_server.content import read_content
from agentpool_server.auxiliary import as_auxiliary, is_auxiliary
from agentpool_server.schemas import arguments_in, self_contained


def read_request(asked: ag.RunAgentInput, node: str, caller: Caller) -> RunRequest:
    own = [message for message in asked.messages if message.subagent_run_id is None]
    instructions = [m.content for m in own if isinstance(m, ag.SystemMessage | ag.DeveloperMessage) and m.content]
    options = RunOptions(
        instructions="\n\n".join(instructions) or None,
        context=_context(asked.context or ()),
        client_tools=_client_tools(asked.tools or ()),
        # A client that has no state of its own sends an empty object.
        state=None if asked.state == {} else as_json(asked.state),
    )
    request = RunRequest(
        node=node,
        messages=tuple(_conversation(own)),
        caller=caller,
        session=asked.thread_id,
        resent=True,
        options=options,
        origin="agui",
    )
    # It stays in its thread, which the client made for it.
    return replace(as_auxiliary(request), session=asked.thread_id) if is_auxiliary(request) else request


def _context(entries: Sequence[ag.Context]) -> str | None:
    blocks = [f"{entry.description}:\n{entry.value}" for entry in entries]
    return "\n\n".join(["Context from the user's application:", *blocks]) if blocks else None


def _client_tools(offered: Sequence[ag.Tool]) -> tuple[ClientTool, ...]:
    tools: dict[str, ClientTool] = {}
    for tool in offered:
        schema: object = tool.parameters or {"type": "object", "properties": {}}
        if not tool.name or tool.name in tools:
            raise InvalidRequest(f"tools: Each tool needs a name of its own, which {tool.name!r} is not.")
        if not isinstance(schema, dict):
            raise InvalidRequest(f"tools: The parameters of {tool.name!r} must be a JSON Schema object.")
        try:
            tools[tool.name] = ClientTool(tool.name, tool.description or None, self_contained(as_json(schema)))
        except ValueError as error:
            raise InvalidRequest(f"tools: The parameters of {tool.name!r} cannot be used. {error}.") from None
    return tuple(tools.values())


def _conversation(sent: Sequence[ag.Message]) -> Iterator[Message]:
    tools: dict[str, str] = {}
    for message in sent:
        if isinstance(message, ag.UserMessage):
            yield Message("user", tuple(read_content(message)), message.id)
        elif isinstance(message, ag.AssistantMessage) and (message.content or message.tool_calls):
            made = message.tool_calls or ()
            calls = [ToolCall(call.id, call.function.name, arguments_in(call.function.arguments)) for call in made]
            tools.update((call.id, call.name) for call in calls)
            yield Message("assistant", (Text(message.content), *calls) if message.content else (*calls,), message.id)
        elif isinstance(message, ag.ToolMessage):
            yield Message("tool", (_result(message, tools.get(message.tool_call_id, "tool")),), message.id)


def _result(message: ag.ToolMessage, tool: str) -> ToolResult:
    parts = read_content(message)
    texts = [*(part.text for part in parts if isinstance(part, Text)), message.error]
    files = tuple(part for part in parts if isinstance(part, File))
    outcome = "failed" if message.error else "success"
    return ToolResult(message.tool_call_id, tool, "\n\n".join(filter(None, texts)), outcome, files)
