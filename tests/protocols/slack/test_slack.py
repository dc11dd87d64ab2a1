"""Slack, against its stand-in. The scenario suite covers what all protocols share."""

import json
import os
import re
import signal
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
import yaml

from agentpool import AgentPool
from agentpool.errors import Forbidden, ManifestError, NotFound
from agentpool.interrupts import Answer
from agentpool.manifest import parse_manifest
from agentpool.messages import Message
from agentpool.requests import Caller, RunRequest
from agentpool_server.protocols.slack import content
from agentpool_server.shared.consumers import RunFollower
from tests.scenarios.backend import model
from tests.support import shop
from tests.support.daemon import DEADLINE, QUICK_RESILIENCE, wait_until, write_manifest
from tests.support.slack import BOT, BOT_TOKEN, Slack, buttons, escape, labels, new_channel, shown, signed
from tests.support.upstream import Call, Hold, Say, script
from tests.test_docs import blocks, page_named

ANN, OPS, BOB = "U1", "U2", "U3"
APPROVALS = "CAPPROVALS"
TOOLS = [
    {"import_path": "shop.refund", "approver_role": "finance"},
    {"import_path": "shop.refund", "name": "pay", "requires_confirmation": True},
    "slack_tools.export",
    {"type": "question"},
    {"type": "user_memory"},
]
FILES = {
    "slack_tools.py": """
        from agentpool.messages import File

        def export() -> File:
            return File("text/csv", b"id\\n7", name="orders.csv")
    """
}


def manifest(slack, **settings):
    users = {OPS: {"user": "ops", "roles": ["finance"]}}
    return {
        **yaml.safe_load(QUICK_RESILIENCE),
        "server": {"drain_timeout": 0, "local_user": {"roles": ["finance"]}},
        "agents": {
            "desk": {"model": model("desk"), "tools": TOOLS, "handoffs": ["billing"]},
            "billing": {"model": model("billing")},
            "vault": {"model": model("vault")},
        },
        "channels": {"slack": slack.settings(agent="desk", approvals_channel=APPROVALS, users=users, **settings)},
    }


@pytest.fixture(scope="module")
def slack():
    with Slack() as slack:
        yield slack


@pytest.fixture(scope="module")
def daemon(start_module_daemon, slack):
    return start_module_daemon(json.dumps(manifest(slack)), "--protocol", "slack", "--protocol", "rest", files=FILES)


@pytest.fixture(scope="module")
def rest(daemon):
    with httpx2.Client(base_url=f"{daemon.url}/api/v1", timeout=DEADLINE) as rest:
        yield rest


@pytest.fixture
def write(slack, daemon):
    return lambda text, **fields: slack.deliver(daemon.url, slack.message(text, **fields))


def reply_to(slack, sent, status="completed"):
    def found():
        wanted = {"in_reply_to": sent["event"]["ts"], "status": status}.items()
        return next((message for message in slack.thread(sent) if wanted <= labels(message).items()), None)

    return wait_until(found)


def refund(tool="refund"):
    order = uuid.uuid4().int % 10**9
    return order, script(Call(tool, order_id=order), Say("{result}"))


def times_run(daemon, order):
    return shop.ledger(daemon.folder).count(f"refund {order}")


def in_approvals_channel(slack, approval_id):
    return wait_until(lambda: [message for message in slack.about(approval_id) if message["channel"] == APPROVALS])[0]


def refusal_of(slack, daemon, message, user):
    before = len(slack.ephemeral)
    slack.deliver(daemon.url, slack.click(message, "approve", user))
    [told] = wait_until(lambda: slack.ephemeral[before:])
    assert told["user"] == user
    return shown(told)


def test_only_requests_that_slack_has_just_signed_are_taken(daemon, slack):
    def post(payload, **options):
        path, body, headers = signed(payload, **options)
        return httpx2.post(daemon.url + path, content=body, headers=headers)

    assert post({"type": "url_verification", "challenge": "abc"}).json() == {"challenge": "abc"}
    assert [post(slack.message("hi"), **wrong).status_code for wrong in ({"secret": "other"}, {"age": 600})] == [
        401
    ] * 2
    assert post({"type": "event_callback", "event": {"type": "message"}}).status_code == 400
    assert f"Slack: {daemon.url}/slack/events" in daemon.log


