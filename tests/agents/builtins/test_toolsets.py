import sys
from pathlib import Path

import pytest

from agentpool import AgentPool
from agentpool.agents.builtins.interaction import plan_in
from agentpool.errors import InvalidRequest, ManifestError, NotFound
from agentpool.events import PlanEntry, PlanUpdated
from agentpool.interrupts import Answer
from tests.support.daemon import async_wait_until
from tests.support.runs import LOCAL, events_of
from tests.support.tool_calls import answer, result_of, results_of, start, waiting
from tests.support.upstream import Call, Calls

ASK = Call("question", question="Which tea?", options=[{"label": "green"}, {"label": "black"}])


async def test_single_tools_give_only_themselves(pool):
    assert [tool.name for tool in pool["single"].tools] == ["read", "grep", "list", "bash"]


def test_a_folder_that_does_not_exist_is_a_mistake_in_the_manifest(config):
    text = config.read_text().replace("drain_timeout: 0", "roots: [nowhere]")
    config.write_text(text.replace("- type: skills", "- {type: skills, paths: [lost]}"))
    with pytest.raises(ManifestError) as raised:
        AgentPool(config)
    assert ["there is no folder" in problem.message for problem in raised.value.problems] == [True, True]


async def test_a_plan_is_announced_and_can_be_read_back(pool):
    todos = [{"content": "boil", "status": "completed"}, {"content": "pour"}]
    run = await start(pool, Call("todowrite", todos=todos), Call("todowrite", todos=[{"status": "odd"}]))
    plan = (PlanEntry("boil", "completed"), PlanEntry("pour"))
    assert [event.entries for event in await events_of(pool, run) if isinstance(event, PlanUpdated)] == [plan]
    assert plan_in(await pool.service.sessions.messages(LOCAL, run.session_id)) == plan


async def test_a_question_survives_a_restart(config):
    async with AgentPool(config) as pool:
        (asked,) = await waiting(pool, ASK)
    options = [{"label": "green", "description": ""}, {"label": "black", "description": ""}]
    assert (asked.kind, asked.arguments) == (
        "question",
        {"question": "Which tea?", "options": options, "multiple": False},
    )
    async with AgentPool(config) as pool:
        with pytest.raises(InvalidRequest, match="needs a value"):
            await pool.service.runs.answer(LOCAL, {asked.id: Answer(approved=True)})
        (result,) = await answer(pool, {asked.id: Answer(approved=True, value="green")})
    assert result.content == "The user answered: green"


async def test_a_question_is_dismissed_beside_an_approval(pool, folder):
    asked = await waiting(pool, Calls(ASK, Call("write", filePath="made", content="x")), node="careful")
    results = await answer(pool, {one.id: Answer(approved=one.kind == "approval") for one in asked})
    assert {result.name: result.outcome for result in results} == {"question": "failed", "write": "success"}


async def test_a_finished_edit_is_not_checked_again_when_its_run_resumes(pool):
    (approval,) = await waiting(
        pool, Call("edit", filePath="notes.txt", oldString="one", newString="1"), node="careful"
    )
    await answer(pool, {approval.id: Answer(approved=True, for_session=True)})
    calls = Calls(Call("edit", filePath="notes.txt", oldString="1", newString="I"), ASK)
    (asked,) = await waiting(pool, calls, node="careful", session=approval.session_id)
    events = await events_of(
        pool, *await pool.service.runs.answer(LOCAL, {asked.id: Answer(approved=True, value="none")})
    )
    assert events[-1].reply.text == "Edited notes.txt. | The user answered: none"


async def test_skills_are_listed_and_loaded_on_demand(pool, upstream, caplog):
    calls = [Call("skill", name="tea", file=file) for file in (None, "times.md", "../../notes.txt")]
    main, file, outside, unknown = await results_of(pool, *calls, Call("skill", name="coffee"))
    offered = str(upstream.requests[-1].body["tools"])
    assert ("tea: How to brew tea." in offered, "Steep" in offered) == (True, False)
    assert (main.content.startswith("Steep it."), main.content.endswith(": times.md")) == (True, True)
    assert (file.content, outside.outcome, "Available: tea" in unknown.content) == ("three minutes", "failed", True)
    assert caplog.text.count("broken is left out") == 1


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


async def test_the_coder_manifest_edits_a_project_once_that_is_approved(tmp_path, upstream, monkeypatch):
    monkeypatch.setenv("AGENTPOOL_MODEL", "openai-chat:desk")
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    async with AgentPool(Path(__file__).parents[3] / "configs/coder.yml", db="memory") as pool:
        session = await pool.service.sessions.create(LOCAL, cwd=str(tmp_path))
        steps = Call("write", filePath="a.txt", content="made"), Call("read", filePath="a.txt")
        (approval,) = await waiting(pool, *steps, node="coder", session=session.id)
        _, read = await answer(pool, {approval.id: Answer(approved=True)})
        assert [tool.name for tool in pool["explorer"].tools] == ["read", "list", "glob", "grep"]
    assert (read.content, (tmp_path / "a.txt").read_text()) == ("1\tmade", "made")
