import sys

import pytest

from agentpool import AgentPool, AnswerNeeded, ManifestError, RunError
from agentpool.build.registry import build_catalogue
from agentpool.manifest.stored_agents import AgentDefinition
from agentpool.requests import Caller
from tests.support.daemon import write_manifest
from tests.support.shop import ledger
from tests.support.upstream import Call, Say, script

HOUSE = 'model_variants: {house: {identifier: "openai:house", base_url: "${UPSTREAM_URL}"}}\n'


def test_each_tool_is_listed_once_with_its_strictest_policy(ann):
    tools = {tool["name"]: tool for tool in ann.everything("/tools")}
    keys = ("category", "permission_level", "requires_approval", "allowed")
    assert {name: tuple(tool[key] for key in keys) for name, tool in tools.items()} == {
        "count_errors": ("read_only", "basic", False, True),
        "erase": ("write", "admin", False, False),
        "find_order": ("read_only", "basic", False, True),
        "purge": ("admin", "admin", True, False),
        "refund": ("write", "standard", True, True),
    }
    assert tools["find_order"]["description"] == "Look up an order."
    assert tools["find_order"]["parameters"]["properties"] == {"order_id": {"type": "integer"}}


def test_the_list_is_narrowed_by_filters_and_by_the_callers_agents(ann, as_user):
    def names(api, **filters):
        return [tool["name"] for tool in api.everything("/tools", **filters)]

    assert names(ann, category="read_only") == ["count_errors", "find_order"]
    assert names(ann, q="LOOK order") == ["find_order"]
    assert names(as_user("site")) == ["refund"]
    assert "category" in ann.get("/tools", 400, category="harmless")["detail"]


@pytest.mark.parametrize(
    ("user", "tool", "order", "runs"),
    [("ann", "erase", 1, False), ("boss", "erase", 2, True), ("guest", "refund", 3, False), ("ann", "refund", 4, True)],
)
def test_a_tool_runs_only_for_a_caller_of_its_level(as_user, daemon, user, tool, order, runs):
    said = as_user(user).invoke(script(Call(tool, order_id=order), Say("{result}")))["output"]
    assert (f"refund {order}" in ledger(daemon.folder), "needs the permission level" in said) == (runs, not runs)


def test_a_basic_caller_may_read_and_is_not_asked_about_a_call_that_cannot_run(as_user):
    guest = as_user("guest")
    assert guest.invoke(script(Call("find_order", order_id=5), Say("{result}")))["output"] == "order 5 has shipped"
    run = guest.invoke(script(Call("refund", order_id=6), Say("{result}")), agent="clerk")
    assert "needs the permission level standard" in run["output"]


def test_an_admins_agent_does_not_give_its_callers_the_admins_level(as_user, daemon):
    name = as_user("boss").create(tools=["erase"])
    run = as_user("bob").invoke(script(Call("erase", order_id=7), Say("{result}")), agent=name)
    assert "needs the permission level admin" in run["output"]
    assert "refund 7" not in ledger(daemon.folder)


async def test_many_tools_are_found_by_search_and_stay_found_after_an_approval(tmp_path, upstream):
    manifest = f"""{HOUSE}catalogue: {{search_above: 2}}
agents:
  few: {{model: house, tools: [shop.find_order, shop.noisy]}}
  many:
    model: house
    tools: [shop.find_order, shop.noisy, {{import_path: shop.refund, requires_confirmation: true}}]
"""
    async with AgentPool(write_manifest(tmp_path, manifest), db="memory") as pool:
        await pool["few"].run(plain := script(Say("Hi")))
        prompt = script(Call("search_tools", queries=["refund"]), Call("refund", order_id=8), Say("{result}"))
        with pytest.raises(AnswerNeeded) as waiting:
            await pool["many"].run(prompt)
        reply = await pool.approve(waiting.value.interrupts[0].id)
    assert (reply.content, ledger(tmp_path)) == ("refunded order 8", ["refund 8"])
    assert upstream.requests_for(plain)[0].tools == ["find_order", "noisy"]
    found = {"search_tools", "refund"}
    assert [set(request.tools) for request in upstream.requests_for(prompt)] == [{"search_tools"}, found, found]


@pytest.mark.slow
async def test_an_mcp_servers_tools_are_catalogued_used_and_searched(tmp_path, upstream):
    server = "command: '${PYTHON}', args: [mcp_server.py]"
    manifest = f"""{HOUSE}catalogue:
  search_above: 3
  mcp_servers:
    - {{{server}, category: external}}
    - {{{server}, enabled_tools: [getenv], permission_level: admin}}
agents:
  wide: {{model: house, mcp_servers: [{{{server}}}]}}
"""
    config = write_manifest(tmp_path, manifest, {".env": f"PYTHON={sys.executable}"})
    async with AgentPool(config, db="memory") as pool:
        host = pool.get_context()
        tools = {tool.name: tool for tool in await build_catalogue(host).entries(Caller("ann"))}
        assert (tools["add"].category, tools["add"].allowed, tools["getenv"].allowed) == ("external", True, False)
        await pool.service.stored_agents.create(host.local_caller, AgentDefinition(name="adder", tools=("add",)))
        assert "5" in (await pool["adder"].run(adding := script(Call("add", a=2, b=3), Say("{result}")))).content
        searching = script(Call("search_tools", queries=["add"]), Call("add", a=3, b=4), Say("{result}"))
        assert "7" in (await pool["wide"].run(searching)).content
        assert [upstream.requests_for(p)[0].tools for p in (adding, searching)] == [["add"], ["search_tools"]]

        await pool.reload(write_manifest(tmp_path, HOUSE + "agents: {wide: {model: house}}"))
        with pytest.raises(RunError, match="The catalogue lacks add"):
            await pool["adder"].run("Hello")


async def test_agents_tools_can_be_kept_out_of_the_catalogue(tmp_path):
    manifest = """
    catalogue: {from_agents: false, tools: [shop.find_order, {type: bash, permission_level: admin}]}
    agents: {desk: {model: scripted, tools: [shop.refund]}}
    """
    async with AgentPool(write_manifest(tmp_path, manifest), db="memory") as pool:
        entries = await build_catalogue(pool.get_context()).entries(Caller("ann"))
    assert [(tool.name, tool.allowed) for tool in entries] == [("bash", False), ("find_order", True)]


@pytest.mark.parametrize(
    ("line", "said"),
    [("catalogue: {tools: [shop.nothing]}", "nothing"), ("stored_agents: {models: [hous]}", "no model variant")],
)
def test_a_mistake_in_the_catalogue_is_reported_at_its_line(tmp_path, line, said):
    with pytest.raises(ManifestError, match=f"agents.yml:2:.*{said}"):
        AgentPool(write_manifest(tmp_path, f"agents: {{desk: {{model: scripted}}}}\n{line}\n"), db="memory")
