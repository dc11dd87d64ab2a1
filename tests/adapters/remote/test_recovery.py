"""What failed one turn of a remote agent does not fail the next."""

import json

import pytest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from agentpool.messages import File, Message
from tests.adapters.remote.servers import app_of, served
from tests.adapters.remote.turns import failure_of
from tests.support.runs import outcome_of, submit

ZIP = File("application/zip", b"PK", name="a.zip")


@pytest.fixture(scope="module")
def url():
    """Both agents refuse a zip, and answer with all that they were sent."""
    contexts = []

    async def card(request):
        interface = {"url": "http://127.0.0.1/a2a", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        return JSONResponse({"supportedInterfaces": [interface], "defaultInputModes": ["text/plain"]})

    async def a2a(request):
        call = await request.json()
        message = call["params"]["message"]
        if message["parts"][-1].get("text") == "restart":
            contexts.clear()
        if any("raw" in part for part in message["parts"]):
            outcome = {"error": {"code": -32005, "message": "No zips"}}
        elif message.get("contextId") not in (None, *contexts):
            outcome = {"error": {"code": -32602, "message": "Unknown context"}}
        else:
            contexts.append(context := message.get("contextId") or message["messageId"])
            parts = [{"text": json.dumps(message["parts"])}]
            outcome = {"result": {"message": {"messageId": "m", "contextId": context, "parts": parts}}}
        return JSONResponse({"jsonrpc": "2.0", "id": call["id"], **outcome})

    async def agui(request):
        sent = json.dumps((await request.json())["messages"])
        if '"source"' in sent:
            return Response("No zips", 400)
        text = {"type": "TEXT_MESSAGE_CHUNK", "messageId": str(len(sent)), "delta": sent}
        events = text, {"type": "RUN_FINISHED", "threadId": "t", "runId": "r"}
        return Response("".join(f"data: {json.dumps(one)}\n\n" for one in events), media_type="text/event-stream")

    routes = [
        Route("/a2a/.well-known/agent-card.json", card),
        Route("/a2a", a2a, methods=["POST"]),
        Route("/agui", agui, methods=["POST"]),
    ]
    with served(lambda _: app_of(routes)) as url:
        yield url


@pytest.mark.parametrize(("protocol", "key"), [("a2a", "url"), ("agui", "endpoint")])
async def test_a_file_that_was_refused_is_not_sent_again(serving, url, protocol, key):
    async with serving(type=protocol, **{key: f"{url}/{protocol}"}) as pool:
        failed = await outcome_of(pool, await submit(pool, [Message.user("unpack it", ZIP)], "it", session="s"))
        assert "No zips" in failed.error.message
        sent = (await pool["it"].run("hello", session_id="s")).content
    assert all(words in sent for words in ("unpack it", "is left out", "hello"))


async def test_an_a2a_agent_that_lost_its_context_gets_a_new_one_with_the_history(serving, url):
    async with serving(type="a2a", url=f"{url}/a2a") as pool:
        await pool["it"].run("my name is Ada", session_id="s")
        assert "Unknown context" in (await failure_of(pool, "restart", session_id="s")).message
        assert "my name is Ada" in (await pool["it"].run("hello", session_id="s")).content
