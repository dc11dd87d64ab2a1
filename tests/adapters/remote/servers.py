"""Agents that share no code with agentpool: one pydantic-ai agent, served by its AG-UI adapter and by the A2A SDK."""

import runpy
import socket
import threading
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from a2a import types as wire
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from google.protobuf.json_format import MessageToDict, ParseDict
from openai import AsyncOpenAI
from pydantic_ai import Agent, AgentRunResultEvent, DeferredToolRequests, DeferredToolResults, Tool, ToolDenied
from pydantic_ai.messages import PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.profiles.openai import OpenAIModelProfile
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.ui.ag_ui import AGUIAdapter
from starlette.applications import Starlette
from starlette.routing import Mount, Route

from tests.support.daemon import DEADLINE, wait_until


@contextmanager
def served(build):
    """Serve the app that `build(url)` gives, in a thread, and give its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        config = uvicorn.Config(build(url), log_config=None, loop="asyncio", ws="none", timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield url
        finally:
            server.should_exit = True
            thread.join(DEADLINE)


def app_of(routes, *closers):
    @asynccontextmanager
    async def lifespan(_):
        yield
        for close in closers:
            await close()

    return Starlette(routes=routes, lifespan=lifespan)


def a2a_mount(url, path, executor, *, binding="JSONRPC", version="1.0", streaming=True):
    """An agent at `path`, and what closes it."""
    address = f"{url}{path}/{'rpc' if binding == 'JSONRPC' else 'rest'}"
    card = wire.AgentCard(
        name="desk",
        description="A desk.",
        version="1",
        supported_interfaces=[wire.AgentInterface(url=address, protocol_binding=binding, protocol_version=version)],
        capabilities=wire.AgentCapabilities(streaming=streaming),
    )
    handler = DefaultRequestHandler(executor, InMemoryTaskStore(), card)
    routes = [
        *create_agent_card_routes(card),
        *create_jsonrpc_routes(handler, "/rpc", enable_v0_3_compat=version == "0.3"),
        Mount("/rest", routes=create_rest_routes(handler)),
    ]
    return Mount(path, routes=routes), handler.aclose


class Executor(AgentExecutor):
    async def execute(self, context, event_queue):
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        await self.work(context, TaskUpdater(event_queue, context.task_id, context.context_id))

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()

    async def work(self, context, task):
        raise NotImplementedError


def data(value):
    return ParseDict({"data": value}, wire.Part())


class Desk(Executor):
    def __init__(self, agent):
        self._agent = agent
        self._histories = {}

    async def work(self, context, task):
        await task.start_work()
        try:
            result = await self._run(context, task)
        except Exception as error:
            return await task.failed(task.new_agent_message([wire.Part(text=f"The model failed: {error}")]))
        self._histories[context.context_id] = result.all_messages()
        if not isinstance(result.output, DeferredToolRequests):
            return await task.complete()
        asked = [
            {"id": c.tool_call_id, "kind": "approval", "message": "May I?", "tool": c.tool_name, "arguments": a}
            for c in result.output.approvals
            for a in [c.args_as_dict()]
        ]
        return await task.requires_input(task.new_agent_message([data({"interrupts": asked})]))

    async def _run(self, context, task):
        verdicts = [MessageToDict(part.data) for part in context.message.parts if part.HasField("data")]
        approvals = {verdict["id"]: verdict["approved"] or ToolDenied("It was rejected.") for verdict in verdicts}
        async with self._agent.run_stream_events(
            context.get_user_input() or None,
            message_history=self._histories.get(context.context_id),
            deferred_tool_results=DeferredToolResults(approvals=approvals) if approvals else None,
        ) as events:
            async for event in events:
                match event:
                    case PartStartEvent(part=TextPart(content=text)):
                        await task.add_artifact([wire.Part(text=text)], "answer", append=False)
                    case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                        await task.add_artifact([wire.Part(text=text)], "answer", append=True)
                    case AgentRunResultEvent(result=result):
                        pass
        return result


async def naming_the_model(events):
    """Say what failed, as `Desk` does. pydantic-ai's own words for a cut stream do not."""
    async for event in events:
        if event.type == "RUN_ERROR":
            event.message = f"The model failed: {event.message}"
        yield event


def desk_app(folder, upstream_url, url):
    """The scenarios' desk, with the tools in `folder`, at `/a2a` and at `/agui`."""
    shop = runpy.run_path(str(folder / "shop.py"))
    client = AsyncOpenAI(base_url=upstream_url, api_key="unused", max_retries=0)
    profile = OpenAIModelProfile(openai_chat_streaming_requires_finish_reason=True)
    agent = Agent(
        OpenAIChatModel("desk", provider=OpenAIProvider(openai_client=client), profile=profile),
        tools=[shop["find_order"], Tool(shop["refund"], requires_approval=True)],
        output_type=[str, DeferredToolRequests],
    )

    async def agui(request):
        adapter = await AGUIAdapter.from_request(request, agent=agent)
        return adapter.streaming_response(naming_the_model(adapter.run_stream()))

    a2a, close = a2a_mount(url, "/a2a", Desk(agent))
    return app_of([a2a, Route("/agui", agui, methods=["POST"])], close, client.close)
