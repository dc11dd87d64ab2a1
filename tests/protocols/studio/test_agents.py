import pytest
from playwright.sync_api import expect

from tests.support.upstream import HttpError, Output, script

pytestmark = pytest.mark.slow


@pytest.mark.soak
def test_the_list_shows_each_nodes_health_and_its_names_stay_text(visit, daemon, api):
    for prompt in ("Hello", script(HttpError(400, "out of tea"))):
        api.invoke(prompt, agent="chief")
    page = visit(daemon)
    row = page.get_by_role("row", name="chief")
    expect(row).to_contain_text("Failing")
    expect(row).to_contain_text("50%")
    expect(page.get_by_role("row", name="<b>Watch</b>")).to_contain_text("<img src=x onerror=alert(1)>")
    row.get_by_role("link").click()
    expect(page.get_by_role("alert")).to_contain_text("out of tea")
    expect(page.locator(".bars a")).to_have_count(2)
    expect(page.locator("tbody .badge")).to_have_text(["Failed", "Completed"])


@pytest.mark.soak
def test_an_agents_page_pauses_triggers_and_shows_how_to_reach_it(visit, daemon, api):
    page = visit(daemon, "/agents/watch", permissions=["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Pause").click()
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    assert api.get("/agents/watch/statistics")["paused"]

    page.get_by_role("link", name="Config").click()
    expect(page.locator("pre")).to_contain_text('api_key: "[redacted]"')
    page.get_by_role("link", name="Connect").click()
    expect(page.locator(".labelled .label")).to_have_text(["REST", "OpenAI"])
    page.get_by_role("button", name="Copy").first.click()
    expect(page.get_by_text("Copied")).to_be_visible()
    assert f"{daemon.url}/api/v1/agents/watch/invoke" in page.evaluate("navigator.clipboard.readText()")

    page.get_by_role("link", name="Overview").click()
    page.get_by_role("button", name="Trigger now").click()
    page.get_by_role("button", name="Run", exact=True).click()
    expect(page.locator(".prose")).to_have_text("other says: Count the shelves.")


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


def test_every_page_fits_a_phone(visit, daemon, api):
    run = api.invoke("w" * 300, agent="nest")
    paths = ["/agents", "/inbox", "/runs", "/new", f"/chat/{run['session_id']}"]
    paths += [f"/runs/{run['run_id']}{view}" for view in ("", "/debug")]
    paths += [f"/agents/nest/{tab}" for tab in ("overview", "prompts", "debug", "connect", "config")]
    page = visit(daemon, "/nowhere", viewport={"width": 360, "height": 740})
    expect(page.get_by_text("There is no such page")).to_be_visible()
    for path in paths:
        shown = page.locator(".page").element_handle()
        page.goto(f"{daemon.url}/studio/#{path}")
        shown.wait_for_element_state("hidden")
        expect(page.locator(".loading, .graph:empty, .problem")).to_have_count(0)
        widths = "[...document.querySelectorAll('html, main, .scroller')].map(it => it.scrollWidth)"
        assert max(page.evaluate(widths)) <= 360, path


@pytest.mark.soak
def test_the_theme_follows_the_system_until_it_is_chosen(visit, daemon):
    page = visit(daemon, color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(22, 25, 27)")
    page.get_by_role("button", name="Switch theme").press("Enter")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


@pytest.mark.soak
def test_an_unknown_object_shows_an_error(visit, daemon):
    page = visit(daemon, "/runs/run_0", allow="status of 404")
    expect(page.get_by_role("alert")).to_contain_text("There is no run")
