"""`type: agui`, against pydantic-ai's adapter and against streams that it never sends."""

import json

import pytest
from starlette.responses import Response
from starlette.routing import Route

from agentpool.events import MessageRetracted, ReasoningDelta, StateChanged, ToolCallFinished, ToolCallStarted
from agentpool.messages import File, Message
from tests.adapters.remote.servers import app_of, served
from tests.adapters.remote.turns import answered, asked, failure_of
from tests.support import shop
from tests.support.runs import LOCAL, events_of, outcome_of, submit, text_in
from tests.support.upstream import Call, Say, script


def event(type, **fields):
    return {"type": type, **fields}


def text(delta, message="m", **fields):
    return event("TEXT_MESSAGE_CHUNK", messageId=message, delta=delta, **fields)


def finished(**fields):
    return event("RUN_FINISHED", threadId="t", runId="r", **fields)


def interrupt(**fields):
    return finished(outcome={"type": "interrupt", "interrupts": [{"id": "i", "reason": "input_required", **fields}]})


def play(*events):
    """The prompt that makes the player send these."""
    return json.dumps(events)


@pytest.fixture(scope="module")
def posted():
    return []


@pytest.fixture(scope="module")
def player(posted):
    async def run(request):
        posted.append({**(body := await request.json()), "headers": request.headers})
        prompt = body["messages"][-1]["content"] if "resume" not in body else None
        events = json.loads(prompt) if isinstance(prompt, str) and prompt[0] == "[" else [text("ok", "ok"), finished()]
        return Response("".join(f"data: {json.dumps(one)}\n\n" for one in events), media_type="text/event-stream")

    with served(lambda _: app_of([Route("/", run, methods=["POST"])])) as url:
        yield url


@pytest.fixture(scope="module")
async def pool(serving, player):
    async with serving(type="agui", endpoint=player, headers={"X-Key": "sesame"}) as pool:
        yield pool


@pytest.fixture(scope="module")
async def desk(serving, adapter):
    async with serving(type="agui", endpoint=adapter) as pool:
        yield pool


async def test_reasoning_tool_calls_and_text_become_events(desk):
    prompt = script(Call("find_order", order_id=7), Say("Good news: {result}", reasoning="Let me think."))
    events = await events_of(desk, await submit(desk, prompt, "it"))
    [call], [done] = ([e for e in events if isinstance(e, kind)] for kind in (ToolCallStarted, ToolCallFinished))
    assert (call.name, call.arguments) == ("find_order", {"order_id": 7})
    assert (done.result.call_id, done.result.content) == (call.call_id, "order 7 has shipped")
    assert "".join(e.text for e in events if isinstance(e, ReasoningDelta)) == "Let me think."
    assert text_in(events) == events[-1].reply.content == "Good news: order 7 has shipped"


async def test_an_approval_with_edited_arguments_runs_the_tool_with_them(desk, folder):
    approval = await asked(desk, script(Call("refund", order_id=1), Say("{result}")))
    assert (await answered(desk, approval, arguments={"order_id": 2})).reply.content == "refunded order 2"
    assert shop.ledger(folder) == ["refund 2"]


async def test_the_session_continues_after_its_waiting_run_is_cancelled(desk, session, folder):
    approval = await asked(desk, script(Call("refund", order_id=3), Say("{result}")), session=session)
    await desk.service.runs.cancel(LOCAL, approval.run_id)
    assert (await desk["it"].run("again", session_id=session)).content == "desk says: again"
    assert "refund 3" not in shop.ledger(folder)


async def test_the_thread_is_sent_back_unchanged_with_other_agents_messages(pool, session, posted):
    secret = event("REASONING_ENCRYPTED_VALUE", subtype="message", entityId="r", encryptedValue="sealed")
    thought = event("REASONING_MESSAGE_CHUNK", messageId="r", delta="hm")
    await pool["it"].run(play(thought, secret, text("first"), finished()), session_id=session)
    await pool["echo"].run("between", session_id=session)
    await pool["it"].run("look", session_id=session, files=[File("image/png", b"png")])
    first, second = posted[-2:]
    assert (second["threadId"], second["headers"]["x-key"]) == (first["threadId"], "sesame")
    prompt, reasoning, answer, between, other, last = second["messages"]
    assert (prompt, reasoning["encryptedValue"]) == (first["messages"][0], "sealed")
    assert (answer["id"], between["content"], other["role"]) == ("m", "between", "assistant")
    assert [part["type"] for part in last["content"]] == ["text", "image"]


