"""axe-core finds nothing serious on any page, in either theme, and the pages for running a pool fit a phone."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.protocols.studio.conftest import expect_to_fit_a_phone, open_afresh, sign_in
from tests.protocols.studio.manifests import ACCOUNTS, ACCOUNTS_FILES
from tests.rest_api.client import Api
from tests.support.programs import NODE_FOLDER, require
from tests.support.upstream import Call, HttpError, Say, script

pytestmark = pytest.mark.slow

AXE = NODE_FOLDER / "node_modules" / "axe-core" / "axe.min.js"
CHECK = """async options => (await axe.run({ ...options, resultTypes: ["violations"], preload: false })).violations
    .filter(({ impact }) => ["serious", "critical"].includes(impact))
    .flatMap(({ id, nodes }) => nodes.map(({ html, failureSummary }) => `${id}: ${html} ${failureSummary}`))"""
COLOUR_RULES = {"runOnly": ["color-contrast", "link-in-text-block"]}
MARKDOWN = (
    "# Tea\n\n- [x] [Sencha](https://example.com)\n\n|a|b|\n|-|-|\n|1|2|\n\n```python\nbrew(80, 'green')  # hot\n```"
)
OPERATING = ["/usage", "/usage?by=key&user=ann", "/usage?to=2001-01-01", "/keys", "/users", "/users/ann", "/audit"]
OPERATING += ["/knowledge", "/knowledge/handbook?q=teapot", "/account", "/more"]


def faults_of(page):
    """With all its disclosures open. Only colours differ between the themes, so the dark one gets only their rules."""
    page.evaluate("document.querySelectorAll('details').forEach(it => it.open = true)")
    expect(page.locator(".loading")).to_have_count(0)
    if page.evaluate("!window.axe"):
        require(AXE.parents[1] / ".bin" / "conformance", "scripts/test installs the npm packages")
        page.evaluate(AXE.read_text(encoding="utf-8"))
    page.emulate_media(color_scheme="dark")
    dark = page.evaluate(CHECK, COLOUR_RULES)
    page.emulate_media(color_scheme="light")
    return [f"{page.url} {fault}" for fault in page.evaluate(CHECK, {}) + dark]


def faults_at(page, paths):
    return [fault for path in paths for fault in faults_of(open_afresh(page, path))]


@pytest.fixture(scope="module")
def accounts(start_module_daemon):
    daemon = start_module_daemon(ACCOUNTS, "--protocol", "studio", files=ACCOUNTS_FILES)
    with (
        closing(Api(daemon, {"x-api-key": "key-of-ops"})) as ops,
        closing(Api(daemon, {"x-api-key": "key-of-ann"})) as ann,
    ):
        for api in (ops, ann, ann):
            api.invoke(script(Call("remember", text="Likes oolong"), Say("noted")))
        ops.post("/keys", 201, user="w" * 120, budget="5/day", roles=["finance"])
    return daemon


def test_the_sign_in_and_a_report_are_accessible(visit, accounts):
    page = visit(accounts)
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    assert faults_of(page) + faults_at(sign_in(page, "key-of-ops"), ["/usage"]) == []


@pytest.mark.soak
@pytest.mark.parametrize("width", [1280, 360])
def test_the_pages_for_running_a_pool_are_accessible(visit, accounts, width):
    page = sign_in(visit(accounts, viewport={"width": width, "height": 900}), "key-of-ops")
    faults = []
    for path in OPERATING:
        faults += faults_at(page, [path])
        if width == 360:
            expect_to_fit_a_phone(page)
    open_afresh(page, "/keys").get_by_role("button", name="New key").click()
    page.get_by_label("May use only some agents").check()
    faults += faults_of(page)
    page.get_by_label("clerk").check()
    page.get_by_role("dialog").get_by_label("User", exact=True).fill("cat")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Secret")).to_be_visible()
    assert faults + faults_of(page) == []


@pytest.mark.soak
@pytest.mark.parametrize("width", [1280, 360])
def test_the_pages_of_agents_chats_and_runs_are_accessible(visit, daemon, api, width):
    said = api.invoke(script(Call("find_order", order_id=7), Say(MARKDOWN)))
    team = api.invoke("Hello", agent="nest", session_id=said["session_id"])
    failed = api.http.post("/agents/desk/invoke", json={"input": script(HttpError(400))}).json()
    waiting = api.invoke(script(Call("refund", order_id=7)), 202)
    paused = api.invoke("Hello", 202, agent="polish", breakpoints=["shout"])
    api.post("/feedback", 201, run_id=said["run_id"], rating=5)
    api.post("/agents", 201, name=(stored := f"accessible{width}"))
    paths = ["/agents", "/agents/watch", f"/agents/{stored}/edit", "/new", "/chat", "/inbox", "/runs", "/runs/run_0"]
    paths += [f"/agents/{tab}" for tab in ("desk", "desk/prompts", "polish/debug", "desk/connect", "desk/config")]
    paths += [f"/chat/{run['session_id']}" for run in (team, waiting)] + [f"/inbox/{waiting['approvals'][0]['id']}"]
    paths += [f"/runs/{run['run_id']}" for run in (said, team, failed)] + [f"/runs/{paused['run_id']}/debug"]
    faults = faults_at(visit(daemon, allow="status of 404", viewport={"width": width, "height": 900}), paths)
    for run in (waiting, paused):
        api.post(f"/runs/{run['run_id']}/cancel")
    api.send("DELETE", f"/agents/{stored}", 204)
    assert faults == []
