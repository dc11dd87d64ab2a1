"""Approval rules: their verdicts on each kind of tool, edited arguments, grants, and mistakes in the manifest."""

import json
import sys
from contextlib import AsyncExitStack
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Annotated

import pytest
from pydantic import BaseModel, Field
from pydantic_ai import ApprovalRequired, FunctionToolset, RunContext, Tool

from agentpool import AgentPool, AnswerNeeded, ManifestError
from agentpool.build.validation import startup_problems
from agentpool.errors import InvalidRequest, NotFound
from agentpool.manifest import load_manifest
from agentpool.manifest.approvals import ApprovalRuleConfig
from agentpool.manifest.stored_agents import AgentDefinition
from agentpool.messages import Message, ToolCall
from agentpool.requests import Caller, RunRequest
from agentpool.store import audit
from agentpool.tools.policy import Allow, Ask, Deny, ToolRule, decide, label
from tests.adapters.acp_programs import pools
from tests.adapters.acp_programs.pools import asked, doing
from tests.support import shop
from tests.support.daemon import async_wait_until, write_manifest
from tests.support.runs import LOCAL, outcome_of, submit
from tests.support.site import Site
from tests.support.upstream import Call, Calls

PAID = []
DENY = {"when": "args.amount > 5000", "then": "deny", "reason": "Ask accounting."}
FINANCE = {"when": "args.amount > 50", "then": "ask", "role": "finance", "reason": "It is over 50."}
SUPPORT = {"when": "'support' in caller.roles", "then": "allow"}
ALLOW = {"then": "allow"}
SHOP_RULES = [DENY, FINANCE, SUPPORT]
DENIED = "pay was denied and did not run. Ask accounting."


def pay(amount: float = 70, on: date | None = None):
    PAID.append(amount)
    return "paid"


class Speed(Enum):
    SLOW = "slow"
    FAST = "fast"


class Payment(BaseModel):
    amount: Decimal
    speed: Speed = Speed.SLOW


def pay_by_model(payment: Payment):
    return pay(payment.amount)


def pay_by_alias(total: Annotated[Decimal, Field(alias="amount")], note: str = ""):
    return pay(total)


def pay_carefully(ctx: RunContext, amount: int):
    if amount in (7, 77) and not ctx.tool_call_approved:
        raise ApprovalRequired(metadata={"approver_role": "audit"})
    return pay(amount)


def above_nine(arguments):
    return Ask("admin", "It is not confined.") if arguments["amount"] > 9 else None


pay_with_floor = label(Tool(pay), ToolRule(floor=above_nine))


def paying(rules, function="pay", **keys):
    return {"import_path": f"{__name__}.{function}", "name": "pay", "approval": rules, **keys}


@pytest.fixture
async def start(upstream, tmp_path):
    """Starts a pool, in place of the last, whose agent `desk` has these tools. Its local user has every role."""
    PAID.clear()
    async with AsyncExitStack() as stack:

        async def start(*tools, top=None, **keys):
            await stack.aclose()
            house = {"identifier": "openai:m", "base_url": upstream.url}
            server = {"drain_timeout": 0, "local_user": {"roles": ["finance", "support", "audit"]}}
            desk = {"model": "house", "tools": tools, **keys}
            manifest = {"model_variants": {"house": house}, "server": server, "agents": {"desk": desk}, **(top or {})}
            return await stack.enter_async_context(AgentPool(write_manifest(tmp_path, json.dumps(manifest))))

        yield start


async def result(pool, tool="pay", node="desk", session=None, **arguments):
    """The tool's result or, if the call waits, its approval."""
    try:
        return (await pool[node].run(doing(Call(tool, **arguments)), session_id=session)).content
    except AnswerNeeded as waiting:
        return waiting.interrupts[0]


