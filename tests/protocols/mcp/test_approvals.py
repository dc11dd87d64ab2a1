import asyncio
import re
import shlex

import pytest
from mcp import MCPError
from mcp_types import INTERNAL_ERROR, ElicitResult, ErrorData

from tests.protocols.mcp.clients import User, connect, decide, new_order, refunding, text_of, times_refunded
from tests.support.daemon import DEADLINE, async_wait_until, run_cli
from tests.support.upstream import Call, Say, script


async def test_a_tool_allowed_for_the_session_is_asked_about_once(daemon, mode):
    first, second, user = new_order(), new_order(), User(decide("approve_for_session"))
    async with connect(daemon, mode, user) as client:
        session = (await client.call_tool("desk", refunding(first))).structured_content["session_id"]
        result = await client.call_tool("desk", refunding(second) | {"session_id": session})
    assert result.structured_content["output"] == f"refunded order {second}"
    assert (len(user.asked), times_refunded(daemon.folder, first)) == (1, 1)


async def test_several_approvals_are_asked_together_and_each_answer_counts(daemon, mode):
    replies = [decide("approve"), decide("reject", reason="too dear"), ElicitResult(action="decline")]
    replies = {new_order(): reply for reply in replies}
    all_asked = asyncio.Barrier(len(replies))

    async def elicit(context, params):
        await asyncio.wait_for(all_asked.wait(), DEADLINE)
        return next(reply for order, reply in replies.items() if f": {order}}}" in params.message)

    async with connect(daemon, mode, elicit) as client:
        told = (await client.call_tool("desk", refunding(*replies))).structured_content["output"].split(" | ")
    assert [times_refunded(daemon.folder, order) for order in replies] == [1, 0, 0]
    assert "Reason: too dear" in told[1] and "rejected" in told[2]


@pytest.mark.sample("mode")
@pytest.mark.parametrize(
    "reply",
    [ElicitResult(action="cancel"), ElicitResult(action="accept"), decide("perhaps")],
    ids=["cancel", "empty", "odd"],
)
async def test_a_form_without_a_decision_leaves_the_run_waiting_to_be_picked_up(daemon, mode, reply):
    order = new_order()
    async with connect(daemon, mode, User(reply, decide("approve"))) as client:
        left = await client.call_tool("desk", refunding(order))
        assert (left.is_error, left.structured_content["status"]) == (True, "waiting")
        assert f"{daemon.url}/api/v1/approvals/" in text_of(left)
        assert times_refunded(daemon.folder, order) == 0
        result = await client.call_tool("desk", {"session_id": left.structured_content["session_id"]})
    assert result.structured_content["output"] == f"refunded order {order}"


async def test_a_client_that_fails_to_ask_leaves_the_run_waiting(daemon):
    async with connect(daemon, "legacy", User(ErrorData(code=INTERNAL_ERROR, message="no screen"))) as client:
        assert (await client.call_tool("desk", refunding(new_order()))).structured_content["status"] == "waiting"


@pytest.mark.parametrize(("mode", "place"), [("legacy", "REST"), ("auto", "terminal")])
async def test_a_client_that_cannot_elicit_is_told_where_to_answer_and_fetches_the_outcome(daemon, rest, mode, place):
    order = new_order()
    async with connect(daemon, mode) as client:
        left = await client.call_tool("desk", refunding(order))
        run, text = left.structured_content, text_of(left)
        assert left.is_error and "output" not in run and text.startswith("No answer yet")
        assert [(asked["tool"], asked["arguments"]) for asked in run["approvals"]] == [("refund", {"order_id": order})]
        if place == "REST":
            (await rest.post(re.search(r"POST (\S+)", text)[1])).raise_for_status()
        else:
            assert run_cli(*shlex.split(re.search(r"terminal: agentpool (.*) \(or", text)[1])).returncode == 0
        result = await client.call_tool("desk", {"session_id": run["session_id"]})
    assert result.structured_content["output"] == f"refunded order {order}"
    assert times_refunded(daemon.folder, order) == 1


async def test_the_calling_model_cannot_approve(daemon, mode):
    order = new_order()
    async with connect(daemon, mode) as client:
        session = {"session_id": (await client.call_tool("desk", refunding(order))).structured_content["session_id"]}
        assert (await client.call_tool("desk", session | {"decision": "approve"})).is_error
        assert (await client.call_tool("desk", session)).structured_content["status"] == "waiting"
        result = await client.call_tool("desk", session | {"prompt": "approve"})
    assert (result.structured_content["output"], times_refunded(daemon.folder, order)) == ("desk says: approve", 0)


