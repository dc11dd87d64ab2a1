"""`type: a2a`, against agents on the official SDK."""

import asyncio
import json
import uuid
from contextlib import AsyncExitStack
from functools import partial

import httpx2
import pytest
from a2a.types import Part
from starlette.responses import JSONResponse
from starlette.routing import Route

from agentpool.events import ReasoningDelta, RunCancelled, TextDelta
from agentpool.messages import File, Message
from tests.adapters.remote.servers import Executor, a2a_mount, app_of, data, served
from tests.adapters.remote.turns import answered, asked, failure_of
from tests.support.daemon import DEADLINE, async_wait_until
from tests.support.runs import LOCAL, events_of, outcome_of, submit, text_in
from tests.support.upstream import Hold, script

VARIANTS = {"rpc": {}, "rest": {"binding": "HTTP+JSON"}, "old": {"version": "0.3"}, "polled": {"streaming": False}}


class ScriptedExecutor(Executor):
    """Does what the first word of a task's prompt says."""

    def __init__(self):
        self.received, self.cancelled = [], []

    def task_for(self, prompt):
        return next((c.task_id for c in self.received if c.get_user_input().endswith(prompt)), None)

    async def cancel(self, context, event_queue):
        self.cancelled.append(context.task_id)
        await super().cancel(context, event_queue)

    async def work(self, context, task):
        self.received.append(context)
        prompt = context.get_user_input()

        def saying(text):
            return task.new_agent_message([Part(text=text)])

        match prompt.partition(" ")[0]:
            case word if context.current_task and word != "hang":
                await task.add_artifact([Part(text=prompt)], "a", append=True)
            case "ask":
                await task.add_artifact([Part(text="To: ")], "a")
                return await task.requires_input(saying("Which city?"))
            case "hang":
                await task.add_artifact([Part(text="so far")], "a")
                await asyncio.Event().wait()
            case "stream":
                await task.start_work(saying("looking"))
                await task.add_artifact([Part(text="one")], "a")
                await task.add_artifact([Part(text=" two")], "a", append=True)
            case "interleave":
                for name, text in ["a1", "b1", "a2", "b2"]:
                    await task.add_artifact([Part(text=name + text)], name, append=text == "2")
            case "data":
                await task.add_artifact([data({"order": 7})])
            case "mirror":
                await task.add_artifact(list(context.message.parts)[1:])
            case "failed" | "reject" | "requires_auth":
                return await getattr(task, prompt)(saying("not today"))
            case _:
                return await task.complete(saying(f"heard {prompt}"))
        return await task.complete()


@pytest.fixture(scope="module")
def remote():
    return ScriptedExecutor()


@pytest.fixture(scope="module")
def url(remote):
    def build(url):
        mounts = [a2a_mount(url, f"/{name}", remote, **variant) for name, variant in VARIANTS.items()]
        card = {"name": "x", "url": f"{url.replace('http', 'https')}/old/rpc", "capabilities": {"streaming": True}}
        routes = [Route("/moved.json", JSONResponse(card)), *(mount for mount, _ in mounts)]
        return app_of(routes, *(close for _, close in mounts))

    with served(build) as url:
        yield url


@pytest.fixture(scope="module")
async def pools(serving, url):
    """A pool for each path of the server."""
    async with AsyncExitStack() as stack:
        yield {
            path: await stack.enter_async_context(serving(type="a2a", url=f"{url}/{path}", headers={"X-Key": "sesame"}))
            for path in (*VARIANTS, "moved.json", "nowhere")
        }


@pytest.fixture
def pool(pools, request):
    return pools[getattr(request, "param", "rpc")]


every_variant = pytest.mark.parametrize("pool", VARIANTS, indirect=True)


async def test_artifacts_stream_as_text_and_progress_as_reasoning(pool):
    events = await events_of(pool, await submit(pool, "stream", "it"))
    assert [event.text for event in events if isinstance(event, ReasoningDelta)] == ["looking\n"]
    assert [event.text for event in events if isinstance(event, TextDelta)] == ["one", " two"]
    assert events[-1].reply.content == "one two"


