from agentpool import AgentPool


async def test_a_search_leaves_out_undone_turns_until_they_are_restored():
    async with AgentPool({"agents": {"desk": {"model": "scripted"}}}, db="memory") as pool:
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


async def test_a_search_ignores_the_case_of_any_letter():
    async with AgentPool({"agents": {"desk": {"model": "scripted"}}}, db="memory") as pool:
        for prompt in "Hello", "Ärger (groß) ΛΩΔ", "Other":
            await pool["desk"].run(prompt, session_id="s" if prompt != "Other" else None)
        for phrase, count in ("äRGER (groß)", 1), ("λωδ", 1), ("λωλ", 0):
            assert len((await pool.service.sessions.search(pool.get_context().local_caller, phrase)).items) == count
