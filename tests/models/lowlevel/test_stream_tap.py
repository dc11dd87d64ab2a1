import asyncio
import zlib
from contextlib import asynccontextmanager
from dataclasses import replace

import pydantic_ai
import pytest
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import AbstractCapability

from agentpool import AgentPool
from agentpool.events import MessageRetracted, ReasoningDelta, RunCancelled, RunCompleted, RunFailed, TextDelta
from agentpool.manifest import ProviderModelConfig
from agentpool.models import build_model
from agentpool.models.lowlevel import stream_tap
from agentpool.models.lowlevel.stream_tap import StreamTap
from tests.models.lowlevel.formats import FORMATS, chat, model
from tests.models.lowlevel.provider import END, HANG_UP, STREAM, framed, provider, streamed
from tests.support.runs import LOCAL, events_of, records_of, submit, text_in

WORDS = ["One", " two", " three", " four"]


@asynccontextmanager
async def desk(name="chat", **keys):
    async with provider() as server:
        config = model(name, f"http://127.0.0.1:{server.port}", **keys)
        async with AgentPool({"agents": {"desk": {"model": config}}}, db="memory") as pool:
            yield pool, server


def gated_reply(events, words):
    """A reply that stops after each word until its gate is opened, and the gates."""
    steps, gates = [STREAM], []
    for event in events:
        steps.append(framed(event))
        if len(gates) < len(words) and f'"{words[len(gates)]}"'.encode() in event:
            gates.append(asyncio.Event())
            steps.append(gates[-1])
    return [*steps, END], gates


async def read_each_delta(pool, run, gates, kind=TextDelta):
    """The delta that arrives before each gate is opened. The last gate stays shut."""
    texts, cursor = [], None
    for gate in gates:
        record = (await records_of(pool, run, cursor, until=kind))[-1]
        texts.append(record.event.text)
        cursor = record.cursor
        if gate is not gates[-1]:
            gate.set()
    return texts


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("kind", "event"), [("text", TextDelta), ("reasoning", ReasoningDelta)])
async def test_each_word_arrives_before_the_next_is_sent_and_all_but_the_first_bypass_the_sdk(
    name, kind, event, bypassed
):
    async with desk(name) as (pool, server):
        reply, gates = gated_reply(FORMATS[name]([(kind, WORDS), ("text", ["."])]), WORDS)
        server.replies = [reply]
        run = await submit(pool, "Count.")
        assert await read_each_delta(pool, run, gates, event) == WORDS
        assert bypassed == [(kind, word) for word in WORDS[1:]]
        gates[-1].set()
        assert isinstance((await events_of(pool, run))[-1], RunCompleted)


async def test_words_that_wait_together_become_one_event():
    async with desk() as (pool, server):
        server.replies = [streamed([b"".join(chat([("text", WORDS)]))])]
        events = await events_of(pool, await submit(pool, "Count."))
    assert [event.text for event in events if isinstance(event, TextDelta)] == ["".join(WORDS)]


async def test_the_sdk_catches_up_during_a_long_answer(monkeypatch, bypassed):
    monkeypatch.setattr(stream_tap, "MAX_HELD_DELTAS", 3)
    words, reported, report = [f" w{number}" for number in range(20)], [], StreamTap.on_parsed
    monkeypatch.setattr(StreamTap, "on_parsed", lambda self, event: (reported.append(event), report(self, event)))
    async with desk() as (pool, server):
        reply, gates = gated_reply(chat([("text", words)]), words)
        server.replies = [reply]
        run = await submit(pool, "Count.")
        assert await read_each_delta(pool, run, gates) == words
        assert (len(reported), len(bypassed)) == (5, 19)
        gates[-1].set()
        assert text_in(await events_of(pool, run)) == "".join(words)


async def test_a_cancelled_run_keeps_the_tapped_text_and_hangs_up():
    async with desk() as (pool, server):
        reply, gates = gated_reply(chat([("text", WORDS)]), WORDS)
        server.replies = [[*reply[: reply.index(gates[-1])]]]
        run = await submit(pool, "Count.")
        await read_each_delta(pool, run, gates)
        await pool.service.runs.cancel(LOCAL, run.id)
        assert isinstance((await events_of(pool, run))[-1], RunCancelled)
        assert (await pool.service.sessions.messages(LOCAL, run.session_id))[-1].text == "".join(WORDS)
        await server.left.wait()


@pytest.mark.parametrize("name", FORMATS)
async def test_a_stream_that_dies_before_its_text_is_repeated_and_its_text_is_sent_once(name, bypassed):
    async with desk(name, resilience={"retry": {"attempts": 2, "initial_delay": 0.001}}) as (pool, server):
        events = FORMATS[name]([("text", WORDS)])
        reply, gates = gated_reply(events, WORDS)
        server.replies = [[STREAM, framed(events[0]), 20, HANG_UP], reply]
        run = await submit(pool, "Count.")
        await read_each_delta(pool, run, gates)
        gates[-1].set()
        events = await events_of(pool, run)
    assert (text_in(events), type(events[-1]), len(bypassed)) == ("".join(WORDS), RunCompleted, 3)


