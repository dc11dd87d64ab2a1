"""What an approver sees and leaves behind, and who may take a grant back."""

import json
import uuid

from tests.support.daemon import wait_until
from tests.support.upstream import Call, Say, script


def ask(client, tool, session, order=1):
    prompt = script(Call(tool, order_id=order), Say("{result}"))
    run = client.post("/api/v1/agents/desk/invoke", json={"input": prompt, "session_id": session}).json()
    return run, f"/api/v1/approvals/{run['approvals'][0]['id']}"


def finished(client, run):
    return wait_until(lambda: client.get(f"/api/v1/runs/{run['run_id']}").json()["status"] == "completed")


def test_an_approver_sees_who_asked_and_the_messages_before_and_the_record_keeps_the_answer(http):
    ann, clerk, session = http["ann"], http["clerk"], uuid.uuid4().hex
    ann.post("/api/v1/agents/desk/invoke", json={"input": "My kettle broke.", "session_id": session})
    run, path = ask(ann, "write_off", session)
    shown = clerk.get(path).json()
    assert (shown["requested_by"], shown["parameters"]["required"]) == ("ann", ["order_id"])
    assert [message["role"] for message in shown["context"]] == ["user", "assistant", "user", "assistant"]
    assert ("My kettle broke." in json.dumps(shown["context"]), http["bob"].get(path).status_code) == (True, 404)

    refused = clerk.post(f"{path}/approve", json={"arguments": {"order_id": "seven"}})
    assert (refused.status_code, "order_id" in refused.json()["detail"], clerk.get(path).json()) == (400, True, shown)
    assert clerk.post(f"{path}/approve", json={"arguments": {"order_id": 8}, "note": "A typo."}).status_code == 204
    finished(ann, run)
    ann.post("/api/v1/agents/desk/invoke", json={"input": "A private afterthought.", "session_id": session})
    closed = clerk.get("/api/v1/approvals", params={"status": "closed"}).json()["items"][0]
    assert (closed["id"], closed["answered_by"], closed["answer"]["note"]) == (shown["id"], "clerk", "A typo.")
    assert (closed["arguments"], closed["answer"]["arguments"]) == ({"order_id": 1}, {"order_id": 8})
    assert (closed["answered_at"] > closed["created_at"], len(closed["context"])) == (True, 4)
    assert shown["id"] not in http["bob"].get("/api/v1/approvals", params={"status": "all"}).text


def test_a_sessions_owner_lists_its_grants_and_takes_them_back(http):
    ann, session = http["ann"], uuid.uuid4().hex
    run, path = ask(ann, "write_off", session)
    http["clerk"].post(f"{path}/approve", json={"for_session": True})
    finished(ann, run)
    grants = f"/api/v1/sessions/{run['session_id']}/grants"
    [grant] = ann.get(grants).json()["items"]
    assert (grant["tool"], grant["approver_role"], grant["granted_by"]) == ("write_off", "finance", "clerk")
    assert [http[user].delete(f"{grants}/{grant['id']}").status_code for user in ("bob", "rival", "ann")] == [
        404,
        404,
        204,
    ]
    run, _ = ask(ann, "write_off", session)
    ann.post(f"/api/v1/runs/{run['run_id']}/cancel")
    entries = http["boss"].get("/api/v1/audit", params={"target": grant["id"]}).json()["items"]
    assert [(entry["action"], entry["actor"]) for entry in entries] == [
        ("grant.revoked", "ann"),
        ("grant.created", "clerk"),
    ]
