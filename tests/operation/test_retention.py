"""`storage.retention`"""

from datetime import timedelta

import pytest
from sqlalchemy import func, select

from agentpool import AgentPool, AnswerNeeded
from agentpool.messages import now
from agentpool.store import schema, sessions
from tests.support.daemon import async_wait_until, write_manifest
from tests.support.upstream import Call, script

MANIFEST = """
    agents:
      desk:
        model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: none}
        tools: [{import_path: shop.refund, requires_confirmation: true}]
    teams:
      pair: {mode: sequential, members: [desk]}
"""


@pytest.mark.slow
async def test_sessions_unused_for_longer_are_deleted_whole_unless_a_run_is_unfinished(tmp_path):
    async with AgentPool(write_manifest(tmp_path, MANIFEST), db="memory") as pool:
        caller, database = pool.get_context().local_caller, pool.get_context().storage
        old = await pool["pair"].run("hi", session_id="old")
        long_run = await pool["desk"].run("hi", session_id="ended lately")
        with pytest.raises(AnswerNeeded):
            await pool["desk"].run(script(Call("refund", order_id=7)), session_id="waiting")
        for number in range(sessions.SESSIONS_PER_PRUNE + 1):
            await pool.service.sessions.create(caller, alias=f"empty {number}")

        def age(connection):
            then = now() - timedelta(days=91)
            connection.execute(schema.sessions.update().values(updated_at=then))
            connection.execute(schema.runs.update().where(schema.runs.c.id == old.run_id).values(ended_at=then))

        def left_of_old(connection):
            columns = (schema.messages.c.run_id, schema.runs.c.id)
            rows = [connection.scalar(select(func.count()).where(column == old.run_id)) for column in columns]
            return [*rows, connection.scalar(select(func.count()).where(schema.sessions.c.parent_id == old.session_id))]

        async def only_those_in_use():
            left = (await pool.service.sessions.recent(caller)).items
            return {session.alias for session in left} == {"ended lately", "waiting", "fresh"}

        await database.write(age)
        await pool["desk"].run("hi", session_id="fresh")
        await pool.service.runs.adopt_orphans()  # a round of upkeep, which has no retention to apply yet
        assert all(await database.read(left_of_old))
        write_manifest(tmp_path, MANIFEST + "    storage: {retention: 90d}")
        await pool.reload()
        await async_wait_until(only_those_in_use)
        assert not any(await database.read(left_of_old))
        assert (await pool.service.runs.get(caller, long_run.run_id)).status == "completed"
