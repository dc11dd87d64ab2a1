from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.rest_api.client import MANIFEST, Api, text_of, until
from tests.support import shop
from tests.support.daemon import wait_until
from tests.support.upstream import Call, Hold, Say, script

pytestmark = pytest.mark.slow

TEAM = """
agents:
  scout:
    model: {identifier: "openai:scout", base_url: "${UPSTREAM_URL}", api_key: key}
  clerk:
    model: {identifier: "openai:clerk", base_url: "${UPSTREAM_URL}", api_key: key}
    tools: [{import_path: shop.refund, requires_confirmation: true}]
teams:
  pair: {mode: parallel, members: [scout, clerk]}
"""


def test_a_team_killed_while_one_member_waits_finishes_after_the_approval(start_daemon, upstream):
    daemon = start_daemon(TEAM, "--protocol", "rest")
    prompt = script(scout=[Say("found it")], clerk=[Call("refund", order_id=7), Say("{result}")])
    with closing(Api(daemon)) as api:
        frames = api.invoke_stream(prompt, agent="pair")
        ends = {frame.data["node"]: frame.data["status"] for frame in frames if frame.type == "spawn_session_end"}
        assert (ends, frames[-1].type) == ({"scout": "completed", "clerk": "waiting"}, "run_waiting")
        daemon.kill()
        daemon.restart()
        (approval,) = api.get("/approvals")["items"]
        assert shop.ledger(daemon.folder) == []
        run = api.post(f"/approvals/{approval['id']}/approve")
        rest = api.events(run["run_id"], headers={"Last-Event-ID": frames[-1].id})
        assert frames + rest == api.events(run["run_id"])
        children = api.get(f"/sessions/{run['session_id']}/lineage")["children"]
    assert run["status"] == "completed"
    assert "found it" in str(run["output"]) and "refunded order 7" in str(run["output"])
    assert [message["content"] for message in rest[-1].data["reply"]["messages"]] == ["found it", "refunded order 7"]
    assert shop.ledger(daemon.folder) == ["refund 7"]
    assert sorted(request.model for request in upstream.requests_for(prompt)) == ["clerk", "clerk", "scout"]
    assert sorted(child["agent"] for child in children) == ["clerk", "scout"]


@pytest.mark.soak
def test_a_run_outlives_a_shutdown_and_a_crash(start_daemon, upstream):
    daemon, hold, key = start_daemon(MANIFEST, "--protocol", "rest"), Hold(), {"Idempotency-Key": "kept"}
    prompt = script(hold)
    with closing(Api(daemon)) as api, ThreadPoolExecutor() as threads:
        invoking = threads.submit(api.invoke, prompt, 202, headers=key)
        wait_until(lambda: upstream.is_holding(hold))
        with api.stream("POST", "/agents/desk/invoke/stream", json={"input": prompt}, headers=key) as frames:
            seen = until(frames, "text_delta")
            daemon.terminate()
            assert list(frames)[-1].type == "stream_cut"
        run_id = invoking.result()["run_id"]
        daemon.restart()
        wait_until(lambda: len(upstream.requests_for(prompt)) == 2)
        daemon.kill()
        upstream.release(hold)
        daemon.restart()
        run = api.invoke(prompt, headers=key)
        seen += api.events(run_id, headers={"Last-Event-ID": seen[-1].id})
    assert (run["run_id"], run["output"]) == (run_id, "so far and the rest")
    void = {frame.data["message_id"] for frame in seen if frame.type == "message_retracted"}
    assert text_of(frame for frame in seen if frame.data.get("message_id") not in void) == run["output"]
