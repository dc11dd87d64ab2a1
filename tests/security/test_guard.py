"""The checks on every request. The app is called in this process, so that a peer's address can be made up."""

import asyncio

import httpx2
import pytest
from starlette.responses import JSONResponse
from starlette.routing import Route, WebSocketRoute

from agentpool import AgentPool
from agentpool_server.app import assemble
from agentpool_server.security import request_limits
from agentpool_server.shared.web import ProtocolRoutes, caller_of

MANIFEST = {
    "agents": {"a": {"model": "scripted"}},
    "server": {"public_url": "https://pool.example", "allowed_hosts": ["inside.example"], "max_body_size": 100},
}


async def whoami(request):
    caller = caller_of(request)
    return JSONResponse({"user": caller.user, "admin": caller.is_admin, "size": len(await request.body())})


async def accept(websocket):
    await websocket.accept()


def app(allow_anonymous=False):
    protocol = ProtocolRoutes(
        prefixes=("/test",),
        routes=[Route("/test/me", whoami, methods=["GET", "POST"]), WebSocketRoute("/test/socket", accept)],
        error=lambda status, message: JSONResponse({"own shape": message}, status),
        addresses=lambda base: [],
    )
    return assemble(AgentPool(MANIFEST), [protocol], allow_anonymous=allow_anonymous)


async def call(path="/test/me", *, peer="127.0.0.1", allow_anonymous=False, content=None, **headers):
    transport = httpx2.ASGITransport(app(allow_anonymous), client=(peer, 50000))
    async with httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1:8000") as client:
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return await client.request("POST" if content else "GET", path, headers=headers, content=content)


@pytest.mark.parametrize("host", ["127.0.0.1:8000", "localhost:8000", "LOCALHOST", "[::1]:8000"])
async def test_a_loopback_caller_is_the_local_user_and_no_admin(host):
    response = await call(host=host, origin=f"http://{host}")
    assert response.json() == {"user": "local", "admin": False, "size": 0}


@pytest.mark.parametrize("path", ["/test/me", "/health", "/readiness", "/nowhere"])
@pytest.mark.parametrize(
    "headers",
    [
        {"host": "page.example:8000"},
        {"host": "localhost.page.example"},
        {"host": "[oops"},
        {"origin": "https://page.example"},
        {"origin": "http://127.0.0.1:3000"},
        {"origin": "null"},
    ],
)
async def test_a_web_page_is_refused_on_every_path(path, headers):
    assert (await call(path, **headers)).status_code == 403


@pytest.mark.parametrize(("origin", "answer"), [(b"https://page.example", "close"), (b"http://localhost", "accept")])
async def test_a_websocket_passes_the_same_checks(origin, answer):
    sent = []

    async def receive():
        return {"type": "websocket.connect"}

    async def send(message):
        sent.append(message["type"])

    headers = [(b"host", b"localhost"), (b"origin", origin)]
    await app()({"type": "websocket", "path": "/test/socket", "headers": headers}, receive, send)
    assert sent == [f"websocket.{answer}"]


@pytest.mark.parametrize(
    "headers",
    [
        {"x_forwarded_for": "127.0.0.1"},
        {"host": "inside.example"},
        {"host": "pool.example", "origin": "https://pool.example"},
    ],
)
async def test_a_caller_behind_a_proxy_is_never_an_admin(headers):
    assert (await call(**headers)).json() == {"user": "anonymous", "admin": False, "size": 0}


async def test_another_machine_is_refused_unless_anonymous_callers_are_allowed():
    assert (await call(peer="192.0.2.7")).status_code == 403
    assert (await call(peer="192.0.2.7", allow_anonymous=True)).json()["admin"] is False


async def test_a_body_over_the_limit_is_refused_in_the_protocols_own_shape():
    async def chunks():
        for _ in range(3):
            yield b"x" * 50

    assert (await call(content=b"x" * 100)).json()["size"] == 100
    for content in (b"x" * 101, chunks()):
        response = await call(content=content)
        assert (response.status_code, list(response.json())) == (413, ["own shape"])


async def test_a_pool_that_is_not_running_is_healthy_but_not_ready():
    assert [(await call(path)).status_code for path in ("/health", "/readiness")] == [200, 503]


async def test_a_body_without_a_content_length_is_limited_too():
    async def as_over_http2(scope, receive, send):
        await app()({**scope, "headers": [(b"host", b"localhost")]}, receive, send)

    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(as_over_http2)) as client:
        assert (await client.post("http://localhost/test/me", content=b"x" * 101)).status_code == 413


@pytest.mark.parametrize(("shares", "other_status"), [(2, 200), (1, 429)])
async def test_unfinished_bodies_are_limited_for_each_caller_and_in_all(monkeypatch, shares, other_status):
    monkeypatch.setattr(request_limits, "SMALL_BODY", 20)
    monkeypatch.setattr(request_limits, "MIN_UPLOAD_SHARE", 200)
    monkeypatch.setattr(request_limits, "UPLOAD_SHARES", shares)
    served, sent, finish = app(), asyncio.Semaphore(0), asyncio.Event()

    async def upload(size, *, stalls=False, **headers):
        async def body():
            yield b"x" * size
            if stalls:
                sent.release()
                await finish.wait()

        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(served), headers=headers) as client:
            return (await client.post("http://127.0.0.1/test/me", content=body())).status_code

    stalled = [asyncio.create_task(upload(100, stalls=True)) for _ in range(2)]
    for _ in stalled:
        await sent.acquire()
    assert [await upload(50), await upload(20), await upload(50, via="a proxy")] == [429, 200, other_status]
    finish.set()
    assert [*await asyncio.gather(*stalled), await upload(100)] == [200] * 3
