"""Running a thread, and reloading it.

Reads a `RunAgentInput`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ag_ui import core as ag
from starlette.requests import Request
from starlette.responses import Response

from agentpool.errors import InvalidRequest, NotFound
from agentpool.messages import File, Message, Text, ToolCall, ToolResult, as_json
from agentpool.requests import Caller, ClientTool, RunOptions, RunRequest
from agentpool.service import PoolService
from agentpool_server.protocols.agui.converter import AguiConverter
from agentpool_server.protocols.agui.messages import dump, frames, read_content, run_started, write_state
from agentpool_server.protocols.agui.thread import AguiThread, require_cancelled
from agentpool_server.shared.inputs import arguments_in, as_auxiliary, is_auxiliary, self_contained
from agentpool_server.shared.streams import HEADERS, EventStream, encode
from agentpool_server.shared.web import caller_of, read_body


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


class AguiEndpoints:
    def __init__(self, service: PoolService) -> None:
        self._service = service

    async def run(self, request: Request) -> Response:
        runner, caller = self._service.runs, caller_of(request)
        node = self._service.nodes_for(caller)[request.path_params["name"]]
        asked = await read_body(request, ag.RunAgentInput)
        wanted = read_request(asked, node.name, caller)
        thread = await self._find(caller, asked.thread_id)
        stored_state = thread.session.state if thread else None
        state = stored_state if wanted.options.state is None else wanted.options.state
        if thread is None:
            for entry in asked.resume or ():
                require_cancelled(entry)
        elif asked.resume and (resumed := await thread.resume(asked.resume, wanted)):
            run, after = resumed
            converter = AguiConverter(asked, run, state if after else stored_state)
            return EventStream(runner, run, converter, after=after, owns=False)
        # Repeating the message that a waiting run began with must not reject what the run asks.
        if not wanted.latest or (thread and await thread.is_waiting() and not await thread.lacks_message_of(wanted)):
            return Response(await _snapshots(asked, thread), headers=HEADERS, media_type=EventStream.media_type)
        run = await runner.submit(wanted)
        return EventStream(runner, run, AguiConverter(asked, run, state))

    async def reload(self, request: Request) -> Response:
        caller, thread_id = caller_of(request), request.path_params["thread_id"]
        _ = self._service.nodes_for(caller)[request.path_params["name"]]
        thread = AguiThread(self._service, caller, await self._service.sessions.get(caller, thread_id))
        body = {
            "threadId": thread_id,
            # Before the messages, which then hold every call that is asked about.
            "interrupts": [dump(interrupt) for interrupt in await thread.interrupts()],
            "messages": [dump(message) for message in await thread.messages()],
            "state": write_state(thread.session.state),
            "error": await thread.failure(),
        }
        return Response(encode(body), headers={"cache-control": "no-store"}, media_type="application/json")

    async def _find(self, caller: Caller, thread_id: str) -> AguiThread | None:
        try:
            return AguiThread(self._service, caller, await self._service.sessions.get(caller, thread_id))
        except NotFound:
            return None


async def _snapshots(asked: ag.RunAgentInput, thread: AguiThread | None) -> bytes:
    """The answer to a run with nothing new: the thread as it stands."""
    interrupts = await thread.interrupts() if thread else []
    stored = await thread.messages() if thread else []
    # A snapshot replaces all that the client holds, and its instructions are not in the transcript.
    kept = [message for message in asked.messages if not stored or message.role in ("system", "developer")]
    events: list[ag.BaseEvent] = [ag.MessagesSnapshotEvent(messages=[*kept, *stored])]
    if thread and thread.session.state is not None:
        events.append(ag.StateSnapshotEvent(snapshot=thread.session.state))
    if thread and (failure := await thread.failure()):
        return frames(run_started(asked), *events, ag.RunErrorEvent(message=failure.message, code=failure.code))
    outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts) if interrupts else ag.RunFinishedSuccessOutcome()
    finished = ag.RunFinishedEvent(thread_id=asked.thread_id, run_id=asked.run_id, outcome=outcome)
    return frames(run_started(asked), *events, finished)
