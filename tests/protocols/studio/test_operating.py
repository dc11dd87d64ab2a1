"""The pages for running a pool: usage, keys, users, the audit log, knowledge, and a user's own data."""

import asyncio
import csv
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.protocols.studio.conftest import go, sign_in
from tests.protocols.studio.manifests import ACCOUNTS, ACCOUNTS_FILES
from tests.rest_api.client import Api
from tests.support import oauth_server
from tests.support.daemon import wait_until
from tests.support.upstream import Call, Say, script

pytestmark = pytest.mark.slow


def api_of(daemon, key):
    return closing(Api(daemon, {"authorization": f"Bearer {key}"}))


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    """Each request to `desk` costs 20 cents, and each to `clerk` 10."""
    daemon = start_module_daemon(ACCOUNTS, "--protocol", "studio", files=ACCOUNTS_FILES)
    with api_of(daemon, "key-of-ann") as ann, api_of(daemon, "key-of-bob") as bob:
        for text in ("Likes <b>oolong</b>", "Lives in Leeds"):
            ann.invoke(script(Call("remember", text=text), Say("noted")))
        ann.invoke("Hello", agent="clerk")
        bob.invoke("Hello", agent="clerk")
    return daemon


def rows(page):
    return page.locator("tbody tr")


def press(page, name):
    """The button of that name, in the dialog if one is open."""
    dialog = page.get_by_role("dialog")
    (dialog if dialog.count() else page).get_by_role("button", name=name, exact=True).click()


def downloaded(page, button):
    with page.expect_download() as download:
        press(page, button)
    return Path(download.value.path()).read_text(encoding="utf-8-sig")


def test_usage_is_charted_by_each_group_against_budgets(visit, daemon):
    page = sign_in(visit(daemon, "/usage"), "key-of-ops")
    expect(page.locator(".facts dd")).to_have_text(["$1.00", "6", "60", "0", "30"])
    expect(rows(page).locator("[data-title=Spend]")).to_have_text(["$0.80", "$0.20"])
    expect(page.locator(".plot > div")).to_have_count(30)
    expect(page.locator(".budget h3")).to_have_text(["default", "manifest:ann", "ann", "bob"])
    expect(page.get_by_label("Budget of the user ann")).to_contain_text("45%$0.90 of $2.00 a day")

    page.get_by_role("link", name="By user").click()
    legend = page.locator("figcaption > div")
    expect(legend).to_have_text(["Whole period$1.00", "ann$0.90", "bob$0.10"])
    heights = page.locator(".plot i, .plot").evaluate_all("all => all.map(it => it.clientHeight)")
    assert [height / heights[0] for height in heights[1:]] == pytest.approx([0.9 / 1.2, 0.1 / 1.2], abs=0.01)
    page.get_by_role("slider", name="Spend over time").press("Home")
    expect(legend).to_contain_text(["$0.00", "ann$0.00", "bob$0.00"])
    exported = csv.DictReader(downloaded(page, "Export as CSV").splitlines())
    assert {(row["user"], float(row["cost"])) for row in exported} == {("ann", 0.9), ("bob", 0.1)}
    page.get_by_label("Show").select_option("tokens")
    expect(legend).to_have_text(["Whole period90", "ann75", "bob15"])
    page.get_by_label("Show").select_option("spend")

    page.get_by_role("link", name="ann", exact=True).click()
    expect(page.locator(".limit")).to_have_text("Budget: $2.00 a day")
    page.get_by_role("link", name="By agent").click()
    expect(legend).to_have_text(["Whole period$0.90", "desk$0.80", "clerk$0.10"])
    press(page, "User: ann")
    page.get_by_role("link", name="By key").click()
    expect(legend).to_have_text(["Whole period$1.00", "manifest:ann$0.90", "manifest:bob$0.10"])

    page.get_by_label("Period").select_option("Last 7 days")
    expect(page.locator(".plot > div")).to_have_count(7)
    page.get_by_label("From").fill("1999-01-01")
    expect(page.locator(".plot > div")).to_have_count(92)
    expect(legend.first).to_have_text("Whole period$1.00")
    page.get_by_label("To", exact=True).fill("1999-02-01")
    expect(page.get_by_text("No usage in this period")).to_be_visible()
    page.get_by_label("To", exact=True).fill("1998-02-01")
    expect(page.get_by_text("The period ends before it begins")).to_be_visible()


