"""Any log gives a legal stream of either OpenAI API. The SDK's own accumulators read it."""

from openai import omit
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from agentpool.service import RunSegment
from agentpool_server.protocols.openai.chat.converter import StreamedCompletion, WholeCompletion
from agentpool_server.protocols.openai.responses.converter import ResponseConverter
from agentpool_server.protocols.openai.responses.request import ResponseRequest
from agentpool_server.protocols.openai.responses.stored import StoredResponse
from agentpool_server.shared.chat import WITHDRAWN
from tests.properties.logs import said
from tests.properties.streams import ending_of, for_any_log, frames_in, stream
from tests.support.runs import LOCAL

FINISH_REASONS = {"max_tokens": "length", "refusal": "content_filter", "client_calls": "tool_calls"}
LAST_EVENTS = {
    **dict.fromkeys(("finished", "client_calls", "waiting"), "response.completed"),
    **dict.fromkeys(("max_tokens", "refusal"), "response.incomplete"),
    **dict.fromkeys(("failed", "cancelled"), "response.failed"),
    "cut": "error",
}
RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)


@for_any_log
async def test_a_chat_stream_has_one_role_and_then_one_finish_reason_or_one_error(log):
    for run, events in log.segments():
        segment, ending = RunSegment.first(run), ending_of(events)
        body = await stream(log, run, StreamedCompletion(segment, LOCAL, "desk", with_usage=True), after=run.cursor)
        assert all(frame.keys() == {"data"} for frame in frames_in(body))
        *chunks, last = [frame["data"] for frame in frames_in(body)]
        state = ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        assert [index for index, choice in enumerate(choices) if "role" in choice["delta"]] == [0]
        *going, reason = [choice["finish_reason"] for choice in choices]
        assert not any(going)
        if ending in ("failed", "cancelled", "cut"):
            assert (reason, bool(last["error"]["message"])) == (None, True)
            continue
        assert (reason, chunks[-1]["choices"], last) == (FINISH_REASONS.get(ending, "stop"), [], "[DONE]")
        streamed = state.current_completion_snapshot.choices[0].message
        assert bool(streamed.tool_calls) == (ending == "client_calls")
        whole = WholeCompletion(segment, LOCAL, "desk")
        for event in events:
            whole.add(event, run.cursor)
        content = whole.body["choices"][0]["message"]["content"]
        assert content.partition("desk wants")[0].startswith("\n\n".join(said(events).values()))
        if said(events) == said(events, with_void=True):
            assert streamed.content == content
        else:
            assert streamed.content.count(WITHDRAWN) == len(said(events, with_void=True)) - len(said(events))


@for_any_log
async def test_a_response_stream_closes_each_item_ends_once_and_resumes_with_the_same_numbers(log):
    for run, events in log.segments():
        segment = RunSegment.first(run)
        stored = StoredResponse(start=segment.start, echo=ResponseRequest(model="desk").echo(), input=[], guidance=[])
        frames = frames_in(await stream(log, run, ResponseConverter(stored, segment, LOCAL, -1), after=run.cursor))
        assert all(frame["event"] == frame["data"]["type"] for frame in frames)
        sent, ending = [frame["data"] for frame in frames], ending_of(events)
        state = ResponseStreamState(input_tools=omit, text_format=omit)
        for event in sent:
            state.handle_event(RESPONSE_EVENT.validate_python(event))
        kinds = [event["type"] for event in sent]
        assert (kinds[0], kinds[-1]) == ("response.created", LAST_EVENTS[ending])
        assert [kind for kind in kinds[:-1] if kind in LAST_EVENTS.values()] == ["error"] * (
            kinds[-1] == "response.failed"
        )
        open_items = check_items(sent)
        if ending == "cut":
            continue
        assert (open_items, [event["sequence_number"] for event in sent]) == ({}, list(range(len(sent))))
        messages = [item for item in sent[-1]["response"]["output"] if item["type"] == "message"]
        assert "".join(item["content"][0]["text"] for item in messages) == "".join(said(events).values())
        middle = len(sent) // 2 - 1
        resumed = frames_in(await stream(log, run, ResponseConverter(stored, segment, LOCAL, middle), after=run.cursor))
        assert resumed[:-1] == frames[middle + 1 : -1]


def check_items(events):
    """Each delta lies inside its item, and adds up to what is then said whole. Returns what was left open."""
    ids, texts = [], {}
    for event in events:
        if event["type"] == "response.output_item.added":
            assert (event["output_index"], event["item"]["id"] in ids, texts) == (len(ids), False, {})
            ids.append(event["item"]["id"])
            texts[ids[-1]] = ""
        elif event["type"] == "response.output_item.done":
            del texts[event["item"]["id"]]
        elif "item_id" in event:
            assert event.get("delta") != "" and ids[event["output_index"]] == event["item_id"]
            texts[event["item_id"]] += event.get("delta", "")
            assert event.get("text") in (None, texts[event["item_id"]])
    return texts