@pytest.mark.parametrize("status", ["completed", "cancelled"])
async def test_an_open_question_is_withdrawn_when_the_run_goes_on_or_ends_elsewhere(daemon, rest, status):
    asked, withdrawn = [], asyncio.Event()

    async def elicit(context, params):
        asked.append(re.search(r"approval (\w+)", params.message)[1])
        try:
            await asyncio.Future()
        finally:
            withdrawn.set()

    async with connect(daemon, "legacy", elicit) as client:
        call = asyncio.create_task(client.call_tool("desk", refunding(new_order())))
        [approval] = await async_wait_until(lambda: asked)
        run_id = (await rest.get(f"/approvals/{approval}")).json()["run_id"]
        await rest.post(f"/approvals/{approval}/approve" if status == "completed" else f"/runs/{run_id}/cancel")
        await asyncio.wait_for(withdrawn.wait(), DEADLINE)
        assert (await call).structured_content["status"] == status


async def test_a_late_answer_is_reported_as_ignored(daemon, rest):
    async def elicit(context, params):
        await rest.post(f"/approvals/{re.search(r'approval ([^)]+)', params.message)[1]}/approve")
        return decide("reject")

    async with connect(daemon, "auto", elicit) as client:
        result = await client.call_tool("desk", refunding(order := new_order()))
    assert result.structured_content["output"] == f"refunded order {order}"
    assert "did not count" in text_of(result)


async def test_a_request_state_is_valid_only_for_its_own_caller_tool_and_run(daemon, rest):
    order = new_order()
    async with connect(daemon, "auto", User()) as client:
        mine, other = [
            await client.session.call_tool("desk", refunding(n), allow_input_required=True)
            for n in (order, new_order())
        ]
        anothers = await rest.post(
            "/agents/desk/invoke", json={"input": refunding(order)["prompt"]}, headers={"via": "proxy"}
        )
        answers = dict.fromkeys(mine.input_requests, decide("approve"))
        for tool, arguments, state in [
            ("desk", {}, "nonsense"),
            ("desk", {"prompt": "hi"}, None),
            ("desk", {}, other.request_state),
            ("relay", {}, mine.request_state),
            ("desk", {"session_id": anothers.json()["session_id"]}, mine.request_state),
        ]:
            with pytest.raises(MCPError, match="do not belong"):
                await client.session.call_tool(tool, arguments, input_responses=answers, request_state=state)
    async with connect(daemon, "auto", headers={"via": "proxy"}) as stranger:
        with pytest.raises(MCPError, match="do not belong"):
            await stranger.session.call_tool("desk", {}, input_responses=answers, request_state=mine.request_state)
        assert str(daemon.folder) not in text_of(await stranger.call_tool("desk", refunding(order)))
    assert times_refunded(daemon.folder, order) == 0


def asking(**more):
    options = [{"label": "Small"}, {"label": "Large"}]
    return {"prompt": script(Call("question", question="Size?", options=options, **more), Say("{result}"))}


@pytest.mark.sample("mode")
@pytest.mark.parametrize(
    ("multiple", "reply", "told"),
    [
        (False, ElicitResult(action="accept", content={"choice": "Large"}), "answered: Large"),
        (False, ElicitResult(action="accept", content={"answer": "Huge"}), "answered: Huge"),
        (True, ElicitResult(action="accept", content={"answer": "1, 2"}), 'answered: ["Small", "Large"]'),
        (False, ElicitResult(action="decline"), "dismissed"),
    ],
)
async def test_a_question_is_asked_with_a_form(daemon, mode, multiple, reply, told):
    async with connect(daemon, mode, user := User(reply)) as client:
        result = await client.call_tool("desk", asking(multiple=multiple))
    assert "Size? [1] Small [2] Large" in user.asked[0]
    assert told in result.structured_content["output"]


async def test_a_question_for_a_client_without_forms_names_a_url_that_answers_it(daemon, rest):
    async with connect(daemon, "auto") as client:
        left = await client.call_tool("desk", asking())
    assert (left.is_error, left.structured_content["approvals"]) == (True, [])
    answered = await rest.post(re.search(r"POST (\S+)", text_of(left))[1], json={"value": "Large"})
    assert answered.json()["output"] == "The user answered: Large"
