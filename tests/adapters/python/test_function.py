import asyncio

import httpx2
import pytest

from agentpool import AgentPool, FunctionContext, ManifestError, RunError
from agentpool.errors import InvalidRequest
from agentpool.events import RunCompleted
from agentpool.interrupts import Answer
from tests.support import shop
from tests.support.daemon import DEADLINE, async_wait_until, run_cli, wait_until, write_manifest
from tests.support.runs import events_of, outcome_of, submit, text_in


def plain(prompt):
    return prompt.upper()


async def awaited(prompt, ctx):
    return prompt.upper()


def sync_pieces(context, prompt: str):
    yield from prompt.upper()


async def async_pieces(prompt, *, about: FunctionContext):
    for letter in prompt.upper():
        yield letter


@pytest.mark.parametrize(
    ("agent", "pieces"),
    [(plain, ["HI"]), (awaited, ["HI"]), (str.upper, ["HI"]), (sync_pieces, ["H", "I"]), (async_pieces, ["H", "I"])],
)
async def test_a_function_answers_and_a_generator_streams(serving, agent, pieces):
    async with serving(agent) as pool:
        events = [event async for event in pool["it"].run_stream("hi")]
    assert [event.text for event in events if event.type == "text_delta"] == pieces
    assert events[-1].reply.content == "HI"


async def test_a_function_sees_the_caller_and_what_other_nodes_said(serving):
    def agent(prompt, ctx):
        return {"user": ctx.caller.user, "history": [[message.role, message.text] for message in ctx.history]}

    async with serving(agent) as pool:
        first = await pool["echo"].run("one", session_id="s")
        reply = await pool["it"].run("two", session_id="s")
    user = pool.manifest.server.local_user.user
    assert reply.content == {"user": user, "history": [["user", "one"], ["assistant", first.text]]}


async def test_a_replay_after_a_restart_neither_repeats_nor_loses_text(serving, asked):
    openings, refunded = iter(["Looking. ", "Looking at it once more, at length. "]), []

    def agent(prompt, ctx):
        yield next(openings)
        try:
            decision = ctx.approve("refund", {"order": 7})
        except Exception:
            decision = None
        if decision:
            refunded.append(decision.arguments)
        yield "Done."

    async with serving(agent) as pool:
        [approval] = await asked(pool["it"].run("go", session_id="s"))
    assert (approval.tool, approval.arguments, refunded) == ("refund", {"order": 7}, [])
    async with serving(agent, reader=lambda prompt, ctx: [message.text for message in ctx.history]) as pool:
        for mistake in ({"ordre": 8}, {"order": "eight"}, {"order": None}):
            with pytest.raises(InvalidRequest, match=r"order.*still open"):
                await pool.approve(approval.id, arguments=mistake)
        reply = await pool.approve(approval.id, arguments={"order": "8"})
        stored = await pool["reader"].run("?", session_id="s")
    assert (reply.text, refunded, stored.content) == ("Looking. Done.", [{"order": 8}], ["go", "Looking. ", "Done."])


async def test_an_approval_is_a_call_that_gets_its_result_and_text_before_it_is_streamed_once(serving):
    def agent(prompt, ctx):
        yield "A draft."
        ctx.approve("publish")

    async with serving(agent) as pool:
        run = await submit(pool, "go", "it")
        await pool.reject((await outcome_of(pool, run)).interrupts[0].id)
        events = await events_of(pool, run, until=RunCompleted)
    started, finished = (event for event in events if event.type.startswith("tool_call"))
    assert (started.name, finished.result.call_id, finished.result.outcome) == ("publish", started.call_id, "rejected")
    assert (text_in(events), events[-1].reply.text) == ("A draft.", "A draft.")


async def test_an_approval_does_not_cover_other_arguments_on_replay(serving, asked):
    amounts = iter([5, 500, 500])

    async def agent(prompt, ctx):
        decision = ctx.approve("pay", {"amount": next(amounts)})
        return "paid" if decision else f"not paid: {decision.reason}"

    async with serving(agent) as pool:
        [first] = await asked(pool["it"].run("go"))
        [second] = await asked(pool.approve(first.id))
        assert second.arguments == {"amount": 500}
        assert (await pool.reject(second.id, "too much")).text == "not paid: too much"


