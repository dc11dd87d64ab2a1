"""Real replicas behind round-robin nginx, and what can go wrong with them."""

import asyncio
import itertools
import json
import os
import signal
import uuid
from contextlib import asynccontextmanager
from dataclasses import asdict

import httpx2
import pytest
from pydantic import TypeAdapter

from agentpool.store.event_batches import StoredBatch, unpack
from tests.support import shop
from tests.support.daemon import DEADLINE, async_wait_until, write_manifest
from tests.support.postgres import Postgres, query
from tests.support.replicas import Replicas
from tests.support.upstream import Call, Hold, Say, script

pytestmark = pytest.mark.slow

KEY = "a-key-for-the-tests-of-replicas"
MANIFEST = """
server: {auth: {api_keys: [{key: "${KEY}", user: ann}]}, drain_timeout: 60}
agents:
  desk:
    model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}"}
    tools: [shop.refund]
  clerk:
    model: {identifier: "openai:clerk", base_url: "${UPSTREAM_URL}"}
    tools: [shop.refund]
teams:
  relay: {mode: sequential, members: [desk, clerk]}
"""
ENDINGS = ("run_completed", "run_failed", "run_cancelled")
AWAY = 503


@pytest.fixture(scope="module")
def server():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module")
def replicas(server, tmp_path_factory):
    """They start together, on an empty database."""
    config = write_manifest(tmp_path_factory.mktemp("replicas"), MANIFEST)
    protocols = "--protocol", "rest", "--protocol", "openai"
    with Replicas(config, server.new_database(), *protocols, env={"KEY": KEY}) as replicas:
        yield replicas


@pytest.fixture
async def http(replicas):
    headers = {"authorization": f"Bearer {KEY}"}
    async with httpx2.AsyncClient(base_url=replicas.url, headers=headers, timeout=DEADLINE, trust_env=False) as http:
        yield http


def unique():
    return uuid.uuid4().hex


def invoke(http, prompt, node="desk", via="", **body):
    return http.post(f"{via}/api/v1/agents/{node}/invoke", json={"input": prompt, "wait": False, **body})


def chat(http, prompt, session, via=""):
    """Its run is bound to its caller."""
    body = {"model": "desk", "messages": [{"role": "user", "content": prompt}]}
    return http.post(f"{via}/v1/chat/completions", json=body, headers={"x-session-id": session})


async def read_events(http, run_id, seen, via=""):
    """Add pairs of a cursor and an event to `seen`, connecting again as an EventSource does, until the ending."""
    while not (seen and seen[-1][1]["type"] in ENDINGS):
        headers = {"last-event-id": seen[-1][0]} if seen else {}
        try:
            async with http.stream("GET", f"{via}/api/v1/runs/{run_id}/events", headers=headers) as response:
                fields = {}
                async for line in response.raise_for_status().aiter_lines():
                    name, _, fields[name] = line.partition(": ")
                    if not line and "id" in fields:
                        seen.append((fields.pop("id"), json.loads(fields["data"])))
        except httpx2.TransportError:
            via = ""
    return seen


def stored_events(replicas, run_id):
    batches = query(replicas.db, "SELECT batch FROM events WHERE run_id = %s ORDER BY position", [run_id])
    return [asdict(event) for (batch,) in batches for event in unpack(TypeAdapter(StoredBatch).validate_json(batch))]


def has_stored(replicas, run_id, text):
    return text in "".join(e["text"] for e in stored_events(replicas, run_id) if e["type"] == "text_delta")


def times_refunded(replicas, order):
    return shop.ledger(replicas.folder).count(f"refund {order}")


async def transcript(http, session):
    page = (await http.get(f"/api/v1/sessions/{session}/messages", params={"limit": 500})).raise_for_status().json()
    assert page["next"] is None
    return [(message["role"], "".join(part["text"] for part in message["parts"])) for message in page["items"]]


