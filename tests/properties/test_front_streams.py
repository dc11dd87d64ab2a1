"""Any log gives a legal stream of Anthropic's API and of the Vercel AI SDK. Their own clients read it."""

import anthropic
import httpx2
import pytest

from agentpool.service import RunSegment
from agentpool_server.protocols.anthropic.converter import StreamedAnthropicReply
from agentpool_server.protocols.anthropic.request import MessagesRequest
from agentpool_server.protocols.vercel.converter import UiMessageConverter
from agentpool_server.protocols.vercel.request import UiMessage
from tests.properties.logs import said
from tests.properties.streams import ending_of, for_any_log, frames_in, stream
from tests.protocols.vercel.client import Chat, node_client
from tests.support.runs import LOCAL

FAILURES = "failed", "cancelled", "cut"
STOP_REASONS = {"max_tokens": "max_tokens", "refusal": "refusal", "client_calls": "tool_use"}
REQUEST = {
    "model": "desk",
    "max_tokens": 9,
    "messages": [{"role": "user", "content": "hi"}],
    "thinking": {"type": "adaptive"},
}


@pytest.fixture(scope="module")
async def npm():
    async with node_client() as client:
        yield client


async def read_message(body):
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, text=body))
    options = {"api_key": "unused", "base_url": "http://127.0.0.1", "_strict_response_validation": True}
    async with (
        anthropic.AsyncAnthropic(http_client=httpx2.AsyncClient(transport=transport), **options) as client,
        client.messages.stream(**REQUEST) as events,
    ):
        return await events.get_final_message()


@for_any_log
async def test_an_anthropic_stream_closes_each_block_and_has_one_stop_reason_or_one_error(log):
    for run, events in log.segments():
        converter = StreamedAnthropicReply(RunSegment.first(run), LOCAL, MessagesRequest(**REQUEST))
        body, ending = await stream(log, run, converter, after=run.cursor), ending_of(events)
        kinds = [frame["event"] for frame in frames_in(body)]
        assert kinds == [frame["data"]["type"] for frame in frames_in(body)]
        if ending in FAILURES:
            assert (kinds[-1], "message_delta" in kinds) == ("error", False)
            continue
        message = await read_message(body)
        assert kinds.count("content_block_start") == kinds.count("content_block_stop") == len(message.content)
        assert message.stop_reason == STOP_REASONS.get(ending, "end_turn")
        text = "".join(block.text for block in message.content if block.type == "text")
        assert all(passage in text for passage in said(events).values())


@for_any_log
async def test_the_ai_sdk_accepts_each_segment_in_one_message_and_sends_only_answers_by_itself(npm, log):
    chat, continued = Chat(npm, "http://127.0.0.1/unused"), None
    for run, events in log.segments():
        converter = UiMessageConverter(RunSegment.first(run), LOCAL, continued)
        chat.http["frames"] = await stream(log, run, converter, after=run.cursor)
        shown = await (chat.call("sendMessage") if continued else chat.send("hi"))
        last = frames_in(chat.http["frames"])[-2]["data"]
        assert (shown.error, len(shown.messages)) == (last.get("errorText"), 2)
        assert (last["type"] == "error") == (ending_of(events) in FAILURES)
        assert shown.error or not shown.sends_by_itself
        text = "".join(part["text"] for part in shown.parts("text"))
        assert all(passage in text for passage in said(events).values())
        for part in (asked := [] if shown.error else shown.approvals):
            shown = await chat.call("addToolApprovalResponse", {"id": part["approval"]["id"], "approved": True})
        assert shown.sends_by_itself or not asked
        continued = UiMessage(**shown.reply)
