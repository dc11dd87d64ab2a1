import json

import pytest

from agentpool.messages import Message, ProviderPart, Reasoning, ToolCall
from agentpool_server.rest_api.operations import public
from tests.support.upstream import Call, Calls, Say, script

INVOKE = "/agents/desk/invoke"


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (INVOKE, "", "input"),
        (INVOKE, "{", "JSON"),
        (INVOKE, "[]", "object"),
        (INVOKE, '{"input": null}', "input"),
        (INVOKE, '{"input": " "}', "nothing to answer"),
        (INVOKE, '{"input": "hi", "sesion_id": "s"}', "sesion_id"),
        (INVOKE, '{"input": "hi", "wait": "no"}', "wait"),
        (INVOKE, '{"input": "hi", "session_id": "a\\u0000"}', "session id"),
        (INVOKE, '{"input": [1e999]}', "input"),
        (INVOKE, '{"input": NaN}', "input"),
        (INVOKE, '{"input": "hi", "files": [{"media_type": "image/png", "data": "?"}]}', "files.0.data"),
        pytest.param(INVOKE, '{"input": ' + "9" * 5000 + "}", "JSON", id="huge"),
        pytest.param(INVOKE, '{"input": ' + "[" * 199 + "]" * 199 + "}", "max_json_depth", id="too deep"),
        pytest.param(INVOKE, '{"input": ' + "[" * 99 + "]" * 99 + "}", "input", id="deep"),
        pytest.param("/sessions", '{"metadata": {"a": ' + "[" * 99_999, "JSON", id="deeper"),
        ("/approvals/any/approve", '{"argument": {}}', "argument"),
        ("/approvals/any/reject", '{"note": "no"}', "note"),
    ],
)
def test_a_bad_body_is_a_problem_that_names_the_mistake(api, path, body, named):
    assert named in api.send("POST", path, 400, content=body).json()["detail"]


def test_half_a_surrogate_pair_is_replaced(api):
    run = api.send("POST", INVOKE, 200, content='{"input": "cut \\ud800"}').json()
    assert run["output"] == "desk says: cut \ufffd"


@pytest.mark.parametrize("path", ["/agents", "/runs", "/approvals", "/interrupts", "/sessions"])
def test_bad_paging_is_a_problem_that_names_the_parameter(api, path):
    for name, value in [("limit", 0), ("limit", "9" * 30), ("after", "9" * 30), ("after", "\0"), ("limt", 1)]:
        assert name in api.get(path, 400, **{name: value})["detail"]


@pytest.mark.parametrize("name", ["nothing", "%00", "%ff%fe"])
def test_an_unknown_name_in_a_path_is_not_found(api, name):
    valid = {"invoke": {"input": "hi"}, "invoke_stream": {"input": "hi"}, "steer_run": {"input": "hi"}}
    valid |= {"replace_agent": {"name": "nothing"}, "set_agent_status": {"status": "paused"}}
    for template, item in api.document["paths"].items():
        for method, operation in item.items() if "{" in template else ():
            path = template.removeprefix("/api/v1").format(id=name, name=name, grant_id=name, request_id=name)
            query = {
                each["name"]: "a" for each in operation["parameters"] if each["in"] == "query" and each["required"]
            }
            api.send(method, path, 404, json=valid.get(operation["operationId"]), params=query)


def test_nul_in_text_is_harmless(api):
    assert api.invoke("a\0b")["output"] == "desk says: a\0b"
    assert api.post("/sessions", 201, title="a\0b", metadata={"\0": "\0"})["metadata"] == {"\0": "\0"}


def test_unknown_routes_and_methods_are_problems_too(api):
    missing, wrong = api.http.get("/nothing"), api.http.put("/sessions/any")
    assert (missing.json()["status"], wrong.json()["status"]) == (404, 405)
    assert missing.headers["content-type"] == wrong.headers["content-type"] == "application/problem+json"
    assert set(wrong.headers["allow"].split(", ")) == {"GET", "HEAD", "PATCH", "DELETE"}


def test_neither_responses_nor_the_document_hold_private_fields(api):
    frames = api.invoke_stream(script(Calls(Call("refund", order_id=301), reasoning="Hm."), Say("done")))
    messages = api.get(f"/sessions/{frames[0].data['session_id']}/messages")
    assert "reasoning_delta" in [frame.type for frame in frames]
    schemas = api.document["components"]["schemas"].items()
    for private in ('"native"', "Opaque"):
        assert private not in json.dumps([frames, messages, api.document])
    assert '"key"' not in json.dumps([frames, messages])
    about_api_keys = {"IssuedKey", "UsageTotals"}
    assert {name for name, schema in schemas if "key" in schema.get("properties", ())} == about_api_keys


def test_a_providers_data_is_left_out_and_a_users_own_is_kept():
    secret = {"signature": "sealed"}
    parts = (
        Reasoning("Hm.", secret),
        ProviderPart(secret),
        ToolCall("1", "say", {"native": "Dutch", "key": 1}, secret),
    )
    shown = public(Message("assistant", parts, native=secret))
    assert "sealed" not in json.dumps(shown)
    assert [part["type"] for part in shown["parts"]] == ["reasoning", "tool_call"]
    assert shown["parts"][1]["arguments"] == {"native": "Dutch", "key": 1}
