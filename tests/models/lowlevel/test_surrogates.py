"""Some providers cut their deltas between the halves of a surrogate pair."""

import json

import pytest

from agentpool import AgentPool
from tests.models.lowlevel.formats import FORMATS, model
from tests.models.lowlevel.provider import provider, streamed
from tests.support.runs import events_of, submit, text_in


def note(text: str) -> str:
    """Take a note."""
    return f"noted {text}"


async def converse(name, *answers):
    async with provider() as server:
        server.replies = [streamed(FORMATS[name](answer, "note")) for answer in answers]
        desk = {"model": model(name, f"http://127.0.0.1:{server.port}"), "tools": [f"{__name__}.note"]}
        async with AgentPool({"agents": {"desk": desk}}, db="memory") as pool:
            return await events_of(pool, await submit(pool, "Smile.")), server.bodies


@pytest.mark.filterwarnings("ignore:.*snapshot whose arguments differ")  # by the halves alone
@pytest.mark.parametrize("name", FORMATS)
async def test_a_split_pair_reaches_the_client_the_tool_and_the_next_request_whole(name):
    first = [
        ("reasoning", ["Hm \ud83d", "\ude00"]),
        ("text", ["Look", " \ud83d", "\ude00", "!"]),
        ("call", ['{"text": "\ud83d', '\ude00"}']),
    ]
    events, bodies = await converse(name, first, [("text", ["\ud83d", "\ude00"])])
    assert events[-1].reply.text == "😀"
    assert text_in(events) == "Look 😀!😀"
    resent = json.dumps(bodies[1], ensure_ascii=False)
    assert "Look 😀!" in resent and "noted 😀" in resent


async def test_a_half_that_stays_alone_is_replaced():
    events, _ = await converse("chat", [("text", ["a\ud83d", "b\ud83d"])])
    assert text_in(events) == events[-1].reply.text == "a\ufffdb\ufffd"
