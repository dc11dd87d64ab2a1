"""A broken server fails the run with the cause, whichever protocol it should speak."""

import socket

import pytest
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse
from starlette.routing import Route

from tests.adapters.remote.servers import app_of, served
from tests.adapters.remote.turns import failure_of

STREAM = {"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]}


class Stream:
    def __init__(self, body, *, then):
        self._body, self._then = body, then

    async def __call__(self, scope, receive, send):
        await send(STREAM)
        await send({"type": "http.response.body", "body": self._body, "more_body": self._then != "end"})
        while self._then == "hang" and (await receive())["type"] != "http.disconnect":
            pass


FAULTS = {
    "refuses": (PlainTextResponse("wrong key", 401), "model_refused", "it answered with HTTP 401: wrong key"),
    "busy": (PlainTextResponse("", 429), "model_rate_limited", "it answered with HTTP 429."),
    "broken": (HTMLResponse("<h1>Oops</h1>", 502), "model_unavailable", "it answered with HTTP 502."),
    "page": (HTMLResponse("<h1>Welcome</h1>"), "model_misbehaved", "it gave no usable answer"),
    "noise": (Stream(b"data: noise\n\n", then="end"), "model_misbehaved", "it "),
    "empty": (Stream(b"", then="end"), "model_misbehaved", "it cut its stream"),
    "dies": (Stream(b": hello\n\n", then="drop"), "model_misbehaved", "it cut its stream"),
    "hangs": (Stream(b": hello\n\n", then="hang"), "timed_out", "it was silent for 2 s."),
}


@pytest.fixture(scope="module")
def url():
    def build(url):
        async def card(request):
            interface = {"url": f"{url}/{request.path_params['name']}", "protocolBinding": "JSONRPC"}
            return JSONResponse({"supportedInterfaces": [interface], "capabilities": {"streaming": True}})

        routes = [Route(f"/{name}", app) for name, (app, *_) in FAULTS.items()]
        return app_of([*routes, Route("/{name}/.well-known/agent-card.json", card)])

    with served(build) as url:
        yield url


@pytest.fixture(params=[("a2a", "url"), ("agui", "endpoint")], ids=["a2a", "agui"])
def pool_for(request, serving):
    protocol, key = request.param
    return lambda url, **more: serving(type=protocol, **{key: url}, **more)


@pytest.mark.sample("pool_for")
@pytest.mark.parametrize("fault", [*(f for f in FAULTS if f != "hangs"), pytest.param("hangs", marks=pytest.mark.slow)])
async def test_a_faulty_server_fails_the_run_with_the_cause(pool_for, url, fault):
    _, code, told = FAULTS[fault]
    async with pool_for(f"{url}/{fault}", timeout=2 if fault == "hangs" else 60) as pool:
        failure = await failure_of(pool, "hello")
    assert (failure.code, failure.message[: len(told)]) == (code, told), failure


async def test_a_server_that_is_down_fails_only_its_own_runs(pool_for):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        async with pool_for(f"http://me:sesame@{address}/desk?key=sesame") as pool:
            failure = await failure_of(pool, "hello")
            assert "hello" in (await pool["echo"].run("hello")).content
    assert (failure.code, "sesame" in failure.message) == ("model_unavailable", False)
    assert failure.message.startswith(f"it cannot be reached at {address}")


async def test_a_header_that_cannot_be_sent_is_named_and_not_quoted(pool_for, url):
    async with pool_for(f"{url}/empty", headers={"X-Key": "sesame\n"}) as pool:
        failure = await failure_of(pool, "hello")
    assert (failure.code, "X-Key" in failure.message, "sesame" in failure.message) == ("misconfigured", True, False)
