"""The streams that outlast a run: a session's events, and the list of open interrupts."""

import asyncio
from contextlib import aclosing

import pytest

from agentpool import AgentPool
from tests.rest_api.client import text_of, until
from tests.support.daemon import DEADLINE
from tests.support.runs import LOCAL, submit
from tests.support.upstream import Call, Say, script


def test_a_sessions_stream_replays_what_is_unfinished_and_follows_later_runs(api):
    session = api.invoke("over and done")["session_id"]
    waiting = api.invoke(script(Call("refund", order_id=51), Say("refunded")), 202, session_id=session)
    with api.stream("GET", f"/sessions/{session}/events") as frames:
        assert until(frames, "run_waiting")[0].data["run_id"] == waiting["run_id"]
        api.post(f"/approvals/{waiting['approvals'][0]['id']}/approve")
        assert text_of(until(frames, "run_completed")) == "refunded"
        api.invoke("next", session_id=session)
        assert text_of(until(frames, "run_completed")) == "desk says: next"
    api.get("/sessions/nobody/events", 404)


def test_the_interrupts_stream_reports_each_change(api):
    with api.stream("GET", "/interrupts/events") as frames:
        before = next(frames).data["items"]
        run = api.invoke(script(Call("refund", order_id=52)), 202)
        assert next(frames).data["items"][-1]["id"] == run["approvals"][0]["id"]
        api.post(f"/runs/{run['run_id']}/cancel")
        assert next(frames).data["items"] == before


def shop(db, **more):
    return AgentPool({"agents": {"desk": {"model": "scripted"}}, "server": {"drain_timeout": 0}, **more}, db=db)


async def next_ids(pages):
    return [asked.run_id for asked in (await asyncio.wait_for(anext(pages), DEADLINE)).items]


@pytest.mark.parametrize("store", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
async def test_the_interrupts_stream_follows_other_processes(store, tmp_path, request):
    db = f"sqlite:///{tmp_path}/a.db" if store == "sqlite" else request.getfixturevalue("postgres").new_database()
    async with (
        shop(db) as here,
        shop(db) as there,
        aclosing(here.service.runs.bus.follow_open_interrupts(LOCAL, 10)) as pages,
    ):
        assert await next_ids(pages) == []
        run = await submit(there, "Hello", "desk", breakpoints=("desk",))
        assert await next_ids(pages) == [run.id]
        assert (await asyncio.gather(next_ids(pages), there.service.debugger.resume(LOCAL, run.id)))[0] == []


@pytest.mark.slow
async def test_an_interrupt_leaves_the_list_when_it_expires():
    pool = shop("memory", approvals={"expire_after": 2})
    async with pool, aclosing(pool.service.runs.bus.follow_open_interrupts(LOCAL, 9)) as pages:
        assert await next_ids(pages) == []
        run = await submit(pool, "Hello", "desk", breakpoints=("desk",))
        assert [await next_ids(pages), await next_ids(pages)] == [[run.id], []]
