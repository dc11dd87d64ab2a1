import pytest

from tests.support.upstream import Call, Output, Say, script


@pytest.mark.slow
def test_a_run_pauses_before_a_step_and_goes_on_with_its_edit_after_a_crash(api):
    run = api.invoke("crash-", 202, "chain", breakpoints=["b"])
    (asked,) = api.get("/interrupts", session_id=run["session_id"])["items"]
    assert (asked["kind"], asked["arguments"]) == ("breakpoint", {"path": "/b:1", "step": "b"})
    point = api.checkpoints(run)["/b:1"]
    assert (point["status"], point["input"], point["state"]) == ("paused", "crash-a", {"a": "crash-a"})
    assert api.edit(run, input="crash-mended-")["edited"]
    api.daemon.kill()
    api.daemon.restart()
    assert api.resume(run)["output"] == "crash-mended-bc"
    assert api.calls("crash-") == ["a:crash-", "b:crash-mended-", "c:crash-mended-b"]


def test_the_star_breakpoint_steps_through_a_loop_until_it_is_removed(api):
    run = api.invoke("x", 202, "polish", breakpoints=["*"])
    seen = api.paused(run)
    for _ in range(2):
        seen += api.paused(api.resume(run, 202))
    assert seen == ["/draft:1", "/check:1", "/draft:2"]
    assert api.get(f"/runs/{run['run_id']}/breakpoints") == {"breakpoints": ["*"]}
    assert api.resume(run, breakpoints=[])["output"] == "xaaa"


@pytest.mark.parametrize(
    ("agent", "step", "state", "output"),
    [
        ("chain", "b", {"a": "new-"}, "new-bc"),
        ("polish", "check", {"draft": "long enough"}, "long enough"),
        ("fan", "c", {"b": 1}, "{'a': 'xa', 'b': 1}c"),
        ("tally", "tell", {"words": 9}, "9 in x"),
    ],
)
def test_an_edit_of_the_state_reaches_what_follows(api, agent, step, state, output):
    run = api.invoke("x", 202, agent, breakpoints=[f"{agent}/{step}"])
    shown = api.checkpoints(run)[f"/{step}:1"]
    edited = api.edit(run, input=shown["input"], state=shown["state"] | state)
    assert api.resume(run)["output"] == output
    assert edited["input"] == api.checkpoints(run)[f"/{step}:1"]["input"] != shown["input"]


def test_a_templated_input_follows_an_edit_of_the_state_at_once(api):
    run = api.resume(api.invoke("x", 202, "polish", breakpoints=["draft"]), 202)
    assert api.checkpoints(run)["/draft:2"]["input"] == "xa"
    assert api.edit(run, state={"draft": ""})["input"] == "x"
    assert api.edit(run, state={"draft": "tea"})["input"] == "tea"
    assert api.resume(run)["output"] == "teaa"


def test_an_edit_that_does_not_fit_is_refused_and_the_run_stays_paused(api):
    run = api.invoke("x", 202, "tally", breakpoints=["tell"])
    assert "words" in api.edit(run, 400, state={"words": "many"})["detail"]
    assert "wrods" in api.edit(run, 400, state={"wrods": 1})["detail"]
    assert "object" in api.edit(run, 400, input="text")["detail"]
    api.edit(run, 409, path="/count:1", state={"words": 2})
    api.edit(run, 404, path="/gone:1", state={"words": 2})
    assert api.resume(run)["output"] == "1 in x"
    api.resume(run, 409)
    api.send("PUT", f"/runs/{run['run_id']}/breakpoints", 409, json={"breakpoints": ["tell"]})


def test_an_edited_structured_answer_is_checked_and_keeps_its_type(api):
    run = api.invoke(script(Output({"ok": False})), 202, "judged", breakpoints=["read"])
    assert "ok" in api.edit(run, 400, state={"rate": {"ok": "perhaps"}})["detail"]
    api.edit(run, state={"rate": {"ok": True}})
    assert api.resume(run)["output"] == "yes"


def test_the_steps_beside_a_breakpoint_finish_and_several_pauses_need_a_path(api):
    run = api.invoke("x", 202, "fan", breakpoints=["a"])
    assert api.checkpoints(run)["/b:1"]["output"] == "xb"
    run = api.invoke("x", 202, "fan", breakpoints=["a", "b"])
    assert "/a:1" in api.edit(run, 400, input="y")["detail"]
    api.edit(run, path="/b:1", input="y")
    assert api.resume(run)["output"] == "{'a': 'xa', 'b': 'yb'}c"


def test_a_lone_agent_is_one_step_whose_prompt_can_be_changed(api):
    run = api.invoke("old", 202, "echo", breakpoints=["echo"])
    assert api.paused(run) == [""]
    api.edit(run, input="new")
    assert api.resume(run)["output"] == "echo says: new"
    messages = api.get(f"/sessions/{run['session_id']}/messages")["items"]
    assert [message["parts"][0]["text"] for message in messages] == ["new", "echo says: new"]


def test_a_custom_node_pauses_at_its_own_steps(api):
    run = api.invoke(" hi ", 202, "shout", breakpoints=["raise"])
    assert api.edit(run, input="ho")["path"] == "/raise:1"
    assert api.resume(run)["output"] == "HO"
    assert api.rerun(run, "/raise:1", input="ha")["output"] == "HA"


def test_a_breakpoint_that_is_refused_stops_the_run(api):
    run = api.invoke("refused-", 202, "chain", breakpoints=["b"])
    (asked,) = api.get("/interrupts", session_id=run["session_id"])["items"]
    assert api.post(f"/interrupts/{asked['id']}/answer", approved=False)["error"]["code"] == "cancelled"
    assert api.calls("refused-") == ["a:refused-"]


def test_continuing_answers_no_approval_and_a_step_that_has_begun_is_not_paused(api):
    run = api.invoke(script(echo=[Say("{prompt}")], desk=[Call("refund", order_id=11), Say("done")]), 202, "pair")
    api.resume(run, 409)
    api.send("PUT", f"/runs/{run['run_id']}/breakpoints", 200, json={"breakpoints": ["*"]})
    assert api.post(f"/approvals/{run['approvals'][0]['id']}/approve")["output"] == "done"


def test_a_breakpoint_that_names_no_step_is_refused(api):
    for name in ("d", "echo", "chain", "fan/a"):
        assert "a, b, c" in api.invoke("x", 400, "chain", breakpoints=[name])["detail"]


def test_debugging_needs_the_callers_own_run_and_the_right_permissions(api):
    with api.acting_as("ann"):
        run = api.invoke("x", 202, "chain", breakpoints=["b"])
        api.edit(run, 403, input="y")
        api.rerun(run, "/a:1", 403, input="y")
    with api.acting_as("bot"):
        api.resume(run, 403)
        api.send("PUT", f"/runs/{run['run_id']}/breakpoints", 403, json={})
    with api.acting_as("bob"):
        for route in ("timeline", "checkpoints", "breakpoints"):
            api.get(f"/runs/{run['run_id']}/{route}", 404)
        api.resume(run, 404)
        api.edit(run, 404, input="y")
        api.rerun(run, "", 404)
    with api.acting_as("ann"):
        assert api.resume(run)["output"] == api.rerun(run, "/b:1")["output"] == "xabc"
        assert api.rerun(run, "", input="y")["output"] == "yabc"
