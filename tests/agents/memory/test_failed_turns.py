"""After any turn that failed, a plain next message succeeds."""

import asyncio
import json
import random
from contextlib import aclosing, suppress

import pytest

from agentpool import AnswerNeeded, File, InvalidRequest, RunError
from agentpool.events import TextDelta
from tests.agents.memory.tools import FILES
from tests.support.daemon import DEADLINE
from tests.support.provider import Reply, refusal
from tests.support.strict_provider import APIS, FORBIDDEN, words_in

pytestmark = pytest.mark.sample("name", size=2)

WINDOW = 6000
RANDOM_CASES = [
    pytest.param(name, seed, marks=pytest.mark.slow if (name, seed) == ("anthropic", 0) else pytest.mark.soak)
    for name in APIS
    for seed in range(3)
]
on_each_api = pytest.mark.parametrize("name", APIS)


def call(**arguments):
    return [("call", [json.dumps(arguments)])]


def cut(reply, share, then):
    return Reply(reply.body[: int(len(reply.body) * share)], then=then)


def bad_turn(rng, api):
    """A prompt, its files and the model's answers."""
    prompt = rng.choice(["hello", "hello", "hello", "", " \n", "half \ud83d", "nul \0", FORBIDDEN, "x " * WINDOW * 3])
    files = [File(*FILES[kind]) for kind in rng.sample(sorted(FILES), rng.choice([0, 0, 1, 2]))]
    steps = [
        call(what=rng.choice([*FILES, "policy", "surrogate", "broken"])),
        call(what="policy"),
        call(lines=5000),
        call(what=FORBIDDEN),
        call(what="y" * WINDOW * 2),
        [("text", [" \n"]), *call()],
        [("call", ['{"what": "unfinis'])],
        [("call", ["[1]"])],
        api.reply(call(), tool=rng.choice(["no such.tool", "n" * 100, "größe"])),
        api.reply(call(), tool="gated"),
    ]
    endings = [
        refusal(rng.choice([400, 401, 413, 422, 429, 500])),
        cut(api.reply([("reasoning", ["hm"]), ("text", ["so", " far"]), *call(what="a")]), rng.random(), "die"),
        cut(api.reply([("text", ["half \ud83d"]), *call(what="a")]), rng.random(), "end"),
        [("reasoning", ["only thoughts"])],
        [],
        Reply("<html>Bad gateway</html>"),
    ]
    return prompt, files, [*rng.choices(steps, k=rng.randrange(3)), *[rng.choice(endings)] * 20]


@pytest.mark.soak
@pytest.mark.parametrize(("name", "seed"), RANDOM_CASES)
async def test_after_any_failed_turn_a_plain_message_succeeds(desk_on, name, seed):
    rng = random.Random(f"{name}-{seed}")
    desk, api = await desk_on(name, window=WINDOW)
    failures = 0
    for case in range(10):
        session = f"s{case // 2}"
        for _ in range(rng.choice([1, 1, 2])):
            prompt, files, api.answers = bad_turn(rng, api)
            try:
                await desk.run(prompt, session_id=session, files=files)
            except (RunError, AnswerNeeded, InvalidRequest):
                failures += 1
        api.answers = []
        assert (await desk.run(f"plain {case}", session_id=session)).content == "ok", case
        assert f"plain {case}" in words_in(api.accepted[-1])
    assert failures >= 8


@on_each_api
async def test_a_refused_prompt_fails_once_and_the_rest_of_the_session_is_kept(desk_on, name):
    desk, api = await desk_on(name)
    await desk.run("my name is Ada", session_id="s")
    with pytest.raises(RunError, match="content management policy"):
        await desk.run(FORBIDDEN, session_id="s")
    assert (await desk.run("sorry", session_id="s")).content == "ok"
    refused = len(api.refused)
    await desk.run("who am I?", session_id="s")
    assert len(api.refused) == refused
    assert all(words in words_in(api.accepted[-1]) for words in ("Ada", "was left out", "sorry"))


@on_each_api
async def test_an_answer_that_the_provider_refuses_as_history_fails_one_turn(desk_on, name):
    desk, api = await desk_on(name, answers=[[("text", [FORBIDDEN])]])
    await desk.run("my name is Ada", session_id="s")
    with pytest.raises(RunError, match="content management policy"):
        await desk.run("go on", session_id="s")
    assert (await desk.run("who am I?", session_id="s")).content == "ok"
    assert "Ada" in words_in(api.accepted[-1])


@on_each_api
async def test_a_turn_that_failed_for_another_reason_stays_in_the_history(desk_on, name):
    desk, api = await desk_on(name, answers=[call(lines=1), refusal(503)])
    with pytest.raises(RunError):
        await desk.run("look it up", session_id="s")
    await desk.run("go on", session_id="s")
    assert all(words in words_in(api.accepted[-1]) for words in ("look it up", "line-00000"))


@on_each_api
async def test_a_turn_cancelled_after_only_white_space_does_not_break_the_next(desk_on, name):
    desk, api = await desk_on(name)
    whole = api.reply([("text", ["\n", "\n", "LATER"])]).body
    api.answers = [Reply(whole.replace("LATER", "") if name == "google" else whole.partition("LATER")[0], then="hang")]
    with suppress(RunError):
        async with asyncio.timeout(DEADLINE), aclosing(desk.run_stream("hello", session_id="s")) as events:
            async for event in events:
                if isinstance(event, TextDelta):
                    break
    assert (await desk.run("again", session_id="s")).content == "ok"
    assert not api.refused
