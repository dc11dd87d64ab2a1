import httpx2
import openai
import pytest

from agentpool import AgentPool, AnswerNeeded, InvalidRequest, ManifestError, Middleware, RunError
from agentpool.events import TextDelta
from agentpool.messages import Message, Text, ToolResult
from agentpool.requests import ClientTool, RunOptions
from agentpool.store import transcripts
from tests.support import shop
from tests.support.daemon import DEADLINE, wait_until
from tests.support.runs import events_of, outcome_of, submit, text_in
from tests.support.upstream import Call, Calls, Cut, Hold, HttpError, Output, Say, script, text_of

TAGGED = """
middleware: [{import_path: hooks.Tag, args: {name: a}}]
agents:
  desk: {<<: *desk, middleware: [{import_path: hooks.Tag, args: {name: b}}]}
"""


def desk(*layers, more=""):
    return f"agents:\n  desk: {{<<: *desk, middleware: [{', '.join(layers)}], {more}}}\n"


async def stored(pool, session_id):
    return await pool.get_context().storage.read(transcripts.load, session_id)


async def failure_of(run):
    with pytest.raises(RunError) as raised:
        await run
    return raised.value.failure


async def test_layers_nest_in_order_from_the_manifest_and_from_python(start):
    def tag(name):
        return Middleware(before=lambda m, _: f"{m.text} <{name}", after=lambda m, _: f"{m.text} {name}>")

    pool = await start(TAGGED, lambda pool: (pool.add_middleware(tag("x")), pool["desk"].add_middleware(tag("y"))))
    events = [event async for event in pool["desk"].run_stream("hi")]
    answer = "m says: hi <a <x <b <y y> b> x> a>"
    assert (events[-1].reply.content, text_in(events)) == (answer, answer)
    assert [m.text for m in await stored(pool, events[0].session_id)] == ["hi <a <x <b <y", answer]
    await pool.reload()
    assert (await pool["desk"].run("hi")).content == "m says: hi <a <x <b b> x> a>"


async def test_the_pools_layers_wrap_a_run_once_and_a_nodes_wrap_it_wherever_it_is_used(start):
    pool = await start(TAGGED + "teams:\n  twice: {mode: sequential, members: [desk, desk], middleware: [hooks.Tag]}")
    assert (await pool["twice"].run("hi")).content == "m says: m says: hi <a <tag <b b> <b b> tag> a>"


async def test_a_connection_passes_on_the_rewritten_answer(start, upstream):
    pool = await start(desk("hooks.Tag", more="connections: [audit]") + "  audit: *desk")
    events = [event async for event in pool["desk"].run_stream("connected")]
    assert events[-1].reply.content == "m says: connected <tag tag>"
    assert upstream.requests_for("connected <tag")[-1].prompt == "m says: connected <tag tag>"


async def test_a_hook_gets_the_caller_and_a_before_hook_alone_keeps_streaming(start, upstream):
    seen = []
    watcher = Middleware(before=lambda _, context: seen.append(context))
    pool = await start(desk(), lambda pool: pool.add_middleware(watcher))
    run = await submit(pool, script(hold := Hold("early")))
    assert text_in(await events_of(pool, run, until=TextDelta)) == "early"
    upstream.release(hold)
    await outcome_of(pool, run)
    [context] = seen
    assert (context.node, context.caller.user, context.run_id) == ("desk", "local", run.id)


async def test_a_refused_message_reaches_no_model_then_or_later(start, upstream):
    pool = await start(desk("{before: hooks.guard}"))
    failure = await failure_of(pool["desk"].run("forbidden words", session_id="s"))
    assert (failure.code, failure.message) == ("refused", "That is not allowed here.")
    await pool["desk"].run(prompt := script(Say("ok")), session_id="s")
    assert [text_of(message) for message in upstream.requests_for(prompt)[0].messages] == [prompt]


