"""Certificates, proxies and redirects between us and a provider."""

import asyncio
import json
import os
import ssl
from contextlib import suppress
from unittest import mock

import pytest
import trustme

from agentpool import AgentPool
from agentpool.events import RunCompleted
from tests.models.lowlevel.formats import FORMATS, model
from tests.models.lowlevel.provider import provider, proxy, streamed
from tests.support.runs import outcome_of, submit

AUTHORITY = trustme.CA()
RETRYING = {"retry": {"attempts": 3, "initial_delay": 0.001}}


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
            os.environ.pop(name, None)
        yield


def tls():
    AUTHORITY.issue_cert("127.0.0.1").configure_cert(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    return context


def hello(api="chat"):
    return streamed(FORMATS[api]([("text", ["Hello."])]))


async def ending(url, api="chat", **keys):
    async with AgentPool({"agents": {"desk": {"model": model(api, url, **keys)}}}, db="memory") as pool:
        return await outcome_of(pool, await submit(pool, "Hi."))


@pytest.mark.parametrize("api", FORMATS)
async def test_a_certificate_that_is_not_trusted_is_named(api):
    async with provider(tls()) as server:
        message = (await ending(f"https://127.0.0.1:{server.port}", api)).error.message
    assert "TLS handshake" in message and "certificate" in message and "SSL_CERT_FILE" in message


async def test_https_to_a_plain_server_is_named():
    async def refuse(reader, writer):
        await reader.read(1)
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1") as server:
        message = (await ending(f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}")).error.message
    assert "TLS handshake failed" in message and "http://" in message


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_proxy_that_wants_credentials_is_named_and_asked_once(scheme):
    async with provider() as server, proxy(server, refuse=True) as gate:
        os.environ["ALL_PROXY"] = f"http://ann:hunter2@127.0.0.1:{gate.port}"
        message = (await ending(f"{scheme}://127.0.0.1:{server.port}", resilience=RETRYING)).error.message
    assert "the proxy wants credentials (HTTP 407)" in message and "hunter2" not in message
    assert len(gate.heads) == 1


@pytest.mark.parametrize("api", FORMATS)
async def test_a_redirect_is_named_with_its_target(api):
    async with provider() as server:
        target = f"http://127.0.0.1:{server.port}/v2"
        server.replies = [
            [f"HTTP/1.1 308 Moved\r\nLocation: {target}?key=hunter2\r\nContent-Length: 0\r\n\r\n".encode()]
        ]
        message = (await ending(f"http://127.0.0.1:{server.port}", api, resilience=RETRYING)).error.message
    assert f"redirects (HTTP 308) to {target};" in message
    assert len(server.heads) == 1


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
async def test_another_programs_ca_bundle_is_trusted(variable, tmp_path):
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
    os.environ[variable] = str(tmp_path / "ca.pem")
    async with provider(tls()) as server:
        server.replies = [hello()]
        assert type(await ending(f"https://127.0.0.1:{server.port}")) is RunCompleted


@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "socks"])
async def test_a_socks_proxy_is_used(scheme):
    ports, over = [], asyncio.Event()

    async def pipe(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def socks(reader, writer):
        await reader.readexactly(3)
        writer.write(b"\x05\x00")
        ports.append(int.from_bytes((await reader.readexactly(10))[-2:]))
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(b"\x05\x00\x00\x01" + bytes(6))
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))
        over.set()

    async with provider() as server, await asyncio.start_server(socks, "127.0.0.1") as gate:
        server.replies = [hello()]
        os.environ["ALL_PROXY"] = f"{scheme}://127.0.0.1:{gate.sockets[0].getsockname()[1]}"
        assert type(await ending(f"http://127.0.0.1:{server.port}")) is RunCompleted
        await asyncio.wait_for(over.wait(), 10)
    assert ports == [server.port]


SCRIPTED = {"type": "scripted", "rules": [{"call": [{"tool": "ping"}], "reply": "{result}"}]}
PING = {"operationId": "ping", "responses": {"200": {"description": "OK"}}}
SPEC = {"openapi": "3.1.0", "info": {"title": "Shop", "version": "1"}, "paths": {"/ping": {"get": PING}}}


@pytest.mark.slow
@pytest.mark.parametrize("client", ["mcp", "openapi", "agui"])
async def test_other_clients_name_a_refused_certificate_and_trust_the_bundle(client, tmp_path):
    async def outcome():
        async with AgentPool({"agents": {"desk": agent}}, db="memory") as pool:
            return repr(await outcome_of(pool, await submit(pool, "Hi.")))

    (spec := tmp_path / "spec.json").write_text(json.dumps(SPEC))
    AUTHORITY.cert_pem.write_to_path(tmp_path / "ca.pem")
    received = []

    async def refuse(reader, writer):
        received.append(await reader.read(65536))
        writer.write(b"HTTP/1.1 404 No\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1", ssl=tls()) as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        agent = {
            "mcp": {"model": SCRIPTED, "mcp_servers": [{"type": "streamable-http", "url": url}]},
            "openapi": {"model": SCRIPTED, "tools": [{"type": "openapi", "spec": str(spec), "base_url": url}]},
            "agui": {"type": "agui", "endpoint": url},
        }[client]
        assert "TLS handshake failed" in await outcome()
        assert not received
        os.environ["REQUESTS_CA_BUNDLE"] = str(tmp_path / "ca.pem")
        assert "TLS" not in await outcome()
        assert received
