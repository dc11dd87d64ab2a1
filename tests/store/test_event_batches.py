"""How the events of a slow stream are stored."""

import asyncio
from functools import partial

import pytest

from agentpool import MessageNode
from agentpool.records import Cursor
from tests.support.daemon import async_wait_until
from tests.support.runs import outcome_of, records_of, submit

pytestmark = pytest.mark.sample("new_store")

TOKENS = [f"{number:04} " for number in range(200)]


class SlowTalker(MessageNode[str, str]):
    """Has each token stored before it writes the next."""

    async def process(self, turn):
        for token in TOKENS:
            turn.transcript.add_text(token)
            await turn.run.host.runner.bus.flush(turn.run_id)
        return "".join(TOKENS)


async def test_a_slow_reply_takes_few_rows_and_reads_back_as_it_was_streamed(open_pool, store):
    pool = await open_pool(SlowTalker("talker"), db=store.url)
    run = await submit(pool, "hi", node="talker")
    streamed = await records_of(pool, run)
    assert (await outcome_of(pool, run)).type == "run_completed"
    ((rows, size),) = store.sql("SELECT count(*), sum(length(batch)) FROM events")
    assert rows < 20 and size < 7000
    assert await records_of(pool, run) == streamed
    assert [record.event.text for record in streamed if record.event.type == "text_delta"] == TOKENS
    for seen in 1, 16, 17, 100, len(streamed) - 2:
        assert await records_of(pool, run, Cursor(run.id, streamed[seen].position)) == streamed[seen + 1 :]


class PausingTalker(MessageNode[str, str]):
    """Writes each word that is put into `words`, until None."""

    def __init__(self):
        super().__init__("talker")
        self.words = asyncio.Queue()

    async def process(self, turn):
        while word := await self.words.get():
            turn.transcript.add_text(word)
        return "done"


async def test_deltas_are_stored_while_their_stream_is_silent(open_pool, store):
    def is_stored(word):
        return any(word in batch for (batch,) in store.sql("SELECT batch FROM events"))

    pool = await open_pool(talker := PausingTalker(), db=store.url)
    run = await submit(pool, "hi", node="talker")
    for word in "apples", "pears":  # the second is in a batch of nothing but deltas
        talker.words.put_nowait(word)
        await async_wait_until(partial(is_stored, word))
    talker.words.put_nowait(None)
    assert (await outcome_of(pool, run)).type == "run_completed"
