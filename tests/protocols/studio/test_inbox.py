import json

import openai
import pytest
from playwright.sync_api import expect

from tests.support.daemon import wait_until
from tests.support.shop import ledger
from tests.support.upstream import Call, Say, script

pytestmark = pytest.mark.slow


@pytest.fixture
def inbox(visit, daemon, api):
    for interrupt in api.everything("/interrupts"):
        api.post(f"/runs/{interrupt['run_id']}/cancel")
    page = visit(daemon, "/inbox")
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    return page


def output_of(api, run_id):
    return wait_until(lambda: api.get(f"/runs/{run_id}")["output"])


def test_an_approval_raised_by_an_openai_client_is_edited_and_answered_here(inbox, daemon, api):
    asked, meant = 12345678901234567891, 12345678901234567893  # more digits than JavaScript's numbers have
    with openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused") as client:
        prompt = script(Call("refund", order_id=asked), Say("done: {result}"))
        client.chat.completions.create(model="desk", messages=[{"role": "user", "content": prompt}])
    card = inbox.get_by_role("article")
    expect(card).to_contain_text("desk wants to run refund")
    expect(card).to_contain_text(f'"order_id": {asked}')
    expect(card).to_contain_text("From local through OpenAI")
    expect(inbox).to_have_title("(1) Inbox · Studio")
    [approval] = api.everything("/approvals")

    card.get_by_role("button", name="Edit").click()
    expect(card.get_by_label("Order id")).to_have_value(str(asked))
    card.get_by_role("button", name="Use JSON").click()
    card.get_by_label("Arguments").fill("{oops")
    card.get_by_role("button", name="Approve").click()
    expect(card.get_by_role("alert")).to_contain_text("this is not JSON")
    card.get_by_label("Arguments").fill(f'{{"order_id": {meant}}}')
    card.get_by_role("button", name="Use the form").click()
    expect(card.get_by_label("Order id")).to_have_value(str(meant))
    card.get_by_role("button", name="Approve").click()
    expect(inbox.get_by_text("Nothing is waiting")).to_be_visible()
    assert output_of(api, approval["run_id"]) == f"done: refunded order {meant}"
    assert [line for line in ledger(daemon.folder) if "1234567890" in line] == [f"refund {meant}"]


@pytest.mark.soak
def test_an_edit_shows_its_diff_and_a_rejection_tells_the_model_why(inbox, daemon, api):
    edit = Call("edit", filePath="menu.txt", oldString="oolong", newString="rooibos")
    run = api.invoke(script(edit, Say("{result}")), 202, agent="scribe")
    expect(inbox.locator(".diff pre > *")).to_have_text(["  sencha", "- oolong", "+ rooibos", "  assam"])
    inbox.get_by_label("Note or reason").fill("Keep the oolong")
    inbox.keyboard.press("Enter")
    inbox.get_by_role("button", name="Reject").click()
    assert "Keep the oolong" in output_of(api, run["run_id"])
    assert "oolong" in (daemon.folder / "menu.txt").read_text()


def test_characters_that_hide_or_reorder_text_are_shown_and_survive_an_edit(inbox, api):
    sly = "tea\u202etxt.sh\U000e0041"
    shown = r"tea\u202etxt.sh\udb40\udc41"
    api.invoke(script(Call("edit", filePath="menu.txt", oldString="assam", newString=sly)), 202, agent="scribe")
    expect(inbox.locator(".diff ins")).to_have_text(f"+ {shown}")
    inbox.get_by_role("button", name="Edit").click()
    expect(inbox.get_by_label("NewString")).to_have_value(f'"{shown}"')
    inbox.get_by_role("button", name="Use JSON").click()
    edited = inbox.get_by_label("Arguments").input_value()
    assert (shown in edited, json.loads(edited)["newString"]) == (True, sly)
    api.invoke(sly, 202, agent="notary")
    expect(inbox.locator(".code")).to_contain_text(shown)


@pytest.mark.soak
def test_a_card_answered_elsewhere_goes_and_the_others_keep_their_notes(inbox, api):
    first, _ = (api.invoke(script(Call("refund", order_id=n)), 202) for n in (41, 42))
    inbox.get_by_label("Note or reason").nth(1).fill("half a thought")
    api.post(f"/approvals/{first['approvals'][0]['id']}/reject")
    expect(inbox.get_by_role("article")).to_have_count(1)
    expect(inbox.get_by_label("Note or reason")).to_have_value("half a thought")


@pytest.mark.soak
def test_a_notices_link_opens_its_approval_and_later_says_how_it_was_decided(inbox, daemon, api):
    api.invoke(script(Call("refund", order_id=45)), 202)
    [approval] = api.invoke(script(Call("refund", order_id=46)), 202)["approvals"]
    inbox.goto(f"{daemon.url}/studio/inbox/{approval['id']}")
    expect(inbox.get_by_role("article")).to_contain_text('"order_id": 46')
    inbox.get_by_label("Note or reason").fill("too late")
    inbox.get_by_role("button", name="Reject").click()
    expect(inbox.get_by_role("article", name="Closed approval")).to_contain_text("Rejected by local: too late")

    [approval] = api.invoke(script(Call("refund", order_id=47)), 202)["approvals"]
    api.post(f"/approvals/{approval['id']}/approve", arguments={"order_id": 48})
    inbox.goto(f"{daemon.url}/studio/inbox/{approval['id']}")
    expect(inbox.get_by_role("article")).to_contain_text("desk asked to run refund")
    expect(inbox.locator(".excerpt li").last).to_have_text("desk called refundorder_id: 47")


def test_a_double_click_approves_one_call(inbox, api):
    runs = [api.invoke(script(Call("refund", order_id=n)), 202) for n in (43, 44)]
    expect(inbox.get_by_text("From local")).to_have_count(2)
    inbox.get_by_role("button", name="Approve").first.click()
    expect(inbox.get_by_role("article")).to_have_count(1)
    inbox.mouse.down(click_count=2)
    inbox.mouse.up(click_count=2)
    inbox.get_by_role("button", name="Reject").click()
    assert ["refunded" in output_of(api, run["run_id"]) for run in runs] == [True, False]