def verdict(rules, arguments, *, roles=(), mode="per_tool", role=None):
    rule = ToolRule.configured(tuple(ApprovalRuleConfig(**rule) for rule in rules), approver_role=role).under(mode)
    return decide(rule, ToolCall("call_1", "pay", arguments), Caller("ann", roles=roles), agent="desk", grants=())


@pytest.mark.parametrize(
    ("amount", "options", "expected"),
    [
        (5000.5, {}, Deny(DENIED, DENY["when"])),
        (5000, {}, Ask("finance", "It is over 50.", FINANCE["when"])),
        (50.0, {"roles": ("support",)}, Allow()),
        (50, {}, Ask()),
        (50, {"role": "lead"}, Ask("lead")),
        (50, {"roles": ("support",), "mode": "always"}, Ask()),
        (50, {"mode": "never"}, Allow()),
        (51, {"mode": "never"}, Ask("finance", "It is over 50.", FINANCE["when"])),
        (9000, {"mode": "never"}, Deny(DENIED, DENY["when"])),
    ],
)
def test_the_first_rule_that_holds_decides(amount, options, expected):
    assert verdict(SHOP_RULES, {"amount": amount}, **options) == expected


@pytest.mark.parametrize("arguments", [{}, *({"amount": odd} for odd in ("6", None, float("nan"), 10**400, [1]))])
def test_a_rule_that_cannot_be_evaluated_asks_the_strictest_role_and_gives_no_grant(arguments):
    question = verdict(SHOP_RULES, arguments, roles=("support",), mode="never")
    assert (question.approver_role, question.grant("desk", "pay")) == ("finance", None)
    assert verdict([*SHOP_RULES, {"then": "ask", "role": "admin"}], arguments).approver_role == "admin"


def test_a_rule_sees_the_tool_the_agent_and_the_caller():
    when = "[tool, agent, caller.user, caller.workspace] == ['pay', 'desk', 'ann', 'default']"
    assert verdict([{"when": when, "then": "allow"}], {}) == Allow()
    assert isinstance(verdict([{"when": "tool", "then": "allow"}, ALLOW], {}), Ask)


@pytest.mark.parametrize("function", ["pay", "pay_by_model", "pay_by_alias"])
async def test_rules_see_a_functions_validated_arguments(start, function):
    pool = await start(paying(SHOP_RULES, function))
    assert (await result(pool, amount="6"), await result(pool, amount="9000")) == ("paid", DENIED)
    approval = await result(pool, amount="60")
    assert (approval.approver_role, approval.reason, approval.rule) == ("finance", "It is over 50.", FINANCE["when"])
    assert ((await pool.approve(approval.id)).content, PAID) == ("paid", [6, 60])


async def test_rules_see_defaults_and_enums(start):
    fast = [{"when": "args.speed == 'slow'", "then": "allow"}]
    pool = await start(paying(SHOP_RULES), paying(fast, "pay_by_model", name="wire"))
    assert (await result(pool)).reason == "It is over 50."
    assert await result(pool, "wire", amount=1) == "paid"
    assert (await result(pool, "wire", amount=1, speed="fast")).kind == "approval"


async def test_a_denial_is_audited_once_though_its_run_is_replayed(start):
    pool = await start(paying(SHOP_RULES))
    approval = await asked(pool["desk"].run(doing(Calls(Call("pay", amount=9000), Call("pay", amount=60)))))
    await pool.approve(approval.id)
    query = audit.AuditQuery(action="tool.denied")
    [entry] = (await audit.AuditLog(pool.get_context().storage).recent(LOCAL, query, after=None, limit=9)).items
    assert (entry.actor, entry.target, entry.details["rule"]) == ("local", "pay", DENY["when"])
    assert (entry.details["arguments"], PAID) == ({"amount": 9000}, [60])


