"""An agent without capabilities skips parts of pydantic-ai, which must make no difference to its tools."""

import asyncio
import gc
import weakref
from contextlib import suppress

import anyio
import pytest
from pydantic_ai import RunContext, Tool

from agentpool import Agent, AgentContext, AgentPool
from agentpool.events import RunCancelled
from agentpool.manifest import ProviderModelConfig
from agentpool.models import build_model
from agentpool.nodes.transcript import Transcript
from tests.models.lowlevel.formats import chat, model
from tests.models.lowlevel.provider import provider, streamed
from tests.support.daemon import DEADLINE
from tests.support.runs import LOCAL, outcome_of, submit


async def find_order(ctx: RunContext[AgentContext]) -> str:
    """Find an order."""
    ctx.enqueue("Be brief.")
    ctx.enqueue("And the invoice?", priority="when_idle")
    return "shipped"


def manifest(server):
    desk = {"model": model("chat", f"http://127.0.0.1:{server.port}"), "tools": [f"{__name__}.find_order"]}
    return {"agents": {"desk": desk}}


async def test_messages_that_a_tool_enqueues_reach_the_model():
    async with provider() as server, AgentPool(manifest(server), db="memory") as pool:
        answers = [("call", ["{}"]), ("text", ["Shipped."]), ("text", ["Paid."])]
        server.replies = [streamed(chat([answer])) for answer in answers]
        assert (await pool["desk"].run("Where is it?")).content == "Paid."
    assert [body["messages"][-1]["content"] for body in server.bodies] == [
        "Where is it?",
        "Be brief.",
        "And the invoice?",
    ]


@pytest.mark.soak
async def test_an_ended_run_frees_its_transcript_without_the_collector(monkeypatch):
    transcripts, init = weakref.WeakSet(), Transcript.__init__
    monkeypatch.setattr(Transcript, "__init__", lambda self, *args: transcripts.add(self) or init(self, *args))
    gc.disable()
    try:
        async with provider() as server, AgentPool(manifest(server), db="memory") as pool:
            server.replies = [streamed(chat([("text", ["Hello."])]))] * 150
            with anyio.fail_after(DEADLINE):
                for _ in range(150):
                    await pool["desk"].run("Hi.")
            assert len(transcripts) < 100  # asyncio keeps up to 100 cancelled timers, each with its run's context
    finally:
        gc.enable()


async def test_a_cancellation_that_a_step_swallows_still_stops_the_run():
    called, preparing = [], asyncio.Event()

    async def prepare(ctx, definition):
        if not preparing.is_set():
            preparing.set()
            with suppress(asyncio.CancelledError):
                await asyncio.Future()
        return definition

    async with provider() as server:
        server.replies = [streamed(chat([answer])) for answer in [("call", ["{}"]), ("text", ["Shipped."])]]
        config = ProviderModelConfig(**model("chat", f"http://127.0.0.1:{server.port}"))
        tool = Tool(lambda: called.append(True), name="find_order", prepare=prepare)
        pool = AgentPool(manifest(server), db="memory")
        pool.register(Agent("clerk", model=build_model(config), tools=[tool]))
        async with pool:
            run = await submit(pool, "Where is it?", node="clerk")
            await preparing.wait()
            await pool.service.runs.cancel(LOCAL, run.id)
            assert isinstance(await outcome_of(pool, run), RunCancelled)
    assert (called, len(server.bodies)) == ([], 1)
