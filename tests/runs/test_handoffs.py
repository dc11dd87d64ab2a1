"""Handoffs, in process. The scenario suite has them on every protocol."""

import pytest

from agentpool import AgentPool
from agentpool.errors import ManifestError, RunError
from agentpool.events import SpeakerChanged
from agentpool.interrupts import AnswerNeeded
from agentpool.requests import Caller
from tests.support import shop
from tests.support.daemon import write_manifest
from tests.support.runs import LOCAL, events_of, outcome_of, submit
from tests.support.upstream import Call, Calls, Say, script, text_of

MANIFEST = """
model_variants:
  desk: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}"}
  billing: {identifier: "openai:billing", base_url: "${UPSTREAM_URL}"}
  legal: {identifier: "openai:legal", base_url: "${UPSTREAM_URL}"}
server: {drain_timeout: 0}
agents:
  desk:
    model: desk
    system_prompt: Greet.
    handoffs: [billing, council]
    memory: {type: sliding_window, max_messages: 2}
    tools: [{import_path: shop.refund, name: voucher, requires_confirmation: true}]
  billing:
    model: billing
    description: Refunds.
    system_prompt: Count.
    handoffs: [desk, legal]
    tools: [{import_path: shop.refund, requires_confirmation: true}]
  legal: {model: legal}
teams:
  council: {mode: sequential, members: [legal]}
  relay: {mode: sequential, members: [desk]}
"""
SKIP = Say("Another agent takes this step.")


def to(agent):
    return Call("handoff", agent=agent, reason="It is theirs.")


def to_billing(*steps):
    return script(desk=[to("billing")], billing=[SKIP, *(steps or [Say("Billing here.")])])


@pytest.fixture
def config(tmp_path):
    return write_manifest(tmp_path, MANIFEST)


async def speaker(pool, session="s", node="desk"):
    return (await pool[node].run("Who is there?", session_id=session)).name


async def test_the_target_answers_in_the_same_run_with_the_history_and_its_own_tools(pool, upstream):
    await pool["desk"].run("I am Ann.", session_id="s")
    events = await events_of(pool, await submit(pool, prompt := to_billing(), session="s"))
    reply = events[-1].reply
    assert (reply.name, reply.text, reply.usage.requests) == ("billing", "Billing here.", 2)
    changes = [(e.previous, e.node, e.reason) for e in events if isinstance(e, SpeakerChanged)]
    assert changes == [("desk", "billing", "It is theirs.")]
    first, second = upstream.requests_for(prompt)
    assert "billing: Refunds." in str(first.body["tools"])
    assert sorted(second.tools) == ["handoff", "refund"]
    assert [text_of(message) for message in second.messages[:4]] == [
        "Count.",
        "I am Ann.",
        "desk says: I am Ann.",
        prompt,
    ]
    nodes = [message.node for message in await pool.service.sessions.messages(LOCAL, "s")]
    assert nodes == [None, "desk", None, "desk", "desk", "billing"]


async def test_the_target_keeps_the_session_until_it_hands_on_or_back(pool, open_pool):
    await pool["desk"].run(to_billing(), session_id="s")
    assert (await speaker(await open_pool()), await speaker(pool, "other")) == ("billing", "desk")
    await pool["desk"].run(script(billing=[to("desk")], desk=[SKIP, Say("Back.")]), session_id="s")
    assert await speaker(pool) == "desk"
    onwards = script(desk=[to("billing")], billing=[SKIP, to("legal")], legal=[SKIP, SKIP, Say("Noted.")])
    assert (await pool["desk"].run(onwards, session_id="s")).text == "Noted."
    assert await speaker(pool) == "legal"


async def test_a_loop_ends_with_an_error_that_names_it(pool):
    with pytest.raises(RunError, match=r"loop.*: desk -> billing -> desk -> billing") as raised:
        await pool["desk"].run(script(desk=[to("billing")] * 9, billing=[to("desk")] * 9), session_id="s")
    assert (raised.value.failure.code, await speaker(pool)) == ("limit_exceeded", "desk")


async def test_the_targets_approval_is_answered_in_another_process(pool, open_pool, upstream, config):
    with pytest.raises(AnswerNeeded) as raised:
        await pool["desk"].run(prompt := to_billing(Call("refund", order_id=7), Say("{result}")), session_id="s")
    [asked] = raised.value.interrupts
    reply = await (await open_pool()).approve(asked.id)
    assert (asked.node, reply.name, reply.text) == ("billing", "billing", "refunded order 7")
    assert [request.model for request in upstream.requests_for(prompt)] == ["desk", "billing", "billing"]
    assert shop.ledger(config.parent) == ["refund 7"]