@pytest.mark.parametrize("more", [[], ["next"]], ids=["alone", "with-another"])
async def test_a_resent_message_whose_turn_failed_is_in_the_thread_once(pool, session, posted, more):
    await failure_of(pool, failing := play(text("half"), event("RUN_ERROR", message="no")), session_id=session)
    await outcome_of(pool, await submit(pool, map(Message.user, [failing, *more]), "it", session=session, resent=True))
    sent = posted[-1]["messages"]
    assert ([m["content"] for m in sent if m["role"] == "user"], sent[-1]["role"]) == ([failing, *more], "user")


async def test_state_is_shared_with_the_session(pool, session, posted):
    snapshot = event("STATE_SNAPSHOT", snapshot={"cart": []})
    patch = event("STATE_DELTA", delta=[{"op": "add", "path": "/cart/-", "value": "tea"}])
    events = await events_of(pool, await submit(pool, play(snapshot, patch, finished()), "it", session=session))
    assert [e.state for e in events if isinstance(e, StateChanged)] == [{"cart": []}, {"cart": ["tea"]}]
    await pool["it"].run("again", session_id=session)
    assert posted[-1]["state"] == {"cart": ["tea"]}


async def test_a_snapshot_retracts_text_and_neither_subagents_nor_unknown_events_join_the_answer(pool):
    void = text("void", "v"), event("MESSAGES_SNAPSHOT", messages=[])
    prompt = play(*void, event("NEW_IN_2030"), text("real"), text("aside", "x", subagentRunId="s"), finished())
    events = await events_of(pool, await submit(pool, prompt, "it"))
    [retraction] = [index for index, e in enumerate(events) if isinstance(e, MessageRetracted)]
    assert text_in(events[retraction:]) == events[-1].reply.content == "real"


@pytest.mark.parametrize(("said", "content"), [('{"n": 1}', {"n": 1}), ("", {"n": 1}), ("Done.", "Done.")])
async def test_a_result_is_the_answer_unless_the_text_says_something_else(pool, said, content):
    assert (await pool["it"].run(play(text(said), finished(result={"n": 1})))).content == content


@pytest.mark.parametrize(
    ("schema", "kind", "value", "payload"),
    [
        ({}, "question", "Oslo", "Oslo"),
        ({"type": "object", "properties": {"seats": {"type": "integer"}}}, "question", "2", {"seats": 2}),
        ({"type": "object", "properties": {"a": {}, "b": {}}}, "question", '{"a": 1, "b": 2}', {"a": 1, "b": 2}),
        ({"type": "boolean"}, "approval", None, True),
    ],
)
async def test_an_interrupt_is_answered_in_the_form_that_it_asks_for(pool, posted, schema, kind, value, payload):
    question = await asked(pool, play(interrupt(message="Well?", responseSchema=schema)))
    assert (question.kind, (await answered(pool, question, value=value)).reply.content) == (kind, "ok")
    assert posted[-1]["resume"] == [{"interruptId": "i", "status": "resolved", "payload": payload}]


async def test_an_edit_is_a_rejection_for_an_agent_that_takes_none(pool, posted):
    call = event("TOOL_CALL_CHUNK", toolCallId="c", toolCallName="pay", delta='{"sum": 900}')
    approval = await asked(pool, play(call, interrupt(reason="tool_call", toolCallId="c")))
    assert (approval.tool, approval.arguments) == ("pay", {"sum": 900})
    await answered(pool, approval, arguments={"sum": 9})
    assert posted[-1]["resume"][0]["payload"]["approved"] is False


@pytest.mark.parametrize(
    ("last", "told"),
    [
        (text("more"), "it cut its stream before it had finished."),
        (event("RUN_ERROR", message="out of tea"), "it failed: out of tea"),
        (finished(outcome={"type": "cancelled"}), "it cancelled the run by itself."),
        (finished(outcome={"type": "success", "pendingToolCallIds": ["c"]}), "a tool of its own front end"),
        (event("TEXT_MESSAGE_CONTENT", messageId="m"), "not AG-UI: TEXT_MESSAGE_CONTENT.delta"),
    ],
)
async def test_a_run_that_does_not_succeed_fails_the_turn_and_the_next_one_works(pool, session, last, told):
    assert told in (await failure_of(pool, play(text("half"), last), session_id=session)).message
    assert (await pool["it"].run("again", session_id=session)).content == "ok"
