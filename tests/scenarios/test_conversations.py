"""Writing while someone else's approval waits, and steering, on every protocol that can express them.

The drivers have no key, so they lack the role `finance`. The manager has it, through the daemon's admin key.
"""

import asyncio
import json
import uuid
from dataclasses import dataclass

import httpx2
import pytest
import yaml
from mcp import Client

from tests.protocols.a2a import client as a2a
from tests.protocols.opencode import client as opencode
from tests.scenarios.backend import model
from tests.scenarios.drivers.slack import with_slack
from tests.scenarios.stage import A_FEW, Stage, all_in_soak, unique
from tests.support import shop
from tests.support.acp_client import connect_editor
from tests.support.daemon import DEADLINE, QUICK_RESILIENCE, STATE_HOME, Daemon, async_wait_until, write_manifest
from tests.support.replicas import Replicas
from tests.support.upstream import Call, Hold, Say, script

pytestmark = pytest.mark.slow

TOOLS = [
    {"import_path": "shop.refund", "approver_role": "finance"},
    {"import_path": "shop.slow_async", "idempotent": True},
]
MANIFEST = {
    **yaml.safe_load(QUICK_RESILIENCE),
    "server": {"drain_timeout": 0, "local_user": {"roles": ["admin", "finance"]}},
    "agents": {"desk": {"model": model("desk"), "tools": TOOLS}, "clerk": {"model": model("clerk")}},
    "teams": {"relay": {"mode": "sequential", "members": ["desk", "clerk"]}},
}
# An editor's own process has the local user's roles.
CUSTOMERS = [name for name in all_in_soak(A_FEW) if name != "acp"]
CANNOT_FOLLOW = ("chat", "responses", "agui", "mcp", "anthropic", "vercel")


@pytest.fixture(scope="module")
def daemon(request, upstream, tmp_path_factory):
    config = write_manifest(tmp_path_factory.mktemp("conversations"), json.dumps(with_slack(MANIFEST)))
    env = {"AGENTPOOL_LOCAL_ADMIN": "0"}
    if request.config.option.postgres:
        database = request.getfixturevalue("postgres").new_database()
        serving = Replicas(config, database, transparent=True, env=env)
    else:
        serving = Daemon(config, env=env)
    with serving as daemon:
        yield daemon


@pytest.fixture(scope="module")
async def rest(daemon):
    async with httpx2.AsyncClient(base_url=f"{daemon.url}/api/v1", timeout=DEADLINE) as rest:
        yield rest


@pytest.fixture(scope="module")
async def stage(daemon, upstream, rest):
    stage = Stage(daemon, upstream, rest)
    yield stage
    await stage.disconnect()


async def as_manager(daemon, approval_id, verb):
    server = daemon[0] if isinstance(daemon, Replicas) else daemon
    key = (STATE_HOME / "agentpool" / "admin-keys" / f"127.0.0.1-{server.port}").read_text()
    async with httpx2.AsyncClient(timeout=DEADLINE, headers={"x-api-key": key}) as http:
        return (await http.post(f"{server.url}/api/v1/approvals/{approval_id}/{verb}")).raise_for_status().json()


@dataclass
class Waiting:
    session: str
    order: int
    approval_id: str

    def times_run(self, daemon):
        return shop.ledger(daemon.folder).count(f"refund {self.order}")


async def ask_for_refund(stage, driver, node="desk"):
    order, session = uuid.uuid4().int % 10**9, unique()
    outcome = await driver.send(node, script(desk=[Call("refund", order_id=order), Say("Done: {result}")]), session)
    assert outcome.status != "cancelled", outcome
    [approval] = await stage.approvals(session)
    return Waiting(outcome.session or session, order, approval["id"]), outcome


@pytest.fixture(scope="module")
async def talked_through_a_kill(stage):
    """For each driver, a refund that waits and a message after it. Then the daemon is killed."""

    async def talk(name):
        driver = await stage.driver(name)
        waiting, _ = await ask_for_refund(stage, driver)
        again = script(Call("refund", order_id=waiting.order), Say("{result}"))
        return waiting, again, await driver.send("desk", again, waiting.session)

    tasks = {name: asyncio.create_task(talk(name)) for name in CUSTOMERS}
    await asyncio.gather(*tasks.values(), return_exceptions=True)
    await stage.crash()
    return tasks


