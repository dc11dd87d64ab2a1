from tests.support.shop import ledger
from tests.support.upstream import Call, Say, script


def test_a_rerun_repeats_only_what_follows_and_leaves_the_original_intact(api):
    api.invoke("earlier", agent="echo", session_id="history")
    run = api.invoke("fork-", agent="chain", session_id="history")
    api.invoke("later", agent="echo", session_id="history")
    before = api.checkpoints(run), api.get("/sessions/history/messages"), api.spans(run)

    again = api.rerun(run, "/b:1", input="fork-new-")

    assert again["output"] == "fork-new-bc"
    assert api.calls("fork-") == ["a:fork-", "b:fork-a", "c:fork-ab", "b:fork-new-", "c:fork-new-b"]
    assert (api.checkpoints(run), api.get("/sessions/history/messages"), api.spans(run)) == before
    assert [(p["reused"], p["edited"]) for p in api.checkpoints(again).values()][1:] == [
        (True, False),
        (False, True),
        (False, False),
    ]
    assert api.get(f"/runs/{again['run_id']}/timeline")["rerun_of"] == run["run_id"]
    assert api.get(f"/sessions/{again['session_id']}")["forked_from"] == run["session_id"]
    said = [m["parts"][0]["text"] for m in api.get(f"/sessions/{again['session_id']}/messages")["items"]]
    assert said == ["earlier", "echo says: earlier", "fork-", "fork-new-bc"]
    assert api.rerun(again, "/a:1")["output"] == "fork-abc"


def test_a_loop_is_rerun_from_one_iteration_and_evaluates_its_conditions_again(api):
    run = api.invoke("x", agent="polish")
    again = api.rerun(run, "/draft:2", input="long")
    assert (run["output"], again["output"]) == ("xaaa", "longa")
    assert "/draft:3" in api.checkpoints(run)
    assert "/draft:3" not in api.checkpoints(again)


def test_a_step_inside_a_member_is_rerun(api):
    run = api.invoke("deep-", agent="outer")
    again = api.rerun(run, "/chain:1/c:1", state={"b": "deep-other-"})
    assert (again["output"], again["usage"]["requests"]) == ("deep-other-c", 0)
    assert len(api.calls("deep-")) == 4


def test_a_branch_beside_the_step_is_reused(api):
    run = api.invoke("side-", agent="fan")
    assert api.rerun(run, "/a:1", input="side-2")["output"] == "{'a': 'side-2a', 'b': 'side-b'}c"
    assert api.calls("side-").count("b:side-") == 1


def test_a_failed_run_is_rerun_from_the_step_that_failed(api):
    run = api.invoke("broken", agent="chain")
    assert "no good" in api.checkpoints(run)["/b:1"]["error"]["message"]
    assert api.rerun(run, "/b:1", input="fine-")["output"] == "fine-bc"


def test_a_class_agent_a_connection_and_a_lone_agent_are_rerun(api):
    assert api.rerun(api.invoke("a b", agent="tally"), "/tell:1", state={"text": "c"})["output"] == "2 in c"
    again = api.rerun(api.invoke("hi", agent="sender"), "/echo:1", input="ho")
    assert (again["output"], again["usage"]["requests"]) == ("sender says: hi", 1)
    assert api.checkpoints(again)["/echo:1"]["output"] == "echo says: ho"
    assert api.rerun(api.invoke("hi", agent="echo"), None, input="ho")["output"] == "echo says: ho"
    assert api.rerun(api.invoke({"text": "a b c"}, agent="tally"), None)["output"] == "3 in a b c"


def test_no_approval_is_carried_into_a_rerun_even_one_for_the_session(api):
    run = api.invoke(script(echo=[Say("{prompt}")], desk=[Call("refund", order_id=41), Say("done")]), 202, "pair")
    api.post(f"/approvals/{run['approvals'][0]['id']}/approve", for_session=True)
    paid = ledger(api.folder)
    for path in ("", "/echo:1", "/desk:1"):
        again = api.rerun(run, path, 202)
        assert [approval["tool"] for approval in again["approvals"]] == ["refund"]
    assert ledger(api.folder) == paid
    api.post(f"/approvals/{again['approvals'][0]['id']}/approve")
    assert len(ledger(api.folder)) == len(paid) + 1


def test_a_step_inside_a_delegation_can_pause_but_not_be_rerun(api):
    run = api.invoke(script(Call("ask_chain", prompt="x"), Say("{result}")), 202, "boss", breakpoints=["chain/b"])
    point = api.edit(run, input="y")
    assert api.resume(run)["output"] == "ybc"
    assert not point["can_rerun"]
    api.rerun(run, point["path"], 409)
    api.rerun(run, "/nowhere:1", 404)
