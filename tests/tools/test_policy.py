"""The verdicts of the tool policy, and a tool that demands a second approval."""

import pytest
from pydantic_ai import ApprovalRequired, FunctionToolset, RunContext

from agentpool import AgentPool, AnswerNeeded
from agentpool.messages import Message, ToolCall
from agentpool.requests import Caller, RunRequest
from agentpool.tools.policy import Allow, Ask, Deny, ToolRule, decide
from tests.support.runs import LOCAL, events_of
from tests.support.upstream import Call, Say, script

PAID = []
FINANCE = ToolRule(asks=True, approver_role="finance")


@pytest.mark.parametrize(
    ("rule", "roles", "grants", "verdict"),
    [
        (ToolRule(), (), (), Allow()),
        (ToolRule(asks=True), (), (), Ask()),
        (ToolRule(asks=True), (), ("desk:pay",), Allow()),
        (ToolRule(asks=True), (), ("other:pay",), Ask()),
        (FINANCE, (), ("desk:pay",), Ask("finance")),
        (FINANCE, (), ("desk:pay@finance",), Allow()),
        (ToolRule(asks=True).under("never"), (), (), Allow()),
        (FINANCE.under("never"), (), (), Ask("finance")),
        (ToolRule().under("always"), ("admin",), (), Ask()),
        (ToolRule(category="read_only"), ("basic",), (), Allow()),
        (
            ToolRule(asks=True),
            ("basic",),
            ("desk:pay",),
            Deny("pay needs the permission level standard, which ann does not have."),
        ),
        (
            FINANCE.after_raise("pay", {"approver_role": None}),
            (),
            (),
            Deny("pay cannot be approved: its approver_role None is not the name of a role."),
        ),
    ],
)
def test_the_verdict_follows_from_the_rule_the_caller_and_the_grants(rule, roles, grants, verdict):
    call = ToolCall("call_1", "pay", {"amount": 5})
    assert decide(rule, call, Caller("ann", roles=roles), agent="desk", grants=grants) == verdict


def pay(ctx: RunContext, amount: int):
    if amount > 50 and not ctx.tool_call_approved:
        raise ApprovalRequired(metadata={"approver_role": "finance"} if amount > 500 else None)
    PAID.append(amount)
    return "paid"


@pytest.fixture
def pool_with(upstream, tmp_path):
    PAID.clear()

    def build(mode="per_tool", **keys):
        tool = {"import_path": f"{__name__}.pay", "requires_confirmation": mode == "per_tool", **keys}
        model = {"identifier": "openai:m", "base_url": upstream.url}
        desk = {"model": model, "tools": [tool], "requires_tool_confirmation": mode}
        manifest = {"server": {"local_user": {"roles": ["finance", "support"]}}, "agents": {"desk": desk}}
        return AgentPool(manifest, db=f"sqlite:///{tmp_path}/pool.db")

    return build


async def approval_raised_by(awaitable):
    with pytest.raises(AnswerNeeded) as waiting:
        await awaitable
    [approval] = waiting.value.interrupts
    return approval


async def first_approval(pool, amount):
    return await approval_raised_by(pool["desk"].run(script(Call("pay", amount=amount), Say("{result}"))))


@pytest.mark.parametrize(("mode", "keys"), [("per_tool", {"approver_role": "support"}), ("always", {})])
async def test_a_gated_tool_that_names_another_role_needs_both_approvals(pool_with, mode, keys):
    async with pool_with(mode, **keys) as pool:
        first = await first_approval(pool, 900)
        second = await approval_raised_by(pool.approve(first.id))
    assert (first.approver_role, second.approver_role, PAID) == (keys.get("approver_role"), "finance", [])
    async with pool_with(mode, **keys) as restarted:
        assert (await restarted.approve(second.id)).content == "paid"
    assert PAID == [900]


@pytest.mark.parametrize(("amount", "keys"), [(5, {}), (60, {}), (900, {"approver_role": "finance"})])
async def test_one_approval_is_enough_if_the_tool_names_no_other_role(pool_with, amount, keys):
    async with pool_with(**keys) as pool:
        assert (await pool.approve((await first_approval(pool, amount)).id)).content == "paid"
    assert [amount] == PAID


async def test_arguments_edited_at_the_first_approval_still_need_the_second(pool_with):
    async with pool_with() as pool:
        first = await first_approval(pool, 5)
        second = await approval_raised_by(pool.approve(first.id, arguments={"amount": 900}))
        assert (second.approver_role, second.arguments) == ("finance", {"amount": 900})
        assert "was rejected" in (await pool.reject(second.id)).content
    assert PAID == []


async def test_arguments_edited_at_the_second_approval_do_not_run(pool_with):
    async with pool_with(approver_role="support") as pool:
        second = await approval_raised_by(pool.approve((await first_approval(pool, 900)).id))
        reply = await pool.approve(second.id, arguments={"amount": 5000})
    assert "changed after its first approval" in reply.content
    assert PAID == []


async def test_the_mode_always_covers_the_tools_that_a_connection_supplies(pool_with):
    ran = []
    toolset = FunctionToolset()
    toolset.add_function(lambda: ran.append("save") or "saved", name="save")
    request = RunRequest(node="desk", messages=(Message.user(script(Call("save"), Say("{result}"))),), caller=LOCAL)
    async with pool_with("always") as pool:
        run = await pool.service.runs.submit(request, toolsets=[toolset])
        [approval] = (await events_of(pool, run))[-1].interrupts
        assert (approval.tool, ran) == ("save", [])
        assert (await pool.approve(approval.id)).content == "saved"
    assert ran == ["save"]
