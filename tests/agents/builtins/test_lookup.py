"""Skills and resources."""

import sys

import pytest

from agentpool import AgentPool
from agentpool.errors import NotFound
from tests.support.daemon import async_wait_until
from tests.support.tool_calls import result_of, results_of
from tests.support.upstream import Call


async def test_skills_are_listed_and_loaded_on_demand(pool, upstream, caplog):
    calls = [Call("skill", name="tea", file=file) for file in (None, "times.md", "../../notes.txt")]
    main, file, outside, unknown = await results_of(pool, *calls, Call("skill", name="coffee"))
    offered = str(upstream.requests[-1].body["tools"])
    assert ("tea: How to brew tea." in offered, "Steep" in offered) == (True, False)
    assert (main.content.startswith("Steep it."), main.content.endswith(": times.md")) == (True, True)
    assert (file.content, outside.outcome, "Available: tea" in unknown.content) == ("three minutes", "failed", True)
    assert caplog.text.count("broken is left out") == 1


async def test_a_skill_beside_the_manifest_does_not_expose_the_manifest(config):
    config.write_text(f"{config.read_text()}skills: [.]\n")
    (config.parent / "SKILL.md").write_text("---\nname: shop\ndescription: How to sell.\n---\nSmile.\n")
    async with AgentPool(config) as pool:
        main, manifest = await results_of(pool, *(Call("skill", name="shop", file=f) for f in (None, config.name)))
        assert [resource.name for resource in await pool["desk"].resources.list_resources()] == ["shop/SKILL.md"]
    assert (main.content, manifest.outcome, "very-secret" in manifest.content) == ("Smile.", "failed", False)


async def test_the_model_is_told_of_a_skill_that_cannot_be_loaded(pool, upstream):
    result = await result_of(pool, Call("skill", name="broken"))
    offered = {tool["function"]["name"]: tool["function"] for tool in upstream.requests[-1].body["tools"]}
    assert offered["skill"]["description"].endswith("cannot be loaded; tell the user if the task needs one: broken")
    assert result.outcome == "failed" and "must begin with a `description:`" in result.content


@pytest.mark.slow
async def test_an_mcp_server_gives_resources_and_tools_that_it_adds_later(config, upstream):
    config.write_text(f"{config.read_text()}mcp_servers: [{{command: '{sys.executable}', args: [mcp_server.py]}}]\n")
    async with AgentPool(config) as pool:
        source = pool["desk"].resources
        uris = [resource.uri for resource in await source.list_resources()]
        assert uris == ["skill://tea/SKILL.md", "skill://tea/times.md", "shop://hours"]
        assert await source.read_resource("skill://tea/times.md") == ["three minutes"]
        with pytest.raises(NotFound):
            await source.read_resource("shop://nothing")
        listed, read = await results_of(pool, Call("list_resources"), Call("read_resource", uri="shop://hours"))
        assert ("shop://hours: When the shop is open." in listed.content, read.content) == (True, "nine to five")

        async def has_grown():
            await pool["desk"].run("anything new?")
            return "sprout" in upstream.requests_for("anything new?")[-1].tools

        await result_of(pool, Call("grow", name="sprout"))
        await async_wait_until(has_grown)
        assert (await result_of(pool, Call("sprout"))).content == "sprout"
