from agentpool import AgentPool


async def test_a_search_leaves_out_undone_turns_until_they_are_restored():
    async with AgentPool({"agents": {"desk": {"model": "scripted"}}}, db="memory") as pool:
        host = pool.get_context()
        caller, folder = host.local_caller, await host.folder(host.local_caller, None)

        async def found(phrase):
            return len((await pool.sessions.search(caller, phrase)).items)

        for prompt in "apples", "pears":
            await pool["desk"].run(prompt, session_id="s")
        first, _, second, _ = await pool.sessions.messages(caller, "s")
        await pool.sessions.rewind(caller, "s", second.id, folder)
        assert (await found("apples"), await found("pears")) == (1, 0)
        await pool.sessions.rewind(caller, "s", first.id, folder)
        assert await found("said: apples") == 0
        await pool.sessions.rewind(caller, "s", None, folder)
        assert await found("pears") == 1
