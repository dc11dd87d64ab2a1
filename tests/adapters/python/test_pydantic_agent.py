from dataclasses import replace

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, ApprovalRequired, DeferredToolRequests, RunContext, ToolOutput
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from agentpool import RunError
from agentpool.interrupts import Answer
from tests.support.runs import LOCAL, outcome_of
from tests.support.upstream import Call, Calls, Output, Say, script, text_of


class Verdict(BaseModel):
    score: int


@pytest.fixture
async def model(upstream):
    provider = OpenAIProvider(base_url=upstream.url, api_key="unused")
    async with provider.client:
        yield OpenAIChatModel("desk", provider=provider)


async def test_the_agents_prompts_tools_and_deps_work_and_it_sees_the_session(serving, model, upstream):
    agent = Agent(model, system_prompt="Be brief.", instructions="Never guess.", deps_type=dict)

    @agent.tool
    def stock(ctx: RunContext[dict], item: str) -> int:
        return ctx.deps[item]

    async with serving(agent, shared_deps={"tea": 3}) as pool:
        await pool["echo"].run("earlier", session_id="s")
        prompt = script(Call("stock", item="tea"), Say("We have {result}"))
        events = [event async for event in pool["it"].run_stream(prompt, session_id="s")]
    assert [event.text for event in events if event.type == "text_delta"] == ["We", " have", " 3"]
    seen = [text_of(message) for message in upstream.requests_for(prompt)[-1].messages]
    assert [seen.count(text) for text in ("Be brief.", "Never guess.", "earlier")] == [1, 1, 1]


@pytest.mark.parametrize("pausable", [[], [DeferredToolRequests]])
async def test_a_gated_tool_runs_once_after_a_restart_and_the_output_is_its_own(serving, model, asked, pausable):
    agent, ran = Agent(model, output_type=[ToolOutput(Verdict, name="judge"), *pausable]), []
    agent.tool_plain(name="look")(lambda: ran.append("look") or "seen")
    agent.tool_plain(name="refund", requires_approval=True)(lambda: ran.append("refund") or "refunded")
    agent.output_validator(lambda verdict: Verdict(score=verdict.score * 2))

    prompt = script(Calls(Call("look"), Call("refund")), Output({"score": 2}, tool="judge"))
    async with serving(agent) as pool:
        [approval] = await asked(pool["it"].run(prompt))
    assert (approval.tool, ran) == ("refund", ["look"])
    async with serving(agent) as pool:
        assert (await pool.approve(approval.id)).content == Verdict(score=4)
    assert (ran, pool["it"].output_schema["required"]) == (["look", "refund"], ["score"])


async def test_an_exception_in_the_agents_own_code_is_named(serving, model):
    async with serving(Agent(model, instructions=lambda: str(1 / 0))) as pool:
        with pytest.raises(RunError, match="it raised ZeroDivisionError"):
            await pool["it"].run("go")


@pytest.mark.parametrize("pausable", [[], [DeferredToolRequests]])
async def test_an_approved_tool_can_wait_for_a_second_approval(serving, model, asked, pausable):
    agent, ran = Agent(model, output_type=[str, *pausable]), []

    @agent.tool(requires_approval=True)
    def refund(ctx: RunContext) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired(metadata={"approver_role": "finance"})
        ran.append("refund")
        return "refunded"

    async with serving(agent) as pool:
        [first] = await asked(pool["it"].run(script(Call("refund"), Say("{result}"))))
        [second] = await asked(pool.approve(first.id))
        assert (second.approver_role, ran) == ("finance", [])
        finance = replace(LOCAL, roles=(*LOCAL.roles, "finance"))
        segment = await pool.service.runs.answer(finance, {second.id: Answer(approved=True)})
        assert ((await outcome_of(pool, segment.run, segment.after)).reply.content, ran) == ("refunded", ["refund"])
