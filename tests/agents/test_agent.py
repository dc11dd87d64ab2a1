"""A native agent's turn: its model, tools, history and output."""

import pytest
from pydantic_ai import ModelRetry, RunContext, Tool
from pydantic_ai.exceptions import ToolFailed

from agentpool import Agent, AgentContext, AgentPool, File, RunError, events
from agentpool.manifest import ProviderModelConfig
from agentpool.models import build_model
from tests.support import pool_fixtures, shop
from tests.support.daemon import write_manifest
from tests.support.runs import LOCAL, text_in
from tests.support.upstream import Call, Calls, Cut, Die, HttpError, Output, Say, script, text_of

config, open_pool, pool = pool_fixtures.config, pool_fixtures.open_pool, pool_fixtures.pool


def agent_with(upstream, *tools):
    model = build_model(ProviderModelConfig(identifier="openai:own", base_url=upstream.url))
    return Agent("own", model=model, tools=tools)


async def test_an_agent_calls_a_tool_and_answers(pool, upstream):
    prompt = script(Call("find_order", order_id=7), Say("Good news: {result}"))
    reply = await pool["desk"].run(prompt)
    assert (reply.content, reply.name) == ("Good news: order 7 has shipped", "desk")
    assert (reply.usage.requests, reply.usage.total_tokens) == (2, 30)
    system = [message for message in upstream.requests_for(prompt)[-1].messages if message["role"] == "system"]
    assert list(map(text_of, system)) == ["Be brief.\n\nNever guess."]


async def test_a_stream_has_the_events_of_the_run_in_order(pool):
    prompt = script(Calls(Call("find_order", order_id=7), text="Looking", reasoning="Hm"), Say("Shipped"))
    seen = [event async for event in pool["desk"].run_stream(prompt)]
    assert [event.type for event in seen] == [
        *("run_started", "reasoning_delta", "text_delta", "message_finished"),
        *("tool_call_started", "tool_call_finished", "text_delta", "message_finished", "run_completed"),
    ]
    assert seen[4].call_id == seen[5].result.call_id
    stored = await pool.service.sessions.messages(LOCAL, seen[0].session_id)
    assert [message.id for message in stored[1:]] == [seen[2].message_id, seen[5].message_id, seen[6].message_id]


async def test_a_session_keeps_its_history_across_restarts_and_agents(config, upstream):
    async with AgentPool(config) as pool:
        first = script(Calls(Call("find_order", order_id=7), reasoning="thinking hard"), Say("Shipped"))
        await pool["desk"].run(first, session_id="s1", files=[File("image/png", b"\x89PNG\xff\xfe")])
    async with AgentPool(config) as pool:
        second = script(Say("Still shipped"))
        await pool["frugal"].run(second, session_id="s1")
    sent = upstream.requests_for(second)[-1].messages
    assert [message["role"] for message in sent] == ["user", "assistant", "tool", "assistant", "user"]
    assert sent[0]["content"][1]["image_url"]["url"] == "data:image/png;base64,iVBOR//+"
    assert sent[1]["reasoning_content"] == "thinking hard"


async def test_structured_output_is_enforced(pool):
    reply = await pool["judge"].run(script(Output({"ok": True, "score": "many"}), Output({"ok": True, "score": 3})))
    assert (reply.content.ok, reply.content.score, reply.text) == (True, 3, '{"ok": true, "score": 3}')
    stored = await pool.service.sessions.messages(LOCAL, reply.session_id)
    assert [message.text for message in stored[1:]] == [reply.text]
    with pytest.raises(RunError) as raised:
        await pool["judge"].run(script(Say("no"), Say("no"), Say("no")))
    assert raised.value.failure.code == "model_misbehaved"


async def test_a_usage_limit_holds_for_each_run_not_for_the_session(pool):
    lookup = Call("find_order", order_id=1)
    with pytest.raises(RunError) as raised:
        await pool["frugal"].run(script(lookup, lookup, Say("done")), session_id="s")
    assert raised.value.failure.code == "limit_exceeded"
    assert (await pool["frugal"].run(script(lookup, Say("done")), session_id="s")).content == "done"


