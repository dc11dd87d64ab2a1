"""Making and changing stored agents."""

import re

import pytest
from playwright.sync_api import expect

from tests.protocols.studio.conftest import go
from tests.support.daemon import wait_until
from tests.support.upstream import Hold, Output, script

pytestmark = pytest.mark.slow


@pytest.mark.soak
def test_an_agent_is_described_reviewed_saved_changed_and_deleted(visit, daemon, api):
    design = {
        "name": "order-watch",
        "description": "Watches orders.",
        "system_prompt": "Look up order 7.",
        "tools": ["find_order"],
        "cron": "0 0 29 2 *",
        "alert": {"metric": "late", "operator": "gt", "threshold": 5},
        "suggested_query": "Is it late?",
    }
    page = visit(daemon, allow="status of 400", timezone_id="Europe/Oslo")
    page.get_by_role("link", name="New agent").click()
    page.get_by_label("What should it do?").fill(script(Output(design)))
    page.get_by_role("button", name="Draft it").click()
    expect(page.get_by_role("group", name="Read only").get_by_role("checkbox", name="find_order")).to_be_checked()
    expect(page.get_by_label("Threshold")).to_have_value("5")
    api.get("/agents/order-watch", 404)

    page.get_by_label("Search tools").fill("refund")
    expect(page.get_by_role("group", name="Read only")).to_be_hidden()
    page.get_by_role("checkbox", name="refund").check()
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("alert")).to_contain_text("alert.webhook")
    page.get_by_label("Send an alert").uncheck()
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("order-watch")
    saved = api.get("/agents/order-watch/definition")["agent"]
    assert (saved["tools"], saved["status"]) == (["find_order", "refund"], "active")
    assert (saved["schedule"]["timezone"], saved["alert"]) == ("Europe/Oslo", None)

    page.get_by_role("link", name="Edit").click()
    page.get_by_label("Description").fill("Watches order 7.")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_text("Watches order 7.")).to_be_visible()
    assert api.get("/agents/order-watch/definition")["agent"] == {**saved, "description": "Watches order 7."}
    page.get_by_role("link", name="Edit").click()
    page.get_by_role("button", name="Delete").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_role("heading", name="Agents")).to_be_visible()
    api.get("/agents/order-watch", 404)


@pytest.mark.soak
def test_a_slow_draft_is_cancelled_and_what_is_typed_outlasts_back_and_a_reload(visit, daemon, upstream):
    page = visit(daemon, "/new", allow="status of 400")
    for leave in ("Cancel", "Start from nothing"):
        page.get_by_label("What should it do?").fill(description := script(hold := Hold("so far")))
        page.get_by_role("button", name="Draft it").click()
        wait_until(lambda hold=hold: upstream.is_holding(hold))
        page.get_by_role("button", name=leave).click()
        wait_until(lambda hold=hold: upstream.hung_up(hold))

    page.get_by_label("Name", exact=True).fill("two words")
    expect(page.get_by_label("Model").locator("option")).to_have_text(["The default (house)", "house", "other"])
    page.get_by_label("Send an alert").check()
    expect(page.get_by_text("Nothing runs it by itself")).to_be_visible()
    page.get_by_label("Send an alert").uncheck()
    page.get_by_label("Run on a schedule").check()
    for cron, meaning in [("61 * * * *", re.compile("^cron: ")), ("30 9 * * 1", "At 09:30 on Monday")]:
        page.get_by_label("Cron").fill(cron)
        expect(page.get_by_text(meaning)).to_be_visible()
    page.get_by_label("Input of each run").fill("Go")
    page.go_back()
    expect(page.get_by_label("What should it do?")).to_have_value(description)
    page.reload()
    page.get_by_role("link", name="Go on with your draft").click()
    expect(page.get_by_label("Cron")).to_have_value("30 9 * * 1")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("alert")).to_contain_text("name: must be a letter or digit")


@pytest.mark.soak
def test_an_older_form_cannot_undo_a_pause_and_a_new_prompt_has_its_own_ratings(visit, daemon, api):
    schedule = {"cron": "0 0 29 2 *", "prompt": "Go"}
    api.post("/agents", 201, name="keeper", system_prompt="First words.", schedule=schedule)
    api.post("/feedback", 201, run_id=api.invoke("Hello", agent="keeper")["run_id"], rating=1)
    page = visit(daemon, "/agents/keeper/edit", allow="status of 40[49]")
    page.get_by_label("Instructions").fill("Other words.")
    api.post("/agents/keeper/pause")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("alert")).to_contain_text("has been changed")
    assert api.get("/agents/keeper")["status"] == "paused"

    page.get_by_role("button", name="load it again").click()
    expect(page.get_by_label("Status")).to_have_value("paused")
    page.get_by_label("Instructions").fill("Other words.")
    page.get_by_role("button", name="Save").click()
    page.get_by_role("link", name="Prompts").click()
    expect(page.get_by_role("article")).to_contain_text(["No ratings", "No longer used1.0 of 5"])

    api.send("DELETE", "/agents/keeper", 204)
    go(page, "/agents/keeper/edit")
    expect(page.get_by_role("link", name="Back to agents")).to_be_visible()