async def test_text_that_no_client_saw_does_not_leak_from_a_model_that_is_fallen_back_from(bypassed):
    async with provider() as server:
        models = [model(name, f"http://127.0.0.1:{server.port}") for name in ("chat", "anthropic")]
        manifest = {"agents": {"desk": {"model": {"type": "fallback", "models": models}}}}
        reply, gates = gated_reply(FORMATS["anthropic"]([("text", WORDS)]), WORDS)
        server.replies = [[STREAM, *map(framed, chat([("text", ["<", "th", "in"])])[:4]), 20, HANG_UP], reply]
        async with AgentPool(manifest, db="memory") as pool:
            run = await submit(pool, "Count.")
            await read_each_delta(pool, run, gates)
            gates[-1].set()
            assert text_in(await events_of(pool, run)) == "".join(WORDS)
    assert len(bypassed) == 3


async def run_own_agent(replies, gates, equip=lambda agent: None, **options):
    async with provider() as server:
        server.replies = replies
        config = ProviderModelConfig(**model("chat", f"http://127.0.0.1:{server.port}"))
        equip(agent := pydantic_ai.Agent(build_model(config), **options))
        pool = AgentPool(db="memory")
        pool.register(agent, name="desk")
        async with pool:
            run = await submit(pool, "Count.")
            await read_each_delta(pool, run, gates)
            gates[-1].set()
            return await events_of(pool, run), await pool.service.sessions.messages(LOCAL, run.session_id)


async def test_tapped_text_that_is_refused_is_retracted(bypassed):
    def refuse_the_first(text: str) -> str:
        if text != "Five":
            raise pydantic_ai.ModelRetry("Go on.")
        return text

    reply, gates = gated_reply(chat([("text", WORDS)]), WORDS)
    replies = [reply, streamed(chat([("text", ["Fi", "ve"])]))]
    events, stored = await run_own_agent(replies, gates, lambda agent: agent.output_validator(refuse_the_first))
    [place] = [place for place, event in enumerate(events) if isinstance(event, MessageRetracted)]
    assert (text_in(events[:place]), text_in(events[place:])) == ("".join(WORDS), "Five")
    assert [message.text for message in stored] == ["Count.", "Five"]
    assert bypassed[:3] == [("text", word) for word in WORDS[1:]]


async def test_a_capability_that_filters_the_stream_decides_on_every_word(bypassed):
    class Censor(AbstractCapability):
        async def wrap_run_event_stream(self, ctx, *, stream):
            async for event in stream:
                secret = isinstance(event, ai.PartDeltaEvent) and event.delta.content_delta == " three"
                yield replace(event, delta=ai.TextPartDelta(" ***")) if secret else event

    reply, gates = gated_reply(chat([("text", WORDS)]), WORDS)
    events, _ = await run_own_agent([reply], gates, capabilities=[Censor()])
    assert (text_in(events), bypassed) == ("One two *** four", [])


async def test_a_capability_that_watches_the_stream_sees_words_that_came_together_one_by_one():
    seen = []

    class Watcher(AbstractCapability):
        async def on_event(self, ctx, *, event):
            if isinstance(event, ai.PartDeltaEvent):
                seen.append(event.delta.content_delta)

    await run_own_agent([streamed([b"".join(chat([("text", WORDS)]))])], [asyncio.Event()], capabilities=[Watcher()])
    assert seen == WORDS[1:]


async def test_a_compressed_stream_is_tapped(bypassed):
    packer = zlib.compressobj(wbits=31)
    reply, gates = gated_reply(events := chat([("text", WORDS)]), WORDS)
    packed = {framed(event): framed(packer.compress(event) + packer.flush(zlib.Z_SYNC_FLUSH)) for event in events}
    head = STREAM.replace(b"\r\n\r\n", b"\r\nContent-Encoding: gzip\r\n\r\n")
    async with desk() as (pool, server):
        server.replies = [[head, *(packed.get(step, step) for step in reply[1:-1]), framed(packer.flush()), END]]
        run = await submit(pool, "Count.")
        assert await read_each_delta(pool, run, gates) == WORDS
        gates[-1].set()
        assert isinstance((await events_of(pool, run))[-1], RunCompleted)
    assert len(bypassed) == 3


@pytest.mark.slow
async def test_a_provider_that_falls_silent_fails_the_run_and_its_text_is_kept():
    async with desk(timeout=3) as (pool, server):
        server.replies = [[STREAM, *map(framed, chat([("text", WORDS)])[:5]), asyncio.Event()]]
        events = await events_of(pool, await submit(pool, "Count."))
    assert text_in(events) == "".join(WORDS)
    assert "did not answer in time" in events[-1].error.message


async def test_an_event_without_an_end_fails_the_run(monkeypatch):
    monkeypatch.setattr(stream_tap, "MAX_EVENT_BYTES", 1000)
    async with desk() as (pool, server):
        server.replies = [[STREAM, framed(b"data: "), *[framed(b"x" * 100_000)] * 10, asyncio.Event()]]
        assert isinstance((await events_of(pool, await submit(pool, "Count.")))[-1], RunFailed)
