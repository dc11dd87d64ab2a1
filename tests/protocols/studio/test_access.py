"""Signing in, and a daemon that goes away."""

import re

import httpx2
import pytest
from playwright.sync_api import expect

from tests.protocols.studio.conftest import go, sign_in
from tests.support.daemon import DEADLINE
from tests.support.shop import ledger
from tests.support.upstream import Call, Hold, Say, script

pytestmark = pytest.mark.slow

MANIFEST = """
server:
  drain_timeout: 0
  auth:
    api_keys:
      - {key: key-of-ann, user: ann}
      - {key: key-of-fay, user: fay, roles: [finance]}
      - {key: key-of-ops, user: ops, roles: [admin]}
agents:
  desk:
    model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: unused}
    tools: [{import_path: shop.refund, approver_role: finance}]
    triggers: [{type: time, schedule: "0 0 29 2 *", prompt: Count the shelves.}]
"""


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    return start_module_daemon(MANIFEST, "--protocol", "studio")


@pytest.fixture
def http(daemon):
    with httpx2.Client(base_url=daemon.url, timeout=DEADLINE, trust_env=False) as client:
        yield client


def test_a_browser_signs_in_with_a_key_that_it_does_not_keep_and_signs_out(visit, daemon):
    page = sign_in(visit(daemon, "/agents/desk/config", allow="status of 401"), "wrong")
    expect(page.get_by_role("alert")).to_contain_text("wrong or has expired")
    sign_in(page, "key-of-ann")
    expect(page.get_by_text("This takes an admin")).to_be_visible()
    [cookie] = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Strict")
    assert "key-of-ann" not in str(page.context.storage_state())

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Sign in to Studio")).to_be_visible()
    assert page.context.storage_state() == {"cookies": [], "origins": []}


@pytest.mark.soak
def test_an_agents_page_opens_for_someone_who_may_not_see_its_triggers(visit, daemon):
    page = sign_in(visit(daemon, "/agents/desk", allow="status of 403"), "key-of-ann")
    expect(page.get_by_text("They are for its owner and for admins.")).to_be_visible()
    expect(page.get_by_role("heading", name="History")).to_be_visible()


@pytest.mark.soak
def test_a_second_tab_follows_a_change_of_user_and_sees_none_of_the_last_ones_work(visit, daemon, http):
    ann = {"authorization": "Bearer key-of-ann"}
    http.post("/api/v1/agents", json={"name": "anns"}, headers=ann).raise_for_status()
    run = http.post("/api/v1/agents/anns/invoke", json={"input": "Hello"}, headers=ann).json()
    first = sign_in(visit(daemon, "/chat", allow="status of 40[13]|net::ERR_", locale="en"), "key-of-ann")
    first.get_by_label("Message").fill("For no one else")
    second = first.context.new_page()
    second.goto(f"{daemon.url}/studio/#/chat/{run['session_id']}")
    second.get_by_role("button", name="Sign out").click()
    sign_in(second, "key-of-fay")
    expect(second.get_by_role("heading", name="Agents")).to_be_visible()
    expect(first.locator(".account")).to_have_text("fay")
    expect(first.get_by_label("Message")).to_have_value("")

    second.get_by_role("link", name="anns").click()
    expect(second.get_by_text("You have not run it yet")).to_be_visible()
    expect(second.get_by_role("link", name="Edit")).to_have_count(0)

    second.get_by_role("button", name="Sign out").click()
    expect(sign_in(second, "key-of-ops").locator(".account")).to_have_text("ops")
    second.goto(f"{daemon.url}/studio/#/chat/{run['session_id']}")
    second.get_by_label("Message").fill("Let me help")
    second.keyboard.press("Enter")
    expect(second.locator(".prose")).to_have_count(2)
    expect(second.locator(".said")).to_have_text(["annHello", "Let me help"])


@pytest.mark.soak
def test_an_expired_sign_in_leads_back_to_the_form(visit, daemon):
    page = sign_in(visit(daemon, "/inbox", allow="status of 401"), "key-of-fay")
    expect(page.get_by_role("heading", name="Inbox")).to_be_visible()
    page.context.clear_cookies()
    go(page, "/runs")  # not by its link, which is gone if a request of the inbox is refused first
    expect(page.get_by_role("heading", name="Sign in to Studio")).to_be_visible()


