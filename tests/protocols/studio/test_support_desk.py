"""A support desk with a customer, an approver and an admin: the chat's actions, the inbox, and a run's requests."""

import json
import re
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import expect

from tests.protocols.studio.conftest import expect_to_fit_a_phone, go, say, sign_in
from tests.protocols.studio.test_chat import PIXEL
from tests.rest_api.client import Api
from tests.support.daemon import Daemon, wait_until, write_manifest
from tests.support.oauth_server import OAuthMcpServer
from tests.support.provider import Provider, refusal
from tests.support.strict_provider import APIS, StrictApi, model_for
from tests.support.upstream import Call, Die, Hold, HttpError, Say, script, text_of

pytestmark = pytest.mark.slow

PHONE = {"viewport": {"width": 375, "height": 740}, "has_touch": True}
PRICE = {"input": 1000, "output": 2000}
RETRY_ONCE = {"retry": {"attempts": 2, "initial_delay": 0.001}}
FILES = {
    "handbook/returns.md": "# Returns\n\n## Teapots\n\nReturn a teapot within 30 days, if it is <b>whole</b>.\n",
    "desk.py": f"""
        import base64
        from typing import Literal

        from agentpool import File


        def pay(amount: float, to: str, method: Literal["card", "bank"] = "card", urgent: bool = False,
                memo: str | None = None, tags: list[str] | None = None) -> str:
            '''Pay a customer.

            Args:
                amount: In dollars.
            '''
            return f"paid {{amount}} to {{to}} by {{method}}, {{urgent}}, {{memo}}, {{tags}}"


        def report() -> list[File]:
            table = File("text/csv", b"tea,12", name="sales.csv")
            return [table, File("image/png", base64.b64decode("{PIXEL}"), name="chart.png")]
    """,
}


def manifest(providers):
    def model(name):
        keys = {"base_url": "${UPSTREAM_URL}", "temperature": 0.5, "price": PRICE, "resilience": RETRY_ONCE}
        return {"identifier": f"openai:{name}", **keys}

    rule = {"when": "args.amount > 50", "then": "ask", "role": "finance", "reason": "Large payments need finance."}
    tools = ["shop.find_order", "desk.report", {"import_path": "desk.pay", "approval": [rule]}]
    tools.append({"type": "knowledge", "bases": ["handbook"]})
    agents = {
        "desk": {"model": model("desk"), "system_prompt": "Never guess.", "tools": tools, "handoffs": ["billing"]},
        "billing": {"model": model("billing")},
    }
    for api, provider in providers.items():
        agents[api] = {"model": model_for(api, provider.url, price=PRICE, resilience=RETRY_ONCE)}
    roles = {"ann": [], "fay": ["finance"], "ops": ["admin"]}
    keys = [{"key": f"key-of-{user}", "user": user, "roles": roles[user]} for user in roles]
    return {
        "default_agent": "desk",
        "server": {"drain_timeout": 0, "auth": {"api_keys": keys}},
        "knowledge": {"handbook": {"paths": ["handbook/"]}},
        "agents": agents,
        "teams": {"both": {"mode": "parallel", "members": ["desk", "billing"], "on_error": "continue"}},
    }


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, upstream):
    with ExitStack() as stack:
        providers = {api: stack.enter_context(Provider(refusal(503, "out of tea"), StrictApi(api))) for api in APIS}
        config = write_manifest(tmp_path_factory.mktemp("desk"), json.dumps(manifest(providers)), FILES)
        yield stack.enter_context(Daemon(config, "--protocol", "studio"))


@pytest.fixture(scope="module")
def ann(daemon):
    with closing(Api(daemon, {"authorization": "Bearer key-of-ann"})) as api:
        yield api


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def sent_with(upstream, prompt):
    """The texts of the last request whose prompt this is, without the system prompt."""
    return [text_of(message) for message in upstream.requests_for(prompt)[-1].messages if message["role"] != "system"]