def test_a_mention_runs_once_however_often_and_as_whichever_event_it_comes(daemon, slack, upstream, write):
    sent = slack.message(prompt := f"a &lt; b at <https://a.test|a.test> {uuid.uuid4().hex}", mention=True)
    twin = {**sent, "event_id": "Ev2", "event": {**sent["event"], "type": "message", "channel_type": "channel"}}
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda event: slack.deliver(daemon.url, event), [twin, sent, sent]))
    assert shown(reply_to(slack, sent)) == f"desk says: a < b at a.test {prompt[-32:]}"
    slack.deliver(daemon.url, sent)
    for ignored in ({"bot_id": "B2"}, {"user": BOT}, {"subtype": "message_changed"}):
        write("ignored", after=sent, **ignored)
    write(f"<@{BOB}> what do you think?", after=sent)
    reply_to(slack, write("and then?", after=sent))
    assert (len(slack.thread(sent)), len(upstream.requests_for(prompt[-32:]))) == (2, 1)


def test_people_share_a_thread_with_their_own_rights_and_without_their_memories(daemon, slack, upstream, rest, write):
    private = write(script(Call("remember", text="I like teapots"), Say("Noted.")))
    reply_to(slack, private)
    order, prompt = refund("pay")
    reply_to(slack, first := write("hello all", mention=True))
    asked = reply_to(slack, write(prompt, after=first, user=BOB), "waiting")
    [request] = upstream.requests_for(prompt)
    assert ("hello all" in str(request.messages), request.prompt.startswith("slack:U3 writes: ")) == (True, True)
    assert "teapots" not in str(upstream.requests_for("hello all")[0].body)

    reply_to(slack, write("I go on writing", after=first))
    reply_to(slack, write("approve", after=first), "refused")
    assert "waits for slack:U3" in refusal_of(slack, daemon, asked, ANN)
    assert times_run(daemon, order) == 0
    write("approve always", after=first, user=BOB)
    wait_until(lambda: shown(slack.thread(first)[-1]) == f"refunded order {order}")
    wait_until(lambda: "Approved by slack:U3" in shown(asked) and not buttons(asked))

    session = f"/sessions/{labels(asked)['session_id']}"
    assert rest.get(session).json()["user"] == "slack:U1"
    reply_to(slack, write(refund("pay")[1], after=first), "waiting")
    rest.delete("/users/slack:U3").raise_for_status()
    assert rest.get(session).status_code == 404


async def test_a_sessions_owner_cannot_answer_for_a_participant_from_another_client(tmp_path):
    config = write_manifest(tmp_path, json.dumps({"agents": {"desk": {"model": model("desk"), "tools": TOOLS[:2]}}}))
    async with AgentPool(config, db="memory") as pool:
        runs, session = pool.service.runs, await pool.service.channels.attach(ann := Caller("ann"), "thread", "thread")
        bob, messages = Caller("bob", participant_in=session.id), (Message.user(refund("pay")[1]),)
        run = await runs.submit(RunRequest(node="desk", messages=messages, caller=bob, session=session.id))
        [asked] = (await RunFollower(runs, run).follow()).interrupts
        with pytest.raises(Forbidden, match="waits for bob"):
            await runs.answer(ann, {asked.id: Answer(approved=True, arguments={"order_id": 1})})
        writing = RunRequest(node="desk", messages=(Message.user("Hello"),), caller=ann, session=session.id)
        await RunFollower(runs, await runs.submit(writing)).follow()
        assert (await runs.interrupt(bob, asked.id)).is_open
        with pytest.raises(NotFound):
            await runs.get(Caller("bob", "elsewhere", participant_in=session.id), run.id)


