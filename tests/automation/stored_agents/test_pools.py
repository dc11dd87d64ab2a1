import pytest

from agentpool import AgentPool, AnswerNeeded
from agentpool.errors import Conflict, InvalidRequest, RunError
from agentpool.manifest.stored_agents import AgentDefinition
from agentpool.requests import Caller, RunOptions
from tests.support.daemon import DEADLINE, write_manifest
from tests.support.runs import LOCAL, outcome_of, submit
from tests.support.upstream import Call, Say, script

ANN = Caller("ann")


def manifest(folder, reply, variant="house", agent="desk"):
    text = f"""
    model_variants: {{{variant}: {{rules: [{{reply: {reply}}}]}}}}
    stored_agents: {{max_per_workspace: 2}}
    agents: {{{agent}: {{model: scripted}}}}
    """
    return write_manifest(folder, text)


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
async def test_every_process_serves_a_change_by_the_time_it_is_answered(tmp_path, request, monkeypatch, database):
    monkeypatch.setattr("agentpool.automation.stored_agents.REPLICA_TIMEOUT", DEADLINE)
    url = request.getfixturevalue("postgres").new_database() if database == "postgresql" else None
    config = manifest(tmp_path, "one")
    async with AgentPool(config, db=url) as first, AgentPool(config, db=url) as second:
        await first.service.stored_agents.create(ANN, AgentDefinition(name="helper"))
        assert (await second["helper"].run("Hi")).content == "one"
        await second.service.stored_agents.replace(ANN, "helper", AgentDefinition(name="helper", description="New."))
        assert first["helper"].description == "New."
        async with AgentPool(config, db=url) as third:
            assert third["helper"].description == "New."
        await first.service.stored_agents.delete(ANN, "helper")
        assert "helper" not in second


async def test_a_stored_agent_survives_a_reload_and_takes_the_new_models(tmp_path):
    async with AgentPool(manifest(tmp_path, "one"), db="memory") as pool:
        await pool.service.stored_agents.create(ANN, AgentDefinition(name="helper", model="house"))
        await pool.reload(manifest(tmp_path, "two"))
        assert (await pool["helper"].run("Hi")).content == "two"

        await pool.reload(manifest(tmp_path, "three", variant="renamed"))
        with pytest.raises(RunError, match=r"must be edited.*no model 'house'"):
            await pool["helper"].run("Hi")
        assert (await pool.service.stored_agents.set_status(ANN, "helper", "paused")).agent.status == "paused"

        await pool.reload(manifest(tmp_path, "four", agent="helper"))
        assert (await pool["helper"].run("the manifest's")).content != "four"
        await pool.reload(manifest(tmp_path, "five"))
        assert (await pool["helper"].run("Hi")).content == "five"


async def test_a_workspace_has_only_so_many_and_a_private_webhook_is_refused(tmp_path):
    async with AgentPool(manifest(tmp_path, "one"), db="memory") as pool:
        alert = {"metric": "rate", "operator": "gt", "threshold": 1, "webhook": "http://127.0.0.1:9/"}
        with pytest.raises(InvalidRequest, match=r"alert\.webhook: .* not a public address"):
            await pool.service.stored_agents.create(ANN, AgentDefinition.model_validate({"name": "a", "alert": alert}))
        for name in "ab":
            await pool.service.stored_agents.create(ANN, AgentDefinition(name=name))
        with pytest.raises(Conflict, match="has its 2 stored agents"):
            await pool.service.stored_agents.create(ANN, AgentDefinition(name="c"))
        await pool.service.stored_agents.create(Caller("ann", "elsewhere"), AgentDefinition(name="c"))


async def test_a_model_above_the_callers_level_cannot_be_chosen_for_a_run_either(tmp_path):
    config = manifest(tmp_path, "dear")
    async with AgentPool(config, db="memory") as pool:
        await pool.service.stored_agents.create(ANN, AgentDefinition(name="helper"))
        config.write_text(config.read_text() + "catalogue: {model_levels: {house: admin}}\n")
        await pool.reload(config)
        runs = [await submit(pool, "Hi", caller=caller, options=RunOptions(model="house")) for caller in (ANN, LOCAL)]
        refused, answered = [await outcome_of(pool, run) for run in runs]
        assert (refused.error.code, answered.reply.content) == ("refused", "dear")
        with pytest.raises(RunError, match=r"must be edited.*permission level admin"):
            await pool["helper"].run("Hi")


@pytest.mark.soak
async def test_a_process_that_gets_a_run_before_it_has_loaded_the_agent_catches_up(tmp_path):
    text = """
    model_variants: {house: {identifier: "openai:house", base_url: "${UPSTREAM_URL}"}}
    agents: {desk: {model: house, tools: [{import_path: shop.refund, requires_confirmation: true}]}}
    """
    config = write_manifest(tmp_path, text)
    async with AgentPool(config) as stale:
        stale.get_context().storage.on_change = lambda: None
        async with AgentPool(config) as other:
            await other.service.stored_agents.create(ANN, AgentDefinition(name="helper", tools=("refund",)))
            with pytest.raises(AnswerNeeded) as waiting:
                await other["helper"].run(script(Call("refund", order_id=9), Say("{result}")))
        assert "helper" not in stale
        assert (await stale.approve(waiting.value.interrupts[0].id)).content == "refunded order 9"