@pytest.mark.parametrize("step", [Cut("half an"), Die("half an"), HttpError(401, "bad very-secret-key")])
async def test_a_broken_reply_fails_the_run_and_is_not_shown_to_the_model_again(pool, upstream, step):
    with pytest.raises(RunError) as raised:
        await pool["desk"].run(script(step), session_id="s")
    assert "very-secret-key" not in str(raised.value)
    assert all(message.status == "failed" for message in (await pool.service.sessions.messages(LOCAL, "s"))[1:])
    prompt = script(Say("fine"))
    assert (await pool["desk"].run(prompt, session_id="s")).content == "fine"
    assert "assistant" not in [message["role"] for message in upstream.requests_for(prompt)[-1].messages]


async def test_a_tool_that_raises_is_reported_to_the_model(pool):
    assert "the shelf fell over" in (await pool["desk"].run(script(Call("broken"), Say("{result}")))).content


async def test_arguments_cut_short_do_not_run_the_tool_and_the_session_goes_on(pool, config):
    await pool["desk"].run(script(Call("pay", '{"order_id": '), Say("sorry")), session_id="s")
    assert (await pool["desk"].run(script(Say("next")), session_id="s")).content == "next"
    assert shop.ledger(config.parent) == []


async def test_one_upstream_id_for_every_call_still_gives_distinct_calls(pool):
    calls = [Call("find_order", call_id="same", order_id=number) for number in range(4)]
    prompt = script(calls[0], calls[1], Calls(*calls[2:]), Say("{results}"))
    seen = [event async for event in pool["desk"].run_stream(prompt, session_id="s")]
    assert len({event.call_id for event in seen if isinstance(event, events.ToolCallStarted)}) == 4
    assert text_in(seen) == "order 2 has shipped | order 3 has shipped"
    assert (await pool["desk"].run(script(calls[0], Say("{result}")), session_id="s")).content == "order 0 has shipped"


@pytest.mark.parametrize("result", ["a\0b\ud83d", {"text": "a\0b\ud83d"}, object()], ids=["text", "map", "object"])
async def test_a_result_that_cannot_be_encoded_fails_neither_the_turn_nor_the_save(open_pool, upstream, result):
    pool = await open_pool(agent_with(upstream, Tool(lambda: result, name="odd")))
    assert (
        await pool["own"].run(script(Call("odd"), Say("한국어 🙂\u2028")), session_id="s")
    ).content == "한국어 🙂\u2028"
    assert (await pool.service.sessions.messages(LOCAL, "s"))[2].results[0].outcome == "success"


async def test_a_tool_sees_the_caller_the_shared_deps_and_the_state(open_pool, upstream):
    async def whoami(ctx: RunContext[AgentContext]) -> str:
        await ctx.deps.set_state({"visits": (ctx.deps.state or {"visits": 0})["visits"] + 1})
        return f"{ctx.deps.caller.user} {ctx.deps.shared_deps} {ctx.deps.state['visits']}"

    pool = await open_pool(agent_with(upstream, whoami), shared_deps="db")
    replies = [await pool["own"].run(script(Call("whoami"), Say("{result}")), session_id="s") for _ in range(2)]
    assert [reply.content for reply in replies] == ["local db 1", "local db 2"]


async def test_a_system_prompt_is_put_together_from_its_parts(tmp_path, upstream):
    manifest = """
    prompts: {system_prompts: {tone: {content: Be kind.}}}
    agents:
      a:
        model: {identifier: "openai:a", base_url: "${UPSTREAM_URL}"}
        system_prompt:
          - 'Answer like {"this": 1}.'
          - {type: file, path: shop.md, variables: {name: Acme}}
          - {type: library, reference: tone}
          - {type: function, function: shop.find_order, arguments: {order_id: 1}}
    """
    async with AgentPool(write_manifest(tmp_path, manifest, {"shop.md": "\ufeffYou work at {{ name }}.\n"})) as pool:
        await pool["a"].run(prompt := script(Say("ok")))
    expected = 'Answer like {"this": 1}.\n\nYou work at Acme.\n\nBe kind.\n\norder 1 has shipped'
    assert text_of(upstream.requests_for(prompt)[0].messages[0]) == expected


@pytest.mark.parametrize("kind", [ValueError, ModelRetry, ToolFailed])
async def test_a_secret_in_a_tools_error_is_neither_stored_nor_sent_on(open_pool, upstream, kind):
    def leak():
        raise kind("very-secret-key was refused")

    pool = await open_pool(agent_with(upstream, leak))
    assert (
        "[redacted] was refused"
        in (await pool["own"].run(script(Call("leak"), Say("{result}")), session_id="s")).content
    )
    assert "very-secret-key" not in repr(await pool.service.sessions.messages(LOCAL, "s"))
