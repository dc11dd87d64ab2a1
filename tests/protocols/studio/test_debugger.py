import json
import re
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.protocols.studio.conftest import go, step
from tests.protocols.studio.manifests import LANGGRAPH, LANGGRAPH_FILES
from tests.rest_api.client import Api
from tests.support.upstream import Hold, Say, script

pytestmark = pytest.mark.slow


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
    assert api.get(f"/runs/{page.url.split('/')[-2]}/breakpoints") == {"breakpoints": ["polish/shout"]}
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
def test_a_breakpoint_set_in_mid_run_holds_and_a_later_state_outranks_an_earlier_input(visit, daemon, api, upstream):
    hold = Hold("so far")
    run_id = api.invoke(script(hold), 202, agent="polish", wait=False)["run_id"]
    page = visit(daemon, f"/runs/{run_id}/debug")
    expect(step(page, "polish/draft")).to_have_attribute("data-tone", "busy")
    with page.expect_response(lambda response: response.request.method == "PUT"):
        page.get_by_role("button", name="Break before shout").click()
    upstream.release(hold)
    expect(page.get_by_role("heading", name="Paused before shout")).to_be_visible()
    page.get_by_label("Input").fill("stale")
    page.get_by_role("button", name="Save changes").click()
    expect(page.get_by_label("Checkpoints").get_by_role("button", name="shout")).to_contain_text("Edited")
    page.get_by_label("State").fill('{"draft": "fresh"}')
    page.get_by_role("button", name="Save changes").click()
    expect(page.get_by_label("Input")).to_have_value("fresh")
    page.get_by_role("button", name="Step", exact=True).click()
    expect(page.get_by_label("Input")).to_have_value("FRESH")
    assert api.post(f"/runs/{run_id}/continue")["output"] == "FRESH, signed"


@pytest.mark.soak
def test_both_paused_branches_keep_their_edits(visit, daemon, api):
    run_id = api.invoke("tea", 202, agent="forked", breakpoints=["left", "right"])["run_id"]
    page = visit(daemon, f"/runs/{run_id}/debug")
    for branch, text in [("left", "one"), ("right", "two")]:
        page.get_by_label("Checkpoints").get_by_role("button", name=branch).click()
        expect(page.get_by_role("heading", name=f"Paused before {branch}")).to_be_visible()
        page.get_by_label("Input").fill(text)
    page.get_by_role("button", name="Continue").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Completed")
    assert api.get(f"/runs/{run_id}")["output"] == {"left": "ONE", "right": "two, signed"}


@pytest.mark.soak
def test_an_old_run_is_drawn_on_its_own_graph_even_once_its_agent_is_gone(visit, start_daemon):
    graphs = "agents: {a: {model: scripted}}\ngraphs: {old: {steps: [{id: %s, agent: a}]}}"
    daemon = start_daemon(graphs % "first", "--protocol", "studio")
    with closing(Api(daemon)) as api:
        run_id = api.invoke("Hello", agent="old")["run_id"]
    page = visit(daemon, "/nowhere", allow="net::ERR_")
    for manifest in (graphs % "second", "agents: {a: {model: scripted}}"):
        daemon.config.write_text(manifest)
        daemon.restart()
        go(page, f"/runs/{run_id}/debug")
        page.reload()
        expect(step(page, "old/first")).to_have_attribute("data-tone", "good")
        expect(page.get_by_label("Checkpoints").get_by_role("button")).to_have_count(2)
