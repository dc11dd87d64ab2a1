"""A provider or a remote agent that never finishes, and a process that cannot reach one for lack of files."""

import asyncio
import errno
import gzip
import json
from contextlib import AsyncExitStack, closing, suppress
from itertools import count

import pydantic_ai
import pytest
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel

from agentpool import AgentPool, RunError, response_limits
from agentpool.models import bounds
from agentpool.models.lowlevel import transport
from tests.support.daemon import write_manifest
from tests.support.runs import outcome_of, submit

STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n"
PLAIN = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n\r\n"
CHAT, ANTHROPIC = {"identifier": "openai:desk"}, {"identifier": "anthropic:desk"}
RESPONSES = CHAT | {"api_type": "responses"}
GOOGLE, HUGGING_FACE = {"identifier": "google:desk"}, {"identifier": "huggingface:shop/desk"}
GATEWAY = {"identifier": "gateway/openai-chat:desk"}

EMPTY_CANDIDATE = b'data: {"candidates":[{"content":{"role":"model","parts":[{"text":""}]}}]}\n\n'
FIRST_CANDIDATE = EMPTY_CANDIDATE.replace(b'""', b'"half an"')
ANTHROPIC_OPENING = (
    b'event: message_start\ndata: {"type":"message_start","message":{"id":"1","model":"desk","content":[],'
    b'"usage":{"input_tokens":1,"output_tokens":0}}}\n\n'
)
ANTHROPIC_EMPTY = (
    b'event: content_block_delta\ndata: {"type":"content_block_delta","index":0,'
    b'"delta":{"type":"text_delta","text":""}}\n\n'
)


def delta(**fields):
    chunk = {"id": "1", "created": 1, "model": "desk", "choices": [{"index": 0, "delta": fields}]}
    return f"data: {json.dumps(chunk)}\n\n".encode()


def arguments(text, **call):
    return delta(tool_calls=[{"index": 0, "function": {"arguments": text, **call}, "id": (call and "call_1") or None}])


@pytest.fixture
async def failure_from(tmp_path, monkeypatch):
    """Runs an agent against a server that sends `opening`, and then `repeated` without end."""

    async def run(opening, repeated, model=CHAT, *, pause=0, agent=None):
        async def answer(reader, writer):
            with closing(writer), suppress(ConnectionError, asyncio.IncompleteReadError):
                await reader.readuntil(b"\r\n\r\n")
                writer.write(opening)
                while True:
                    writer.write(repeated)
                    await writer.drain()
                    await asyncio.sleep(pause)

        server = await stack.enter_async_context(await asyncio.start_server(answer, "127.0.0.1", 0))
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        monkeypatch.setenv("PYDANTIC_AI_GATEWAY_BASE_URL", url)
        monkeypatch.setenv("PYDANTIC_AI_GATEWAY_API_KEY", "a-gateway-key")
        address = {} if model["identifier"].startswith("gateway/") else {"base_url": url, "api_key": "none"}
        desk = agent | {"endpoint": url} if agent else {"model": model | address}
        limits, resilience = {"max_response_size": "100kB"}, {"retry": {"attempts": 1}}
        manifest = {"agents": {"desk": desk}, "limits": limits, "resilience": resilience}
        async with AgentPool(write_manifest(tmp_path, json.dumps(manifest)), db="memory") as pool:
            return (await outcome_of(pool, await submit(pool, "Hi"))).error

    async with AsyncExitStack() as stack:
        yield run


@pytest.mark.parametrize(
    ("opening", "repeated"),
    [
        (b"", delta(content="word " * 200)),
        (b"", delta(reasoning_content="word " * 200)),
        (arguments('{"text": "', name="write"), arguments("word " * 200)),
        (arguments('{"text": "', name="write"), arguments("<br> " * 200)),
    ],
    ids=["text", "reasoning", "arguments", "markup"],
)
async def test_endless_output_fails_the_run(failure_from, opening, repeated):
    failure = await failure_from(STREAM + opening, repeated)
    assert (failure.code, "limits.max_response_size" in failure.message) == ("limit_exceeded", True)


