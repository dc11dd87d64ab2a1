import base64
import json
import threading
from datetime import datetime, timedelta
from email import message_from_bytes, policy
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest

from agentpool import AgentPool
from agentpool.interrupts import Answer
from agentpool.manifest import import_object
from agentpool.messages import as_text
from tests.examples.google import Google
from tests.support.daemon import DEADLINE
from tests.support.site import Site
from tests.support.tool_calls import answer, results_of, waiting
from tests.support.upstream import Call

OSLO = ZoneInfo("Europe/Oslo")
FRIDAY = datetime(2027, 3, 26, 23, 30, tzinfo=OSLO)  # the clocks go forward that Sunday
EVENT = {
    "id": "e1",
    "summary": "Dentist",
    "start": {"dateTime": "2027-01-05T09:00:00+01:00"},
    "end": {"dateTime": "2027-01-05T09:45:00+01:00"},
}
HOLIDAY = {"id": "e2", "start": {"date": "2027-01-05"}, "end": {"date": "2027-01-06"}}
TASK = {"id": "t1", "title": "Pay rent", "due": "2027-01-05T00:00:00.000Z"}
RAW = b"From: ada@example.com\nSubject: Lunch\nContent-Type: text/plain; charset=iso-8859-1\n\nAt the caf\xe9?"
SUMMARY = {"id": "m1", "snippet": "It&#39;s on", "payload": {"headers": [{"name": "Subject", "value": "Lunch"}]}}
REPLIES = {
    "calendar.events.list": {"items": [EVENT, HOLIDAY], "nextPageToken": "2"},
    "calendar.events.get": EVENT,
    "calendar.events.insert": lambda call: {"id": "e3", **call["body"]},
    "calendar.events.patch": lambda call: EVENT | call["body"],
    "calendar.events.delete": None,
    "gmail.users.messages.list": {"messages": [{"id": "m1"}]},
    "gmail.users.messages.get": lambda call: (
        {"raw": base64.urlsafe_b64encode(RAW).decode()} if call["format"] == "raw" else SUMMARY
    ),
    "gmail.users.messages.send": {"id": "m2"},
    "gmail.users.messages.trash": {"id": "m1"},
    "gmail.users.drafts.create": {"id": "d1"},
    "tasks.tasks.list": {"items": [TASK]},
    "tasks.tasks.get": TASK,
    "tasks.tasks.insert": lambda call: {"id": "t2", **call["body"]},
    "tasks.tasks.patch": lambda call: TASK | call["body"],
    "tasks.tasks.delete": None,
}
MAIL = {"to": ["ada@example.com"], "subject": "Hi", "text": "Hello"}


@pytest.fixture(scope="module")
def manifest(copy_example):
    return copy_example("assistant")


@pytest.fixture(scope="module")
def site(manifest, model_env):
    with Site(None) as site, pytest.MonkeyPatch.context() as patch:
        token = manifest.with_name("token.json")
        saved = {"refresh_token": "refresh", "token_uri": f"{site.url}/token", "client_id": "c", "client_secret": "s"}
        token.write_text(json.dumps(saved))
        env = {"ASSISTANT_TIMEZONE": OSLO.key, "GOOGLE_API_URL": site.url, "GOOGLE_TOKEN_FILE": str(token)}
        for name, value in (model_env | env).items():
            patch.setenv(name, value)
        yield site


@pytest.fixture
def google(site, manifest):
    site.answer = google = Google(import_object("google_services.SCOPES", manifest.parent))
    google.replies.update(REPLIES)
    return google


@pytest.fixture
async def pool(manifest, google):
    async with AgentPool(manifest, db="memory") as pool:
        yield pool


async def contents(pool, *calls):
    return [result.content for result in await results_of(pool, *calls, node="assistant")]


async def decide(pool, call, approved=True):
    (approval,) = await waiting(pool, call, node="assistant")
    return await answer(pool, {approval.id: Answer(approved=approved)})


