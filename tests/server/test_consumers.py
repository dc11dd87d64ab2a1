"""`ProtocolEventConsumerMixin`, on real runs."""

import asyncio

import pytest

from agentpool import events
from agentpool_server.shared.consumers import ConsumerShutdown, ProtocolEventConsumerMixin
from tests.support import pool_fixtures
from tests.support.upstream import Say, script

config, open_pool, pool = pool_fixtures.config, pool_fixtures.open_pool, pool_fixtures.pool


class Recorder(ProtocolEventConsumerMixin):
    def __init__(self, runner, endings):
        super().__init__(runner)
        self.endings = endings
        self.calls = []

    async def _before_consumer_loop(self, session_id):
        self.calls.append("before")

    async def _handle_event(self, session_id, event, cursor):
        if isinstance(event, events.RunCompleted):
            self.calls.append(event.reply.content)
            if len(self.calls) > self.endings:
                raise ConsumerShutdown

    async def _after_consumer_loop(self, session_id):
        self.calls.append("after")


async def test_each_client_has_one_consumer_that_follows_a_session_across_its_runs(open_pool):
    pool, elsewhere = await open_pool(), await open_pool()
    session_id = (await pool["desk"].run(script(Say("earlier")))).session_id
    clients = [Recorder(pool.service.runs, 2), Recorder(elsewhere.service.runs, 2)]
    consumers = await asyncio.gather(*(client.start_event_consumer(session_id) for client in clients * 3))
    assert len(set(consumers)) == 2
    for word in ("one", "two"):
        await pool["desk"].run(script(Say(word)), session_id=session_id)
    await asyncio.gather(*consumers)
    assert [client.calls for client in clients] == [["before", "one", "two", "after"]] * 2


async def test_a_consumer_whose_set_up_fails_never_starts(pool):
    class Unready(Recorder):
        async def _before_consumer_loop(self, session_id):
            raise OSError("the client is gone")

    client = Unready(pool.service.runs, 1)
    with pytest.raises(OSError, match="gone"):
        await client.start_event_consumer("ses_1")
    await client.stop_event_consumer("ses_1")
    assert (client.calls, list(pool.service.runs.bus.watched_sessions)) == ([], [])