def test_a_message_reaches_no_other_agent_and_no_session_of_someone_elses(slack, write):
    session = labels(reply_to(slack, write("mine")))["session_id"]
    assert "no session" in shown(reply_to(slack, write(f"session:{session} hi", user=BOB), "refused"))
    assert "direct message" in shown(reply_to(slack, write(f"session:{session} hi", mention=True), "refused"))
    assert "Choose from: desk." in shown(reply_to(slack, write("agent:vault hi"), "refused"))
    assert "desk answers" in shown(reply_to(slack, write("", mention=True), "ready"))


def test_another_protocols_approval_is_posted_and_only_its_role_may_click(daemon, slack, rest):
    order, prompt = refund()
    run = rest.post("/agents/desk/invoke", json={"input": prompt}).json()
    message = in_approvals_channel(slack, run["approvals"][0]["id"])
    click, original = slack.click(message, "approve", OPS), dict(message)
    assert f'refund with {{"order_id": {order}}}' in shown(message)
    assert "the role 'finance'" in refusal_of(slack, daemon, message, ANN)
    for _ in range(2):
        slack.deliver(daemon.url, click)
    wait_until(lambda: "Approved by ops" in shown(message) and not buttons(message))
    wait_until(lambda: rest.get(f"/runs/{run['run_id']}").json()["status"] == "completed")
    assert "no longer open" in refusal_of(slack, daemon, original, BOB)
    assert times_run(daemon, order) == 1


def test_an_answer_elsewhere_updates_both_messages_and_its_outcome_reaches_the_thread(slack, rest, write):
    asked = reply_to(slack, sent := write(refund()[1]), "waiting")
    assert (buttons(asked), "the role 'finance'" in shown(asked)) == ({}, True)
    posted = in_approvals_channel(slack, approval_id := labels(asked)["interrupt_id"])
    rest.post(f"/approvals/{approval_id}/reject", json={"reason": "Too late."}).raise_for_status()
    assert "Too late." in shown(reply_to(slack, sent))
    wait_until(lambda: all("Rejected by local. Too late." in shown(m) and not buttons(m) for m in (asked, posted)))


@pytest.mark.parametrize("how", ["button", "reply"])
def test_a_question_is_answered(daemon, slack, write, how):
    options = [{"label": "Tea"}, {"label": "Coffee"}]
    sent = write(script(Call("question", question="Which?", options=options), Say("{result}")))
    asked = reply_to(slack, sent, "waiting")
    slack.deliver(daemon.url, slack.click(asked, "option_1") if how == "button" else slack.message("2", after=sent))
    assert "Coffee" in shown(reply_to(slack, sent))
    wait_until(lambda: "Answered by slack:U1: Coffee" in shown(asked))


def test_a_file_that_is_sent_while_a_question_is_open_reaches_the_model(slack, upstream, write):
    reply_to(slack, sent := write(script(Call("question", question="Which order?"), Say("{result}"))), "waiting")
    files = [slack.file("order.txt", b"order 4711", "text/plain")]
    reply_to(slack, write(prompt := script(Say("Read.")), after=sent, subtype="file_share", files=files))
    assert "order 4711" in upstream.requests_for(prompt)[0].prompt


def test_a_reply_says_who_answers_after_a_handoff(slack, write):
    sent = write(script(desk=[Call("handoff", agent="billing")], billing=[Say("Billing here.")] * 2))
    replies = reply_to(slack, sent), reply_to(slack, write("And?", after=sent))
    notes = [reply["blocks"][-1]["elements"][0]["text"] for reply in replies]
    assert notes == ["billing takes over from desk", "billing answers for desk"]


def test_only_the_agents_that_slack_reaches_have_its_snippet(rest):
    desk, vault = (rest.get(f"/agents/{name}/snippets").json()["items"] for name in ("desk", "vault"))
    assert ([each["protocol"] for each in desk], [each["protocol"] for each in vault]) == (["rest", "slack"], ["rest"])


