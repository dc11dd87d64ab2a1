"""Events that are hard to provoke through a daemon."""

import json

from agentpool.events import MessageRetracted, ReasoningDelta, RunCompleted, TextDelta
from agentpool.messages import ChatMessage, now
from agentpool.records import Run
from agentpool.service import RunSegment
from agentpool_server.protocols.openai.chat.converter import StreamedCompletion, WholeCompletion
from agentpool_server.shared.chat import WITHDRAWN
from tests.support.runs import LOCAL


def test_a_retracted_message_is_dropped_from_a_reply_and_marked_in_a_stream():
    fields = {"node": "desk", "origin": "openai", "prompt": "", "metadata": {}, "detached": False}
    run = Run(id="run", session_id="s", status="running", created_at=now(), **fields)
    whole = WholeCompletion(RunSegment.first(run), LOCAL, "desk")
    streamed = StreamedCompletion(RunSegment.first(run), LOCAL, "desk", with_usage=False)
    for event in (
        ReasoningDelta("s", "a", "Hm."),
        TextDelta("s", "a", "Wr"),
        TextDelta("s", "a", "ong."),
        MessageRetracted("s", "a"),
        TextDelta("s", "b", "Right."),
        RunCompleted("s", "run", ChatMessage("Right.")),
    ):
        whole.add(event, run.cursor)
        streamed.add(event, run.cursor)
    assert whole.body["choices"][0]["message"]["content"] == "Right."
    assert "reasoning_content" not in whole.body["choices"][0]["message"]
    chunks = [json.loads(frame.removeprefix(b"data: ")) for frame in streamed.flush().split(b"\n\n")[:-2]]
    said = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert said == f"Wrong.\n\n{WITHDRAWN}\n\nRight."
