import base64
import re
import uuid

import pytest
from playwright.sync_api import expect

from tests.protocols.studio.conftest import go, say
from tests.support.daemon import wait_until
from tests.support.shop import ledger, release
from tests.support.upstream import Call, Calls, Hold, HttpError, Say, script

pytestmark = pytest.mark.slow

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
MARKDOWN = """## Teas
Some **bold**, *slanted* and `code_word` text with a [link](https://example.com/a_(b)), snake_case_name and 2 * 3 * 4.

1. first
   - inner
2. second

| Tea | Price |
|---|--:|
| Sencha | 12 |
| a\\|b | one<br>two |

> quoted
lazily

Underlined
----------

- [x] steeped
- [ ] poured

שלום עולם

    indented

```python
print("**not bold**")
```
"""


def test_a_reply_streams_in_with_reasoning_tools_and_markdown(visit, daemon, upstream):
    hold = Hold("It is **on its way**.\n\n", MARKDOWN)
    page = visit(daemon, "/chat")
    say(page, script(Calls(Call("find_order", order_id=7), reasoning="Look it up."), hold))
    expect(page.locator(".prose strong")).to_have_text("on its way")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Look it up.")).to_be_visible()
    page.locator(".tool summary").click()
    expect(page.locator(".tool")).to_contain_text("order 7 has shipped")

    upstream.release(hold)
    expect(page.get_by_role("button", name="Good answer")).to_be_visible()
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()
    prose = page.locator(".prose").last
    expect(prose.locator(".hljs-string")).to_be_visible()
    streamed = prose.inner_html()
    expected = {
        "h4": ["Teas", "Underlined"],
        "strong": ["on its way", "bold"],
        "em": ["slanted"],
        "code": ["code_word"],
        "ol > li > ul": ["inner"],
        "td": ["Sencha", "12", "a|b", "onetwo"],
        "td br": [""],
        "li:has(input:checked)": ["steeped"],
        "li:has(input:not(:checked))": ["poured"],
        "p:dir(rtl)": ["שלום עולם"],
        ".hljs-built_in": ["print"],
        "blockquote": ["quotedlazily"],
        "pre": ["indented", 'print("**not bold**")'],
    }
    assert {tag: prose.locator(tag).all_text_contents() for tag in expected} == expected
    expect(prose.get_by_role("link")).to_have_attribute("href", "https://example.com/a_(b)")
    expect(page.locator(".bubble")).to_have_count(1)

    page.reload()
    expect(page.locator(".tool")).to_contain_text("Done")
    expect(prose.locator(".hljs-string")).to_be_visible()
    assert prose.inner_html() == streamed


def test_hostile_output_stays_text(visit, daemon, api):
    bait = f"{daemon.url}/bait"
    markup = f"<script>window.ran = 1</script><img src='{bait}' onerror='window.ran = 1'>"
    reply = f"{markup}\n\n![cat]({bait}) [click](javascript:window.ran=1) [data](data:text/html,x)\n\n"
    reply += "\n\n".join([">" * 500 + " deep", "- " * 500 + "deep", "[" * 5000, "**a" * 3000, "The end."])
    prompt = f"{markup} {script(Call('find_order', order_id=markup), Say(reply, reasoning=markup))}"
    run = api.invoke(prompt)
    page = visit(daemon, f"/chat/{run['session_id']}")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    expect(page.get_by_text("The end.")).to_be_visible()
    for summary in page.locator(".thread summary").all():
        summary.click()
    for place in (".bubble", ".prose", ".reasoning", ".tool .folded"):
        expect(page.locator(place).last).to_contain_text(markup)
    expect(page.locator(".prose a[href^=http]", has_text="Image: cat")).to_have_count(1)
    expect(page.locator(".prose a:not([href^=http]), main img, main script")).to_have_count(0)

    page.goto(f"{daemon.url}/studio/#/runs/{run['run_id']}")
    page.locator(".span > summary").last.click()
    expect(page.locator(".span").last).to_contain_text(markup)
    expect(page.locator("main img, main script")).to_have_count(0)
    assert page.evaluate("window.ran") is None
    assert bait not in asked