@pytest.mark.soak
def test_usage_without_a_price_is_shown_in_tokens_and_not_as_free(visit, start_daemon):
    model = '{identifier: "openai:own", base_url: "${UPSTREAM_URL}", api_key: unused}'
    daemon = start_daemon(f"agents: {{desk: {{model: {model}}}}}", "--protocol", "studio")
    page = visit(daemon, "/usage?by=key")
    expect(page.get_by_text("No usage in this period")).to_be_visible()
    expect(page.get_by_text("No budget applies")).to_be_visible()
    with closing(Api(daemon)) as api:
        api.invoke("Hello")
    press(page, "Refresh")
    expect(page.locator(".facts dd").first).to_have_text("Unknown")
    expect(page.get_by_text("leaves out 1 request whose model has no price")).to_be_visible()
    expect(page.locator("figcaption > div")).to_have_text(["Whole period15", "No key15"])


def test_a_key_is_made_shown_once_and_revoked_and_the_audit_log_has_it(visit, daemon):
    page = sign_in(visit(daemon, "/keys?user=cat", allow="status of 4(00|22)"), "key-of-ops")
    expect(page.get_by_text("No key matches")).to_be_visible()
    press(page, "New key")
    form = page.get_by_role("dialog")
    form.get_by_label("User", exact=True).fill("end-user:cat")
    form.get_by_label("Budget in dollars").fill("2.5")
    form.get_by_label("Last day").fill(f"{datetime.now(UTC) + timedelta(days=9):%Y-%m-%d}")
    for label in ("finance", "May approve", "May name the end user", "May use only some agents"):
        form.get_by_label(label).click()
    press(page, "Make the key")
    expect(form.get_by_role("alert")).to_have_text("Choose at least one agent.")
    form.get_by_label("clerk").check()
    press(page, "Make the key")
    expect(form.get_by_role("alert")).to_contain_text("may not start with")
    form.get_by_label("User", exact=True).fill("cat")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Secret")).to_be_focused()
    secret = page.get_by_label("Secret").input_value()
    expect(rows(page)).to_contain_text("Roles: finance · Only clerk · May not approve · Names end users")
    expect(rows(page)).to_contain_text("Active$2.5/month")
    assert secret not in str(page.context.storage_state(indexed_db=True)) + page.url
    press(page, "Done")
    expect(page.get_by_label("Secret")).to_have_count(0)

    with api_of(daemon, secret) as cat:
        assert [agent["name"] for agent in cat.get("/agents")["items"]] == ["clerk"]
        press(page, "Revoke")
        press(page, "Revoke")
        expect(page.get_by_text("No key matches")).to_be_visible()
        assert cat.http.get("/me").status_code == 401
    page.get_by_label("Revoked keys").select_option("Shown")
    expect(rows(page)).to_contain_text("Revoked")

    page.get_by_role("link", name="Audit log").click()
    page.get_by_label("Action").select_option("key.*")
    page.get_by_label("Owner").fill("cat")
    page.wait_for_url("**/*user=cat*")
    expect(rows(page).locator(".strong")).to_have_text(["key.revoked", "key.created"])
    page.get_by_text("Details").click()
    expect(page.locator("pre")).to_contain_text('"budget": "2.5/month"')
    page.get_by_role("link", name="key.created").click()
    expect(rows(page)).to_have_count(1)
    exported = csv.DictReader(downloaded(page, "Export as CSV").splitlines())
    assert [(row["actor"], row["action"], row["user"]) for row in exported] == [("ops", "key.created", "cat")]
    page.get_by_label("To", exact=True).fill("2001-01-01")
    page.get_by_role("link", name="Clear the filters").click()
    expect(page.get_by_label("Owner")).to_have_value("")


@pytest.mark.soak
@pytest.mark.parametrize("user", ["dan", "https://id.example/dan?a#b %2F"])
def test_a_user_is_exported_and_erased(visit, daemon, user):
    with api_of(daemon, "key-of-ops") as ops, api_of(daemon, ops.post("/keys", 201, user=user)["key"]) as dan:
        dan.post("/sessions", 201, title="Only mine")
    page = sign_in(visit(daemon, "/users", allow="status of 404"), "key-of-ops")
    expect(rows(page)).to_have_text(["ann$0.90575", "bob$0.10115"])
    page.get_by_role("search").get_by_label("User").fill(user)
    page.keyboard.press("Enter")
    assert [it["title"] for it in json.loads(downloaded(page, "Export as JSON"))["sessions"]] == ["Only mine"]
    press(page, "Erase")
    page.get_by_label("Type the user's name").fill("ann")
    press(page, "Erase")
    expect(page.get_by_role("alert")).to_have_text("That is not this user's name.")
    page.get_by_label("Type the user's name").fill(user)
    press(page, "Erase")
    expect(page.get_by_text("is erased")).to_be_visible()
    expect(rows(page)).to_contain_text("Revoked")
    assert json.loads(downloaded(page, "Export as JSON"))["sessions"] == []

    go(page, "/users/nobody")
    expect(page.get_by_text("This user has no stored key")).to_be_visible()
    press(page, "Export as JSON")
    expect(page.locator(".toast")).to_contain_text("There is no data of the user")