@pytest.mark.parametrize("name", CUSTOMERS)
async def test_a_customer_goes_on_writing_while_the_manager_is_asked(talked_through_a_kill, stage, daemon, name):
    waiting, again, repeated = talked_through_a_kill[name].result()
    assert (repeated.status, "already pending" in repeated.text) == ("completed", True), repeated
    assert any("is pending: it waits for someone with the role" in text for _, text in stage.seen_with(again))

    driver, news = await stage.driver(name), f"any news? {unique()}"
    assert (await driver.send("desk", news, waiting.session)).text.endswith(f"desk says: {news}")
    assert [approval["id"] for approval in await stage.approvals(waiting.session)] == [waiting.approval_id]
    assert (waiting.times_run(daemon), await stage.statuses(waiting.session)) == (0, ["waiting", *["completed"] * 2])

    told = f"Done: refunded order {waiting.order}"
    assert (await as_manager(daemon, waiting.approval_id, "approve"))["output"] == told
    assert (await stage.stored(waiting.session))[-1] == ("assistant", told)
    thanks = f"thanks {unique()}"
    reply = await driver.send("desk", thanks, waiting.session)
    assert reply.text.endswith(f"desk says: {thanks}"), reply
    if name.startswith(CANNOT_FOLLOW):
        assert reply.text.startswith(told)
        assert told not in (await driver.send("desk", "bye", waiting.session)).text
    assert stage.seen_with(thanks)[-3:-1] == [("tool", f"refunded order {waiting.order}"), ("assistant", told)]
    assert waiting.times_run(daemon) == 1


def texts_in(value):
    return json.dumps(value, ensure_ascii=False)


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


REQUESTS = {
    "rest": lambda text: ("/api/v1/agents/desk/invoke", {"input": text}),
    "chat": lambda text: ("/v1/chat/completions", {"model": "desk", "messages": [{"role": "user", "content": text}]}),
    "responses": lambda text: ("/v1/responses", {"model": "desk", "input": text}),
    "anthropic": lambda text: ("/v1/messages", {"model": "desk", "messages": [{"role": "user", "content": text}]}),
    "vercel": lambda text: ("/vercel/desk", {"message": {"role": "user", "parts": [{"type": "text", "text": text}]}}),
    "agui": lambda text: (
        "/agui/desk",
        {"threadId": unique(), "runId": "r", "messages": [{"id": "m", "role": "user", "content": text}]},
    ),
    "a2a": lambda text: (
        "/a2a/desk",
        rpc("SendMessage", message={"messageId": unique(), "role": "ROLE_USER", "parts": [{"text": text}]}),
    ),
}


@pytest.mark.parametrize("protocol", REQUESTS)
async def test_a_customer_is_told_who_is_asked_and_not_to_answer(daemon, rest, protocol):
    path, body = REQUESTS[protocol](script(Call("refund", order_id=1)))
    response = await rest.post(daemon.url + path, json=body, headers={"user-agent": "OpenAI/Python"})
    assert "finance" in response.text
    prompts = "`approve`", "mcp_approval_request", '"type":"interrupt"', "tool-approval-request"
    assert not any(words in response.text for words in prompts)


async def test_an_mcp_client_is_not_asked_and_gets_the_outcome_with_its_next_result(stage, daemon):
    waiting, outcome = await ask_for_refund(stage, await stage.driver("mcp-2026"))
    assert ("the role 'finance'" in outcome.error, "/approve" in outcome.error) == (True, False)
    await as_manager(daemon, waiting.approval_id, "reject")
    async with Client(f"{daemon.url}/mcp") as client:
        result = await client.call_tool("desk", {"prompt": "hello", "session_id": waiting.session})
    assert "Done: The call was rejected" in result.content[0].text
    assert result.structured_content["output"] == "desk says: hello"