@pytest.mark.soak
def test_members_are_shown_in_columns_live_and_after_a_reload(visit, daemon, upstream):
    hold = Hold("desk so far", " and done")
    page = visit(daemon, "/chat?agent=panel")
    say(page, script(desk=[hold], other=[Say("watch is done")]))
    desk, watch = (page.get_by_role("region", name=name) for name in ("desk", "watch"))
    expect(desk).to_contain_text("desk so far")
    expect(watch).to_contain_text("watch is done")
    assert desk.bounding_box()["y"] == watch.bounding_box()["y"]
    upstream.release(hold)
    expect(page.get_by_role("button", name="Good answer")).to_be_visible()
    page.reload()
    expect(desk.locator(".prose")).to_have_text(["desk so far and done"])
    expect(page.get_by_text("watch is done")).to_have_count(1)

    page.get_by_label("Agent").select_option("tolerant")
    say(page, script(desk=[Say("fine")], other=[HttpError(400, "out of tea")]))
    expect(page.get_by_role("button", name="Good answer")).to_have_count(2)
    page.reload()
    expect(watch.last).to_contain_text(re.compile("Failed.*out of tea"))


@pytest.mark.soak
def test_an_approval_and_a_question_are_answered_in_the_chat(visit, daemon):
    question = Call("question", question="Which tea?", options=[{"label": "Sencha"}, {"label": "Oolong"}])
    page = visit(daemon, "/chat")
    say(page, script(Call("refund", order_id=31), question, Say("You said: {result}")))
    page.get_by_role("button", name="Approve").click()
    page.get_by_role("radio", name="Oolong").check()
    page.get_by_role("button", name="Answer", exact=True).click()
    expect(page.locator(".prose").last).to_contain_text(re.compile("You said: .*Oolong"))
    expect(page.locator(".tool .badge")).to_have_text(["Done", "Done"])
    assert ledger(daemon.folder).count("refund 31") == 1


@pytest.mark.soak
def test_stopping_and_failing_do_not_look_like_success(visit, daemon, upstream):
    hold = Hold("so far")
    page = visit(daemon, "/chat")
    say(page, script(hold))
    expect(page.locator(".prose")).to_have_text("so far")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".turn .badge")).to_have_text("Stopped")
    wait_until(lambda: upstream.hung_up(hold))
    say(page, script(HttpError(400, "no such thing")))
    expect(page.get_by_role("alert")).to_contain_text("no such thing")
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("no such thing")
    expect(page.get_by_role("button", name="Good answer")).to_have_count(0)
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_role("alert")).to_have_count(2)

    say(page, script(Call("slow_async", key="stopped")))
    wait_until(lambda: "started stopped" in ledger(daemon.folder))
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".tool .badge")).to_have_text("May have taken effect")
    release(daemon.folder, "stopped")


@pytest.mark.soak
def test_an_attachment_reaches_the_model(visit, daemon, upstream):
    page = visit(daemon, "/chat")
    picture = {"name": "cup.png", "mimeType": "image/png", "buffer": base64.b64decode(PIXEL)}
    page.locator("input[type=file]").set_input_files(picture)
    expect(page.locator(".chip")).to_have_text("cup.png")
    say(page, prompt := script(Say("A cup.")))
    expect(page.locator(".prose")).to_have_text("A cup.")
    expect(page.get_by_alt_text("cup.png")).to_have_js_property("naturalWidth", 1)
    assert PIXEL in str(upstream.requests_for(prompt)[0].body)