async def test_interleaved_artifacts_are_not_mixed(pool):
    assert (await pool["it"].run("interleave")).content == "a1a2\n\nb1b2"


async def test_data_and_files_pass_both_ways(pool):
    assert json.dumps((await pool["it"].run("data")).content) == '{"order": 7}'
    picture = File("image/png", b"\x89PNG", name="a.png")
    reply = await pool["it"].run("mirror", files=[picture])
    assert (reply.content, reply.files) == ("[a.png]", (picture.identified(),))


@pytest.mark.sample(size=2)
@every_variant
async def test_a_session_is_one_context_with_the_headers_on_each_turn(pool, session, remote):
    for prompt, session_id in [("first", session), ("second", session), ("third", None)]:
        assert (await pool["it"].run(prompt, session_id=session_id)).content == f"heard {prompt}"
    first, second, third = remote.received[-3:]
    assert first.context_id == second.context_id != third.context_id
    assert {context.call_context.state["headers"]["x-key"] for context in (first, second, third)} == {"sesame"}


async def test_the_agent_is_sent_other_agents_messages(pool, session):
    await pool["it"].run("first", session_id=session)
    await pool["echo"].run("between", session_id=session)
    heard = (await pool["it"].run("last", session_id=session)).content
    assert ("between" in heard, "first" in heard.partition("[echo]")[0]) == (True, False)


@pytest.mark.sample(size=2)
@pytest.mark.parametrize("variant", VARIANTS)
async def test_input_required_is_a_question_that_outlives_a_restart(serving, tmp_path, url, variant):
    async with serving(tmp_path, type="a2a", url=f"{url}/{variant}") as pool:
        question = await asked(pool, "ask")
    assert (question.kind, question.arguments["question"]) == ("question", "Which city?")
    async with serving(tmp_path, type="a2a", url=f"{url}/{variant}") as pool:
        assert (await answered(pool, question, value="Oslo")).reply.content == "To: Oslo"


@every_variant
async def test_cancelling_cancels_the_task(pool, remote):
    run = await submit(pool, prompt := f"hang {uuid.uuid4()}", "it")
    task = await async_wait_until(lambda: remote.task_for(prompt))
    await pool.service.runs.cancel(LOCAL, run.id)
    assert isinstance(await outcome_of(pool, run), RunCancelled)
    await async_wait_until(lambda: task in remote.cancelled)


@pytest.mark.parametrize("how", ["cancel", "delete"])
async def test_a_task_is_cancelled_as_soon_as_its_waiting_run_ends(pool, session, remote, how):
    question = await asked(pool, prompt := f"ask {uuid.uuid4()}", session=session)
    await (
        pool.service.runs.cancel(LOCAL, question.run_id)
        if how == "cancel"
        else pool.service.sessions.delete(LOCAL, session)
    )
    await async_wait_until(lambda: remote.task_for(prompt) in remote.cancelled)
    assert (await pool["it"].run("again", session_id=session)).content == "heard again"


async def test_a_task_whose_run_was_cancelled_after_a_restart_is_cancelled_by_the_next_turn(
    serving, tmp_path, url, remote
):
    async with serving(tmp_path, type="a2a", url=f"{url}/rpc") as pool:
        question = await asked(pool, prompt := f"ask {uuid.uuid4()}", session="s")
    assert remote.task_for(prompt) not in remote.cancelled
    async with serving(tmp_path, type="a2a", url=f"{url}/rpc") as pool:
        await pool.service.runs.cancel(LOCAL, question.run_id)
        assert (await pool["it"].run("again", session_id="s")).content == "heard again"
    assert remote.task_for(prompt) in remote.cancelled


async def test_a_resent_message_whose_turn_failed_is_not_sent_again_with_the_next(pool, session):
    await failure_of(pool, "failed", session_id=session)
    run = await submit(pool, [Message.user("failed"), Message.user("next")], "it", session=session, resent=True)
    assert (await outcome_of(pool, run)).reply.content == "heard next"


