from agentpool import AgentPool
from agentpool.store import runs, sessions
from tests.support.runs import outcome_of, submit
from tests.support.upstream import Call, Say, script


async def test_a_search_leaves_out_undone_turns_until_they_are_restored(store):
    async with AgentPool({"agents": {"desk": {"model": "scripted"}}}, db=store.url) as pool:
        host = pool.get_context()
        caller, folder = host.local_caller, await host.folder(host.local_caller, None)

        async def found(phrase):
            return len((await pool.service.sessions.search(caller, phrase)).items)

        for prompt in "apples", "pears":
            await pool["desk"].run(prompt, session_id="s")
        first, _, second, _ = await pool.service.sessions.messages(caller, "s")
        await pool.service.sessions.rewind(caller, "s", second.id, folder)
        assert (await found("apples"), await found("pears")) == (1, 0)
        await pool.service.sessions.rewind(caller, "s", first.id, folder)
        assert await found("said: apples") == 0
        await pool.service.sessions.rewind(caller, "s", None, folder)
        assert await found("pears") == 1


async def test_a_search_ignores_the_case_of_any_letter(store):
    async with AgentPool({"agents": {"desk": {"model": "scripted"}}}, db=store.url) as pool:
        for prompt in "Hello", "Ärger (groß) ΛΩΔ", "Other":
            await pool["desk"].run(prompt, session_id="s" if prompt != "Other" else None)
        for phrase, count in ("äRGER (groß)", 1), ("λωδ", 1), ("λωλ", 0):
            assert len((await pool.service.sessions.search(pool.get_context().local_caller, phrase)).items) == count


async def test_ids_lead_back_to_their_run_and_workspace(pool):
    run = await submit(pool, script(Call("refund", order_id=7), Say("Done.")))
    (asked,) = (await outcome_of(pool, run)).interrupts
    await pool.service.notes.put(run.session_id, "output", "call_1", run.id)
    read = pool.get_context().storage.read
    assert await read(runs.ids_by_output, "output", ["call_1", "call_2", asked.id]) == {
        "call_1": run.id,
        asked.id: run.id,
    }
    found = [await read(sessions.workspace_of, own_id) for own_id in (run.session_id, asked.id, "ses_0")]
    assert found == ["default", "default", None]
