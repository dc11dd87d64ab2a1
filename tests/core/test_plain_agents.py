"""An agent without capabilities takes short cuts through pydantic-ai, which its tools must not notice."""

import gc
import weakref

import anyio
from pydantic_ai import RunContext

from agentpool import AgentContext, AgentPool
from agentpool.nodes.transcript import Transcript
from tests.support.daemon import DEADLINE
from tests.wire.formats import chat, model
from tests.wire.provider import provider, streamed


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