async def test_history_that_a_client_resends_passes_before_too(start, upstream):
    pool = await start(desk("{before: hooks.guard}", "{before: hooks.redact}"))
    prompt, ok = script(Call("refund", order_id=1), Say("done")), Message("assistant", (Text("ok"),))
    history = [Message.user("forbidden"), ok, Message.user("it is hunter2"), ok, Message.user(prompt)]
    waiting = await outcome_of(pool, await submit(pool, history, resent=True))
    await pool.approve(waiting.interrupts[0].id)
    expected = ["[This message was refused.]", "ok", "it is ***", "ok", prompt]
    assert [[text_of(m) for m in request.messages[:5]] for request in upstream.requests_for(prompt)] == [expected] * 2


async def test_text_that_after_may_rewrite_is_neither_streamed_nor_stored(start):
    pool = await start(desk("{after: hooks.redact}"))
    steps = Calls(Call("refund", order_id=1), text="first hunter2"), Say("it is hunter2")
    run = await submit(pool, script(*steps))
    await pool.approve((await outcome_of(pool, run)).interrupts[0].id)
    events = await events_of(pool, run, until=())
    assert text_in(events) == "it is ***"
    assert "hunter2" not in repr([events, await stored(pool, run.session_id)])
    assert [m.role for m in await stored(pool, run.session_id)] == ["user", "assistant", "tool", "assistant"]


@pytest.mark.parametrize("step", [Say("forbidden words"), Cut("forbidden words")], ids=["refused", "cut"])
async def test_an_answer_that_never_passed_its_after_hook_is_not_stored(start, step):
    pool = await start(desk("{after: hooks.guard}"))
    events = [event async for event in pool["desk"].run_stream(script(step))]
    assert [event.type for event in events] == ["run_started", "run_failed"]
    assert [message.role for message in await stored(pool, events[0].session_id)] == ["user"]


async def test_a_teams_after_holds_back_its_members_text(start):
    team = "teams:\n  both: {mode: parallel, members: [desk, desk], middleware: [{after: hooks.redact}]}"
    pool = await start(desk() + team)
    events = [event async for event in pool["both"].run_stream(script(Say("hunter2")))]
    assert "***" in text_in(events)
    assert "hunter2" not in repr(events)


async def test_a_clients_tool_results_are_not_rewritten(start, tmp_path):
    pool = await start(desk("hooks.Tag"))
    options = RunOptions(client_tools=(ClientTool("ping", None, {"type": "object"}),))
    first = await submit(pool, script(Call("ping"), Say("got {result}")), options=options)
    [call] = (await outcome_of(pool, first)).reply.client_calls
    results = [Message("tool", (ToolResult(call.id, "ping", "pong"),))]
    second = await submit(pool, results, session=first.session_id, options=options)
    assert (await outcome_of(pool, second)).reply.content == "got pong tag>"
    assert shop.ledger(tmp_path) == ["before tag", "after tag"]


async def test_on_error_can_answer_in_place_of_a_failure_and_outer_layers_see_that(start):
    pool = await start(desk("hooks.Tag", "{on_error: hooks.apologise}", "{before: hooks.guard}"))
    assert (await pool["desk"].run(script(HttpError(401)))).content == "Sorry (model_refused). tag>"
    assert (await pool["desk"].run("forbidden")).content == "Sorry (refused). tag>"


async def test_on_error_retracts_a_partial_answer_and_is_not_called_for_an_approval(start):
    pool = await start(desk("{on_error: hooks.apologise}"))
    events = [event async for event in pool["desk"].run_stream(script(Cut("half")))]
    assert [event.type for event in events[1:4]] == ["text_delta", "message_retracted", "text_delta"]
    assert [m.text for m in await stored(pool, events[0].session_id)][1:] == ["Sorry (model_misbehaved)."]
    with pytest.raises(AnswerNeeded):
        await pool["desk"].run(script(Call("refund", order_id=1)))


async def test_an_on_error_that_returns_nothing_keeps_the_failure(start):
    pool = await start(desk(), lambda pool: pool.add_middleware(Middleware(on_error=lambda *_: None)))
    assert (await failure_of(pool["desk"].run(script(HttpError(401))))).code == "model_refused"


