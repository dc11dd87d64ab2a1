"""A tool that raises `ApprovalRequired` for some calls only."""

import pytest
from pydantic_ai import ApprovalRequired, RunContext

from agentpool import AgentPool, AgentPoolError, AnswerNeeded
from tests.support.upstream import Call, Say, script

PAID = []


def refund(ctx: RunContext, amount: int):
    if amount > 50 and not ctx.tool_call_approved:
        raise ApprovalRequired
    PAID.append(amount)
    return "paid"


def tiered(ctx: RunContext, amount: int):
    if amount > 50 and not ctx.tool_call_approved:
        raise ApprovalRequired(metadata={"approver_role": "finance"} if amount > 500 else None)
    PAID.append(amount)
    return "paid"


def plain(amount: int):
    PAID.append(amount)


def insistent(amount: int):
    raise ApprovalRequired


@pytest.fixture
def pool_with(upstream, tmp_path):
    PAID.clear()

    def build(function, roles=(), **keys):
        tool = {"import_path": f"{__name__}.{function}", "name": "pay", **keys}
        desk = {"model": {"identifier": "openai:m", "base_url": upstream.url}, "tools": [tool]}
        manifest = {"server": {"local_user": {"roles": list(roles)}}, "agents": {"desk": desk}}
        return AgentPool(manifest, db=f"sqlite:///{tmp_path}/pool.db")

    return build


async def pay(pool, amount):
    return await pool["desk"].run(script(Call("pay", amount=amount), Say("{result}")))


async def question(pool, amount):
    with pytest.raises(AnswerNeeded) as waiting:
        await pay(pool, amount)
    [asked] = waiting.value.interrupts
    return asked


@pytest.mark.parametrize(
    ("function", "keys"), [("refund", {"approver_role": "finance", "requires_confirmation": False}), ("tiered", {})]
)
async def test_it_asks_only_when_it_raises_and_only_the_named_role_answers(pool_with, function, keys):
    async with pool_with(function, **keys) as pool:
        assert (await pay(pool, 5)).content == "paid"
        asked = await question(pool, 900)
        with pytest.raises(AgentPoolError, match="finance"):
            await pool.approve(asked.id)
    assert PAID == [5]
    async with pool_with(function, ["finance"], **keys) as pool:
        assert (await pool.approve(asked.id)).content == "paid"
    assert PAID == [5, 900]


@pytest.mark.parametrize(("function", "keys"), [("refund", {}), ("plain", {"requires_confirmation": False})])
async def test_otherwise_a_role_gates_every_call(pool_with, function, keys):
    async with pool_with(function, approver_role="finance", **keys) as pool:
        assert (await question(pool, 5)).approver_role == "finance"
    assert PAID == []


async def test_changed_arguments_do_not_get_around_the_role(pool_with):
    async with pool_with("tiered") as pool:
        asked = await question(pool, 60)
        reply = await pool.approve(asked.id, arguments={"amount": 900})
    assert "needs an approval by the role finance" in reply.content
    assert PAID == []


async def test_a_tool_that_asks_again_after_its_approval_fails(pool_with):
    async with pool_with("insistent") as pool:
        reply = await pool.approve((await question(pool, 5)).id)
    assert "asked for an approval again" in reply.content