def test_a_models_text_cannot_ping(slack, write):
    pings = "<!channel> <!here|here> <!subteam^S1> <@U3> @everyone <https://a.test|b.test>"
    sent = write(escape(script(Call("pay", order_id=1), Say(f"{pings} `List<int>`"))))
    reply_to(slack, sent, "waiting")
    write(f"reject {escape(pings)}", after=sent)
    reply = reply_to(slack, sent)
    assert "`List<int>`" in shown(reply)
    wait_until(lambda: "Rejected" in slack.thread(sent)[0]["text"])
    for text in (shown(reply), *(message["text"] for message in slack.thread(sent))):
        assert not re.search(r"<[!@h]|@everyone", text)
    assert (reply["parse"], reply["link_names"], reply["unfurl_links"]) == ("none", False, False)


def test_a_long_reply_is_split_without_loss_and_its_code_stays_code():
    lines = [f"line {number}" for number in range(1000)]
    pages = list(content.pages("\n".join(["Here:", "```python", *lines, "```", "x" * 7000])))
    assert [line for page in pages for line in page.splitlines() if line.startswith("line")] == lines
    assert all(page.count("```") in (0, 2) and len(page) < 3100 for page in pages)
    assert "".join(pages).count("x") == 7000


def test_attachments_are_fetched_from_slack_only(slack, upstream, write):
    with Slack() as elsewhere:
        foreign = elsewhere.file("foreign.txt", b"no", "text/plain")
        moved = slack.file("moved.txt", foreign["url_private_download"], "text/plain")
        files = [slack.file("orders.csv", "id;café".encode("utf-16"), "text/csv"), foreign, moved]
        reply_to(slack, sent := write(prompt := script(Say("Read.")), subtype="file_share", files=files))
        assert elsewhere.downloads == []
    seen = upstream.requests_for(prompt)[0].prompt
    assert ("id;café" in seen, seen.count("could not be read")) == (True, 2)
    wait_until(lambda: sum("it is not stored in Slack" in shown(message) for message in slack.thread(sent)) == 2)
    assert {token for _, token in slack.downloads} == {f"Bearer {BOT_TOKEN}"}


def test_a_participants_file_is_uploaded_to_the_thread_once_or_the_thread_is_told_why_not(slack, write):
    reply_to(slack, first := write("hello", mention=True))
    slack.faults["files.completeUploadExternal"].append("internal_error")
    reply_to(slack, write(script(Call("export"), Say("Here.")), after=first, user=BOB))
    wait_until(lambda: any("channel" in upload for upload in slack.uploads.values()))
    [upload] = slack.uploads.values()
    assert (upload["name"], upload["data"], upload["thread_ts"]) == ("orders.csv", b"id\n7", first["event"]["ts"])
    slack.faults["files.getUploadURLExternal"].append("missing_scope")
    told = reply_to(slack, write(script(Call("export"), Say("Here."))), "warning")
    assert ("orders.csv" in shown(told), "missing_scope" in shown(told)) == (True, True)


def test_a_reply_arrives_though_slack_refuses_its_layout_or_its_edit(slack, upstream, write):
    slack.faults["chat.postMessage"].append("invalid_blocks")
    reply_to(slack, sent := write(script(hold := Hold("Begun", " and done."))), "running")
    slack.faults["chat.update"].append("edit_window_closed")
    upstream.release(hold)
    assert shown(reply_to(slack, sent)) == "Begun and done."


def test_a_reply_waits_out_a_rate_limit_and_an_outage(slack, write):
    slack.faults["chat.postMessage"] += [1, "internal_error"]
    sent = write("patience", channel=(channel := new_channel("D")))
    reply_to(slack, sent)
    limited, failed, _ = [
        c.at for c in slack.calls if (c.method, c.arguments.get("channel")) == ("chat.postMessage", channel)
    ]
    assert (failed - limited >= 1, len(slack.thread(sent))) == (True, 1)


def test_stop_starts_none_of_the_queued_messages(slack, write, rest):
    draft = reply_to(slack, first := write(script(Hold("Begun", " and done."))), "running")
    queued = [write(f"queued {number}", after=first) for number in range(3)]
    write("stop", after=first)
    for sent in first, *queued:
        reply_to(slack, sent, "cancelled")
    runs = rest.get("/runs", params={"session_id": labels(draft)["session_id"]}).json()["items"]
    assert [run["started_at"] is None for run in runs] == [True, True, True, False]


