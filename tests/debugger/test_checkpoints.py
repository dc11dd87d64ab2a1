from dataclasses import replace

import pytest

from agentpool import AgentPool, Conflict, GraphBuilder
from agentpool.messages import now
from agentpool.requests import RunOptions
from agentpool.store import logs
from tests.support.runs import LOCAL, outcome_of, submit


def pool_of(db, *functions):
    builder = GraphBuilder("chain")
    for function in functions:
        builder.add_step(function)
    pool = AgentPool({"agents": {"echo": {"model": "scripted"}}, "server": {"drain_timeout": 0}}, db=db)
    pool.register(builder.build())
    return pool


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
async def test_checkpoints_outlast_events_until_they_are_pruned_too(kind, request):
    db = request.getfixturevalue("postgres").new_database() if kind == "postgres" else "memory"
    async with pool_of(db, str.strip, str.upper) as pool:
        run_id, store = (await pool["chain"].run(" a ")).run_id, pool.get_context().storage
        assert await logs.prune(store, now()) == 1
        again = await pool.service.debugger.rerun(LOCAL, run_id, "/upper:1", {"input": "b"})
        assert (await outcome_of(pool, again)).reply.content == "B"
        await logs.prune_checkpoints(store, now())
        assert (await pool.service.debugger.history(LOCAL, run_id)).paths == [""]
        assert [span.output for span in (await pool.service.debugger.timeline(LOCAL, run_id))[1]] == ["a", "A"]


async def test_after_an_edit_of_the_graph_only_the_whole_run_is_repeated(tmp_path):
    db = f"sqlite:///{tmp_path}/agents.db"
    async with pool_of(db, str.strip, str.upper) as pool:
        run_id = (await pool["chain"].run(" a b ")).run_id
    async with pool_of(db, str.title, str.upper) as pool:
        with pytest.raises(Conflict, match="edited since"):
            await pool.service.debugger.rerun(LOCAL, run_id, "/upper:1", {})
        again = await pool.service.debugger.rerun(LOCAL, run_id, "", {})
        assert (await outcome_of(pool, again)).reply.content == " A B "


async def test_a_rerun_has_the_originals_options_and_is_refused_once_they_are_pruned(upstream):
    model = {"identifier": "openai:desk", "base_url": upstream.url, "api_key": "none"}
    desk = {
        "model": model,
        "system_prompt": "Be kind.",
        "prompt_versions": {"versions": {"brief": {"system_prompt": "Be brief."}}},
    }
    async with AgentPool({"agents": {"desk": desk}}, db="memory") as pool:
        run = await submit(pool, "Hi", options=RunOptions(prompt_version="brief", instructions="In Dutch."))
        await outcome_of(pool, run)
        plain = await submit(pool, "Hi", options=RunOptions(prompt_version="brief"))
        await outcome_of(pool, plain)

        async def messages_of_rerun(caller, run=run):
            await outcome_of(pool, await pool.service.debugger.rerun(caller, run.id, "", {}))
            return str(upstream.requests[-1].messages)

        for caller, prompt in ((LOCAL, "Be brief."), (replace(LOCAL, prompt_version="base"), "Be kind.")):
            messages = await messages_of_rerun(caller)
            assert prompt in messages and "In Dutch." in messages
        await logs.prune(pool.get_context().storage, now())
        with pytest.raises(Conflict, match="no longer stored"):
            await messages_of_rerun(LOCAL)
        assert "Be brief." in await messages_of_rerun(LOCAL, plain)


class Guard:
    def before(self, message, ctx):
        return f"<{message.text}>"

    def after(self, reply, ctx):
        return reply.text.replace("PIN", "***")


async def test_middleware_applies_once_to_a_rerun_and_what_it_withholds_is_for_admins():
    pool, ann = pool_of("memory", str.strip, str.upper), replace(LOCAL, user="ann", roles=())
    pool.add_middleware(Guard())
    async with pool:
        run = await submit(pool, "pin", "chain", ann)
        await outcome_of(pool, run)
        for path in ("", "/strip:1", "/upper:1"):
            again = await pool.service.debugger.rerun(ann, run.id, path, {})
            assert (await outcome_of(pool, again)).reply.content == "<***>"
        assert "PIN" in str((await pool.service.debugger.timeline(LOCAL, run.id))[1])
        assert "PIN" not in str((await pool.service.debugger.timeline(ann, run.id))[1])