async def test_a_calls_arguments_count_as_output_through_the_gateway(failure_from):
    failure = await failure_from(STREAM + arguments('{"text": "', name="write"), arguments("word " * 200), GATEWAY)
    assert (failure.code, "limits.max_response_size" in failure.message) == ("limit_exceeded", True)


async def test_a_remote_agents_endless_output_fails_the_run(failure_from):
    event = {"type": "TEXT_MESSAGE_CHUNK", "messageId": "1", "delta": "word " * 200}
    failure = await failure_from(STREAM, f"data: {json.dumps(event)}\n\n".encode(), agent={"type": "agui"})
    assert (failure.code, "limits.max_response_size" in failure.message) == ("limit_exceeded", True)


@pytest.mark.parametrize(
    ("opening", "repeated"),
    [
        (PLAIN + b'{"id": "', b"x" * 2**16),
        (PLAIN.replace(b"200 OK", b"500 Error"), b"x" * 2**16),
        (STREAM, b":" + b"x" * 2**16 + b"\n\n"),
        (PLAIN[:-2] + b"content-encoding: gzip\r\n\r\n" + gzip.compress(b"{" + b" " * 2**22), b""),
    ],
    ids=["json", "error", "comments", "compressed"],
)
async def test_an_endless_body_fails_the_run(failure_from, monkeypatch, opening, repeated):
    monkeypatch.setattr(response_limits, "MAX_BODY_BYTES", 2**20)
    monkeypatch.setattr(response_limits, "MAX_STREAM_BYTES", 2**20)
    assert "its response is over 1 MiB" in (await failure_from(opening, repeated, pause=0.001)).message


@pytest.mark.parametrize(
    ("provider", "opening"),
    [
        ("google", STREAM + b"data: "),
        ("google", PLAIN.replace(b"200 OK", b"500 Error")),
        pytest.param("cohere", STREAM + b"data: ", marks=pytest.mark.soak),
        pytest.param("cohere", PLAIN.replace(b"200 OK", b"500 Error"), marks=pytest.mark.soak),
        pytest.param("huggingface", STREAM + b"data: ", marks=pytest.mark.soak),
    ],
    ids=["google", "google error", "cohere", "cohere error", "huggingface"],
)
async def test_an_endless_body_fails_the_run_with_any_sdk(failure_from, monkeypatch, provider, opening):
    monkeypatch.setattr(response_limits, "MAX_BODY_BYTES", 2**20)
    monkeypatch.setattr(response_limits, "MAX_STREAM_BYTES", 2**20)
    failure = await failure_from(opening, b"x" * 2**16, {"identifier": f"{provider}:shop/desk"}, pause=0.001)
    assert (failure.code, "its response is over 1 MiB" in failure.message) == ("limit_exceeded", True)


@pytest.mark.sample(size=2)
@pytest.mark.parametrize(
    ("model", "opening", "ping"),
    [
        (CHAT, STREAM, b": ping\n\n"),
        (CHAT, STREAM + delta(content="half an"), b": ping\n\n"),
        (CHAT, PLAIN, b" \n"),
        (CHAT, STREAM, delta(role="assistant", content="")),
        (CHAT, STREAM + delta(content="half an"), delta() + b'data: {"id":"1","choices":[]}\n\n'),
        (RESPONSES, STREAM, b'event: keepalive\ndata: {"type":"keepalive","sequence_number":1}\n\n'),
        pytest.param(ANTHROPIC, STREAM, b'event: ping\ndata: {"type": "ping"}\n\n', marks=pytest.mark.soak),
        pytest.param(GOOGLE, STREAM, b"\n", marks=pytest.mark.soak),
        pytest.param(GOOGLE, STREAM, EMPTY_CANDIDATE, marks=pytest.mark.soak),
        pytest.param(HUGGING_FACE, STREAM, delta(role="assistant", content=""), marks=pytest.mark.soak),
        pytest.param(ANTHROPIC, STREAM + ANTHROPIC_OPENING, ANTHROPIC_EMPTY, marks=pytest.mark.soak),
        pytest.param(GOOGLE, STREAM + FIRST_CANDIDATE, EMPTY_CANDIDATE, marks=pytest.mark.soak),
        pytest.param(HUGGING_FACE, STREAM + delta(content="half an"), b": ping\n\n", marks=pytest.mark.soak),
        pytest.param(GATEWAY, STREAM + delta(content="half an"), b": ping\n\n", marks=pytest.mark.soak),
        pytest.param({"identifier": "gateway/anthropic:desk"}, STREAM, b": ping\n\n", marks=pytest.mark.soak),
    ],
    ids=[
        "chat",
        "midway",
        "white space",
        "empty text",
        "empty chunks",
        "responses",
        "anthropic",
        "another SDK",
        "empty google",
        "empty huggingface",
        "empty anthropic",
        "google midway",
        "huggingface midway",
        "gateway midway",
        "anthropic's gateway",
    ],
)
async def test_pings_do_not_extend_the_timeout(failure_from, model, opening, ping):
    failure = await failure_from(opening, ping, model | {"timeout": 0.2}, pause=0.02)
    assert "did not answer in time" in failure.message