async def test_a_grant_covers_only_its_rule_until_it_is_taken_back(start):
    pool = await start(paying([DENY, {"when": "args.amount > 500", "then": "ask", "role": "finance"}, FINANCE]))
    approval = await result(pool, session="s", amount=60)
    await pool.approve(approval.id, for_session=True)
    assert [await result(pool, session="s", amount=amount) for amount in (70, 9000)] == ["paid", DENIED]
    for amount in (600, 5):
        await pool.reject((await result(pool, session="s", amount=amount)).id)
    [grant] = await pool.grants("s")
    assert (grant.tool, grant.approver_role, grant.rule) == ("pay", "finance", FINANCE["when"])
    assert (grant.approval_id, grant.granted_by) == (approval.id, "local")
    await pool.revoke_grant("s", grant.id)
    with pytest.raises(NotFound):
        await pool.revoke_grant("s", grant.id)
    assert ((await result(pool, session="s", amount=70)).rule, PAID) == (FINANCE["when"], [60, 70])


async def test_a_grant_that_is_taken_back_ends_in_a_run_that_is_under_way(start, upstream):
    pool = await start({"import_path": f"{__name__}.pay", "requires_confirmation": True}, "shop.slow_async")
    await pool.approve((await result(pool, session="s", amount=1)).id, for_session=True)
    run = await submit(pool, doing(Call("slow_async"), Call("pay", amount=2)), session="s")
    await async_wait_until(lambda: shop.ledger(pool.manifest.folder))
    await pool.revoke_grant("s", (await pool.grants("s"))[0].id)
    shop.release(pool.manifest.folder)
    assert ((await outcome_of(pool, run)).type, PAID) == ("run_waiting", [1])


@pytest.mark.parametrize("edit", [{"amount": "seven"}, {"amuont": 7}, {"on": "tomorrow"}, {"amount": [7]}])
async def test_an_edit_that_breaks_the_schema_leaves_the_approval_open(start, edit):
    pool = await start(paying([{"then": "ask"}]))
    approval = await result(pool, amount=5)
    with pytest.raises(InvalidRequest, match=f"{next(iter(edit))}.* is still open"):
        await pool.approve(approval.id, arguments=edit)
    assert ((await pool.approve(approval.id, arguments={"amount": "7"})).content, PAID) == ("paid", [7])


async def test_edited_arguments_are_judged_again(start):
    pool = await start(paying([DENY, FINANCE]))
    assert (await pool.approve((await result(pool, amount=5)).id, arguments={"amount": 9000})).content == DENIED
    second = await asked(pool.approve((await result(pool, amount=5)).id, arguments={"amount": 600}))
    assert (second.approver_role, second.arguments, PAID) == ("finance", {"amount": 600}, [])
    assert ((await pool.approve(second.id, arguments={"amount": 400})).content, PAID) == ("paid", [400])


async def test_a_call_that_needs_two_roles_needs_both_for_the_same_arguments(start):
    pool = await start(paying([FINANCE]), approval=[{"then": "ask", "role": "audit"}])
    second = await asked(pool.approve((await result(pool, amount=60)).id))
    third = await asked(pool.approve(second.id, arguments={"amount": 90}))
    assert (second.approver_role, third.approver_role, third.arguments) == ("audit", "finance", {"amount": 90})
    assert ((await pool.approve(third.id, arguments={"amount": 90})).content, PAID) == ("paid", [90])


async def test_a_tool_with_rules_can_still_ask_by_itself(start):
    pool = await start(paying(SHOP_RULES, "pay_carefully"))
    assert (await result(pool, amount=7)).approver_role == "audit"
    second = await asked(pool.approve((await result(pool, amount=77)).id))
    assert (second.approver_role, (await pool.approve(second.id)).content, PAID) == ("audit", "paid", [77])


async def test_a_rule_that_is_added_while_an_approval_waits_applies_to_it(start):
    approval = await result(await start(paying([{"then": "ask"}])), amount=9000)
    restarted = await start(paying(SHOP_RULES))
    assert (await restarted.approve(approval.id)).content == DENIED


