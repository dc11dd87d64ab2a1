from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import httpx2

from agentpool import AgentPool, MessageNode
from agentpool.nodes.turn import Suspended
from agentpool_server import create_app
from tests.rest_api.client import text_of, until
from tests.support import shop
from tests.support.upstream import Call, Calls, Say, script


def ask(api, order_id, **body):
    run = api.invoke(script(Call("refund", order_id=order_id), Say("{result}")), 202, **body)
    return run, f"/approvals/{run['approvals'][0]['id']}"


def refunds(api, order_id):
    return shop.ledger(api.daemon.folder).count(f"refund {order_id}")


def test_a_gated_tool_waits_and_runs_once_approved(api):
    run, path = ask(api, 1)
    (listed,) = api.get("/approvals", session_id=run["session_id"])["items"]
    assert run["approvals"] == api.get(f"/runs/{run['run_id']}")["approvals"] == [listed]
    assert (listed["tool"], listed["arguments"], listed["requested_by"]) == ("refund", {"order_id": 1}, "local")
    assert (run["status"], refunds(api, 1), api.get(path)) == ("waiting", 0, listed)
    assert "key" not in listed
    assert api.post(f"{path}/approve")["output"] == "refunded order 1"
    assert (api.get(path)["status"], refunds(api, 1)) == ("approved", 1)
    assert api.get("/approvals", session_id=run["session_id"]) == {"items": [], "next": None}


def test_twenty_simultaneous_answers_run_the_tool_once(api):
    _, path = ask(api, 2)
    start = Barrier(20)

    def approve(_):
        start.wait()
        return api.send("POST", f"{path}/approve").status_code

    with ThreadPoolExecutor(20) as threads:
        assert sorted(threads.map(approve, range(20))) == [200] + [409] * 19
    assert refunds(api, 2) == 1


def test_a_rejected_tool_never_runs_and_the_model_gets_the_reason(api):
    _, path = ask(api, 3)
    assert "too much" in api.post(f"{path}/reject", reason="too much")["output"]
    assert "rejected" in api.post(f"{path}/approve", 409)["detail"]
    assert api.post(f"{ask(api, 3)[1]}/reject")["status"] == "completed"
    assert refunds(api, 3) == 0


def test_an_approval_may_change_the_arguments(api):
    _, path = ask(api, 4)
    assert "refunded order 5" in api.post(f"{path}/approve", arguments={"order_id": 5}, note="a typo")["output"]
    assert (refunds(api, 4), refunds(api, 5), api.get(path)["answer"]["note"]) == (0, 1, "a typo")


def test_an_approval_for_the_session_covers_later_calls(api):
    api.post(f"{ask(api, 6, session_id='trusted')[1]}/approve", for_session=True)
    again = script(Call("refund", order_id=6), Say("{result}"))
    assert api.invoke(again, session_id="trusted")["output"] == "refunded order 6"
    api.invoke(again, 202)


def test_a_run_waits_until_its_last_approval_is_answered(api):
    run = api.invoke(script(Calls(*(Call("refund", order_id=n) for n in (7, 8, 9))), Say("done")), 202)
    first, second, third = run["approvals"]
    listed = api.everything("/approvals", session_id=run["session_id"])
    assert [approval["id"] for approval in listed] == [first["id"], second["id"], third["id"]]
    assert api.post(f"/approvals/{first['id']}/approve", 202)["approvals"] == [second, third]
    assert api.post(f"/approvals/{second['id']}/reject", 202)["approvals"] == [third]
    assert api.post(f"/approvals/{third['id']}/approve")["output"] == "done"
    assert [refunds(api, n) for n in (7, 8, 9)] == [1, 0, 1]


def test_the_event_stream_stays_open_through_a_wait(api):
    run, path = ask(api, 10)
    with api.stream("GET", f"/runs/{run['run_id']}/events") as frames:
        (asked,) = until(frames, "run_waiting")[-1].data["interrupts"]
        assert asked == api.get(f"/interrupts/{asked['id']}")
        api.post(f"{path}/approve", 202, wait=False)
        rest = list(frames)
    assert (rest[0].type, text_of(rest), rest[-1].type) == ("interrupt_closed", "refunded order 10", "run_completed")


def test_cancelling_a_waiting_run_closes_its_approval(api):
    run, path = ask(api, 11)
    assert api.post(f"/runs/{run['run_id']}/cancel")["approvals"] == []
    api.post(f"{path}/approve", 409)
    assert refunds(api, 11) == 0


def test_as_an_interrupt_an_approval_needs_an_explicit_yes(api):
    run, _ = ask(api, 12)
    assert api.get("/interrupts", session_id=run["session_id"], kind="question")["items"] == []
    (asked,) = api.get("/interrupts", session_id=run["session_id"])["items"]
    path = f"/interrupts/{asked['id']}/answer"
    assert "approved" in api.post(path, 400)["detail"]
    assert api.post(path, approved=True)["output"] == "refunded order 12"
    api.post(path, 409, approved=False)


class Greeter(MessageNode):
    async def process(self, turn):
        if not (answer := turn.ask("name", "Who is there?", kind="question")):
            raise Suspended
        return f"Hello, {answer.value['name']}"


async def test_a_question_is_answered_with_a_value_and_is_no_approval():
    pool = AgentPool(db="memory")
    pool.register(Greeter("greeter"))
    transport = httpx2.ASGITransport(create_app(pool, protocols=["rest"]))
    async with pool, httpx2.AsyncClient(transport=transport, base_url="http://localhost/api/v1") as http:
        waiting = await http.post("/agents/greeter/invoke", json={"input": "Knock"})
        assert (waiting.status_code, waiting.json()["approvals"]) == (202, [])
        (asked,) = (await http.get("/interrupts")).json()["items"]
        assert (await http.get("/approvals")).json()["items"] == []
        assert (await http.post(f"/approvals/{asked['id']}/approve")).status_code == 404
        answered = await http.post(f"/interrupts/{asked['id']}/answer", json={"value": {"name": "Ada"}})
    assert answered.json()["output"] == "Hello, Ada"