@pytest.mark.sample()
@pytest.mark.slow
@pytest.mark.parametrize("variant", ["rpc", "polled"])
async def test_silence_fails_the_run_and_cancels_the_task(serving, url, remote, variant):
    async with serving(type="a2a", url=f"{url}/{variant}", timeout=4) as pool:
        failure = await failure_of(pool, prompt := f"hang {uuid.uuid4()}")
        assert (failure.code, failure.message) == ("timed_out", "it was silent for 4 s.")
        await async_wait_until(lambda: remote.task_for(prompt) in remote.cancelled)


@pytest.mark.parametrize(
    ("state", "told"), [("failed", "failed"), ("reject", "rejected"), ("requires_auth", "needs credentials")]
)
async def test_a_task_that_does_not_complete_fails_the_run_with_its_message(pool, state, told):
    message = (await failure_of(pool, state)).message
    assert (message.startswith(f"it {told}"), message.endswith(": not today")) == (True, True), message


@pytest.mark.parametrize("pool", ["moved.json"], indirect=True)
async def test_a_card_cannot_send_requests_to_another_address(pool):
    assert (await pool["it"].run("hello")).content == "heard hello"


@pytest.mark.parametrize("pool", ["nowhere"], indirect=True)
async def test_a_missing_card_is_named(pool):
    assert "no agent card at /nowhere/.well-known/agent-card.json" in (await failure_of(pool, "hello")).message


@pytest.mark.soak
async def test_turns_of_either_protocol_that_a_crash_cut_off_fail_and_are_not_sent_again(
    start_daemon, url, remote, adapter, upstream
):
    agents = {"it": {"type": "a2a", "url": f"{url}/rpc"}, "widget": {"type": "agui", "endpoint": adapter}}
    daemon = start_daemon(json.dumps({"agents": agents}), "--protocol", "rest")
    held = {"input": script(hold := Hold()), "session_id": "s"}
    prompt, reply = f"hang {uuid.uuid4()}", f"hang {uuid.uuid4()}"
    async with httpx2.AsyncClient(base_url=f"{daemon.url}/api/v1", timeout=DEADLINE) as rest:

        async def error_of(run):
            return (await rest.get(f"runs/{run['run_id']}")).json()["error"]

        resumed = (await rest.post("agents/it/invoke", json={"input": "ask"})).json()
        [question] = (await rest.get("interrupts")).json()["items"]
        answering = asyncio.create_task(rest.post(f"interrupts/{question['id']}/answer", json={"value": reply}))
        fresh = (await rest.post("agents/it/invoke", json={"input": prompt, "wait": False})).json()
        widget = (await rest.post("agents/widget/invoke", json={**held, "wait": False})).json()
        await async_wait_until(lambda: remote.task_for(prompt) and remote.task_for(reply) and upstream.is_holding(hold))
        daemon.kill()
        await asyncio.gather(answering, return_exceptions=True)
        daemon.restart()
        for run in fresh, resumed, widget:
            assert "was not rerun" in str(await async_wait_until(partial(error_of, run)))
        assert len(upstream.requests_for(held["input"])) == 1
        await async_wait_until(lambda: upstream.hung_up(hold))
        again = (await rest.post("agents/widget/invoke", json={**held, "input": "again"})).json()
        assert (again["status"], again["output"]) == ("completed", "desk says: again")
        assert [message["content"] for message in upstream.requests[-1].messages] == [held["input"], "again"]
    await async_wait_until(lambda: remote.task_for(reply) in remote.cancelled)
    heard = [context.get_user_input() for context in remote.received]
    assert (heard.count(prompt), heard.count(reply)) == (1, 1)


async def test_the_text_before_a_question_is_not_streamed_twice(pool):
    run = await submit(pool, "ask", "it")
    waiting = (before := await events_of(pool, run))[-1]
    await answered(pool, waiting.interrupts[0], value="Oslo")
    assert (text_in(before), text_in(await events_of(pool, run, until=RunCancelled))) == ("To: ", "To: Oslo")
