"""Any log gives a legal stream on AG-UI, A2A, OpenCode and REST."""

from contextlib import suppress

import pytest
from a2a.types import StreamResponse, Task, TaskStatusUpdateEvent
from ag_ui.core import RunAgentInput
from google.protobuf.json_format import MessageToJson, ParseDict
from sse_starlette import EventSourceResponse

from agentpool import events as ev
from agentpool.errors import Unavailable
from agentpool.messages import Message, now
from agentpool.records import Cursor, Session
from agentpool_server.protocols.a2a.converter import A2aFrameWriter, TaskStream
from agentpool_server.protocols.agui.converter import AguiConverter
from agentpool_server.protocols.opencode.feed import OpenCodeConverter
from agentpool_server.rest_api.runs import RestEventConverter
from tests.properties.logs import ROOT, said
from tests.properties.streams import body_of, ending_of, for_any_log, frames_in, stream
from tests.protocols.a2a.client import answer_of, assemble, state_of
from tests.protocols.agui.client import Agent, cancelled, node_client, user
from tests.protocols.opencode.client import Client, text_of, tools_in
from tests.support.runs import LOCAL

AGUI_OUTCOMES = {"waiting": "interrupt", "cancelled": "cancelled", "failed": "error", "cut": "error"}
A2A_STATES = {"waiting": "input_required", "cancelled": "canceled", "failed": "failed"}


@pytest.fixture(scope="module")
async def npm():
    async with node_client() as client:
        yield client


@for_any_log
async def test_the_agui_client_accepts_each_run_and_ends_up_with_each_message_once(npm, log):
    agent, held, resume = Agent(npm, "http://127.0.0.1/unused"), [user("hi")], []
    for run, events in log.segments():
        asked = RunAgentInput(thread_id=agent.thread, run_id="r", messages=held)
        body = await stream(log, run, AguiConverter(asked, run, LOCAL, {}))
        seen = await agent.run(messages=held, frames=body, runId="r", resume=resume)
        assert seen.outcome == AGUI_OUTCOMES.get(ending_of(events), "success")
        assert frames_in(body)[-1]["data"]["type"] == seen.last["type"]
        for kind in "TEXT_MESSAGE", "REASONING_MESSAGE", "TOOL_CALL":
            assert len(seen.of(f"{kind}_START")) == len(seen.of(f"{kind}_END"))
        assert len(seen.of("STEP_STARTED")) == len(seen.of("STEP_FINISHED"))
        assert len(seen.of("SUBAGENT_STARTED")) == len(seen.of("SUBAGENT_FINISHED") + seen.of("SUBAGENT_ERROR"))
        held, resume = seen.messages, [cancelled(interrupt) for interrupt in seen.interrupts]
    for session in {event.session_id for event in log.events}:
        own = [m for m in held if m["role"] == "assistant" and m.get("subagentRunId", ROOT) == session]
        assert [(m["id"], m["content"]) for m in own if m.get("content")] == list(said(log.events, session).items())
    results = [event.result.call_id for event in log.events if isinstance(event, ev.ToolCallFinished)]
    assert sorted(m["toolCallId"] for m in held if m["role"] == "tool") == sorted(results)
    states = [event.state for event in log.events if isinstance(event, ev.StateChanged)]
    assert seen.state == [{}, *states][-1]


async def a2a_responses(log, run):
    frames = A2aFrameWriter()

    async def rendered():
        """As the SDK does it, which also makes the error that ends a stream that is cut."""
        with suppress(Unavailable):
            async for sent in TaskStream(log, run, LOCAL, structured=False, after=run.cursor).events(
                frames, catch_up=False
            ):
                kind = {Task: "task", TaskStatusUpdateEvent: "status_update"}.get(type(sent), "artifact_update")
                yield {"data": MessageToJson(StreamResponse(**{kind: sent}), indent=None)}

    body = await body_of(frames.wrap(EventSourceResponse(rendered())))
    return [ParseDict(frame["data"], StreamResponse()) for frame in frames_in(body.replace("\r\n", "\n"))]


@for_any_log
async def test_an_a2a_stream_is_a_task_whose_updates_add_up_to_the_answer_and_stop_once(log):
    for run, events in log.segments():
        responses, ending = await a2a_responses(log, run), ending_of(events)
        states = [state_of(response.status_update) for response in responses if response.HasField("status_update")]
        stops = [] if ending == "cut" else [A2A_STATES.get(ending, "completed")]
        assert [state for state in states if state != "working"] == stops
        task = assemble(responses)
        assert ending == "cut" or [state_of(responses[-1].status_update)] == stops
        if stops == ["completed"]:
            assert answer_of(task) == events[-1].reply.text
            assert [r.artifact_update.last_chunk for r in responses].count(True) == 1


@for_any_log
async def test_a_rest_stream_is_the_log_itself_and_resumes_from_any_id(log):
    run = log.run_at(0)
    frames = frames_in(await stream(log, run, RestEventConverter(), through_waits=True))
    cut = ["stream_cut"] * (ending_of(log.events) == "cut")
    assert [frame["event"] for frame in frames] == [*(event.type for event in log.events), *cut]
    if middle := len(log.events) // 2:
        after = Cursor.parse(frames[middle - 1]["id"])
        assert (
            frames_in(await stream(log, run, RestEventConverter(), through_waits=True, after=after)) == frames[middle:]
        )


@for_any_log
async def test_opencode_shows_each_message_once_and_leaves_no_session_busy(log):
    converter, client, sessions = OpenCodeConverter(log.run_at(0), LOCAL, "/work"), Client(None, None), {}

    def begin(id, **fields):
        sessions[id] = Session(id=id, workspace="w", user="u", created_at=now(), updated_at=now(), **fields)
        converter.open(sessions[id], [Message.user("hi")])

    for event, cursor in log.with_cursors():
        if isinstance(event, ev.RunStarted):
            begin(ROOT, metadata={})
        elif isinstance(event, ev.SpawnSessionStart):
            begin(event.child_session_id, parent_id=event.session_id, metadata={"call_id": event.call_id})
        converter.convert(event, cursor)
        if log.breaks_at(cursor.position):
            client.events += [{"type": kind, "properties": dict(fields)} for kind, fields in converter.outgoing]
            converter.outgoing.clear()
    ending = ending_of(log.events)
    assert len(client.heard("session.error", ROOT)) == (
        ending == "failed" or (ending == "cancelled" and bool(sessions))
    )
    for session in sessions:
        answers = [message for message in client.shown(session) if message["info"]["role"] == "assistant"]
        assert [text for text in map(text_of, answers) if text] == list(said(log.events, session).values())
        if ending != "cut":
            assert [heard["status"]["type"] for heard in client.heard("session.status", session)] == ["busy", "idle"]
            assert all("completed" in message["info"]["time"] for message in answers)
            assert {part["state"]["status"] for part in tools_in(answers)} <= {"completed", "error"}
    if sessions and ending != "cut":
        assert client.events[-1] == {"type": "session.idle", "properties": {"sessionID": ROOT}}
