"""What a model is shown of a long session."""

import json
from contextlib import AsyncExitStack

import pytest

from agentpool import AgentPool, AnswerNeeded, RunError
from agentpool.agents.memory import SUMMARY_INSTRUCTIONS
from agentpool.store import transcripts
from tests.support.provider import Provider, called, refusal, said
from tests.support.upstream import text_of

TOO_LONG = refusal(400, "This model's maximum context length is 1000 tokens.", "context_length_exceeded")


def is_for_summary(request):
    return SUMMARY_INSTRUCTIONS in text_of(request.messages[0])


def model(request):
    """Summarises when told to, calls a tool N times for `look N`, and otherwise says ok."""
    if is_for_summary(request):
        return said("THE GIST")
    word, _, rest = request.prompt.partition(" ")
    done = max((int(text_of(m).split()[1]) for m in request.messages[-1:] if m["role"] == "tool"), default=0)
    if word in ("look", "check") and done < int(rest.split()[0]):
        return called(word, f"call-{id(request)}", order_id=done + 1)
    return said("ok")


def with_window(size):
    return lambda request: TOO_LONG if len(json.dumps(request.messages)) > size else model(request)


@pytest.fixture
async def start():
    async with AsyncExitStack() as stack:

        async def start(memory=None, replies=model, **settings):
            provider = stack.enter_context(Provider(replies))
            tool = {"import_path": "tests.support.shop.find_order"}
            desk = {
                "model": {"identifier": "openai:m", "base_url": provider.url, **settings},
                "tools": [{**tool, "name": "look"}, {**tool, "name": "check", "requires_confirmation": True}],
                "memory": memory,
            }
            manifest = {"resilience": {"retry": {"attempts": 1}}, "agents": {"desk": desk}}
            return await stack.enter_async_context(AgentPool(manifest, db="memory")), provider

        yield start


async def chat(pool, *prompts):
    """Returns the stored messages that a client can see."""
    for prompt in prompts:
        reply = await pool["desk"].run(prompt, session_id="s")
        assert reply.content == "ok"
    stored = await pool.get_context().storage.read(transcripts.load, reply.session_id)
    return [message for message in stored if not message.is_hidden]


def shown(request):
    return [text_of(message) for message in request.messages]


def said_by_user(messages):
    return [message.text for message in messages if message.role == "user"]


def assert_whole(request):
    assert request.messages[0]["role"] in ("user", "system")
    calls = [call["id"] for message in request.messages for call in message.get("tool_calls", ())]
    assert calls == [message["tool_call_id"] for message in request.messages if message["role"] == "tool"]


async def test_without_a_setting_a_session_that_fits_is_shown_whole(start):
    pool, provider = await start()
    await chat(pool, "a", "b", "c")
    assert shown(provider.requests[-1]) == ["a", "ok", "b", "ok", "c"]


async def test_a_sliding_window_shows_the_newest_and_the_store_keeps_all(start):
    pool, provider = await start({"type": "sliding_window", "max_messages": 4})
    stored = await chat(pool, *"abcde")
    assert shown(provider.requests[-1]) == ["d", "ok", "e"]
    assert (said_by_user(stored), len(stored)) == (list("abcde"), 10)


async def test_a_token_limit_goes_by_size_and_never_drops_the_input(start):
    pool, provider = await start({"type": "token_limit", "max_tokens": 100})
    await chat(pool, "x" * 1000, "b", "c")
    assert shown(provider.requests[0]) == ["x" * 1000]
    assert shown(provider.requests[-1]) == ["b", "ok", "c"]


@pytest.mark.sample(size=3)
@pytest.mark.parametrize(
    "memory",
    [
        *({"type": "sliding_window", "max_messages": size} for size in (1, 4, 5)),
        {"type": "token_limit", "max_tokens": 30},
        *({"type": "summary", "summarize_after": size} for size in (1, 5)),
    ],
    ids=str,
)
async def test_no_call_is_separated_from_its_result(start, memory):
    pool, provider = await start(memory)
    stored = await chat(pool, "look 1", "look 3", "b")
    for request in provider.requests:
        assert_whole(request)
    assert len(stored) == 14
    assert max(len(request.messages) for request in provider.requests) <= 7


async def test_a_window_holds_across_an_approval(start):
    pool, provider = await start({"type": "sliding_window", "max_messages": 3})
    await chat(pool, "a", "b")
    with pytest.raises(AnswerNeeded) as waiting:
        await chat(pool, "check 1")
    assert (await pool.approve(waiting.value.interrupts[0].id)).content == "ok"
    assert shown(provider.requests[-1]) == ["check 1", "", "order 1 has shipped"]


async def test_a_summary_replaces_older_messages_and_is_not_remade_each_turn(start):
    pool, provider = await start({"type": "summary", "summarize_after": 8})
    prompts = [f"turn-{number}" for number in range(10)]
    stored = await chat(pool, *prompts)
    first, second = filter(is_for_summary, provider.requests)
    assert "turn-0" in first.prompt
    assert "THE GIST" in second.prompt
    assert "turn-0" not in second.prompt
    assert "THE GIST" in shown(provider.requests[-1])[0]
    assert "turn-0" not in str(provider.requests[-1].messages)
    assert (said_by_user(stored), len(stored)) == (prompts, 20)


async def test_a_summary_counts_towards_the_runs_usage(start):
    pool, _ = await start({"type": "summary", "summarize_after": 2})
    await chat(pool, "a")
    assert (await pool["desk"].run("b", session_id="s")).usage.requests == 2


async def test_a_summary_that_fails_does_not_fail_the_run(start):
    memory = {"type": "summary", "summarize_after": 2}
    pool, provider = await start(memory, lambda request: refusal(500) if is_for_summary(request) else said("ok"))
    await chat(pool, "a", "b")
    assert shown(provider.requests[-1]) == ["a", "ok", "b"]


async def test_a_session_that_the_provider_finds_too_long_is_compacted(start):
    pool, provider = await start(replies=with_window(2000))
    prompts = [f"{number} {'x' * 400}" for number in range(12)]
    assert said_by_user(await chat(pool, *prompts)) == prompts
    assert "THE GIST" in shown(provider.requests[-1])[0]
    assert provider.requests[-1].prompt.endswith(prompts[-1])


async def test_a_known_window_is_never_overrun(start):
    pool, provider = await start(context_window=1000)
    await chat(pool, *(f"{number} {'x' * 400}" for number in range(12)))
    assert any(map(is_for_summary, provider.requests))
    assert max(len("".join(shown(request))) for request in provider.requests) < 4000


async def test_an_input_that_can_never_fit_says_so_and_the_session_goes_on(start):
    pool, _ = await start(replies=with_window(2000))
    with pytest.raises(RunError, match="does not fit") as raised:
        await chat(pool, "x" * 3000)
    assert raised.value.failure.code == "invalid_input"
    await chat(pool, "shorter")