@pytest.mark.soak
def test_a_rating_and_a_correction_become_feedback(visit, daemon, api):
    run = api.invoke("How are the shelves?", agent="watch")
    page = visit(daemon, f"/chat/{run['session_id']}")
    page.get_by_role("button", name="Bad answer").click()
    expect(page.get_by_role("button", name="Bad answer", pressed=True)).to_be_visible()
    go(page, "/agents/watch/prompts")
    page.get_by_role("button", name="Export as a dataset").click()
    expect(page.get_by_text("There is nothing to export yet")).to_be_visible()
    page.go_back()
    page.get_by_role("button", name="Correct the answer").click()
    page.get_by_label("The right answer").fill("They are full.")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(page.locator(".correction")).to_contain_text("They are full.")
    [feedback] = api.get("/feedback", run_id=run["run_id"])["items"]
    assert (feedback["rating"], feedback["correction"]) == (1, "They are full.")
    page.goto(f"{daemon.url}/studio/#/agents/watch/prompts")
    expect(page.get_by_label("Version base")).to_contain_text("1.0 of 5 from 1 rating")
    expect(page.get_by_label("Version brief")).to_contain_text("Watch briefly.")
    with page.expect_download() as download:
        page.get_by_role("button", name="Export as a dataset").click()
    assert "They are full." in download.value.path().read_text()


@pytest.mark.soak
def test_another_clients_session_is_found_followed_renamed_and_deleted(visit, daemon, api):
    word, alias = uuid.uuid4().hex, uuid.uuid4().hex

    def chat(text):
        body = {"model": "desk", "messages": [{"role": "user", "content": text}]}
        api.http.post(f"{daemon.url}/v1/chat/completions", json=body, headers={"x-session-id": alias})

    chat("Opening words")
    chat(script(Say(f"It is {word}")))
    api.invoke("Something else")
    page = visit(daemon, "/chat")
    page.get_by_label("Search sessions").fill(word.upper())
    expect(page.locator(".session")).to_have_count(1)
    page.get_by_role("link", name="Opening words").click()
    expect(page.locator(".turn").last).to_contain_text("through OpenAI")
    chat("Later words")
    expect(page.locator(".prose").last).to_have_text("desk says: Later words")
    expect(page.locator(".bubble").last).to_have_text("Later words")

    [first, *_] = api.get(f"/sessions/{alias}/messages")["items"]
    api.invoke(f"Other words, {word}", session_id=alias, replace_from=first["id"])
    expect(page.locator(".turn.replaced")).to_have_count(3)

    page.get_by_role("button", name="Rename").click()
    page.get_by_label("Title").fill("  ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("Give it a title")
    page.get_by_label("Title").fill("Renamed")
    page.keyboard.press("Enter")
    expect(page.locator(".session")).to_contain_text("Renamed")
    page.get_by_role("button", name="Delete").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_text("No session says that.")).to_be_visible()
    api.get(f"/sessions/{alias}", 404)


@pytest.mark.soak
def test_a_long_session_opens_at_its_end_and_pages_back_without_gaps(visit, daemon, api):
    said = [(role, f"{role} {n}") for n in range(1000) for role in ("user", "assistant")]
    conversation = api.http.post(f"{daemon.url}/v1/conversations", json={}).json()["id"]
    for start in range(0, len(said), 20):
        items = [{"type": "message", "role": role, "content": text} for role, text in said[start : start + 20]]
        api.http.post(f"{daemon.url}/v1/conversations/{conversation}/items", json={"items": items}).raise_for_status()
    page = visit(daemon, f"/chat/{conversation}")
    expect(page.get_by_text("assistant 999")).to_be_in_viewport()
    assert page.locator(".turn").count() <= 30

    earlier = page.get_by_text("Show earlier messages")
    while (shown := page.locator(".turn").count()) < 1000:
        earlier.dispatch_event("click")
        page.locator(".turn").nth(shown).wait_for(state="attached")
    assert page.locator(".bubble, .prose").all_text_contents() == [text for _, text in said]
    expect(earlier).to_have_count(0)
    say(page, "One more")
    expect(page.get_by_text("desk says: One more")).to_be_in_viewport()