async def test_no_rule_mode_or_grant_lowers_a_floor(start):
    pool = await start(paying([DENY, ALLOW], "pay_with_floor"), requires_tool_confirmation="never")
    assert [await result(pool, amount=amount) for amount in (9, 9000)] == ["paid", DENIED]
    for _ in range(2):
        approval = await result(pool, session="s")
        assert (approval.approver_role, approval.message) == ("admin", "desk wants to run pay. It is not confined.")
        assert (await pool.approve(approval.id, for_session=True)).content == "paid"
    assert await pool.grants("s") == []


async def test_rules_hold_in_a_member_of_a_team_and_in_a_stored_agent(start):
    teams = {
        "inner": {"mode": "sequential", "members": ["desk"]},
        "outer": {"mode": "sequential", "members": ["inner"]},
    }
    top = {"teams": teams, "catalogue": {"from_agents": True, "tools": [paying([FINANCE, ALLOW])]}}
    pool = await start(paying([ALLOW]), approval=[DENY, ALLOW], top=top)
    assert [await result(pool, node="outer", amount=amount) for amount in (60, 9000)] == ["paid", DENIED]
    await pool.service.stored_agents.create(LOCAL, AgentDefinition(name="own", model="house", tools=["pay"]))
    assert [await result(pool, node="own", amount=amount) for amount in (6, 9000)] == ["paid", DENIED]
    assert (await result(pool, node="own", amount=60)).approver_role == "finance"


async def test_an_agents_rules_cover_an_editors_tools_and_lift_no_gate(start):
    pool = await start(
        {"import_path": "shop.refund", "requires_confirmation": True},
        approval=[
            {**DENY, "when": "tool == 'pay' && args.amount > 5000"},
            ALLOW,
        ],
    )
    assert (await result(pool, "refund", order_id=1)).kind == "approval"
    for amount, expected in (("9000", DENIED), (9, "paid")):
        request = RunRequest(node="desk", messages=(Message.user(doing(Call("pay", amount=amount))),), caller=LOCAL)
        run = await pool.service.runs.submit(request, toolsets=[FunctionToolset([pay])])
        assert (await outcome_of(pool, run)).reply.content == expected


async def test_rules_cover_built_in_tools(start, tmp_path):
    files = [
        {"when": "args.filePath.endsWith('.key')", "then": "deny"},
        {"when": "tool == 'read' || args.filePath == 'notes.txt'", "then": "allow"},
    ]
    shell = [{"when": "args.command.contains('rm ')", "then": "deny", "reason": "Keep the files."}]
    pool = await start({"type": "file_access", "approval": files}, {"type": "bash", "approval": shell})
    assert await result(pool, "write", filePath="notes.txt", content="one") == "Created notes.txt."
    assert "was denied" in await result(pool, "read", filePath="a.key")
    assert [change.new for change in (await result(pool, "write", filePath="b.txt", content="two")).preview] == ["two"]
    assert "Keep the files." in await result(pool, "bash", command="rm notes.txt")
    assert (await result(pool, "bash", command="ls")).kind == "approval"


async def test_rules_see_an_apis_defaults_without_sending_them(start, tmp_path):
    amount = {"name": "amount", "in": "query", "schema": {"type": "number", "default": 70}}
    operation = {"operationId": "pay", "parameters": [amount], "responses": {"200": {"description": "Paid."}}}
    spec = {"openapi": "3.1.0", "info": {"title": "Bank", "version": "1"}, "paths": {"/pay": {"post": operation}}}
    (tmp_path / "bank.json").write_text(json.dumps(spec))
    with Site(lambda request: (200, {"asked": request.query})) as site:
        pool = await start({"type": "openapi", "spec": "bank.json", "base_url": site.url, "approval": SHOP_RULES})
        assert (await result(pool, amount=9000), "amount" in await result(pool, amount=5)) == (DENIED, True)
        assert "amount" not in (await pool.approve((await result(pool)).id)).content


