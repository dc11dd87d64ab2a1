import json
import re
import uuid
from contextlib import closing
from datetime import date, timedelta

import pytest
from playwright.sync_api import expect

from tests.protocols.studio.conftest import go, step
from tests.rest_api.client import Api
from tests.support.upstream import Call, Hold, script

pytestmark = pytest.mark.slow

LOOPS_ON = """name => {
    const box = document.querySelector(`[data-step="${name}"]`);
    const touches = ({ x, y }) => Math.abs(x - box.offsetLeft - box.offsetWidth / 2) < box.offsetWidth / 2 + 2
        && Math.abs(y - box.offsetTop - box.offsetHeight / 2) < box.offsetHeight / 2 + 2;
    const returns = edge => [0, edge.getTotalLength()].every(at => touches(edge.getPointAtLength(at)));
    return [...document.querySelectorAll(".edge")].filter(returns).length;
}"""
LOOP = """
    from langgraph.graph import END, START, StateGraph
    from typing_extensions import TypedDict

    builder = StateGraph(TypedDict("State", {"text": str})).add_node("double", lambda it: {"text": it["text"] * 2})
    builder.add_conditional_edges("double", lambda it: "double" if len(it["text"]) < 8 else END)
    graph = builder.add_edge(START, "double").compile()
"""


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


@pytest.mark.soak
def test_rounds_failed_items_and_their_exception_are_shown_on_a_graph_that_zooms_and_pans(visit, daemon, api):
    run = api.invoke("ab", agent="grow")
    page = visit(daemon, f"/runs/{run['run_id']}", viewport={"width": 900, "height": 700})
    expect(step(page, "grow/double")).to_contain_text("round 2")
    expect(step(page, "grow/invert")).to_contain_text("1 of 3 failed")
    assert page.evaluate(LOOPS_ON, "grow/double") == 1
    expect(page.locator(".span .name")).to_contain_text(
        ["double · round 1", "double · round 2", "invert · item 3Failed"]
    )
    expect(page.locator(".code").first).to_contain_text(re.compile(r"ZeroDivisionError.*steps.py:\d+, in invert", re.S))

    graph, box = page.get_by_role("group", name="The graph of grow"), step(page, "grow/split")
    width = box.bounding_box()["width"]
    page.get_by_role("button", name="Zoom in").click()
    expect(box).not_to_have_js_property("currentCSSZoom", 1)
    top = box.bounding_box()["y"]
    assert box.bounding_box()["width"] == pytest.approx(width * 1.25, abs=1)
    graph.drag_to(graph, source_position={"x": 20, "y": 20}, target_position={"x": 20, "y": 80})
    assert box.bounding_box()["y"] > top
    page.get_by_role("button", name="Fit the graph").click()
    for name in ("double", "invert"):
        expect(step(page, f"grow/{name}")).to_be_in_viewport()

    stopped = api.invoke(script(Hold("so far")), 202, agent="polish", wait=False)["run_id"]
    page.goto(f"{daemon.url}/studio/#/runs/{stopped}")
    expect(step(page, "polish/draft")).to_have_attribute("data-tone", "busy")
    page.get_by_role("button", name="Stop").click()
    expect(step(page, "polish/draft")).to_contain_text("cancelled")


@pytest.mark.soak
def test_runs_are_searched_and_filtered_by_an_address_that_back_keeps(visit, daemon, api):
    word, today = uuid.uuid4().hex, date.today()
    api.invoke(f"ЧАЙ {word}")
    api.invoke("Something else")
    page = visit(daemon, "/runs")
    page.get_by_label("Search runs").fill(f"чай {word}")
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.locator("tbody tr")).to_contain_text(re.compile("desk says: ЧАЙ.*Unknown"))
    page.get_by_label("From").fill(str(today + timedelta(days=2)))
    expect(page.get_by_text("No run matches")).to_be_visible()
    page.get_by_label("From").fill(str(today))
    page.locator("tbody a").click()
    expect(page.get_by_role("heading", name="Timeline")).to_be_visible()
    page.go_back()
    expect(page.get_by_label("Search runs")).to_have_value(f"чай {word}")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_label("To", exact=True).fill(str(today - timedelta(days=1)))
    expect(page.get_by_text("No run matches")).to_be_visible()


@pytest.mark.soak
def test_a_run_says_that_a_remote_agent_discloses_no_requests_and_numbers_langgraphs_rounds(visit, start_daemon):
    far = start_daemon("agents: {far: {model: scripted}}", "--protocol", "a2a")
    agents = {
        "partner": {"type": "a2a", "url": f"{far.url}/a2a/far"},
        "loop": {"type": "python", "import_path": "loop.graph"},
    }
    daemon = start_daemon(json.dumps({"agents": agents}), "--protocol", "studio", files={"loop.py": LOOP})
    with closing(Api(daemon)) as api:
        remote, looped = api.invoke("Hello", agent="partner"), api.invoke("ab", agent="loop")
    assert remote["status"] == "completed"
    page = visit(daemon, f"/runs/{remote['run_id']}")
    expect(page.locator(".notice")).to_contain_text("The model requests of partner are made outside this pool")
    go(page, f"/runs/{looped['run_id']}")
    expect(page.locator(".span .name")).to_have_text(["Stepdouble · round 1", "Stepdouble · round 2"])
    expect(page.locator(".notice")).to_have_count(0)
