"""What a model is shown of a tool's result, and of its own responses."""

import json
import re

import pytest

from agentpool import AnswerNeeded, RunError
from tests.support.provider import Reply, chunks, said
from tests.support.strict_provider import APIS, history_of, words_in
from tests.support.upstream import chunk

pytestmark = pytest.mark.sample("name", size=2)

BIG = [("call", ['{"lines": 20000}'])]  # 220,000 bytes


def kept_of(request):
    """How many bytes of the result the model sees, once the note has been checked."""
    [(kept, total, rest)] = re.findall(
        r"first (\d+) of (\d+) bytes, and the other (\d+) were left out", words_in(request)
    )
    assert (int(total), int(kept) + int(rest)) == (220_000, 220_000)
    assert f"line-{int(kept) // 11 - 1:05}" in words_in(request)
    return int(kept)


@pytest.mark.parametrize("name", APIS)
async def test_a_result_that_overflows_keeps_what_fits_and_says_what_was_left_out(desk_on, name):
    desk, api = await desk_on(name, window=50_000)
    await desk.run("my name is Ada", session_id="s")
    api.answers = [BIG]
    assert (await desk.run("read it", session_id="s")).content == "ok"
    assert 39_000 < kept_of(api.accepted[-1]) < 50_000
    assert "Ada" in words_in(api.accepted[-1])
    refused = len(api.refused)
    assert (await desk.run("and?", session_id="s")).content == "ok"
    assert len(api.refused) == refused


async def test_with_a_known_window_it_is_cut_before_it_is_sent(desk_on):
    desk, api = await desk_on("chat", model={"context_window": 10_000}, answers=[BIG])
    await desk.run("read it")
    assert 30_000 < kept_of(api.accepted[-1]) < 32_000


async def test_a_small_result_beside_a_large_one_stays_whole(desk_on):
    desk, api = await desk_on("chat", window=50_000, answers=[[*BIG, ("call", ['{"lines": 300}'])]])
    await desk.run("read both")
    assert kept_of(api.accepted[-1]) > 35_000
    assert api.accepted[-1].results[1].endswith("line-00299 ")


async def test_a_summary_is_made_of_all_that_the_model_saw(desk_on):
    desk, api = await desk_on("chat", window=20_000, answers=[[("call", ['{"lines": 1000}'])]])
    await desk.run("read it", session_id="s")
    seen = len(api.accepted)
    await desk.run("x" * 12_000, session_id="s")
    assert "line-00999" in "".join(words_in(request) for request in api.accepted[seen:-1])
    assert "THE GIST" in words_in(api.accepted[-1])


async def test_a_session_that_cannot_be_summarised_goes_on_with_a_note_for_the_model(desk_on):
    desk, api = await desk_on("chat", window=3000)
    await desk.run("a" * 2000, session_id="s")
    api.reply = lambda answer: (
        Reply(chunks(chunk(content="THE"), chunk("length"))) if "GIST" in str(answer) else said("ok")
    )
    assert (await desk.run("b" * 2000, session_id="s")).content == "ok"
    assert "The earlier conversation was left out" in words_in(api.accepted[-1])


@pytest.mark.parametrize("name", APIS)
@pytest.mark.parametrize("silence", [[], [("reasoning", ["It is done."])]], ids=["nothing", "reasoning"])
async def test_a_model_that_has_nothing_to_say_after_its_tool_completes_the_run(desk_on, name, silence):
    desk, api = await desk_on(name, answers=[[("call", ['{"lines": 1}'])], silence, silence])
    assert (await desk.run("do it", session_id="s")).content == ""
    assert len(api.accepted) == 2
    api.answers = []
    assert (await desk.run("thanks", session_id="s")).content == "ok"
    assert not api.refused


@pytest.mark.parametrize("before", [[], [[("call", ['{"what": "broken"}'])]]], ids=["no tool", "failed tool"])
async def test_silence_is_a_failure_where_nothing_was_done(desk_on, before):
    desk, _ = await desk_on("chat", answers=[*before, *[[]] * 5])
    with pytest.raises(RunError, match="no usable answer"):
        await desk.run("do it")


def from_model(request):
    return [m for m in history_of(request) if m.get("role", "assistant") == "assistant" and "output" not in m]


@pytest.mark.parametrize("name", ["chat", "responses", "anthropic"])
async def test_an_agent_with_an_output_type_replays_its_reasoning_turns_unchanged(desk_on, name):
    desk, api = await desk_on(name, agent={"output_type": "Verdict"})

    def verdict():
        tools = json.dumps(api.accepted[0].body.get("tools"))
        if "final_result" in tools:
            return api.reply([("reasoning", ["So."]), ("text", ["Here."]), ("call", ['{"ok":true}'])], "final_result")
        return api.reply([("reasoning", ["So."]), ("text", ['{"ok":true}'])])

    first = [("reasoning", ["Think."]), ("text", ["Let me look."]), ("call", ['{"lines":1}'])]
    api.answers = [first, api.reply([("reasoning", ["More."]), ("text", ["One more."]), ("call", ["{}"])], "gated")]
    with pytest.raises(AnswerNeeded) as waiting:
        await desk.run("judge", session_id="s")
    live = from_model(api.accepted[-1])
    api.answers = [verdict(), verdict()]
    reply = await api.pool.approve(waiting.value.interrupts[0].id)
    resumed = from_model(api.accepted[-1])
    assert resumed[: len(live)] == live
    assert "One more." in json.dumps(resumed)
    assert reply.text == '{"ok": true}'

    await desk.run("again", session_id="s")
    later = from_model(api.accepted[-1])
    assert later[: len(resumed)] == resumed
    last = json.dumps(later[len(resumed) :])
    assert "So." in last or "sealed" in last
    assert last.count("true") == 1
    assert not api.refused


async def test_an_agent_whose_text_middleware_withholds_replays_its_reasoning_turns_unchanged(desk_on):
    first = [("reasoning", ["Think."]), ("text", ["Let me look."]), ("call", ['{"lines":1}'])]
    middleware = [{"after": "tests.agents.memory.tools.signed"}]
    desk, api = await desk_on("anthropic", agent={"middleware": middleware}, answers=[first])
    assert "Let me look." not in str([event async for event in desk.run_stream("look", session_id="s")])
    [live] = from_model(api.accepted[-1])
    await desk.run("again", session_id="s")
    assert from_model(api.accepted[-1])[0] == live