@pytest.mark.soak
async def test_an_mcp_server_gets_the_arguments_that_the_rules_saw(start):
    rules = [{"when": "args.a == 13", "then": "deny"}, {"when": "args.a > 50", "then": "ask"}, ALLOW]
    pool = await start(mcp_servers=[{"command": sys.executable, "args": ["mcp_server.py"], "approval": rules}])
    assert "3" in await result(pool, "add", a="1", b=2)
    assert all(["was denied" in await result(pool, "add", a=a, b=1) for a in ("13", 13.0, " 1_3 ")])
    assert "not valid" in await result(pool, "add", a="0x0d", b=1)
    approval = await result(pool, "add", a="60", b=1)
    with pytest.raises(InvalidRequest, match="'b' is a required"):
        await pool.approve(approval.id, arguments={"a": 70})
    assert (approval.rule, "61" in (await pool.approve(approval.id)).content) == ("args.a > 50", True)


@pytest.mark.soak
async def test_rules_judge_the_permission_requests_of_an_acp_program(tmp_path, upstream):
    rules = [
        {"when": "args.order_id > 90", "then": "deny"},
        {"when": "args.order_id > 9", "then": "ask"},
        {"when": "tool == 'refund'", "then": "allow"},
    ]
    async with pools.serving(tmp_path, {"desk": pools.desk(approval=rules)}) as pool:
        assert [await result(pool, "refund", order_id=n) for n in (1, 99)] == ["refunded order 1", "rejected"]
        await pool.approve((await result(pool, "refund", session="s", order_id=10)).id, for_session=True)
        assert [await result(pool, "refund", session="s", order_id=n) for n in (11, 98)] == [
            "refunded order 11",
            "rejected",
        ]
    assert shop.ledger(tmp_path) == ["refund 1", "refund 10", "refund 11"]


@pytest.mark.parametrize(
    ("tool", "rule", "words"),
    [
        ("import_path: shop.refund", '{when: "args.order_id >", then: deny}', "is not a CEL expression"),
        ("import_path: shop.refund", '{when: "args.order > 1", then: deny}', "did you mean 'order_id'?"),
        ("import_path: shop.refund", "{when: \"args['sum'] > 1\", then: deny}", "no argument 'sum'"),
        ("import_path: shop.refund", '{when: "arg.order_id > 1", then: deny}', "did you mean 'args'?"),
        ("import_path: shop.refund", "{when: \"'a' in caller.role\", then: allow}", "did you mean 'roles'?"),
        ("import_path: shop.refund", "{when: \"tool.startswith('r')\", then: deny}", "did you mean 'startsWith'?"),
        ("import_path: shop.refund", "{then: allow, role: finance}", "needs then: ask"),
        ("type: search", "{when: \"args.text == 'args.query'\", then: deny}", "no argument 'text'"),
    ],
)
def test_validate_and_a_starting_pool_report_a_faulty_rule_at_its_line(tmp_path, tool, rule, words):
    text = f"""\
    agents:
      desk:
        model: scripted
        tools:
          - {tool}
            approval:
              - {{when: "caller.roles.exists(r, r == 'args.x') && size(args) > 0", then: ask}}
              - {rule}
    """
    config = write_manifest(tmp_path, text)
    with pytest.raises(ManifestError) as by_validate:
        raise ManifestError(startup_problems(load_manifest(config)))
    with pytest.raises(ManifestError) as by_pool:
        AgentPool(config, db="memory")
    [problem] = by_validate.value.problems
    assert (problem.line, words in problem.message, [*by_pool.value.problems]) == (8, True, [problem]), problem


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"approval": []}, "needs a rule"),
        ({"approval": [ALLOW, DENY]}, "put it last"),
        ({"approval": [ALLOW], "requires_confirmation": True}, "takes the place of"),
    ],
)
def test_rules_that_could_not_take_effect_are_refused(keys, words):
    with pytest.raises(ManifestError, match=words):
        AgentPool({"agents": {"desk": {"model": "scripted", "tools": [{"type": "bash", **keys}]}}}, db="memory")