async def test_a_question_gets_its_reply(serving, asked):
    async with serving(lambda prompt, ctx: f"to {ctx.ask('Where to?')}") as pool:
        [question] = await asked(pool["it"].run("go"))
        assert (question.kind, question.message) == ("question", "Where to?")
        caller = pool.get_context().local_caller
        run = (await pool.service.runs.answer(caller, {question.id: Answer(approved=True, value="Oslo")})).run

        async def reply():
            return (await pool.service.runs.get(caller, run.id)).reply

        assert (await async_wait_until(reply)).text == "to Oslo"


@pytest.mark.parametrize("error", [ValueError, SystemExit, httpx2.ConnectError])
async def test_an_exception_fails_the_run_with_its_redacted_cause(serving, monkeypatch, error):
    monkeypatch.setenv("SHOP_KEY", "very-secret-key")

    def agent(prompt):
        raise error("very-secret-key was refused")

    async with serving(agent) as pool:
        with pytest.raises(RunError, match=rf"^it raised {error.__name__}: \[redacted\] was refused$"):
            await pool["it"].run("go")


async def test_cancelling_closes_a_generator(serving):
    closed = asyncio.Event()

    async def agent(prompt):
        try:
            yield "so far"
            await asyncio.Event().wait()
        finally:
            closed.set()

    async with serving(agent) as pool:
        events = pool["it"].run_stream("go")
        while (await anext(events)).type != "text_delta":
            pass
        await events.aclose()
        await asyncio.wait_for(closed.wait(), DEADLINE)


@pytest.mark.parametrize("thing", [7, dict, lambda: "", lambda a, b, c: ""])
def test_an_object_that_cannot_be_an_agent_is_refused(thing):
    with pytest.raises(InvalidRequest, match=r"cannot be an agent|must take \(prompt\)"):
        AgentPool(db="memory").register(thing, name="it")


async def test_one_imported_node_can_have_two_names(tmp_path):
    source = """
    from agentpool import MessageNode

    class Namer(MessageNode):
        async def process(self, turn):
            return self.name

    node = Namer("original")
    """
    manifest = "agents: {a: &it {type: python, import_path: namer.node}, b: *it}"
    async with AgentPool(write_manifest(tmp_path, manifest, {"namer.py": source})) as pool:
        assert [(await pool[name].run("?")).text for name in "ab"] == ["a", "b"]


def test_a_module_that_raises_is_reported_at_its_own_line(tmp_path):
    manifest = "agents: {a: {type: python, import_path: faulty.agent}}"
    with pytest.raises(ManifestError, match=r"faulty.py:2:1: error: .*ZeroDivisionError"):
        AgentPool(write_manifest(tmp_path, manifest, {"faulty.py": "x = 1\ny = x / 0\n"}))


@pytest.mark.slow
def test_a_function_imports_neither_langchain_nor_langgraph(tmp_path):
    source = "import sys\nagent = lambda prompt: [name for name in sys.modules if name.startswith('lang')]"
    config = write_manifest(tmp_path, "agents: {a: {type: python, import_path: spy.agent}}", {"spy.py": source})
    assert run_cli("run", config, "a", "?").stdout == "[]\n"


@pytest.mark.soak
def test_a_function_that_a_crash_cut_off_is_not_run_again(start_daemon):
    daemon = start_daemon("agents: {a: {type: python, import_path: shop.slow_async}}", "--protocol", "rest")
    run = httpx2.post(f"{daemon.url}/api/v1/agents/a/invoke", json={"input": "k", "wait": False}).json()
    wait_until(lambda: shop.ledger(daemon.folder))
    daemon.kill()
    daemon.restart()
    error = wait_until(lambda: httpx2.get(f"{daemon.url}/api/v1/runs/{run['run_id']}").json()["error"])
    assert (error["code"], shop.ledger(daemon.folder)) == ("interrupted", ["started k"])