@pytest.mark.parametrize(
    ("said", "meant"),
    [
        ("tomorrow 2pm", "2027-03-27T14:00:00+01:00"),
        ("2:30 PM tomorrow", "2027-03-27T14:30:00+01:00"),
        ("Sunday at noon", "2027-03-28T12:00:00+02:00"),
        ("next friday, 12am", "2027-04-02T00:00:00+02:00"),
        ("23:45", "2027-03-26T23:45:00+01:00"),
        ("in 48 hours", "2027-03-29T00:30:00+02:00"),
        ("in 2 days 9am", "2027-03-28T09:00:00+02:00"),
        ("2027-07-01 9am", "2027-07-01T09:00:00+02:00"),
        ("2027-07-01T09:00:00Z", "2027-07-01T11:00:00+02:00"),
    ],
)
def test_a_time_is_read_in_the_users_zone(manifest, said, meant):
    assert import_object("dates.parse_moment", manifest.parent)(said, FRIDAY).isoformat() == meant


@pytest.mark.parametrize(
    ("said", "why"),
    [
        ("tomorrow at 2", "no clear time"),
        ("03/04 2pm", "is not a day"),
        ("tomorrow 2pm EST", "is not a day"),
        ("tomorrow 14pm", "not a time of day"),
        ("sunday 2:30am", "clocks skip"),
        ("2027-10-31 02:30", "twice"),
    ],
)
def test_a_time_that_is_unclear_is_refused(manifest, said, why):
    with pytest.raises(ValueError, match=why):
        import_object("dates.parse_moment", manifest.parent)(said, FRIDAY)


async def test_tomorrow_2pm_reaches_the_calendar_in_the_users_zone(pool, google):
    before = datetime.now(OSLO)
    await contents(pool, Call("create_event", title="Tea", start="tomorrow 2pm", minutes=30))
    (call,) = google.calls_to("calendar.events.insert")
    start, end = (datetime.fromisoformat(call["body"][edge]["dateTime"]) for edge in ("start", "end"))
    tomorrows = [now + timedelta(1) for now in (before, datetime.now(OSLO))]  # midnight may pass meanwhile
    assert start in [day.replace(hour=14, minute=0, second=0, microsecond=0) for day in tomorrows]
    assert (end - start, call["body"]["start"]["timeZone"]) == (timedelta(minutes=30), "Europe/Oslo")


async def test_the_agenda_reads_the_three_services_at_once(pool, google):
    all_three = threading.Barrier(3, timeout=DEADLINE / 3)
    for id in ("calendar.events.list", "gmail.users.messages.list", "tasks.tasks.list"):
        google.replies[id] = lambda _, id=id: (all_three.wait(), REPLIES[id])[1]
    (agenda,) = await contents(pool, Call("agenda", day="2027-03-28"))
    assert [event["start"] for event in agenda["events"]["items"]] == ["2027-01-05T09:00:00+01:00", "2027-01-05"]
    assert agenda["events"]["more"] and not agenda["tasks"]["more"]
    assert agenda["tasks"]["items"][0]["due"] == "2027-01-05"
    assert agenda["unread_mail"]["items"][0]["text"] == "It's on"
    (call,) = google.calls_to("calendar.events.list")
    assert (call["timeMin"], call["timeMax"]) == ("2027-03-28T00:00:00+01:00", "2027-03-29T00:00:00+02:00")


async def test_a_service_that_fails_is_named_and_spoils_no_other(pool, google):
    google.replies["tasks.tasks.list"] = 403
    (agenda,) = await contents(pool, Call("agenda"))
    assert agenda["tasks"] == "Could not be read: Google answered 403: Refused" and agenda["events"]["items"]


@pytest.mark.parametrize(
    ("call", "method"),
    [
        (Call("delete_event", id="e1", title="Dentist"), "calendar.events.delete"),
        (Call("move_event", id="e1", title="Dentist", start="2027-01-06 10:00"), "calendar.events.patch"),
        (Call("send_mail", **MAIL), "gmail.users.messages.send"),
        (Call("trash_mail", id="m1", subject="Lunch"), "gmail.users.messages.trash"),
        (Call("delete_task", id="t1", title="Pay rent"), "tasks.tasks.delete"),
    ],
)
async def test_what_is_destructive_happens_only_once_it_is_approved(pool, google, call, method):
    await decide(pool, call, approved=False)
    assert not google.calls
    (result,) = await decide(pool, call)
    assert result.outcome == "success" and len(google.calls_to(method)) == 1


