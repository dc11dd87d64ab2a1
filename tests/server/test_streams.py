"""Keep-alives and deferred headers of `StreamedResponse`."""

import asyncio

import pytest

from agentpool.errors import Unavailable
from agentpool_server.shared.streams import KEEP_ALIVE_COMMENT, StreamedResponse
from tests.support.daemon import DEADLINE


async def serve(produce, sent):
    class Scripted(StreamedResponse):
        keep_alive_after = 0.02

        async def produce(self):
            return await produce(self)

    async def send(message):
        sent.append(message.get("status") or (message["body"], message["more_body"]))

    async with asyncio.timeout(DEADLINE):
        await Scripted()({}, asyncio.Event().wait, send)


async def test_empty_writes_do_not_delay_the_keep_alive():
    async def produce(stream):
        while len(sent) < 2:
            await stream.write(b"")
            await asyncio.sleep(0)
        return b"end"

    await serve(produce, sent := [])
    assert sent == [200, (KEEP_ALIVE_COMMENT, True), (b"end", False)]


async def test_an_error_before_the_first_write_sends_no_headers():
    async def produce(stream):
        raise Unavailable("Not now.")

    with pytest.raises(Unavailable):
        await serve(produce, sent := [])
    assert sent == []