class Load:
    """Callers who keep sending to two sessions, two to each: one over REST, and one over Chat Completions."""

    def __init__(self, http):
        self.http = http
        self.sessions = [unique(), unique()]
        self.accepted = {session: [] for session in self.sessions}
        self.stopping = False

    @asynccontextmanager
    async def running(self):
        async with asyncio.TaskGroup() as callers:
            for session, bound in itertools.product(self.sessions, (False, True)):
                callers.create_task(self._call(session, bound))
            await self.made_progress()
            yield self
            await self.made_progress()
            self.stopping = True

    async def made_progress(self):
        before = {session: len(prompts) for session, prompts in self.accepted.items()}
        await async_wait_until(lambda: all(len(self.accepted[s]) >= before[s] + 4 for s in self.sessions))

    async def check(self, replicas):
        """Each accepted message was answered once, before the next began, and no other was stored."""
        await async_wait_until(lambda: not query(replicas.db, "SELECT id FROM runs WHERE ended_at IS NULL"))
        for session, prompts in self.accepted.items():
            messages = await transcript(self.http, session)
            assert sorted(messages[::2]) == sorted(("user", prompt) for prompt in prompts)
            assert messages[1::2] == [("assistant", f"desk says: {prompt}") for _, prompt in messages[::2]]
            of_session = "FROM runs JOIN sessions ON sessions.id = session_id WHERE alias = %s"
            rows = query(replicas.db, f"SELECT runs.id, status, process_id {of_session}", [session])
            assert [status for _, status, _ in rows] == ["completed"] * len(prompts)
            assert len({process for _, _, process in rows}) > 1
            for run_id, _, _ in rows:
                assert [e["type"] for e in stored_events(replicas, run_id) if e["type"] in ENDINGS] == ["run_completed"]

    async def _call(self, session, bound):
        while not self.stopping:
            prompt = unique()
            sent = (
                chat(self.http, prompt, session) if bound else invoke(self.http, prompt, session_id=session, wait=True)
            )
            response = await sent
            if response.status_code != AWAY:
                assert response.is_success, response.text
                self.accepted[session].append(prompt)
            await asyncio.sleep(0.1)  # the pace of the load


def test_a_replica_logs_which_database_it_uses(replicas):
    assert f"Database: {replicas.db}\n" in replicas[0].log


async def test_another_replica_finishes_a_team_run_whose_owner_was_killed(replicas, http, upstream):
    second = script(clerk=[Call("refund", order_id=2), hold := Hold("half", " and the rest")])
    prompt = script(desk=[Call("refund", order_id=1), Say(second)])
    run_id = (await invoke(http, prompt, "relay")).raise_for_status().json()["run_id"]
    owner, seen = replicas.owner_of(run_id), []
    reading = asyncio.create_task(read_events(http, run_id, seen, via=owner.url))
    await async_wait_until(lambda: upstream.is_holding(hold) and any(e.get("text") == "half" for _, e in seen))
    await async_wait_until(lambda: stored_events(replicas, run_id)[-1].get("text") == "half")

    owner.kill()
    try:
        upstream.release(hold)
        await reading
        run = (await http.get(f"/api/v1/runs/{run_id}")).json()
        assert (run["status"], run["output"]) == ("completed", "half and the rest")
        assert replicas.owner_of(run_id) not in (owner, None)
        assert [request.model for request in upstream.requests_for(prompt)] == ["desk", "desk"]
        assert (times_refunded(replicas, 1), times_refunded(replicas, 2)) == (1, 1)
        assert seen == await read_events(http, run_id, [])
        assert [event["type"] for _, event in seen] == [event["type"] for event in stored_events(replicas, run_id)]
        assert "message_retracted" in [event["type"] for _, event in seen]
        taken = "SELECT count(*) FROM agentpool_dbos.workflow_status WHERE starts_with(workflow_uuid, %s)"
        assert query(replicas.db, taken, [run_id]) == [(1,)]
    finally:
        owner.restart()