async def test_a_hook_that_raises_fails_the_run_without_revealing_its_message(start):
    pool = await start(desk("{after: hooks.crash}"))
    failure = await failure_of(pool["desk"].run("hunter2"))
    assert failure.message == "The middleware crash failed with ValueError. The server's log has the details."


async def test_structured_output_stays_typed_and_must_still_fit(start):
    wrong = "  wrong: {<<: *desk, output_type: Verdict, middleware: [hooks.Tag]}"
    pool = await start(desk("{after: hooks.overrule}", more="output_type: Verdict") + wrong)
    assert (await pool["desk"].run(script(Output({"ok": True})))).content.ok is False
    assert "does not fit" in (await failure_of(pool["wrong"].run(script(Output({"ok": True}))))).message


async def test_a_python_agent_gets_the_rewritten_input(start):
    def shout(text: str):
        yield text.upper()

    pool = await start(TAGGED, lambda pool: pool.register(shout))
    assert text_in([event async for event in pool["shout"].run_stream("hi")]) == "HI <A a>"


@pytest.mark.soak
def test_no_hook_runs_twice_across_an_approval_and_a_crash_and_clients_see_its_work(start_daemon, write):
    guard = "  guard: {<<: *desk, middleware: [{before: hooks.guard}]}"
    daemon = start_daemon(write(TAGGED + guard), "--protocol", "rest", "--protocol", "openai")
    prompt = script(Call("refund", order_id=1), Call("slow_async"), Say("{prompt}"))
    with httpx2.Client(base_url=f"{daemon.url}/api/v1", timeout=DEADLINE, headers={"connection": "close"}) as client:
        run = client.post("/agents/desk/invoke", json={"input": prompt}).json()
        client.post(f"/approvals/{run['approvals'][0]['id']}/approve", json={"wait": False}).raise_for_status()
        wait_until(lambda: "started slow" in shop.ledger(daemon.folder))
        daemon.kill()
        daemon.restart()
        wait_until(lambda: client.get(f"/runs/{run['run_id']}").json()["status"] == "completed")
        assert client.get(f"/runs/{run['run_id']}").json()["output"] == f"{prompt} <a <b b> a>"
    assert shop.ledger(daemon.folder) == ["before a", "before b", "refund 1", "started slow", "after b", "after a"]

    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none") as client:
        create = client.chat.completions.create
        chunks = create(model="desk", messages=[{"role": "user", "content": "hi"}], stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "m says: hi <a <b b> a>"
        with pytest.raises(openai.BadRequestError, match="not allowed here"):
            create(model="guard", messages=[{"role": "user", "content": "forbidden"}])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (desk("hooks.Tga"), "has no 'Tga'"),
        (desk("hooks.Payments"), "at least one of before, after and on_error"),
        (desk("{import_path: hooks.Tag, args: {nam: x}}"), "unexpected keyword argument 'nam'"),
        (desk("{before: hooks.note}"), "must be a function of (message, context)"),
        (desk("{import_path: hooks.Tag, after: hooks.redact}"), "needs either 'import_path'"),
        (desk("hooks.redact"), "write {before: hooks.redact}"),
        ("listeners: {tokens_used: hooks.redact}\n" + desk(), "takes one value"),
        (desk(more="capabilities: [Thinkng]"), "did you mean 'Thinking'"),
        (desk(more="capabilities: [hooks.Tag]"), "is no capability"),
        (desk(more="capabilities: [RetryOnModelErrors]"), "use `resilience`"),
    ],
)
def test_a_mistake_is_reported_at_its_line(write, text, words):
    with pytest.raises(ManifestError) as raised:
        AgentPool(write(text))
    [problem] = raised.value.problems
    assert words in problem.message
    assert problem.line == (8 if text.startswith("listeners") else 9)


async def test_middleware_cannot_be_added_to_a_running_pool(start):
    pool = await start(desk())
    for owner in (pool, pool["desk"]):
        with pytest.raises(InvalidRequest, match="only before"):
            owner.add_middleware(Middleware(before=lambda *_: None))
