import re

import pytest
from playwright.sync_api import expect

from tests.automation.receiver import receiving
from tests.protocols.studio.conftest import expect_to_fit_a_phone, go, open_afresh
from tests.support.daemon import wait_until
from tests.support.upstream import Call, HttpError, Output, script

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
def test_an_alert_shows_its_condition_and_whether_it_was_delivered(visit, daemon, api):
    def trigger(late):
        api.post("/agents/monitor/trigger", input=script(Output({"summary": "Seen.", "late": late})))

    def deliveries():
        return [alert["delivery"] for it in api.get("/agents/monitor/executions")["items"] for alert in it["alerts"]]

    with receiving() as receiver:
        alert = {"metric": "late", "operator": "gt", "threshold": 5, "webhook": receiver.url}
        api.post("/agents", 201, name="monitor", alert=alert)
        trigger(20 / 3)
        wait_until(lambda: deliveries() == ["sent"])
    trigger(7)
    trigger(None)
    wait_until(lambda: deliveries() == ["pending", "cooldown", "sent"])
    page = visit(daemon, "/agents/monitor")
    expect(page.locator(".alert .badge")).to_have_text(["Not delivered yet", "Silenced by its cooldown", "Delivered"])
    expect(page.locator(".alert")).to_contain_text(["has no number at late", "late is 7", "late is 6.67D"])
    expect(page.locator("td[data-title=Through]")).to_have_text(["Trigger now"] * 3)
    expect(page.get_by_role("heading", level=1)).to_contain_text("Failing")
    expect(page.locator(".rows")).to_contain_text("When late is above 5Silent for 15 min")
    expect(page.get_by_text("Nothing runs it by itself")).to_be_visible()
    page.get_by_role("link", name="Config").click()
    expect(page.locator("pre")).to_contain_text('webhook: "[redacted]"')
    api.send("DELETE", "/agents/monitor", 204)

    go(page, "/agents/desk")
    expect(page.locator(".rows li", has_text="Asks first").locator("code")).to_have_text(["refund"])
    page.get_by_role("link", name="Config").click()
    expect(page.locator("pre")).to_contain_text(re.compile(r": \|-\n +Never guess.\n +Be brief."))
    figures = """async () => {
        const { percent, dollars } = await import("./assets/lib/format.js");
        return [percent(200 / 201), percent(1), percent(0.001), dollars(0.0000123), dollars(0), dollars(1234.567)];
    }"""
    assert page.evaluate(figures) == ["99.5%", "100%", "<1%", "$0.000012", "$0.00", "$1,234.57"]


@pytest.mark.soak
def test_an_agents_tools_include_those_of_its_mcp_servers(visit, start_daemon):
    server = "{command: '${PYTHON}', args: [mcp_server.py], enabled_tools: [getenv], requires_confirmation: true}"
    daemon = start_daemon(f"agents: {{wide: {{model: scripted, mcp_servers: [{server}]}}}}", "--protocol", "studio")
    expect(visit(daemon, "/agents/wide").locator(".rows li")).to_contain_text(["getenvAsks first"])


def test_every_page_fits_a_phone_and_has_targets_of_44_pixels(visit, daemon, api):
    run = api.invoke("w" * 300, agent="nest")
    waiting = api.invoke(script(Call("refund", order_id=10**30)), 202)
    paths = ["/agents", "/inbox", "/runs", "/new", f"/chat/{run['session_id']}", f"/chat/{waiting['session_id']}"]
    paths += [f"/runs/{run['run_id']}{view}" for view in ("", "/debug")]
    paths += [f"/agents/nest/{tab}" for tab in ("overview", "prompts", "debug", "connect", "config")]
    page = visit(daemon, "/nowhere", viewport={"width": 360, "height": 740})
    for path in paths:
        expect_to_fit_a_phone(open_afresh(page, path))
    api.post(f"/runs/{waiting['run_id']}/cancel")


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
    expect(page.get_by_role("link", name="Back to runs")).to_be_visible()
