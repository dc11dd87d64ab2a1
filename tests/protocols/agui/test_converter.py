"""Events that a scripted model cannot cause, converted and then read by the real client."""

from ag_ui.core import RunAgentInput

from agentpool import events as ev
from agentpool.messages import ChatMessage, now
from agentpool.records import EventRecord, Run
from agentpool_server.protocols.agui.converter import AguiConverter
from agentpool_server.shared.consumers import join_deltas
from tests.protocols.agui.client import Agent, user
from tests.support.runs import LOCAL

QUESTION = user("hi")


async def shown(client, *events):
    fields = {"node": "desk", "origin": "agui", "prompt": "", "metadata": {}, "detached": False}
    run = Run(id="run", session_id="s", status="running", created_at=now(), **fields)
    agent = Agent(client, "http://127.0.0.1/unused")
    converter = AguiConverter(RunAgentInput(thread_id=agent.thread, run_id="r", messages=[QUESTION]), run, LOCAL, None)
    events = *events, ev.RunCompleted("s", "run", ChatMessage("done"))
    batch = join_deltas([EventRecord(run.id, position, event) for position, event in enumerate(events)])
    frames = converter.start() + b"".join(converter.convert(record.event, run.cursor) for record in batch)
    seen = await agent.run(QUESTION, frames=frames.decode(), runId="r")
    assert seen.outcome == "success"
    return seen


async def test_text_is_retracted_while_a_member_keeps_writing(client):
    seen = await shown(
        client,
        ev.SpawnSessionStart("s", "child", "alpha"),
        ev.TextDelta("child", "kept", "Half "),
        ev.ReasoningDelta("s", "void", "Hm."),
        ev.TextDelta("s", "void", "Wrong."),
        ev.MessageRetracted("s", "void"),
        ev.TextDelta("child", "kept", "and whole."),
        ev.TextDelta("s", "new", "Right."),
    )
    assert [m["id"] for m in seen.of("MESSAGES_SNAPSHOT")[0]["messages"]] == [QUESTION["id"], "kept"]
    assert [m["content"] for m in seen.messages if m["role"] != "reasoning"] == ["hi", "Half and whole.", "Right."]


async def test_deltas_that_wait_together_are_sent_as_one_for_each_message(client):
    deltas = [ev.TextDelta(session, f"of-{session}", text) for text in ("a", '"\n', "c") for session in ("s", "child")]
    seen = await shown(client, ev.SpawnSessionStart("s", "child", "alpha"), *deltas)
    assert [event["delta"] for event in seen.of("TEXT_MESSAGE_CONTENT")] == ['a"\nc', 'a"\nc']


async def test_a_plan_is_one_activity_that_each_update_replaces(client):
    plans = [ev.PlanUpdated("s", (ev.PlanEntry("Look", status),)) for status in ("pending", "completed")]
    _, plan = (await shown(client, *plans)).messages
    assert (plan["activityType"], plan["content"]) == ("plan", {"entries": [{"text": "Look", "status": "completed"}]})


async def test_state_that_is_not_an_object_is_sent_whole(client):
    seen = await shown(client, *(ev.StateChanged("s", state) for state in ({"a": 1}, {"a": 1}, [1], None)))
    assert [event["snapshot"] for event in seen.of("STATE_SNAPSHOT")] == [{"a": 1}, [1], {}]