@pytest.mark.soak
async def test_a_replica_that_wakes_after_the_takeover_writes_nothing_more(replicas, http, upstream):
    prompt = script(hold := Hold("half", Call("refund", order_id=3)), Say("done"))
    first = (await invoke(http, prompt, session_id=(session := unique()))).json()["run_id"]
    frozen = replicas.owner_of(first)
    [other] = [replica for replica in replicas if replica is not frozen]
    behind = (await invoke(http, "next", via=frozen.url, session_id=session)).json()["run_id"]
    await async_wait_until(lambda: upstream.is_holding(hold) and has_stored(replicas, first, "half"))

    def written():
        tables = "runs", "events", "journal", "messages", "sessions"
        rows = "SELECT to_jsonb(t) - 'is_indexed' FROM {} t"  # the search index follows by itself
        return [sorted(query(replicas.db, rows.format(table)), key=repr) for table in tables]

    os.kill(frozen.pid, signal.SIGSTOP)
    try:
        upstream.release(hold)  # so the frozen one wakes up to a call of the tool
        for run_id in (first, behind):
            assert (await read_events(http, run_id, [], via=other.url))[-1][1]["type"] == "run_completed"
            assert replicas.owner_of(run_id) is other
        before = written()
    finally:
        os.kill(frozen.pid, signal.SIGCONT)
    assert (await read_events(http, first, [], via=frozen.url))[-1][1]["type"] == "run_completed"
    assert frozen.terminate() == 0  # by now it has done all that it ever will
    assert (written(), times_refunded(replicas, 3)) == (before, 1)
    frozen.restart()


@pytest.mark.soak
@pytest.mark.parametrize("crash", [False, True], ids=["stop", "crash"])
async def test_runs_survive_a_restart_of_postgres_while_new_callers_get_503(server, replicas, http, upstream, crash):
    order = 4 + crash
    prompt = script(hold := Hold("half", Call("refund", order_id=order)), Say("done"))
    held = asyncio.create_task(chat(http, prompt, unique()))
    await async_wait_until(lambda: upstream.is_holding(hold))
    async with Load(http).running() as load:
        await asyncio.to_thread(server.stop, crash=crash)
        try:
            upstream.release(hold)
            for via in ("", *(replica.url for replica in replicas)):
                assert (await invoke(http, "hi", via=via)).status_code == AWAY
                assert (await chat(http, "hi", unique(), via)).status_code == AWAY
                assert (await http.get(f"{via}/readiness")).status_code == AWAY
                assert (await http.get(f"{via}/health")).status_code == 200
            assert times_refunded(replicas, order) == 0  # its start cannot be recorded yet
        finally:
            await asyncio.to_thread(server.start)
    assert (await held).raise_for_status().json()["choices"][0]["message"]["content"].endswith("done")
    assert times_refunded(replicas, order) == 1
    await load.check(replicas)


@pytest.mark.soak
async def test_a_rolling_restart_fails_no_run_and_the_messages_of_a_session_never_interleave(replicas, http, upstream):
    async def is_draining(replica):
        return (await http.get(f"{replica.url}/readiness")).status_code == AWAY

    async def is_queued(session):
        return len((await http.get("/api/v1/runs", params={"session_id": session})).json()["items"]) == 2

    async with Load(http).running() as load:
        for leaving, staying in (replicas, reversed(list(replicas))):
            own, others, session = Hold(), Hold(), unique()
            at_work = asyncio.create_task(chat(http, script(own), unique(), leaving.url))
            (await invoke(http, script(others), via=staying.url, session_id=session)).raise_for_status()
            in_line = asyncio.create_task(chat(http, "in line", session, leaving.url))
            await async_wait_until(lambda own=own: upstream.is_holding(own))
            await async_wait_until(lambda session=session: is_queued(session))

            restarting = asyncio.create_task(asyncio.to_thread(leaving.restart))
            await async_wait_until(lambda leaving=leaving: is_draining(leaving))
            for hold, call in ((own, at_work), (others, in_line)):
                upstream.release(hold)
                assert (await call).status_code == 200
            await restarting
            await load.made_progress()
    await load.check(replicas)