@pytest.mark.soak
def test_an_edited_approval_is_shown_as_it_ran_and_typed_answers_answer(visit, daemon, api):
    question = Call("question", question="Which tea?", options=[{"label": "Green"}, {"label": "Black"}])
    page = visit(daemon, "/chat", allow="status of 4")
    say(page, script(Call("refund", order_id=57), Call("refund", order_id=59), question, Say("You said: {result}")))
    card = page.get_by_role("article", name="Open approval")
    card.get_by_role("button", name="Edit").click()
    card.get_by_role("button", name="Use JSON").click()
    for mistake, problem in [("null", "must be a JSON object"), ('{"order_id": "seven"}', "order_id")]:
        card.get_by_label("Arguments").fill(mistake)
        card.get_by_role("button", name="Approve").click()
        expect(card.get_by_role("alert")).to_contain_text(problem)
    card.get_by_label("Arguments").fill('{"order_id": 58}')
    card.get_by_label("Note or reason").fill("a typo")
    card.get_by_role("button", name="Approve").click()
    edited = re.compile("order_id: 58EditedDoneEdited and approved by local: a typo")
    expect(page.locator(".call").first).to_have_text(re.compile(f"refund{edited.pattern}"))

    expect(card).to_contain_text("59")
    say(page, "Approve")
    expect(page.get_by_role("article", name="Open question")).to_be_visible()
    say(page, "green")
    expect(page.locator(".prose").last).to_contain_text(re.compile("You said: .*Green"))
    assert [line for line in ledger(daemon.folder) if line.startswith("refund 5")] == ["refund 58", "refund 59"]
    page.reload()
    expect(page.locator(".call").first).to_contain_text(edited)

    page.get_by_title("See the run").click()
    expect(page.locator(".facts")).to_contain_text(re.compile("ThroughStudio.*CostUnknown"))
    for row, order in [(0, 57), (1, 58)]:
        page.locator(".span > summary").nth(row).click()
        expect(page.locator(".span").nth(row)).to_contain_text(f'"order_id": {order}')


@pytest.mark.soak
def test_a_deleted_session_or_agent_is_reported(visit, daemon, api):
    api.post("/agents", 201, name="fleeting")
    session_id = api.invoke("Hello", agent="fleeting")["session_id"]
    api.send("DELETE", "/agents/fleeting", 204)
    page = visit(daemon, f"/chat/{session_id}", allow="status of 404")
    expect(page.get_by_text("The agent fleeting has been deleted")).to_be_visible()
    say(page, "Anyone?")
    expect(page.get_by_role("alert")).to_contain_text("Choose an agent first")

    api.send("DELETE", f"/sessions/{session_id}", 204)
    expect(page.get_by_text("This session has been deleted")).to_be_visible()
    expect(page.get_by_text("Not sent: Anyone?")).to_be_visible()
    api.invoke("Anyone?", 404, session_id=session_id)
    page.reload()
    page.get_by_role("link", name="Back to chat").click()
    expect(page.get_by_role("heading", name="New chat")).to_be_visible()


@pytest.mark.soak
def test_a_search_opens_at_its_highlighted_hit_and_the_list_keeps_its_place(visit, daemon, api):
    session_id = api.invoke("長" * 120)["session_id"]
    api.invoke(script(Say("Ein Tee **ÜBER** Nacht")), session_id=session_id)
    for number in range(45):
        api.invoke(f"Filler {number}", session_id=session_id)
    for number in range(45):
        api.post("/sessions", 201, title=f"Newer {number}")
    page = visit(daemon, f"/chat/{session_id}")
    expect(page.locator(".session[aria-current]")).to_contain_text("長" * 79 + "…")
    low = page.get_by_role("link", name="Newer 6 ")
    low.click()
    expect(page.get_by_role("heading", name="Newer 6")).to_be_visible()
    expect(low).to_be_in_viewport()

    page.get_by_label("Search sessions").fill("über")
    expect(page.locator(".session")).to_have_count(1)
    page.locator(".session").click()
    expect(page.locator(".prose", has_text="Ein Tee")).to_be_in_viewport()
    assert page.evaluate("[...CSS.highlights.get('hit')].map(String)") == ["ÜBER"]