@pytest.mark.soak
def test_a_message_is_steered_edited_regenerated_and_forked(visit, daemon, upstream):
    page = sign_in(visit(daemon, "/chat"), "key-of-ann")
    current = page.locator(".thread > .turn")
    say(page, script(hold := Hold("So far", " so good")))
    expect(page.locator(".prose")).to_have_text("So far")
    expect(button(page, "Edit")).to_have_count(0)
    say(page, "In green, please", steers=True)
    expect(page.get_by_text("Not read yet")).to_be_visible()
    upstream.release(hold)
    expect(page.locator(".prose")).to_have_text(["So far so good", "desk says: In green, please"])
    expect(page.get_by_text("Not read yet")).to_have_count(0)
    expect(button(page, "Regenerate")).to_be_visible()
    expect(current).to_have_count(1)

    say(page, "Tea for tow")
    expect(page.locator(".prose").last).to_have_text("desk says: Tea for tow")
    expect(button(page, "Edit")).to_have_count(2)
    button(page, "Edit").last.click()
    page.keyboard.press("Escape")
    expect(button(page, "Edit").last).to_be_focused()
    page.keyboard.press("Enter")
    page.get_by_label("New text").fill("Tea for two")
    page.reload()
    expect(page.get_by_label("New text")).to_have_value("Tea for two")
    page.get_by_label("New text").press("Enter")
    expect(current.last.locator(".prose")).to_have_text("desk says: Tea for two")
    expect(page.get_by_text("1 replaced turn")).to_be_visible()
    assert "tow" not in str(sent_with(upstream, "Tea for two"))

    button(page, "Regenerate").click()
    page.get_by_text("2 replaced turns").click()
    expect(page.locator(".replaced .prose")).to_have_text(["desk says: Tea for tow", "desk says: Tea for two"])
    expect(current.last.locator(".prose")).to_have_text("desk says: Tea for two")
    first, second = upstream.requests_for("Tea for two")
    assert first.messages == second.messages

    expect(button(page, "Regenerate")).to_be_visible()
    original = page.url
    button(page, "Fork from here").first.click()
    expect(page.get_by_text("Forked from")).to_be_visible()
    expect(current).to_have_count(1)
    say(page, "Another way")
    expect(page.locator(".divider + .turn .prose")).to_have_text("desk says: Another way")
    assert sent_with(upstream, "Another way")[-2:] == ["desk says: In green, please", "Another way"]
    page.locator(".divider a").click()
    expect(page).to_have_url(original)


@pytest.mark.soak
def test_a_fork_keeps_a_teams_columns_and_a_failure(visit, daemon, ann):
    session = ann.invoke(script(desk=[Say("fine")], billing=[HttpError(400, "no ledger")]), agent="both")["session_id"]
    ann.invoke(script(HttpError(400, "no such thing")), session_id=session)
    fork = ann.post(f"/sessions/{ann.post(f'/sessions/{session}/fork', 201)['id']}/fork", 201)
    page = sign_in(visit(daemon, f"/chat/{fork['id']}"), "key-of-ann")
    expect(page.get_by_role("region", name="desk")).to_contain_text("fine")
    expect(page.get_by_role("region", name="billing")).to_contain_text(re.compile("Failed.*no ledger"))
    expect(page.get_by_role("alert").last).to_contain_text("no such thing")
    expect(button(page, "Good answer")).to_have_count(0)