def test_neither_half_of_a_sign_in_works_alone_or_from_another_site(http, daemon):
    signed = http.post("/studio/sign-in", headers={"authorization": "Bearer key-of-ann"})
    half = {"x-agentpool-sign-in": signed.json()["half"]}
    assert http.get("/api/v1/me", headers=half).json()["user"] == "ann"
    assert http.get("/api/v1/me").status_code == 401
    assert http.get("/api/v1/me", headers={"x-agentpool-sign-in": "%%%"}).status_code == 401
    foreign = {**half, "origin": "http://127.0.0.1:1"}
    assert http.post("/api/v1/sessions", headers=foreign).status_code == 403
    assert http.post("/studio/sign-out", headers=foreign).status_code == 403
    http.cookies.clear()
    assert http.get("/api/v1/me", headers=half).status_code == 401


def test_the_cookie_is_secure_behind_tls(http, daemon):
    headers = {"authorization": "Bearer key-of-ann", "origin": f"https://127.0.0.1:{daemon.port}"}
    assert "; Secure" in http.post("/studio/sign-in", headers=headers).headers["set-cookie"]


def test_only_the_page_and_its_assets_are_open(http):
    page = http.get("/", headers={"accept": "text/html"}, follow_redirects=True)
    assert (page.status_code, page.url.path, "desk" in page.text) == (200, "/studio/", False)
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    versioned = http.get("/studio/" + re.search(r'src="(assets/\w+/main.js)"', http.get("/studio/").text)[1])
    assert "immutable" in versioned.headers["cache-control"]
    assert http.get("/studio/assets/another-version/main.js").headers["cache-control"] == "no-cache"
    script = http.get("/studio/assets/main.js")
    assert http.get(script.url, headers={"if-none-match": script.headers["etag"]}).status_code == 304
    assert http.get("/studio/assets/..%2Fpages.py").status_code == 404
    assert http.get("/").status_code == 404
    assert [http.post(path).status_code for path in ("/studio/sign-in", "/api/v1/sessions")] == [401, 401]


@pytest.mark.soak
def test_an_approval_for_a_role_is_answered_by_that_role_alone(visit, daemon):
    ann = sign_in(visit(daemon, "/chat"), "key-of-ann")
    ann.get_by_label("Message").fill(script(Call("refund", order_id=7), Say("done: {result}")))
    ann.keyboard.press("Enter")
    expect(ann.get_by_text("Only someone with the role finance")).to_be_visible()
    fay = sign_in(visit(daemon, "/inbox"), "key-of-fay")
    fay.get_by_role("button", name="Approve").click()
    expect(ann.locator(".prose").last).to_have_text("done: refunded order 7")
    assert ledger(daemon.folder) == ["refund 7"]


@pytest.mark.soak
def test_a_chat_goes_on_by_itself_after_a_crash(visit, daemon, upstream):
    hold = Hold("so far")
    page = sign_in(visit(daemon, "/chat", allow="net::ERR_|status of 409"), "key-of-ann")
    page.get_by_label("Message").fill(script(hold))
    page.keyboard.press("Enter")
    expect(page.locator(".prose")).to_have_text("so far")
    daemon.kill()
    expect(page.get_by_text("Reconnecting")).to_be_visible()
    page.get_by_label("Message").fill("Still there?")
    page.keyboard.press("Enter")
    expect(page.locator(".composer")).to_contain_text("cannot be reached")

    upstream.release(hold)
    daemon.restart()
    expect(page.get_by_text("Reconnecting")).to_be_hidden()
    expect(page.locator(".prose")).to_have_text(["so far and the rest"])
    expect(page.get_by_role("button", name="Regenerate")).to_be_visible()
    page.get_by_role("button", name="Send").click()  # it was meant to steer the run, which now refuses it
    expect(page.locator(".prose")).to_have_text(["so far and the rest", "desk says: Still there?"])
