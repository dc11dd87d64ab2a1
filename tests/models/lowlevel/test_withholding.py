import asyncio

from agentpool import AgentPool, Middleware
from tests.models.lowlevel.formats import chat, model
from tests.models.lowlevel.provider import END, STREAM, framed, provider
from tests.support.daemon import async_wait_until
from tests.support.runs import events_of, submit, text_in


async def test_text_that_bypasses_the_sdk_still_waits_for_an_after_hook(bypassed):
    async with provider() as server:
        opening, first, second, *rest = map(framed, chat([("text", ["It is", " hunter2"])]))
        server.replies = [[STREAM, opening, first, heard := asyncio.Event(), second, *rest, END]]
        pool = AgentPool({"agents": {"desk": {"model": model("chat", f"http://127.0.0.1:{server.port}")}}}, db="memory")
        pool.add_middleware(Middleware(after=lambda reply, _: reply.text.replace("hunter2", "***")))
        async with pool:
            run = await submit(pool, "Tell.")
            await async_wait_until(lambda: pool.get_context().observer.metrics.first_token)
            heard.set()
            events = await events_of(pool, run)
    assert bypassed == [("text", " hunter2")]
    assert text_in(events) == "It is ***"
    assert "hunter2" not in repr(events)