@pytest.mark.soak
def test_sources_open_at_their_passage_files_download_and_a_handoff_names_the_speaker(visit, daemon, ann, upstream):
    wait_until(lambda: ann.get("/knowledge/handbook")["status"] == "ready")
    page = sign_in(visit(daemon, "/chat"), "key-of-ann")
    say(page, script(Call("search_knowledge", query="return a teapot"), Call("report"), Say("Within 30 days.")))
    page.get_by_role("group", name="Sources").get_by_role("button", name="returns.md, Returns > Teapots").click()
    expect(page.locator(".passage figcaption")).to_contain_text("handbook/returns.md")
    expect(page.locator(".passage blockquote")).to_contain_text("30 days, if it is <b>whole</b>")
    expect(page.get_by_alt_text("chart.png")).to_have_js_property("naturalWidth", 1)
    with page.expect_download() as download:
        page.get_by_role("button", name="sales.csv").click()
    assert (download.value.suggested_filename, download.value.path().read_text()) == ("sales.csv", "tea,12")

    hold = Hold("Billing here")
    say(page, script(desk=[Call("handoff", agent="billing", reason="money")], billing=[hold, hold]))
    expect(page.locator(".speaker + .reply")).to_have_text("Billing here")
    expect(page.locator(".speaker")).to_have_text("billing answers")
    upstream.release(hold)
    expect(page.get_by_placeholder("Write to billing")).to_be_visible()
    say(page, "And then?")
    expect(page.locator(".prose").last).to_have_text("billing says: And then?")
    page.reload()
    expect(page.locator(".speaker")).to_have_text(["billing answers"] * 2)


@pytest.mark.soak
def test_an_approver_decides_on_a_phone_while_the_customer_goes_on_writing(visit, daemon, ann):
    def pay(amount):
        return f"Pay me back. {script(Call('pay', amount=amount, to='Ann', tags=['tea']), Say('{result}'))}"

    [earlier] = ann.invoke(pay(99), 202)["approvals"]
    with closing(Api(daemon, {"authorization": "Bearer key-of-fay"})) as fay:
        fay.send("POST", f"/approvals/{earlier['id']}/reject", 204, json={"reason": "no receipt"})
    run = ann.invoke(pay(80), 202)
    chat = sign_in(visit(daemon, f"/chat/{run['session_id']}"), "key-of-ann")
    expect(chat.get_by_text("Only someone with the role finance may answer this.")).to_be_visible()
    expect(chat.get_by_placeholder("You can go on writing while that waits")).to_be_visible()
    say(chat, "approve")
    expect(chat.locator(".prose")).to_have_text("desk says: approve")

    phone = visit(daemon, allow="status of 400", **PHONE)
    phone.goto(f"{daemon.url}/studio/inbox/{run['approvals'][0]['id']}")
    card = sign_in(phone, "key-of-fay").get_by_role("article", name="Open approval")
    for text in ("From ann", "Large payments need finance.", "args.amount > 50", "Pay me back."):
        expect(card).to_contain_text(text)
    card.get_by_text("Other decisions about this tool").click()
    expect(card.locator(".decisions li")).to_have_text([re.compile("amount: 99.*Rejected by fay: no receipt.*for ann")])
    button(card, "Edit").click()
    expect(card.get_by_label("Amount")).to_be_focused()
    expect(card.get_by_text("In dollars.")).to_be_visible()
    for mistake, problem in [("", "Amount: this is required"), ("7,5", "Amount: this is not a number")]:
        card.get_by_label("Amount").fill(mistake)
        button(card, "Approve").click()
        expect(card.get_by_role("alert")).to_contain_text(problem)
    card.get_by_label("Amount").fill("75.5")
    card.get_by_label("Method").select_option(label="bank")
    card.get_by_label("Urgent").select_option(label="Yes")
    card.get_by_label("Memo").fill("42")
    expect_to_fit_a_phone(phone)
    card.get_by_label("Allow for this session").check()
    button(card, "Approve").click()
    expect(phone.get_by_role("article")).to_contain_text("Edited and approved by fay for the session")
    expect(chat.locator(".prose", has_text="paid 75.5 to Ann by bank, True, 42, ['tea']")).to_be_visible()
    go(phone, "/inbox?view=decided")
    expect(phone.locator(".decisions .badge")).to_have_text(["Approved", "Rejected"])
    go(phone, "/inbox?view=grants")
    expect(phone.get_by_text("There are no grants")).to_be_visible()

    go(chat, "/inbox?view=grants")
    expect(chat.locator(".decisions")).to_contain_text(re.compile("desk may run pay when args.amount > 50.*by fay"))
    ann.invoke(pay(60), session_id=run["session_id"])
    button(chat, "Take back").click()
    expect(chat.get_by_text("There are no grants")).to_be_visible()
    ann.post(f"/runs/{ann.invoke(pay(61), 202, session_id=run['session_id'])['run_id']}/cancel")


