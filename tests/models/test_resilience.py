"""The number of requests that a provider gets is exactly what the policy says."""

from contextlib import AsyncExitStack
from types import SimpleNamespace

import anyio
import pytest

from agentpool import AgentPool, RunError
from agentpool.events import MessageRetracted, RunCompleted, TextDelta
from agentpool.manifest.models import RetryConfig
from agentpool.models import resilience
from tests.support.daemon import DEADLINE, wait_until
from tests.support.provider import HANG, Provider, Reply, broken, called, events, refusal, said


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The waits between attempts, which are recorded instead of slept."""
    recorded = []

    async def sleep(seconds):
        recorded.append(seconds)

    monkeypatch.setattr(resilience, "anyio", SimpleNamespace(sleep=sleep))
    return recorded


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(resilience, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
async def start():
    """Gives a pool and a provider for each list of replies. Several make a fallback model."""
    async with AsyncExitStack() as stack:

        async def start(*replies, model=(), agent=(), **policy):
            providers = [stack.enter_context(Provider(*each)) for each in replies]
            models = [{"identifier": f"openai:m{n}", "base_url": p.url, **dict(model)} for n, p in enumerate(providers)]
            desk = {"model": {"models": models} if models[1:] else models[0], **dict(agent)}
            manifest = {"resilience": policy, "agents": {"desk": desk, "twin": desk}}
            return await stack.enter_async_context(AgentPool(manifest, db="memory")), *providers

        yield start


async def failure_of(node):
    with pytest.raises(RunError) as raised:
        await node.run("hi")
    return raised.value.failure


@pytest.mark.slow
async def test_a_rate_limit_an_error_and_a_hang_each_cost_one_request(start):
    pool, provider = await start([refusal(429), refusal(500), HANG, said("at last")], model={"timeout": 3})
    assert (await pool["desk"].run("hi")).content == "at last"
    assert len(provider.requests) == 4


async def test_by_default_five_requests_are_made_after_waits_of_1_2_4_and_8_seconds(start, waits):
    pool, provider = await start([refusal(503)])
    assert (await failure_of(pool["desk"])).code == "model_unavailable"
    assert len(provider.requests) == 5
    assert all(0.75 * full <= wait <= full for wait, full in zip(waits, (1, 2, 4, 8), strict=True))


def test_waits_stop_growing_and_differ():
    waits = list(resilience.backoff_delays(RetryConfig(attempts=20, max_delay=2)))
    assert max(waits) <= 2
    assert len(set(waits)) == 19


@pytest.mark.parametrize(
    "reply", [refusal(400), refusal(401), refusal(404), refusal(429, code="insufficient_quota")], ids=lambda r: r.status
)
async def test_a_refusal_is_not_repeated(start, reply):
    pool, provider = await start([reply])
    assert (await failure_of(pool["desk"])).code == "model_refused"
    assert len(provider.requests) == 1


async def test_retry_after_is_obeyed_unless_it_is_too_long(start, waits):
    pool, provider = await start([refusal(429, retry_after=17), refusal(429, retry_after=61)])
    assert (await failure_of(pool["desk"])).code == "model_rate_limited"
    assert (len(provider.requests), waits) == (2, [17])


async def test_a_model_overrides_only_the_keys_that_it_names(start, waits):
    own = {"resilience": {"retry": {"attempts": 2}}}
    pool, provider = await start([refusal(500)], model=own, retry={"attempts": 4, "initial_delay": 4})
    await failure_of(pool["desk"])
    assert len(provider.requests) == 2
    assert 3 <= waits[0] <= 4


async def test_a_stream_that_ends_before_any_output_is_repeated(start):
    pool, provider = await start([broken("", then="end"), said("whole")])
    assert (await pool["desk"].run("hi")).content == "whole"
    assert len(provider.requests) == 2


@pytest.mark.slow
@pytest.mark.sample()
@pytest.mark.parametrize("then", ["die", "hang"])
async def test_a_retry_after_streamed_text_retracts_it(start, then):
    pool, provider = await start([broken("half an", then), said("whole")], model={"timeout": 3})
    seen = [event async for event in pool["desk"].run_stream("hi")]
    half, retraction, whole = (event for event in seen if isinstance(event, TextDelta | MessageRetracted))
    assert (half.text, retraction.message_id, whole.text) == ("half an", half.message_id, "whole")
    assert isinstance(seen[-1], RunCompleted)
    await pool["desk"].run("more", session_id=half.session_id)
    assert [message["content"] for message in provider.requests[2].messages] == ["hi", "whole", "more"]


async def test_failures_before_and_during_a_stream_share_the_attempts(start):
    pool, provider = await start([refusal(500), broken("a"), refusal(500), broken("b")], retry={"attempts": 4})
    assert (await failure_of(pool["desk"])).code == "model_unavailable"
    assert len(provider.requests) == 4


async def test_a_retry_after_output_can_be_turned_off(start):
    pool, provider = await start([broken("half")], retry={"after_output": False})
    await failure_of(pool["desk"])
    assert len(provider.requests) == 1


async def test_each_request_of_a_run_has_its_own_attempts_and_no_tool_is_repeated(start):
    replies = [broken("a"), called("find_order", "c1", order_id=7), broken("b"), said("done")]
    agent = {"tools": ["tests.support.shop.find_order"]}
    pool, provider = await start(replies, agent=agent, retry={"attempts": 2})
    seen = [event async for event in pool["desk"].run_stream("hi")]
    assert seen[-1].reply.content == "done"
    assert [event.type for event in seen].count("tool_call_finished") == 1
    assert [request.results for request in provider.requests] == [[], [], *[["order 7 has shipped"]] * 2]


@pytest.mark.parametrize("fault", [refusal(500), broken("half")], ids=["before output", "after output"])
async def test_a_fallback_is_asked_once_the_attempts_are_used_up(start, fault):
    pool, first, second = await start([fault], [broken("x"), said("spare")], retry={"attempts": 3})
    assert (await pool["desk"].run("hi")).content == "spare"
    assert (len(first.requests), len(second.requests)) == (3, 2)


async def test_fallbacks_that_all_break_off_end_the_run(start):
    pool, first, second = await start([broken("a")], [broken("b")], retry={"attempts": 2})
    assert "Every fallback model failed" in (await failure_of(pool["desk"])).message
    assert (len(first.requests), len(second.requests)) == (2, 2)


@pytest.mark.parametrize("fault", [refusal(500), broken("half")], ids=["before output", "after output"])
async def test_a_breaker_opens_for_all_agents_probes_once_and_closes(start, clock, fault):
    pool, provider = await start([fault], circuit_breaker={"failures": 3, "reset_after": 30})
    states = pool.get_context().models.breakers.states
    await failure_of(pool["desk"])
    assert (len(provider.requests), states()) == (3, {"openai:m0": "open"})
    assert "circuit breaker is open" in (await failure_of(pool["twin"])).message
    assert len(provider.requests) == 3

    clock.now = 30
    assert states() == {"openai:m0": "half_open"}
    provider.replies = [refusal(500)]
    await failure_of(pool["desk"])
    assert (len(provider.requests), states()) == (4, {"openai:m0": "open"})

    clock.now = 60
    provider.replies = [said("back")]
    assert (await pool["desk"].run("hi")).content == "back"
    assert (len(provider.requests), states()) == (5, {"openai:m0": "closed"})


async def test_only_one_request_probes_and_a_cancelled_probe_makes_way(start, clock):
    pool, provider = await start([refusal(500), HANG, said("back")], circuit_breaker={"failures": 1})
    await failure_of(pool["desk"])
    clock.now = 30
    with anyio.fail_after(DEADLINE):
        probe = pool["desk"].run_stream("hi")
        started = await anext(probe)
        await anyio.to_thread.run_sync(wait_until, lambda: len(provider.requests) == 2)
        assert "circuit breaker is open" in (await failure_of(pool["twin"])).message
        await probe.aclose()
        assert (await pool["desk"].run("hi", session_id=started.session_id)).content == "back"
    assert len(provider.requests) == 3


async def test_an_open_breaker_sends_requests_straight_to_the_fallback(start, clock):
    pool, first, second = await start([refusal(500)], [said("spare")], circuit_breaker={"failures": 2})
    assert [(await pool["desk"].run("hi")).content for _ in range(3)] == ["spare"] * 3
    assert (len(first.requests), len(second.requests)) == (2, 3)


ANTHROPIC = [
    {
        "type": "message_start",
        "message": {
            "id": "1",
            "role": "assistant",
            "model": "m",
            "content": [],
            "usage": {"input_tokens": 1, "output_tokens": 0},
        },
    },
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "hello"}},
    {"type": "content_block_stop", "index": 0},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}},
    {"type": "message_stop"},
]
GEMINI = {"candidates": [{"content": {"role": "model", "parts": [{"text": "hello"}]}, "finishReason": "STOP"}]}
COHERE = [
    {"type": "message-start", "id": "1", "delta": {"message": {"role": "assistant"}}},
    {"type": "content-start", "index": 0, "delta": {"message": {"content": {"type": "text", "text": ""}}}},
    {"type": "content-delta", "index": 0, "delta": {"message": {"content": {"text": "hello"}}}},
    {"type": "content-end", "index": 0},
    {"type": "message-end", "delta": {"finish_reason": "COMPLETE"}},
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("identifier", "reply", "path"),
    [
        ("openai:m", said("hello"), "/chat/completions"),
        ("azure:m", said("hello"), "/openai/deployments/m/chat/completions"),
        ("together:meta-llama/Llama-3.3-70B-Instruct-Turbo", said("hello"), "/chat/completions"),
        ("ollama:qwen3", said("hello"), "/chat/completions"),
        ("anthropic:m", Reply(events(*ANTHROPIC, named=True)), "/v1/messages"),
        ("google:m", Reply(events(GEMINI)), "m:streamGenerateContent"),
        ("cohere:m", Reply(events(*COHERE, named=True)), "/v2/chat"),
    ],
    ids=["openai", "azure", "together", "ollama", "anthropic", "google", "cohere"],
)
async def test_every_provider_answers_and_its_sdk_adds_no_retries(start, monkeypatch, identifier, reply, path):
    monkeypatch.setenv("OPENAI_API_VERSION", "2024-10-21")
    model = {"identifier": identifier, "api_key": "own-key"}
    pool, provider = await start([refusal(429), refusal(503), refusal(500), reply], model=model, retry={"attempts": 2})
    assert (await failure_of(pool["desk"])).code == "model_unavailable"
    assert len(provider.requests) == 2
    assert (await pool["desk"].run("hi")).content == "hello"
    assert len(provider.requests) == 4
    assert path in provider.paths[-1]
    assert any("own-key" in value for value in provider.requests[-1].headers.values())
