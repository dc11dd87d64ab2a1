"""Typed work is neither lost nor sent twice."""

import uuid

import pytest
from playwright.sync_api import expect

from tests.protocols.studio.conftest import go, say

pytestmark = pytest.mark.slow


@pytest.mark.soak
def test_a_draft_outlasts_a_reload_and_a_lost_response_runs_it_once(visit, daemon, api, upstream):
    text = f'{{ "2": "{uuid.uuid4().hex}",  "1": 1.50 }}'
    page = visit(daemon, "/chat", allow="net::ERR_")
    page.get_by_label("Message").fill(text)
    page.get_by_label("Agent").select_option("watch")
    page.locator("input[type=file]").set_input_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"oolong"})
    expect(page.locator(".chip")).to_have_text("a.txt")

    page.route("**/invoke", lambda route: (route.fetch(), route.abort()), times=1)
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("alert")).to_contain_text("it will not run twice")
    page.reload()
    expect(page.get_by_label("Message")).to_have_value(text)
    expect(page.get_by_label("Agent")).to_have_value("watch")
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("button", name="Good answer")).to_be_visible()
    [request] = upstream.requests_for(text)
    assert (request.model, "oolong" in request.prompt) == ("other", True)

    go(page, "/chat")
    expect(page.get_by_role("heading", name="New chat")).to_be_visible()
    expect(page.get_by_label("Message")).to_have_value("")
    expect(page.locator(".chip")).to_have_count(0)


@pytest.mark.soak
def test_limits_are_told_in_plain_words(visit, daemon):
    page = visit(daemon, "/chat", allow="status of 413")
    large = {"name": "large.txt", "mimeType": "text/plain", "buffer": b"x" * 900_000}
    page.locator("input[type=file]").set_input_files(large)
    expect(page.locator(".chip")).to_have_text("large.txt")
    say(page, "Read this")
    expect(page.get_by_role("alert")).to_contain_text("over the limit of 1 MiB")
