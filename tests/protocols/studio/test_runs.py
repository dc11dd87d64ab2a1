import json
import re
import uuid

import pytest
from playwright.sync_api import expect

from tests.protocols.studio.manifests import LANGGRAPH, LANGGRAPH_FILES
from tests.support.upstream import Call, Hold, Say, script

pytestmark = pytest.mark.slow


def step(page, name):
    return page.locator(f'[data-step="{name}"]')


@pytest.mark.soak
def test_the_graph_and_the_timeline_update_during_a_run(visit, daemon, api, upstream):
    hold = Hold("so far")
    api.invoke(script(Call("find_order", order_id=7), hold), 202, agent="polish", wait=False)
    page = visit(daemon, "/runs")
    page.get_by_label("Status").select_option("running")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.locator("tbody a").click()
    expect(step(page, "polish/draft")).to_have_attribute("data-tone", "busy")
    expect(step(page, "polish/sign")).to_have_attribute("data-tone", "plain")
    tool = page.locator(".span", has_text="Toolfind_order")
    tool.locator("summary").click()

    upstream.release(hold)
    expect(step(page, "polish/sign")).to_have_attribute("data-tone", "good")
    expect(page.get_by_role("heading", level=1)).to_contain_text("Completed")
    rows = ["Stepdraft", "Modeldesk", "Toolfind_order", "Modeldesk", "Stepshout", "Stepsign"]
    expect(page.locator(".span .name")).to_have_text(rows)
    expect(tool.get_by_text("order 7 has shipped")).to_be_visible()
    expect(page.locator(".span .figures").first).to_have_text(re.compile(r"\d+ tokens.*\d m?s"))
    expect(page.locator(".prose")).to_have_text("SO FAR AND THE REST, signed")


@pytest.mark.soak
def test_a_tall_graph_leaves_the_timeline_visible_and_scrolls_to_the_active_step(visit, daemon, api):
    run = api.invoke("Hello", 202, agent="nest", breakpoints=["polish/sign"])
    page = visit(daemon, f"/runs/{run['run_id']}", viewport={"width": 800, "height": 900})
    expect(step(page, "polish/sign")).to_be_in_viewport(ratio=1)
    assert page.locator(".canvas").first.bounding_box()["height"] > 600
    expect(page.locator(".span").first).to_be_in_viewport()
    api.send("POST", f"/runs/{run['run_id']}/cancel")


@pytest.mark.soak
def test_the_lists_of_runs_and_sessions_show_other_clients_activity(visit, daemon, api):
    api.invoke("Earlier")
    pages = [visit(daemon, "/runs"), visit(daemon, "/chat")]
    for page in pages:
        expect(page.get_by_role("link", name="Earlier").first).to_be_visible()
    api.invoke(word := uuid.uuid4().hex)
    for page in pages:
        expect(page.get_by_role("link", name=word)).to_be_visible()


def test_a_run_pauses_at_a_breakpoint_takes_an_edit_and_goes_on_by_steps(visit, daemon, api):
    page = visit(daemon, "/agents/polish/debug")
    page.get_by_role("button", name="Break before shout").press("Enter")
    page.get_by_label("Input").fill(script(Say("first words")))
    page.get_by_role("button", name="Start the run").click()
    expect(page.get_by_role("heading", name="Paused before shout")).to_be_visible()
    expect(page.get_by_label("State")).to_have_value(re.compile('"draft": "first words"'))
    expect(page.get_by_role("button", name="Break before shout", pressed=True)).to_be_visible()
    page.get_by_label("Input").fill("other words")
    page.get_by_role("button", name="Step", exact=True).click()
    expect(page.get_by_role("heading", name="Paused before sign")).to_be_visible()
    expect(page.get_by_label("Input")).to_have_value("OTHER WORDS")
    page.get_by_label("Input").fill("A SLIP")
    page.get_by_role("button", name="Save changes").click()
    expect(page.get_by_label("Checkpoints").get_by_role("button", name="sign")).to_contain_text("Edited")
    page.get_by_label("Input").fill("OTHER WORDS")
    page.get_by_role("button", name="Continue").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Completed")
    assert api.get(f"/runs/{page.url.split('/')[-2]}")["output"] == "OTHER WORDS, signed"