def test_a_user_sees_their_own_usage_memories_and_knowledge_and_no_page_for_admins(visit, daemon):
    page = sign_in(visit(daemon, "/account"), "key-of-ann")
    places = page.get_by_role("navigation", name="Pages").get_by_role("link")
    expect(places).to_have_text(["Agents", "Chat", "Inbox", "Runs", "Usage", "Knowledge", "Your data"])
    expect(rows(page).locator("p")).to_have_text(["Lives in Leeds", "Likes <b>oolong</b>"])
    rows(page).first.get_by_role("button", name="Forget").click()
    press(page, "Forget")
    expect(rows(page).locator("p")).to_have_text(["Likes <b>oolong</b>"])
    exported = downloaded(page, "Export as JSON")
    assert [memory["text"] for memory in json.loads(exported)["memories"]] == ["Likes <b>oolong</b>"]

    go(page, "/usage")
    expect(page.locator(".facts dd").first).to_have_text("$0.90")
    expect(page.locator(".tabs a")).to_have_text(["By model", "By agent", "By key"])
    expect(page.locator(".budget h3")).to_have_text(["manifest:ann", "ann"])
    go(page, "/audit")
    expect(page.get_by_text("This page is for admins")).to_be_visible()

    with api_of(daemon, "key-of-ann") as ann:
        wait_until(lambda: ann.get("/knowledge/handbook")["status"] == "ready")
    go(page, "/knowledge")
    expect(rows(page)).to_contain_text("Ready21")
    page.get_by_role("link", name="handbook").click()
    expect(page.locator("section", has_text="Could not be read").first).to_contain_text("handbook/torn.pdf")
    expect(rows(page).locator("[data-title=Status]")).to_have_text(["Indexed", "Failed"])
    page.get_by_label("Question").fill("return a teapot")
    page.keyboard.press("Enter")
    expect(page.get_by_role("article")).to_contain_text(["handbook/returns.md"])
    expect(page.get_by_role("article")).to_contain_text("within <i>30</i> days")
    page.get_by_label("Question").fill("zebra")
    press(page, "Search")
    expect(page.get_by_text("No passage matches")).to_be_visible()


@pytest.mark.soak
def test_a_phone_lists_under_more_what_the_user_may_use_and_a_failed_read_can_be_repeated(visit, daemon):
    phone = {"viewport": {"width": 375, "height": 740}}
    page = sign_in(visit(daemon, "/knowledge/handbook", allow="status of (404|503)", **phone), "key-of-bob")
    expect(page.get_by_role("link", name="Back to knowledge")).to_be_visible()
    page.get_by_role("link", name="More").click()
    expect(page.locator(".menu .strong")).to_have_text(["Usage", "Your data"])
    page.route("**/api/v1/budgets?*", lambda route: route.fulfill(status=503, json={"detail": "Away."}), times=1)
    page.locator(".menu").get_by_role("link", name="Usage").click()
    expect(page.get_by_role("alert")).to_contain_text("Away.")
    press(page, "Try again")
    expect(page.locator(".budget h3")).to_have_text(["bob"])


@pytest.mark.soak
def test_a_connected_account_is_listed_and_disconnected(visit, start_daemon):
    with oauth_server.OAuthMcpServer() as crm:
        server = {"type": "streamable-http", "name": "crm", "url": crm.url, "auth": {"type": "oauth"}}
        auth = {"api_keys": [{"key": "key-of-ann", "user": "ann"}]}
        manifest = {"server": {"auth": auth}, "agents": {"desk": {"model": "scripted", "mcp_servers": [server]}}}
        daemon = start_daemon(json.dumps(manifest), "--protocol", "studio")
        with api_of(daemon, "key-of-ann") as ann, ThreadPoolExecutor() as threads:
            link = ann.invoke("Hello", 202)["interrupts"][0]["arguments"]["url"]
            # Playwright holds this thread's event loop.
            threads.submit(asyncio.run, oauth_server.sign_in(link, "ann", authorization="Bearer key-of-ann")).result()
            page = sign_in(visit(daemon, "/account"), "key-of-ann")
            expect(rows(page).locator(".strong")).to_have_text(["crm"])
            press(page, "Disconnect")
            press(page, "Disconnect")
            expect(page.get_by_text("No account is connected")).to_be_visible()
            assert ann.get("/connected-accounts")["items"] == []
