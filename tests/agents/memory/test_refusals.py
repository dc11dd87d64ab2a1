"""Content is left out of a request only if the provider refuses that content."""

import json

import pytest

from agentpool import File, RunError
from agentpool.messages import Message, ToolResult
from agentpool.requests import ClientTool, RunOptions, RunRequest
from tests.agents.memory.tools import FILES
from tests.support.provider import refusal
from tests.support.runs import LOCAL, events_of
from tests.support.strict_provider import FORBIDDEN, PNG, files_in, words_in

PICTURE = File(*FILES["png"])


def call(**arguments):
    return [("call", [json.dumps(arguments)])]


async def test_a_passing_refusal_costs_no_content_and_repeats_no_tool(desk_on):
    desk, api = await desk_on("chat", answers=[call(lines=1), refusal(400, "Bad Request")])
    assert (await desk.run("what is this?", session_id="s", files=[PICTURE])).content == "ok"
    _, refused, repeated = api.accepted
    assert repeated.body == refused.body
    assert words_in(repeated).count("line-00000") == 1
    await desk.run("and now?", session_id="s")
    assert files_in(api.accepted[-1]) == [("image/png", PNG)]


async def test_a_file_is_left_out_if_a_refusal_without_a_cause_comes_again(desk_on):
    desk, api = await desk_on("chat", answers=[refusal(400, "Bad Request")] * 2)
    await desk.run("what is this?", files=[PICTURE])
    assert [len(files_in(request)) for request in api.accepted] == [1, 1, 0]
    assert "You cannot see" in words_in(api.accepted[-1])


@pytest.mark.parametrize("cause", ["Your credit balance is too low", "API key not valid", "Invalid temperature"])
async def test_a_refusal_that_blames_the_account_or_a_setting_fails_at_once(desk_on, cause):
    desk, api = await desk_on("chat", answers=[refusal(400, cause)])
    with pytest.raises(RunError, match=cause):
        await desk.run("what is this?", session_id="s", files=[PICTURE])
    assert len(api.accepted) == 1
    await desk.run("try again", session_id="s")
    assert files_in(api.accepted[-1]) == [("image/png", PNG)]


async def test_the_model_knows_that_a_tool_ran_when_its_result_is_left_out(desk_on):
    desk, api = await desk_on("chat", answers=[call(what="policy")])
    with pytest.raises(RunError, match="content management policy"):
        await desk.run("look it up", session_id="s")
    await desk.run("try again", session_id="s")
    assert "The tool ran and succeeded" in words_in(api.accepted[-1])


async def test_refusals_without_a_cause_never_hide_the_arguments_of_a_call_that_ran(desk_on):
    calls = [*call(what="order 7"), ("call", ['{"what": "unfinis'])]
    desk, api = await desk_on("chat", answers=[calls, *[refusal(400, "Bad Request")] * 20])
    for prompt in ("look it up", "try again"):
        with pytest.raises(RunError, match="Bad Request"):
            await desk.run(prompt, session_id="s")
    assert all("order 7" in words_in(request) for request in api.accepted[1:])
    assert "unfinis" not in words_in(api.accepted[-1])


async def test_arguments_that_the_provider_refuses_give_way_to_a_note(desk_on):
    desk, api = await desk_on("chat", answers=[call(what=FORBIDDEN)])
    with pytest.raises(RunError, match="content management policy"):
        await desk.run("look it up", session_id="s")
    assert (await desk.run("try again", session_id="s")).content == "ok"
    assert "This call was made with arguments" in words_in(api.accepted[-1])


async def test_the_result_of_a_clients_tool_is_not_left_out_of_its_own_turn(desk_on):
    desk, api = await desk_on("chat", answers=[call()], tool="pay")
    options = RunOptions(client_tools=(ClientTool("pay", None, {"type": "object"}),))

    async def last_event(message, session):
        request = RunRequest(node="desk", messages=(message,), caller=LOCAL, session=session, options=options)
        return (await events_of(api.pool, await api.pool.service.runs.submit(request)))[-1]

    (payment,) = (await last_event(Message.user("pay"), "s")).reply.client_calls
    ended = await last_event(Message("tool", (ToolResult(payment.id, "pay", FORBIDDEN),)), "s")
    assert (ended.error.code, len(api.accepted)) == ("model_refused", 1)
    assert (await desk.run("go on", session_id="s")).content == "ok"


@pytest.mark.parametrize(("name", "signature"), [("anthropic", "signed"), ("responses", "sealed")])
async def test_a_stale_signature_is_dropped_and_the_rest_of_the_history_stays(desk_on, name, signature):
    thought = ("reasoning", ["hm"])
    model = {"identifier": "openai:gpt-6-luna"} if name == "responses" else {}
    desk, api = await desk_on(name, model=model, answers=[[thought, *call(lines=1)], [thought, ("text", ["found"])]])
    await desk.run("look it up", session_id="s")
    assert signature in words_in(api.accepted[-1])
    api.answers = [refusal(400, "Invalid `signature` in `thinking` block")]
    for prompt in ("go on", "and now?"):
        assert (await desk.run(prompt, session_id="s")).content == "ok"
        words = words_in(api.accepted[-1])
        assert signature not in words
        assert all(kept in words for kept in ("look it up", "line-00000", "found"))
    assert (len(api.accepted), api.refused) == (5, [])