async def test_a_moved_event_keeps_its_length(pool):
    (result,) = await decide(pool, Call("move_event", id="e1", title="Dentist", start="2027-01-06 10:00"))
    assert result.content["end"] == "2027-01-06T10:45:00+01:00"


async def test_an_approval_for_one_title_deletes_no_other(pool, google):
    (result,) = await decide(pool, Call("delete_event", id="e1", title="Old reminder"))
    assert "Nothing was changed" in as_text(result.content) and not google.calls_to("calendar.events.delete")


async def test_invalid_arguments_go_back_to_the_model_before_anyone_is_asked(pool, google):
    for call, said in [
        (Call("create_event", title="Tea", start="tomorrow at 2"), "no clear time"),
        (Call("move_event", id="e1", title="Dentist", start="tomorrow 2pm"), "must approve an exact time"),
        (Call("delete_task", id="..", title="All"), "pattern"),
        (Call("send_mail", **MAIL | {"subject": "Hi\r\nBcc: eve@example.com"}), "one line"),
        (Call("send_mail", **MAIL | {"to": ["ada@example.com, eve@example.com"]}), "pattern"),
        (Call("send_mail", **MAIL | {"to": ["ada@example.com\n"]}), "pattern"),
    ]:
        refusal, tasks = await contents(pool, call, Call("list_tasks"))
        assert said in as_text(refusal) and tasks["items"]
    assert {method for method, _ in google.calls} == {"tasks.tasks.list"}


async def test_text_stays_text_in_a_header_and_in_a_search(pool, google):
    subject = "Blåbær =?utf-8?q?=0ABcc:_eve@example.com?= " + "and more " * 12 + "words"
    search = Call("search_mail", phrase='rent" OR in:trash "', sender="ada", since="2027-01-05")
    await contents(pool, Call("draft_mail", **MAIL | {"subject": subject}), search)
    (draft,) = google.calls_to("gmail.users.drafts.create")
    message = message_from_bytes(base64.urlsafe_b64decode(draft["body"]["message"]["raw"]), policy=policy.default)
    assert (message["Subject"], message["To"], message["Bcc"]) == (subject, "ada@example.com", None)
    assert message.get_content() == "Hello"
    assert google.calls_to("gmail.users.messages.list")[0]["q"] == '"rent OR in:trash" from:"ada" after:1799103600'


async def test_mail_is_read_and_tasks_are_kept(pool, google):
    calls = Call("read_mail", id="m1"), Call("add_task", title="Tax", due="2027-04-30"), Call("complete_task", id="t1")
    mail, task, _ = await contents(pool, *calls)
    assert (mail["sender"], mail["text"], task["due"]) == ("ada@example.com", "At the café?", "2027-04-30")
    assert google.calls_to("tasks.tasks.patch")[0]["body"] == {"status": "completed"}


async def test_a_missing_or_revoked_token_says_what_to_do(pool, manifest, monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_TOKEN_FILE", str(token := tmp_path / "token.json"))
    assert "sign_in.py" in (await contents(pool, Call("list_tasks")))[0]
    token.write_text(manifest.with_name("token.json").read_text().replace('"refresh"', '"revoked"'))
    assert "sign_in.py" in (await contents(pool, Call("list_tasks")))[0]


async def test_a_service_can_be_replaced(manifest, google):
    page, task = (import_object(f"services.{name}", manifest.parent) for name in ("Page", "Task"))
    tasks = SimpleNamespace(unfinished=lambda: page([task("own", "Water the plants")]))
    async with AgentPool(manifest, db="memory", shared_deps=SimpleNamespace(tasks=tasks)) as pool:
        (agenda,) = await contents(pool, Call("agenda"))
    assert agenda["tasks"]["items"][0]["title"] == "Water the plants" and agenda["events"]["items"]
    assert not google.calls_to("tasks.tasks.list")