async def test_a_chat_without_a_session_is_not_asked_twice_and_is_told_the_outcome(daemon, rest):
    history, order = [], uuid.uuid4().int % 10**9

    async def say(text):
        history.append({"role": "user", "content": text})
        response = await rest.post(f"{daemon.url}/v1/chat/completions", json={"model": "desk", "messages": history})
        history.append({"role": "assistant", "content": response.json()["choices"][0]["message"]["content"]})
        return history[-1]["content"]

    approval_id = (await say(script(Call("refund", order_id=order), Say("Done")))).split("(approval ")[1].split(")")[0]
    assert await say("Did they approve") == "desk says: Did they approve"
    assert "already pending" in await say(script(Call("refund", order_id=order), Say("{result}")))
    await as_manager(daemon, approval_id, "approve")
    assert [await say("thanks"), await say("bye")] == ["Done\n\ndesk says: thanks", "desk says: bye"]


async def test_a_chain_of_responses_stays_in_its_session_while_the_approval_waits(stage, daemon, rest):
    previous, sessions = None, set()

    async def say(text):
        nonlocal previous
        body = {"model": "desk", "input": text, "previous_response_id": previous}
        response = await rest.post(f"{daemon.url}/v1/responses", json=body)
        previous = response.json()["id"]
        sessions.add(response.headers["x-session-id"])
        return [item["content"][0]["text"] for item in response.json()["output"] if item["type"] == "message"]

    await say(script(Call("refund", order_id=2), Say("Done")))
    assert [await say("news?"), await say("now?")] == [["desk says: news?"], ["desk says: now?"]]
    [approval] = await stage.approvals(*sessions)
    await as_manager(daemon, approval["id"], "approve")
    assert (await say("thanks"), len(sessions)) == (["Done", "desk says: thanks"], 1)


async def test_an_a2a_message_to_a_task_that_waits_for_someone_else_starts_another(stage, daemon):
    async with a2a.connect(daemon) as client:
        task = await a2a.send(client, script(Call("refund", order_id=3)))
        reply = await a2a.send(client, "any news?", task=task.id)
    assert (reply.context_id, a2a.answer_of(reply)) == (task.context_id, "desk says: any news?")
    assert await stage.statuses(task.context_id) == ["waiting", "completed"]


@pytest.mark.parametrize("node", ["desk", pytest.param("relay", marks=pytest.mark.soak)])
async def test_an_editor_gets_no_dialog_and_sees_the_outcome_when_it_comes(stage, daemon, node):
    async with connect_editor(daemon) as editor:
        session = await editor.new_session()
        await session.choose("agent", node)
        assert await session.prompt(script(desk=[Call("refund", order_id=4), Say("All done")])) == "end_turn"
        assert "the role 'finance'" in session.said()
        await session.cancel()
        assert await session.prompt("any news?") == "end_turn"
        [approval] = await stage.approvals(session.id)
        await as_manager(daemon, approval["id"], "approve")
        await async_wait_until(lambda: "All done" in session.said())
        assert (session.questions(), "failed" in texts_in(session.updates("tool_call_update"))) == ([], False)
    async with connect_editor(daemon) as editor:
        loaded = await editor.load_session(session.id)
        assert "failed" not in texts_in(loaded.updates("tool_call_update"))


@pytest.mark.parametrize("node", ["desk", pytest.param("relay", marks=pytest.mark.soak)])
async def test_opencode_gets_no_dialog_and_sees_the_outcome_when_it_comes(stage, daemon, node):
    async with opencode.connect(daemon) as client:
        session = await client.new_session()
        reply = await client.prompt(session, script(desk=[Call("refund", order_id=5), Say("All done")]), agent=node)
        assert "the role 'finance'" in opencode.text_of(reply)
        await client.post(f"/session/{session}/abort")
        await client.prompt(session, "any news?", agent=node)
        await client.hear("session.idle", session, 1)
        assert (await client.get("/permission"), await client.get("/session/status")) == ([], {})
        [approval] = await stage.approvals(session)
        await as_manager(daemon, approval["id"], "approve")
        await client.hear("session.idle", session, 2)
        for messages in (client.shown(session), await client.history(session)):
            assert opencode.text_of(messages[-1]).endswith("All done")
            assert '"status": "error"' not in texts_in(messages)
        assert client.heard("permission.asked", session) == []


async def steer_over_rest(daemon, rest, prompt, under_way, text):
    run = (await rest.post("/agents/desk/invoke", json={"input": prompt, "wait": False})).json()
    await under_way()
    for _ in range(2):
        steered = await rest.post(
            f"/runs/{run['run_id']}/steer", json={"input": text}, headers={"idempotency-key": "1"}
        )
        assert steered.status_code == 202
    return run["session_id"]