def test_replies_are_streamed_and_appear_once_across_a_kill(daemon, slack, upstream, write):
    streamed = write(script(hold := Hold("The first half", " and the second.")))
    draft = reply_to(slack, streamed, "running")
    assert shown(draft) == "The first half"
    slack.faults["chat.postMessage"].append(unanswered := threading.Event())
    reply_to(slack, cut_off := write("posted as the daemon dies"))
    acknowledged = write("acknowledged as the daemon dies")
    daemon.kill()
    unanswered.set()
    upstream.release(hold)
    daemon.restart()
    assert (reply_to(slack, streamed), shown(draft)) == (draft, "The first half and the second.")
    reply_to(slack, acknowledged)
    wait_until(lambda: any(c.arguments.get("ts") == slack.thread(cut_off)[0]["ts"] for c in slack.calls))
    assert [len(slack.thread(sent)) for sent in (streamed, cut_off, acknowledged)] == [1, 1, 1]


def test_socket_mode_starts_with_a_reload_and_connects_again(start_daemon):
    with Slack() as slack:
        wanted = manifest(slack, socket_mode=True)
        daemon = start_daemon(json.dumps({**wanted, "channels": {}}), "--protocol", "slack", files=FILES)
        daemon.config.write_text(json.dumps(wanted))
        os.kill(daemon.pid, signal.SIGHUP)
        order, prompt = refund("pay")
        asked = reply_to(slack, sent := slack.push(slack.message(prompt)), "waiting")
        [first] = slack.sockets
        first.send(json.dumps({"type": "disconnect", "reason": "refresh_requested"}))
        wait_until(lambda: slack.sockets and first not in slack.sockets)
        slack.push(sent)
        slack.push(slack.click(asked, "approve"))
        assert (shown(reply_to(slack, sent)), times_run(daemon, order)) == (f"refunded order {order}", 1)
        assert httpx2.post(f"{daemon.url}/slack/events").status_code == 404
        daemon.terminate()


@pytest.mark.soak
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_replicas_run_an_event_once_and_finish_each_others_replies(request, start_daemon, upstream, database):
    options = ["--db", request.getfixturevalue("postgres").new_database()] if database == "postgres" else []
    with Slack() as slack, ThreadPoolExecutor() as threads:
        one = start_daemon(json.dumps(manifest(slack)), *options, files=FILES)
        held = slack.deliver(one.url, slack.message(script(hold := Hold("Begun", " and done."))))
        reply_to(slack, held, "running")
        other = start_daemon(one.config, *options)
        events = [slack.message(uuid.uuid4().hex) for _ in range(20)]
        list(threads.map(slack.deliver, [one.url, other.url] * 20, [event for event in events for _ in range(2)]))
        for event in events:
            reply_to(slack, event)
        one.kill()
        upstream.release(hold)
        assert shown(reply_to(slack, held)) == "Begun and done."
        assert {len(slack.thread(event)) for event in (held, *events)} == {1}
        assert {len(upstream.requests_for(event["event"]["text"])) for event in events} == {1}


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"signing_secret": None}, "or `app_token`"),
        ({"approvals_channel": "#ops"}, "not a Slack id"),
        ({"agent": "dsk"}, "'desk'"),
    ],
)
def test_a_mistake_in_the_settings_is_explained(slack, tmp_path, change, advice):
    wrong = manifest(slack)
    wrong["channels"]["slack"] |= change
    with pytest.raises(ManifestError, match=advice):
        parse_manifest(wrong, tmp_path)


def test_the_manuals_app_manifest_has_the_scopes_of_its_events_and_methods():
    [text] = blocks(page_named("slack"), "json")
    app = json.loads(text)
    events = {"app_mention": "app_mentions:read"} | {
        f"message.{k}": f"{k}:history" for k in ("channels", "groups", "im", "mpim")
    }
    assert set(app["settings"]["event_subscriptions"]["bot_events"]) == events.keys()
    assert set(app["oauth_config"]["scopes"]["bot"]) == {*events.values(), "chat:write", "files:read", "files:write"}
    assert app["settings"]["interactivity"]["is_enabled"]
