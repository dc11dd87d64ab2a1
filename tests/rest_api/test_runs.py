import base64
import json
from concurrent.futures import ThreadPoolExecutor

from tests.rest_api.client import text_of, until
from tests.support import shop
from tests.support.daemon import wait_until
from tests.support.upstream import Call, Hold, HttpError, Output, Say, script


def test_invoke_answers_with_the_ended_run(api):
    run = api.invoke(script(Call("find_order", order_id=7), Say("{result}")))
    fields = "run_id session_id agent status output usage error approvals prompt_version speaker files interrupts"
    assert " ".join(run) == fields
    assert (run["status"], run["output"], run["error"]) == ("completed", "order 7 has shipped", None)
    assert run["usage"]["requests"] == 2
    assert api.get(f"/runs/{run['run_id']}") == run


def test_a_failed_run_is_a_200_that_says_so(api):
    run = api.invoke(script(HttpError(401)))
    assert (run["status"], run["output"], run["error"]["code"]) == ("failed", None, "model_refused")


def test_input_and_output_may_be_any_json(api):
    for value in ({"order": [7, 10**30]}, 0, False, []):
        assert api.invoke(value)["output"] == f"desk says: {json.dumps(value)}"
    run = api.invoke(script(Output({"ok": True, "native": 3})), agent="judge")
    assert run["output"] == api.events(run["run_id"])[-1].data["reply"]["content"] == {"ok": True, "native": 3}


def test_files_reach_the_model_and_the_transcript(api, upstream):
    prompt, data = script(Say("a picture")), base64.b64encode(b"\xff\xfe\xfd picture").decode()
    run = api.invoke(prompt, files=[{"media_type": "image/png", "data": data}])
    assert f"data:image/png;base64,{data}" in json.dumps(upstream.requests_for(prompt)[0].body)
    assert api.get(f"/sessions/{run['session_id']}/messages")["items"][0]["parts"][1]["data"] == data


def test_a_run_that_is_not_waited_for_is_a_202_and_goes_on(api, upstream):
    hold = Hold()
    run = api.invoke(script(hold), 202, wait=False)
    assert (run["status"], run["output"]) == ("running", None)
    upstream.release(hold)
    assert text_of(api.events(run["run_id"])) == "so far and the rest"


def test_a_stream_resumed_from_any_event_neither_repeats_nor_misses_one(api, upstream):
    hold = Hold()
    prompt = script(Call("find_order", order_id=1), hold)
    with api.stream("POST", "/agents/desk/invoke/stream", json={"input": prompt}) as frames:
        seen = until(frames, "text_delta")
    run_id = seen[0].data["run_id"]
    with api.stream("GET", f"/runs/{run_id}/events", headers={"Last-Event-ID": seen[-1].id}) as frames:
        upstream.release(hold)
        seen += frames
    assert (text_of(seen), seen[-1].type) == ("so far and the rest", "run_completed")
    assert seen == api.events(run_id)
    for index, frame in enumerate(seen[:-1]):
        assert api.events(run_id, params={"after": frame.id}) == seen[index + 1 :]
    # An EventSource keeps its first URL, so the header has to win.
    ending = {"params": {"after": seen[0].id}, "headers": {"Last-Event-ID": seen[-1].id}}
    api.send("GET", f"/runs/{run_id}/events", 204, **ending)


def test_a_cursor_of_another_run_is_refused(api):
    cursor = api.invoke_stream("one")[0].id
    assert "another run" in api.get(f"/runs/{api.invoke('two')['run_id']}/events", 400, after=cursor)["detail"]


def test_cancel_answers_once_the_run_has_stopped(api):
    with ThreadPoolExecutor() as threads:
        invoking = threads.submit(api.invoke, script(Call("slow_async", key="cancel")), session_id="cancel")
        wait_until(lambda: "started cancel" in shop.ledger(api.daemon.folder))
        (listed,) = api.get("/runs", session_id="cancel")["items"]
        run = api.post(f"/runs/{listed['run_id']}/cancel")
        assert (run["status"], run["error"]["code"]) == ("cancelled", "cancelled")
        assert invoking.result() == run == api.post(f"/runs/{run['run_id']}/cancel")


def test_cancel_leaves_an_ended_run_as_it_is(api):
    run = api.invoke("hello")
    assert api.post(f"/runs/{run['run_id']}/cancel") == run


def test_simultaneous_repeats_with_a_key_share_one_run(api, upstream):
    prompt, key = script(Say("once")), {"Idempotency-Key": "shared"}
    with ThreadPoolExecutor(5) as threads:
        runs = list(threads.map(lambda _: api.invoke(prompt, headers=key), range(5)))
    assert runs == [runs[0]] * 5
    assert api.invoke_stream(prompt, headers=key)[-1].data["run_id"] == runs[0]["run_id"]
    assert len(upstream.requests_for(prompt)) == 1


def test_a_key_with_a_different_body_is_a_conflict(api):
    key = {"Idempotency-Key": "reused"}
    api.invoke("1", headers=key)
    api.invoke("2", 409, headers=key)
    api.invoke(1, 409, headers=key)
    api.invoke("1", 409, headers=key, session_id="other")
    api.post("/agents/desk/invoke/stream", 409, key, input="2")


def test_a_repeated_request_does_not_return_an_answered_wait(api, upstream):
    hold, key = Hold(), {"Idempotency-Key": "waited"}
    prompt = script(Call("refund", order_id=101), hold)
    run = api.invoke(prompt, 202, headers=key)
    assert api.invoke(prompt, 202, headers=key) == run
    assert api.invoke_stream(prompt, headers=key)[-1].type == "run_waiting"
    api.post(f"/approvals/{run['approvals'][0]['id']}/approve", 202, wait=False)
    assert api.invoke(prompt, 202, headers=key, wait=False)["approvals"] == []
    with api.stream("POST", "/agents/desk/invoke/stream", json={"input": prompt}, headers=key) as frames:
        until(frames, "text_delta")
        upstream.release(hold)
        assert list(frames)[-1].type == "run_completed"
    assert api.invoke(prompt, headers=key)["output"] == "so far and the rest"


def test_runs_are_listed_newest_first_and_filtered(api):
    ids = [api.invoke(f"turn {n}", session_id="listed")["run_id"] for n in range(4)]
    failed = api.invoke(script(HttpError(401)), agent="judge", session_id="listed")["run_id"]
    assert [run["run_id"] for run in api.everything("/runs", session_id="listed")] == [failed, *reversed(ids)]
    for only in ({"status": "failed"}, {"agent": "judge"}):
        assert [run["run_id"] for run in api.everything("/runs", session_id="listed", **only)] == [failed]