async def steer_over_a2a(daemon, rest, prompt, under_way, text):
    async with a2a.connect(daemon) as client:
        task, message_id = await a2a.send(client, prompt, return_immediately=True), unique()
        await under_way()
        for _ in range(2):
            assert (await a2a.send(client, text, task=task.id, id=message_id, return_immediately=True)).id == task.id
    return task.context_id


async def steer_in_opencode(daemon, rest, prompt, under_way, text):
    async with opencode.connect(daemon) as client:
        await client.start(session := await client.new_session(), prompt, agent="desk")
        await under_way()
        await client.start(session, text, delivery="steer")
    return session


STEERERS = {"rest": steer_over_rest, "a2a": steer_over_a2a, "opencode": steer_in_opencode}


@pytest.fixture(scope="module")
async def steered_before_a_kill(stage, daemon, rest):
    """For each protocol whose runs outlive a crash, a run that was steered while its tool was at work."""

    async def steer(protocol):
        key, text = unique(), f"in French {unique()}"

        async def under_way():
            await async_wait_until(lambda: stage.has_started(key))

        return key, text, await STEERERS[protocol](daemon, rest, script(Call("slow_async", key=key)), under_way, text)

    tasks = {protocol: asyncio.create_task(steer(protocol)) for protocol in STEERERS}
    await asyncio.gather(*tasks.values(), return_exceptions=True)
    await stage.crash()
    return tasks


@pytest.mark.parametrize("protocol", STEERERS)
async def test_a_steering_message_survives_a_kill_and_is_seen_once(steered_before_a_kill, stage, rest, protocol):
    key, text, session = steered_before_a_kill[protocol].result()
    shop.release(stage.daemon.folder, key)

    async def has_completed():
        return await stage.statuses(session) == ["completed"]

    await async_wait_until(has_completed)
    assert stage.seen_with(text)[2:] == [("tool", f"finished {key}"), ("user", text)]
    assert (await stage.stored(session))[3:] == [("user", text), ("assistant", f"desk says: {text}")]
    [run] = (await rest.get("/runs", params={"session_id": session})).json()["items"]
    assert (await rest.post(f"/runs/{run['run_id']}/steer", json={"input": "late"})).status_code == 409


async def test_an_editor_steers_its_turn_and_starts_one_when_there_is_none(stage, daemon, upstream):
    async with connect_editor(daemon) as editor:
        session, hold = await editor.new_session(), Hold()

        def steer(text, **meta):
            params = {"sessionId": session.id, "prompt": [{"type": "text", "text": text}], "_meta": meta}
            return editor.agent.ext_method("session/steering", params)

        assert editor.received[0]["result"]["_meta"] == {"steering": {"supported": True}}
        turn = session.start(script(hold))
        await async_wait_until(lambda: upstream.is_holding(hold))
        assert await steer("in French") == {"outcome": "injected"}
        upstream.release(hold)
        assert (await turn, session.said().endswith("desk says: in French")) == ("end_turn", True)
        kept = await steer("kept", steering={"idleBehavior": "promptRequired"})
        assert kept == {"outcome": "promptRequired", "reason": "noRunningTurn"}
        assert await steer("anew") == {"outcome": "startedNewTurn"}
        await async_wait_until(lambda: session.said().endswith("desk says: anew"))


async def test_opencodes_steer_command_joins_the_turn_and_is_shown(stage, daemon, upstream):
    async with opencode.connect(daemon) as client:
        session, hold = await client.new_session(), Hold()
        assert "steer" in [command["name"] for command in await client.get("/command")]
        first = asyncio.create_task(client.prompt(session, script(hold), agent="desk"))
        await async_wait_until(lambda: upstream.is_holding(hold))
        await client.start(session, "in French", delivery="steer")
        upstream.release(hold)
        assert opencode.text_of(await first) == "desk says: in French"
        await client.hear("session.idle", session)
        assert [opencode.text_of(m) for m in client.shown(session)[2:]] == ["in French", "desk says: in French"]
        idle = await client.post(f"/session/{session}/command", {"command": "steer", "arguments": "anew"})
        assert (opencode.text_of(idle), await stage.statuses(session)) == ("desk says: anew", ["completed"] * 2)
