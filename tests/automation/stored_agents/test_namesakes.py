"""What is left of a deleted agent, and what the next agent of its name sees."""

import pytest

from agentpool import AgentPool
from agentpool.manifest.stored_agents import AgentDefinition
from tests.automation.pools import ended, executions, me
from tests.automation.stored_agents.shop import CLASS_AGENT, MANIFEST
from tests.support.shop import ledger
from tests.support.upstream import Call, Say, script

PURGE = script(Call("purge", order_id=7), Say("done"))


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.soak)])
def own_daemon(request, start_daemon):
    db = ("--db", request.getfixturevalue("postgres").new_database()) if request.param == "postgresql" else ()
    return start_daemon(MANIFEST, "--protocol", "rest", *db, files={"classy.py": CLASS_AGENT})


def test_deleting_ends_the_waiting_runs_and_a_namesake_starts_empty(own_daemon, as_user):
    boss, rival = as_user("boss", own_daemon), as_user("rival", own_daemon)
    for api in (boss, rival):
        api.create(name="cleaner", tools=["purge"])
    trusting = boss.post("/agents/cleaner/invoke", 202, input=PURGE)
    boss.post(f"/approvals/{trusting['approvals'][0]['id']}/approve", for_session=True)
    boss.post("/feedback", 201, run_id=trusting["run_id"], rating=1)
    waiting, elsewhere = (api.post("/agents/cleaner/invoke", 202, input=PURGE) for api in (boss, rival))

    boss.send("DELETE", "/agents/cleaner", 204)
    failed = boss.get(f"/runs/{waiting['run_id']}")
    assert (failed["status"], failed["error"]["message"]) == ("failed", "The agent cleaner was deleted.")
    assert boss.get("/approvals")["items"] == []

    boss.create(name="cleaner", tools=["purge"])
    boss.post(f"/approvals/{waiting['approvals'][0]['id']}/approve", 409)
    assert boss.get("/agents/cleaner/statistics")["runs"] == 0 and not boss.get("/agents/cleaner/executions")["items"]
    assert [boss.get(path, agent="cleaner")["items"] for path in ("/runs", "/sessions", "/feedback")] == [[], [], []]
    assert boss.get(f"/sessions/{trusting['session_id']}")["agent"] == "cleaner (deleted)"
    again = boss.post("/agents/cleaner/invoke", 202, input=PURGE, session_id=trusting["session_id"])
    assert (again["status"], ledger(own_daemon.folder)) == ("waiting", ["refund 7"])
    assert [(run["run_id"], run["status"]) for run in rival.get("/runs", agent="cleaner")["items"]] == [
        (elsewhere["run_id"], "waiting")
    ]


async def test_a_manifests_node_that_takes_a_deleted_agents_name_starts_empty_once(db):
    async def counts(*names):
        async with AgentPool({"agents": {name: {"model": "scripted"} for name in names}}, db=db) as pool:
            before = len(await executions(pool, "cleaner"))
            await pool["cleaner"].run("Hello")
            return before, len((await pool.service.runs.recent(me(pool), node="cleaner (deleted)")).items)

    async with AgentPool({"agents": {"desk": {"model": "scripted"}}}, db=db) as pool:
        await pool.service.stored_agents.create(me(pool), AgentDefinition(name="cleaner"))
        run = await pool.service.triggers.fire(me(pool), "cleaner", input="Hello")
        assert [each.run_id for each in await ended(pool, 1, "cleaner")] == [run.id]
        await pool.service.stored_agents.delete(me(pool), "cleaner")
    assert [await counts("desk", "cleaner") for _ in range(2)] == [(0, 1), (1, 1)]