@pytest.mark.parametrize("kind", ["class", "langgraph"])
@pytest.mark.soak
def test_a_typed_state_is_checked_edited_and_rerun(kind, visit, daemon, start_daemon):
    if kind == "langgraph":
        daemon = start_daemon(LANGGRAPH, "--protocol", "studio", files=LANGGRAPH_FILES)
    page = visit(daemon, "/agents/tally/debug", allow="status of 400")
    page.get_by_role("button", name="Break before tell").click()
    page.get_by_label("Input").fill("green tea")
    page.get_by_role("button", name="Start the run").click()
    expect(page.get_by_role("heading", name="Paused before tell")).to_be_visible()
    box = page.get_by_label("State")
    state = json.loads(box.input_value())
    assert (state["text"], state["words"]) == ("green tea", 2)

    def resume(button, edited):
        box.fill(json.dumps(edited))
        page.get_by_role("button", name=button).click()

    resume("Continue", {"text": "green tea"})
    expect(page.get_by_role("alert")).to_contain_text("not removed")
    resume("Continue", {**state, "words": "many"})
    expect(page.get_by_role("alert")).to_contain_text("integer")
    resume("Continue", {**state, "words": 7})
    expect(page.get_by_text("7 in green tea")).to_be_visible()
    expect(step(page, "tally/tell")).to_have_attribute("data-tone", "good")

    page.get_by_role("button", name="Break before tell", pressed=True).click()
    expect(page.get_by_role("button", name="Re-run from here")).to_be_visible()
    resume("Re-run from here", {**state, "words": 9})
    expect(page.get_by_role("link", name="the original run")).to_be_visible()
    expect(page.get_by_text("9 in green tea")).to_be_visible()


@pytest.mark.soak
def test_a_lone_agent_pauses_too_and_is_continued_from_the_inbox(visit, daemon):
    page = visit(daemon, "/agents/desk/debug")
    page.get_by_role("button", name="Break before desk").click()
    page.get_by_label("Input").fill("Hello")
    page.get_by_role("button", name="Start the run").click()
    expect(page.get_by_role("heading", name="Paused before the run")).to_be_visible()
    page.get_by_role("link", name="Inbox").click()
    page.get_by_role("article", name="Open breakpoint").get_by_role("button", name="Continue").click()
    page.go_back()
    expect(page.get_by_text("desk says: Hello")).to_be_visible()


@pytest.mark.soak
def test_a_rerun_from_a_step_is_a_fork_that_leaves_the_original(visit, daemon, api, upstream):
    original = api.invoke(prompt := script(Say("tides")), agent="polish")
    page = visit(daemon, f"/runs/{original['run_id']}/debug")
    page.get_by_label("Checkpoints").get_by_role("button", name="shout").click()
    expect(page.get_by_label("Input")).to_have_value("tides")
    page.get_by_label("Input").fill("moons")
    page.get_by_role("button", name="Re-run from here").click()
    expect(page.get_by_role("link", name="the original run")).to_be_visible()
    expect(page.get_by_text("MOONS, signed")).to_be_visible()
    expect(page.get_by_label("Checkpoints").get_by_role("button", name="draft")).to_contain_text("Reused")
    assert api.get(f"/runs/{page.url.split('/')[-2]}")["session_id"] != original["session_id"]
    assert api.get(f"/runs/{original['run_id']}") == original
    assert len(upstream.requests_for(prompt)) == 1


@pytest.mark.soak
def test_a_nested_graph_is_drawn_inside_its_step_with_its_statuses(visit, daemon, api):
    run = api.invoke("Hello", agent="nest")
    page = visit(daemon, f"/runs/{run['run_id']}")
    expect(step(page, "nest/panel").locator(".step[data-tone=good]")).to_have_count(2)
    expect(step(page, "nest/polish").locator(".step[data-tone=good]")).to_have_count(3)
    boxes = [box.bounding_box() for box in page.locator(".step:not(.group)").all()]
    for index, one in enumerate(boxes):
        for other in boxes[:index]:
            sides = (("x", "width"), ("y", "height"))
            assert any(a[at] + a[size] <= b[at] for a, b in ((one, other), (other, one)) for at, size in sides)
