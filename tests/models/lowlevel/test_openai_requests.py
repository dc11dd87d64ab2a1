"""Only a model's first request goes through the OpenAI SDK. The later ones must not differ from it."""

import pytest

from agentpool import AgentPool
from agentpool.events import RunCompleted, RunFailed
from tests.models.lowlevel.formats import FORMATS, model
from tests.models.lowlevel.provider import END, HANG_UP, STREAM, framed, provider, streamed
from tests.models.lowlevel.test_stream_tap import desk
from tests.support.runs import events_of, submit

APIS = ["chat", "responses"]


def hello(name):
    return FORMATS[name]([("text", ["Hello."])])


def refusal(status, message):
    body = b'{"error": {"message": "%b"}}' % message
    return [
        b"HTTP/1.1 %d No\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)
    ]


async def ending(pool):
    return (await events_of(pool, await submit(pool, "Hi, 潮.")))[-1]


@pytest.mark.parametrize("name", APIS)
async def test_a_later_request_has_the_head_and_body_of_the_first(name):
    keys = {"extra_headers": {"X-Team": "tides"}, "extra_body": {"top_k": 3}, "temperature": 0.5, "timeout": 30}
    async with desk(name, **keys) as (pool, server):
        server.replies = [streamed(hello(name))] * 2
        assert [type(await ending(pool)) for _ in range(2)] == [RunCompleted] * 2
    first, later = (sorted(head.lower().split("\r\n")) for head in server.heads)
    assert later == first
    assert {"x-team: tides", "authorization: bearer key"} <= set(later)
    assert server.bodies[1] == server.bodies[0]
    assert server.bodies[1]["top_k"] == 3


@pytest.mark.parametrize(
    ("keys", "variable", "cookies"),
    [
        ({}, "", ["", "host=a", "host=b"]),
        ({"extra_headers": {"Cookie": "user=u"}}, "", ["user=u"] * 3),
        ({}, "cookie: user=u", ["user=u"] * 3),
    ],
    ids=["the server's latest", "the manifest's", "the environment's"],
)
async def test_a_later_request_sends_its_cookie(keys, variable, cookies, monkeypatch):
    def setting(value):
        return [STREAM[:-2] + b"Set-Cookie: host=%b\r\n\r\n" % value, *map(framed, hello("chat")), END]

    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", variable)
    async with provider() as server:
        monkeypatch.setenv("OPENAI_BASE_URL", url := f"http://127.0.0.1:{server.port}")
        server.replies = [setting(b"a"), setting(b"b"), setting(b"c")]
        async with AgentPool({"agents": {"desk": {"model": model("chat", url, **keys)}}}, db="memory") as pool:
            for _ in range(3):
                await ending(pool)
    assert [head.lower().partition("cookie: ")[2][:6] for head in server.heads] == cookies


@pytest.mark.sample("name")
@pytest.mark.parametrize("name", APIS)
@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (refusal(400, b"No such model"), "model_refused"),
        (refusal(429, b"Slow down"), "model_rate_limited"),
        (refusal(503, b"Overloaded"), "model_unavailable"),
        ([HANG_UP], "model_unavailable"),
    ],
    ids=["400", "429", "503", "hang-up"],
)
async def test_a_later_request_fails_as_the_first_does(name, reply, code):
    async with desk(name) as (pool, server):
        server.replies = [reply, streamed(hello(name)), reply]
        first, between, later = [await ending(pool) for _ in range(3)]
    assert (type(first), type(between), type(later)) == (RunFailed, RunCompleted, RunFailed)
    assert later.error == first.error
    assert later.error.code == code
