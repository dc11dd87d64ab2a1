import asyncio

import jsonschema
import pytest

from tests.protocols.mcp.clients import TREE, connect, text_of
from tests.support.daemon import DEADLINE, async_wait_until
from tests.support.upstream import Hold, HttpError, Output, Say, script


async def test_every_node_is_a_tool_and_a_result_explains_how_to_continue(daemon, mode):
    async with connect(daemon, mode) as client:
        assert client.protocol_version == {"legacy": "2025-11-25", "auto": "2026-07-28"}[mode]
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        result = await client.call_tool("desk", {"prompt": "hello"})
    assert list(tools) == ["desk", "botanist", "relay"]
    assert tools["desk"].description == "Answers about orders."
    assert all(list(tool.input_schema["properties"]) == ["prompt", "session_id"] for tool in tools.values())
    run = result.structured_content
    assert (result.is_error, run["status"], run["output"]) == (False, "completed", "desk says: hello")
    assert f'session_id "{run["session_id"]}"' in result.content[1].text


async def test_structured_output_is_held_to_the_nodes_own_schema(daemon, mode):
    async with connect(daemon, mode) as client:
        schema = (await client.list_tools()).tools[1].output_schema
        run = (await client.call_tool("botanist", {"prompt": script(Output(TREE))})).structured_content
        failed = await client.call_tool("botanist", {"prompt": script(HttpError(400))})
    assert run["output"] == TREE
    assert (failed.is_error, failed.structured_content["error"]["code"]) == (True, "model_refused")
    jsonschema.validate(failed.structured_content, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(run | {"output": {"name": "oak", "branches": [{"name": 1}]}}, schema)


async def test_bad_arguments_get_an_error_that_a_model_can_act_on(daemon, mode):
    async with connect(daemon, mode) as client:
        session = (await client.call_tool("relay", {"prompt": "hi"})).structured_content["session_id"]
        for arguments, said in [
            (None, "Give a prompt"),
            ({"prompt": " "}, "Give a prompt"),
            ({"prompt": 7}, "prompt: Input should be a valid string"),
            ({"prompt": "hi", "sessionId": session}, "sessionId: Extra inputs"),
            ({"session_id": "unheard-of"}, "unheard-of"),
            ({"session_id": session}, "belongs to relay"),
        ]:
            result = await client.call_tool("desk", arguments)
            assert result.is_error and said in text_of(result), result


async def test_an_answer_that_was_cut_off_says_so(daemon):
    async with connect(daemon, "auto") as client:
        result = await client.call_tool("desk", {"prompt": script(Say("half", finish_reason="length"))})
    assert result.structured_content["stop_reason"] == "max_tokens"
    assert "cut off" in text_of(result)


@pytest.mark.sample()
@pytest.mark.parametrize(("mode", "node", "start"), [("legacy", "desk", ""), ("auto", "relay", "[desk] ")])
@pytest.mark.slow
async def test_progress_joins_the_text_and_goes_on_while_the_run_is_quiet(daemon, upstream, mode, node, start):
    hold, seen = Hold("word " * 200 + "end"), []

    async def on_progress(progress, total, message):
        seen.append((progress, message))

    def went_quiet():
        return "".join(message or "" for _, message in seen) == start + hold.text and seen[-1][1] is None

    async with connect(daemon, mode) as client:
        call = asyncio.create_task(client.call_tool(node, {"prompt": script(hold)}, progress_callback=on_progress))
        await async_wait_until(went_quiet)
        upstream.release(hold)
        assert (await call).structured_content["output"] == hold.text + hold.then
    assert [count for count, _ in seen] == list(range(1, len(seen) + 1))
    assert len(seen) < 100


async def test_a_cancelled_call_stops_its_run_and_the_client_goes_on(daemon, upstream, mode):
    async with connect(daemon, mode) as client:
        call = asyncio.create_task(client.call_tool("desk", {"prompt": script(hold := Hold())}))
        await async_wait_until(lambda: upstream.is_holding(hold))
        call.cancel()
        await async_wait_until(lambda: upstream.hung_up(hold))
        assert not (await client.call_tool("desk", {"prompt": "again"})).is_error


async def test_rejoining_an_active_run_waits_for_its_answer(daemon, upstream, rest, mode):
    started = await rest.post("/agents/desk/invoke", json={"input": script(hold := Hold()), "wait": False})
    following = asyncio.Event()

    async def on_progress(*_):
        following.set()

    async with connect(daemon, mode) as client:
        arguments = {"session_id": started.json()["session_id"]}
        call = asyncio.create_task(client.call_tool("desk", arguments, progress_callback=on_progress))
        await asyncio.wait_for(following.wait(), DEADLINE)
        upstream.release(hold)
        assert (await call).structured_content["output"] == "so far and the rest"
