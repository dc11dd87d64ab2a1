import asyncio
import ssl
import time
from base64 import b64encode

import httpx2
import pytest
import trustme

from agentpool import AgentPool
from agentpool.events import RunCompleted
from agentpool.models.lowlevel import transport
from agentpool.models.lowlevel.clients import http_client
from tests.models.lowlevel.formats import FORMATS, model
from tests.models.lowlevel.provider import HANG_UP, STREAM, framed, provider, proxy, streamed
from tests.models.lowlevel.test_stream_tap import WORDS, gated_reply, read_each_delta
from tests.support.runs import events_of, submit

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


@pytest.fixture
def certify(tmp_path, monkeypatch):
    """Makes a server's TLS context, under an authority that SSL_CERT_FILE names."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

    def certify(host="127.0.0.1", by=authority):
        by.issue_cert(host).configure_cert(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        return context

    return certify


async def post(server, client=None, scheme="http", **options):
    if client:
        return await client.post(f"{scheme}://127.0.0.1:{server.port}/path?q=1", json={}, **options)
    async with http_client() as client:
        return await post(server, client, scheme, **options)


@pytest.mark.sample("name")
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("proxy_scheme", [None, "http", "https"])
async def test_text_bypasses_the_sdk_through_tls_and_proxies(name, proxy_scheme, certify, bypassed, monkeypatch):
    async with provider(certify()) as server, proxy(server, certify() if proxy_scheme == "https" else None) as gate:
        if proxy_scheme:
            monkeypatch.setenv("HTTPS_PROXY", f"{proxy_scheme}://ann:s%40cret@127.0.0.1:{gate.port}")
        reply, gates = gated_reply(FORMATS[name]([("text", WORDS)]), WORDS)
        server.replies = [reply]
        manifest = {"agents": {"desk": {"model": model(name, f"https://127.0.0.1:{server.port}")}}}
        async with AgentPool(manifest, db="memory") as pool:
            run = await submit(pool, "Count.")
            assert await read_each_delta(pool, run, gates) == WORDS
            assert len(bypassed) == 3
            gates[-1].set()
            assert isinstance((await events_of(pool, run))[-1], RunCompleted)
    assert (server.connections, gate.connections) == (1, int(bool(proxy_scheme)))
    assert "proxy-authorization" not in server.heads[0].lower()
    for head in gate.heads:
        assert head.startswith(f"CONNECT 127.0.0.1:{server.port} ")
        assert f"Proxy-Authorization: Basic {b64encode(b'ann:s@cret').decode()}\r\n" in head


async def test_a_tunnel_is_used_again(certify, monkeypatch):
    monkeypatch.setattr(transport, "IDLE_SECONDS", 60)
    async with provider(certify()) as server, proxy(server) as gate:
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{gate.port}")
        server.replies = [[OK], [OK]]
        async with http_client() as client:
            assert [(await post(server, client, "https")).text for _ in range(2)] == ["ok", "ok"]
    assert gate.connections == 1


async def test_a_plain_request_goes_to_the_proxy_with_its_whole_address(monkeypatch):
    async with provider() as server, proxy(server) as gate:
        monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{gate.port}")
        server.replies = [[OK]]
        assert (await post(server)).text == "ok"
    assert gate.heads[0].startswith(f"POST http://127.0.0.1:{server.port}/path?q=1 ")


async def test_no_proxy_is_honoured(certify, monkeypatch):
    async with provider(certify()) as server, proxy(server) as gate:
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{gate.port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        server.replies = [[OK]]
        assert (await post(server, scheme="https")).text == "ok"
    assert not gate.connections


async def test_a_proxy_that_refuses_is_an_error(certify, monkeypatch):
    async with provider(certify()) as server, proxy(server, refuse=True) as gate:
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{gate.port}")
        with pytest.raises(httpx2.ProxyError, match="407"):
            await post(server, scheme="https")


@pytest.mark.parametrize("proxied", [False, True])
@pytest.mark.parametrize("fault", [{"host": "other.invalid"}, {"by": trustme.CA()}], ids=["host", "authority"])
async def test_a_wrong_certificate_is_refused(fault, proxied, certify, monkeypatch):
    async with provider(certify(**fault)) as server, proxy(server) as gate:
        if proxied:
            monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{gate.port}")
        with pytest.raises(httpx2.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            await post(server, scheme="https")
    assert not server.heads


async def test_a_busy_event_loop_is_not_taken_for_a_slow_server():
    async def hog():
        while True:
            time.sleep(0.02)  # noqa: ASYNC251
            await asyncio.sleep(0)

    async with provider() as server, httpx2.AsyncClient(transport=transport.HttpTransport()) as client:
        server.replies = [[OK]]
        hogging = asyncio.create_task(hog())
        try:
            timeout = httpx2.Timeout(None, connect=0.01)
            assert (await client.post(f"http://127.0.0.1:{server.port}", json={}, timeout=timeout)).status_code == 200
        finally:
            hogging.cancel()


async def test_a_server_that_never_shakes_hands_times_out():
    async with provider() as server:
        with pytest.raises(httpx2.ConnectTimeout):
            await post(server, scheme="https", timeout=0.1)


@pytest.mark.parametrize(
    "reply",
    [
        [step for byte in OK for step in (bytes([byte]), 3)],
        [b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n", 5, OK],
        [b"HTTP/1.0 200 OK\r\n\r\no", 5, b"k", 5, HANG_UP],
        [STREAM, framed(b"ok"), b"0\r\nTrailer: yes\r\n\r\n"],
    ],
    ids=["byte by byte", "after a hint", "until the end of the connection", "with a trailer"],
)
async def test_every_framing_is_read(reply):
    async with provider() as server:
        server.replies = [reply]
        response = await post(server)
    assert (response.status_code, response.text, response.headers.get("link")) == (200, "ok", None)


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ([HANG_UP], httpx2.RemoteProtocolError),
        ([OK[:-1], 5, HANG_UP], httpx2.RemoteProtocolError),
        ([STREAM, framed(b"o"), 5, HANG_UP], httpx2.RemoteProtocolError),
        ([b"SSH-2.0-OpenSSH\r\n"], httpx2.RemoteProtocolError),
        ([b"HTTP/1.1 200 OK\r\nLong: " + b"x" * 200_000], httpx2.RemoteProtocolError),
        ([], httpx2.ReadTimeout),
        ([STREAM, framed(b"o")], httpx2.ReadTimeout),
    ],
)
async def test_a_broken_answer_is_an_error(reply, error):
    async with provider() as server:
        server.replies = [reply]
        with pytest.raises(error):
            await post(server, timeout=httpx2.Timeout(30, read=0.1 if error is httpx2.ReadTimeout else 30))


@pytest.mark.parametrize(
    ("first", "idle_seconds", "connections"),
    [
        ([OK], 60, 1),
        ([OK], 0, 2),
        ([OK.replace(b"OK\r\n", b"OK\r\nConnection: close\r\n")], 60, 2),
        ([OK + OK.replace(b"ok", b"no")], 60, 2),
    ],
    ids=["kept", "expired", "told to close", "answered twice"],
)
async def test_a_connection_is_reused_only_if_it_is_healthy(first, idle_seconds, connections, monkeypatch):
    monkeypatch.setattr(transport, "IDLE_SECONDS", idle_seconds)
    async with provider() as server, http_client() as client:
        server.replies = [first, [OK]]
        assert [(await post(server, client)).text for _ in range(2)] == ["ok", "ok"]
    assert server.connections == connections


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_an_idle_connection_that_the_server_has_just_closed_is_not_used(scheme, certify, monkeypatch):
    monkeypatch.setattr(transport, "CHECK_AFTER_SECONDS", 0)
    async with provider(certify() if scheme == "https" else None) as server, http_client() as client:
        server.replies = [[OK]] * 3
        for _ in range(2):
            await post(server, client, scheme)
        assert server.connections == 1
        server.hang_up()
        assert (await post(server, client, scheme)).text == "ok"
    assert (server.connections, len(server.heads)) == (2, 3)


async def test_a_header_cannot_smuggle_in_another():
    async with provider() as server:
        with pytest.raises(httpx2.LocalProtocolError) as raised:
            await post(server, headers={"Authorization": "secret\r\nX-Other: 1"})
    assert not server.connections
    assert "secret" not in str(raised.value)


async def test_a_reader_that_lags_holds_a_bounded_part_of_the_body():
    async with provider() as server, http_client() as client:
        server.replies = [streamed([b"x" * 100_000] * 80)]
        sizes = []
        async with client.stream("POST", f"http://127.0.0.1:{server.port}", json={}) as response:
            async for piece in response.aiter_raw():
                sizes.append(len(piece))
                for _ in range(100):
                    await asyncio.sleep(0)
    assert sum(sizes) == 8_000_000
    assert max(sizes) < 3 * transport.MAX_UNREAD_BYTES


async def test_the_read_timeout_counts_from_the_last_piece(monkeypatch):
    loop, clock = asyncio.get_running_loop(), [0]
    now = loop.time
    monkeypatch.setattr(loop, "time", lambda: now() + clock[0])
    gates, pieces = [asyncio.Event() for _ in range(3)], []

    def send_after_six_seconds(gate):
        clock[0] += 6
        gate.set()

    async with provider() as server, http_client() as client:
        server.replies = [[STREAM, *(step for gate in gates for step in (framed(b"x"), gate)), framed(b"")]]
        async with client.stream("POST", f"http://127.0.0.1:{server.port}", json={}, timeout=10) as response:
            async for piece in response.aiter_raw():
                loop.call_soon(send_after_six_seconds, gates[len(pieces)])
                pieces.append(piece)
    assert pieces == [b"x"] * 3