@pytest.mark.soak
def test_a_run_shows_each_request_whole_with_its_attempts_tokens_and_cost(visit, daemon, ann):
    session = ann.invoke("Oldest words")["session_id"]
    for _ in range(3):
        ann.invoke("Later words", session_id=session)
    run = ann.invoke(script(Call("find_order", order_id=7), Die("half an")), session_id=session)
    page = sign_in(visit(daemon, f"/runs/{run['run_id']}"), "key-of-ops")
    spans = page.locator(".span")
    rows = ["Modeldesk", "Toolfind_order", "ModeldeskFailed", "ModeldeskAttempt 2Failed"]
    expect(spans.locator(".name")).to_have_text(rows)
    spans.last.locator("summary").click()
    sent = page.get_by_role("region", name="Sent")
    expect(page.get_by_role("region", name="Received")).to_contain_text("half an")
    expect(spans.last).to_contain_text(re.compile("lost its connection.*Prompt version base.*estimate"))
    expect(sent).to_contain_text(re.compile("System promptNever guess.*Call of find_order.*order 7 has shipped", re.S))
    sent.get_by_role("button", name="Show 5 earlier").click()
    expect(sent.locator(".item").first).to_have_text("UserOldest words")
    sent.get_by_text("Settings").click()
    expect(sent).to_contain_text('"temperature": 0.5')
    sent.get_by_text("5 tools").click()
    sent.get_by_text("Pay a customer.").click()
    expect(sent).to_contain_text("In dollars.")

    for api in APIS:
        go(page, f"/runs/{ann.invoke('Hello', agent=api)['run_id']}")
        expect(page.get_by_role("heading", level=1)).to_contain_text(api)
        expect(page.locator(".facts")).to_contain_text("Tokens10 in, 5 outCost$0.02")
        for row in (0, 1):
            spans.nth(row).locator("summary").first.click()
        expect(spans.first).to_contain_text(re.compile(r"Failed.*\(HTTP 503\): out of tea.*Hello.*Nothing arrived"))
        expect(spans.last).to_contain_text(re.compile(r"Attempt 2.*10 tokens in, 5 outCost: \$0.02.*Assistantok"))

    button(page, "Sign out").click()
    sign_in(page, "key-of-ann")
    expect(button(page, "Sign out")).to_be_visible()
    go(page, f"/runs/{run['run_id']}")
    expect(spans).to_have_count(4)
    spans.last.locator("summary").click()
    expect(spans.last).to_contain_text(re.compile("half an.*An admin also sees the system prompt"))


@pytest.mark.soak
def test_a_tools_sign_in_opens_in_a_tab_and_the_run_goes_on_by_itself(visit, start_daemon):
    with OAuthMcpServer() as crm:
        server = {"type": "streamable-http", "name": "crm", "url": crm.url, "auth": {"type": "oauth"}}
        desk = {"model": {"identifier": "openai:desk", "base_url": "${UPSTREAM_URL}"}, "mcp_servers": [server]}
        auth = {"api_keys": [{"key": "key-of-ann", "user": "ann"}]}
        daemon = start_daemon(json.dumps({"agents": {"desk": desk}, "server": {"auth": auth}}), "--protocol", "studio")
        page = sign_in(visit(daemon, "/chat", extra_http_headers={"x-person": "Ann Lee"}), "key-of-ann")
        say(page, script(Call("whoami"), Say("You are {result}")))
        card = page.get_by_role("article", name="Open sign-in")
        expect(card).to_contain_text("desk needs a sign-in to crm")
        card.get_by_text("No tab opened").click()
        expect(card.get_by_role("link")).to_have_attribute("href", re.compile(f"{daemon.url}/sign-in/int_"))
        button(card, "Sign in to crm").click()
        expect(page.locator(".prose")).to_contain_text("Ann Lee")
        expect(card).to_have_count(0)