async def failure_of_own_model(opening, repeated, pause=0):
    """Runs a user's agent whose model has no HTTP client. It yields `opening`, and then `repeated(n)` without end."""

    async def stream(messages, info):
        for event in opening:
            yield event
        for number in count():
            await asyncio.sleep(pause)
            yield repeated(number)

    pool = AgentPool({"agents": {"echo": {"model": "scripted"}}, "limits": {"max_response_size": "100kB"}}, db="memory")
    pool.register(pydantic_ai.Agent(FunctionModel(stream_function=stream)), name="it")
    async with pool:
        with pytest.raises(RunError) as raised:
            await pool["it"].run("Hi")
    return raised.value.failure


@pytest.mark.parametrize(
    ("repeated", "cause"),
    [
        (lambda n: {n: DeltaToolCall("write", json.dumps({"text": "x" * 10_000}))}, "limits.max_response_size"),
        (lambda n: {n: DeltaThinkingPart(signature="x" * 2**16)}, "its response is over 1 MiB"),
        (lambda n: {0: DeltaThinkingPart(content="")}, "its response is over 1 MiB"),
    ],
    ids=["whole calls", "signatures", "empty deltas"],
)
async def test_an_endless_stream_fails_the_run_without_http(monkeypatch, repeated, cause):
    monkeypatch.setattr(response_limits, "MAX_STREAM_BYTES", 2**20)
    monkeypatch.setattr(bounds, "EVENT_OVERHEAD", 2**12)
    failure = await failure_of_own_model([], repeated)
    assert (failure.code, cause in failure.message) == ("limit_exceeded", True)


@pytest.mark.parametrize(
    ("opening", "pause"),
    [([], 600), ([], 0.02), (["half an"], 600), (["half an"], 0.02)],
    ids=["silent", "empty deltas", "silent midway", "empty deltas midway"],
)
async def test_a_users_own_model_times_out_without_output(monkeypatch, opening, pause):
    monkeypatch.setattr(bounds, "DEFAULT_HTTP_TIMEOUT", 0.1)
    assert "did not answer in time" in (await failure_of_own_model(opening, lambda _: "", pause)).message


@pytest.mark.parametrize("output", [delta(content=" "), delta(role="assistant", content="assistant"), arguments("{")])
def test_the_smallest_output_is_no_ping(output):
    assert not transport._PINGS.fullmatch(delta() + output + delta())


async def test_a_lack_of_files_is_named_and_does_not_open_the_breaker(tmp_path, monkeypatch):
    async def refuse(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    resilience = {"retry": {"attempts": 2, "initial_delay": 0}, "circuit_breaker": {"failures": 1}}
    manifest = {"agents": {"desk": {"model": CHAT | {"base_url": "${UPSTREAM_URL}"}}}, "resilience": resilience}
    async with AgentPool(write_manifest(tmp_path, json.dumps(manifest)), db="memory") as pool:
        with monkeypatch.context() as patch:
            patch.setattr(transport, "start_connection", refuse)
            assert "run out of open files" in (await outcome_of(pool, await submit(pool, "Hi"))).error.message
        assert (await outcome_of(pool, await submit(pool, "Hi"))).reply.text == "desk says: Hi"