async def test_a_late_approval_does_not_undo_a_later_handoff(pool):
    customer = {"session": "s", "caller": Caller(LOCAL.user, can_approve=False)}
    waiting = await outcome_of(
        pool, await submit(pool, to_billing(Call("refund", order_id=7), Say("Done.")), **customer)
    )
    await outcome_of(pool, await submit(pool, script(billing=[to("desk")], desk=[SKIP, Say("Back.")]), **customer))
    assert (await pool.approve(waiting.interrupts[0].id)).name == "billing"
    assert await speaker(pool) == "desk"


async def test_a_call_beside_the_handoff_finishes_first(pool, config):
    prompt = script(desk=[Calls(to("billing"), Call("voucher", order_id=7))], billing=[SKIP, Say("{results}")])
    with pytest.raises(AnswerNeeded) as raised:
        await pool["desk"].run(prompt)
    reply = await pool.approve(raised.value.interrupts[0].id)
    assert (reply.name, "refunded order 7" in reply.text, shop.ledger(config.parent)) == ("billing", True, ["refund 7"])


async def test_a_caller_is_not_handed_to_an_agent_that_it_may_not_use(pool, upstream):
    await pool["desk"].run(to_billing(), session_id="s")
    prompt = script(desk=[to("billing"), Say("I will do it myself.")])
    for session, allowed in (("s", ("desk",)), (None, ("desk", "council"))):
        caller = Caller("local", agents=allowed)
        reply = (await outcome_of(pool, await submit(pool, prompt, session=session, caller=caller))).reply
        assert (reply.name, reply.text) == ("desk", "I will do it myself.")
        assert "billing" not in str(upstream.requests_for(prompt)[-1].body["tools"])


async def test_a_fork_and_an_edit_have_the_speaker_of_the_messages_that_they_keep(pool, upstream):
    await speaker(pool)
    await pool["desk"].run(to_billing(), session_id="s")
    _, greeting, handing, *_ = await pool.service.sessions.messages(LOCAL, "s")
    early, late = [await pool.service.sessions.fork(LOCAL, "s", at=at) for at in (greeting.id, None)]
    assert (await speaker(pool, early.id), await speaker(pool, late.id)) == ("desk", "billing")
    assert (await pool["desk"].run("Tea?", session_id="s", replace_from=handing.id)).name == "desk"
    assert "handoff" not in str(upstream.requests[-1].messages)


async def test_a_team_takes_over_and_a_member_hands_over(pool):
    reply = await pool["desk"].run(script(desk=[to("council")], legal=[Say("Ruled.")]), session_id="s")
    assert (reply.name, reply.text, await speaker(pool)) == ("council", "Ruled.", "council")
    assert (await pool["relay"].run(to_billing())).text == "Billing here."


async def test_an_agents_middleware_and_connections_apply_once_to_whoever_answers_for_it(config):
    class Sign:
        def after(self, reply, context):
            return f"{reply.text} ({context.node})"

    pool, sent = AgentPool(config), []
    pool["desk"].add_middleware(Sign())
    pool["desk"].add_connection(sent.append)
    async with pool:
        assert (await pool["desk"].run(to_billing(), session_id="s")).text == "Billing here. (desk)"
        back = script(billing=[to("desk")], desk=[SKIP, Say("Back.")])
        assert (await pool["desk"].run(back, session_id="s")).text == "Back. (desk)"
        stored = [message.text for message in await pool.service.sessions.messages(LOCAL, "s") if message.node]
    assert sent == list(filter(None, stored)) == ["Billing here. (desk)", "Back. (desk)"]


async def test_the_diagram_and_the_outline_draw_handoffs(pool):
    outline = pool.service.outline(pool["desk"])
    handoffs = {(edge.source, edge.target) for edge in outline.edges if edge.label == "handoff"}
    assert handoffs == {("desk", "billing"), ("desk", "council"), ("billing", "desk"), ("billing", "legal")}
    assert pool.service.diagram(pool["desk"]).count('-.->|"handoff"|') == 4


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("handoffs: [biling]", "did you mean 'billing'"),
        ("handoffs: [desk]", "cannot hand over to itself"),
        ("handoffs: [billing]\n    output_type: {response_schema: {type: inline, fields: {a: {type: int}}}}", "shape"),
    ],
)
def test_a_mistake_is_reported_at_its_line(tmp_path, entry, said):
    text = f"agents:\n  billing: {{model: scripted}}\n  desk:\n    model: scripted\n    {entry}\n"
    (path := tmp_path / "agents.yml").write_text(text)
    with pytest.raises(ManifestError, match=f"agents.yml:5.*{said}"):
        AgentPool(path)
