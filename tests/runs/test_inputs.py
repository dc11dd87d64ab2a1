import pytest

from agentpool.requests import RunOptions
from tests.support.runs import LOCAL, outcome_of, submit
from tests.support.upstream import Call, Cut, Say, script, text_of


async def send(pool, text, **fields):
    return await outcome_of(pool, await submit(pool, text, session="s", commands=True, **fields))


@pytest.mark.parametrize(
    ("typed", "node", "sent"),
    [
        ("/review a {b}.py", "desk", "Review a {b}.py closely."),
        ("/tally 1 2", "frugal", "Count these.\n\n1 2"),
        ("/etc/hosts is what?", "desk", "/etc/hosts is what?"),
    ],
)
async def test_a_command_becomes_its_prompt(pool, typed, node, sent):
    reply = (await send(pool, typed)).reply
    assert (reply.name, reply.content) == (node, f"desk says: {sent}")


async def test_after_compacting_the_model_sees_the_summary_and_the_store_keeps_everything(pool, upstream):
    await send(pool, "remember the blue kettle")
    summary = (await send(pool, "/compact")).reply.content
    assert "user: remember the blue kettle" in summary
    await send(pool, prompt := script(Call("find_order", order_id=1), Say("ok")))
    shown = [text_of(message) for message in upstream.requests_for(prompt)[0].messages[1:]]
    assert shown == [f"A summary of the conversation so far:\n\n{summary}", prompt]
    assert len(await pool.service.sessions.messages(LOCAL, "s")) == 8


async def test_a_summary_that_breaks_off_changes_nothing(pool, upstream):
    await send(pool, first := script(Cut()))
    assert (await send(pool, "/compact")).type == "run_failed"
    await send(pool, prompt := script(Say("ok")))
    assert text_of(upstream.requests_for(prompt)[0].messages[1]) == first


async def test_a_client_chooses_among_the_manifests_models_only(pool):
    assert (await send(pool, "hi", options=RunOptions(model="other"))).reply.content == "other says: hi"
    assert "Available: house, other" in (await send(pool, "hi", options=RunOptions(model="openai:gpt-5"))).error.message
