import pytest

from tests.support.upstream import Call, Output, Say, script


def tree(spans):
    names = {span["id"]: span["name"] for span in spans} | {None: None}
    return [(span["kind"], span["name"], names[span["parent_id"]], span["status"]) for span in spans]


def step_ids(graph):
    steps = [node for node in graph["nodes"] if node["kind"] == "step"]
    return {node["id"] for node in steps}.union(*(step_ids(node["graph"]) for node in steps if node["graph"]))


@pytest.mark.parametrize("agent", ["outer", "both", "polish", "fan", "tally", "shout"])
def test_the_ids_of_a_graph_are_the_names_in_its_step_events(api, agent):
    started = [frame.data for frame in api.invoke_stream("x", agent) if frame.type == "step_started"]
    assert {step["name"] for step in started} == step_ids(api.get(f"/agents/{agent}/graph"))


def test_a_graph_has_its_edges_and_a_lone_agent_is_one_step(api):
    def edges(name):
        return [(e["source"], e["target"], e["conditional"]) for e in api.get(f"/agents/{name}/graph")["edges"]]

    assert edges("polish")[2:] == [("check", "draft", True), ("check", "end", True)]
    assert edges("desk") == [("start", "desk", False), ("desk", "end", False)]
    assert ("sender", "echo", False) in edges("sender")


def test_a_timeline_holds_steps_model_calls_and_tools_with_what_went_in_and_out(api):
    prompt = script(echo=[Say("{prompt}")], desk=[Call("find_order", order_id=7), Say("Found.")])
    run = api.invoke(prompt, agent="pair")
    spans = api.spans(run)
    assert [row[:3] for row in tree(spans)] == [
        ("step", "echo", None),
        ("model", "echo", "echo"),
        ("step", "desk", None),
        ("model", "desk", "desk"),
        ("tool", "find_order", "desk"),
        ("model", "desk", "desk"),
    ]
    _, _, step, first, tool, last = spans
    assert (step["input"], step["output"], tool["input"]) == (prompt, "Found.", {"order_id": 7})
    assert first["input"] == [{"role": "user", "content": prompt}]
    assert last["input"] == [{"role": "tool", "name": "find_order", "content": tool["output"]}]
    for kind in ("step", "model"):
        assert sum(s["usage"]["input_tokens"] for s in spans if s["kind"] == kind) == run["usage"]["input_tokens"] > 0
    times = [step["started_at"], first["started_at"], tool["started_at"], last["ended_at"], step["ended_at"]]
    assert times == sorted(times)


def test_a_delegates_span_is_a_child_of_its_tool_call(api):
    run = api.invoke(script(Call("ask_chain", prompt="x"), Say("ok")), agent="boss")
    assert tree(api.spans(run))[1:4] == [
        ("tool", "ask_chain", None, "completed"),
        ("agent", "chain", "ask_chain", "completed"),
        ("step", "a", "chain", "completed"),
    ]


def test_a_tool_waits_and_is_then_rejected(api):
    run = api.invoke(script(Call("refund", order_id=5), Say("ok")), 202)
    assert tree(api.spans(run))[1] == ("tool", "refund", None, "waiting")
    api.post(f"/approvals/{run['approvals'][0]['id']}/reject")
    assert tree(api.spans(run))[1] == ("tool", "refund", None, "rejected")


def test_a_structured_answer_counts_as_a_model_call(api):
    run = api.invoke(script(Output({"ok": True})), agent="judge")
    assert [span["usage"] for span in api.spans(run)] == [run["usage"]]


def test_the_manifests_secrets_are_hidden(api):
    run = api.invoke("very-secret-key", agent="tally")
    assert "very-secret-key" not in str([api.checkpoints(run), api.spans(run)])
