"""Files that callers give by URL. Only this module's own loopback server is ever connected to."""

import threading
import uuid
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import httpx2
import pytest

from agentpool import AgentPool
from agentpool.errors import InvalidRequest
from agentpool.urls import UrlScreen
from agentpool_server import create_app
from tests.support.daemon import write_manifest
from tests.support.upstream import Call, Say, script

MANIFEST = """
server: {allow_private_urls: %s}
agents:
  desk:
    model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: x}
    tools: [{import_path: shop.refund, requires_confirmation: true}]
"""


class Page(SimpleHTTPRequestHandler):
    def guess_type(self, path):
        return "text/plain; charset=utf-8"

    def log_message(self, *_):
        self.server.visits.append(self.path)


@pytest.fixture
def site(tmp_path):
    for name in "note.txt", "note":
        (tmp_path / name).write_text("the linked words", encoding="utf-8")
    with HTTPServer(("127.0.0.1", 0), partial(Page, directory=tmp_path)) as site:
        site.url, site.visits = f"http://127.0.0.1:{site.server_port}", []
        thread = threading.Thread(target=site.serve_forever, args=(0.02,))
        thread.start()
        yield site
        site.shutdown()
        thread.join()


@pytest.fixture
async def http(request, tmp_path):
    pool = AgentPool(write_manifest(tmp_path, MANIFEST % request.param), db="memory")
    app = create_app(pool, protocols=["openai", "agui", "a2a", "rest"])
    transport = httpx2.ASGITransport(app)
    async with (
        app.router.lifespan_context(app),
        httpx2.AsyncClient(transport=transport, base_url="http://localhost") as http,
    ):
        yield http


def agui(kind, url, text="Look"):
    content = [{"type": "text", "text": text}, {"type": kind, "source": {"type": "url", "value": url}}]
    return {"threadId": uuid.uuid4().hex, "runId": "r", "messages": [{"id": "m", "role": "user", "content": content}]}


def agui_file(url, text="Look"):
    return "/agui/desk", agui("document", url, text)


def a2a_file(url, text="Look"):
    message = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [{"text": text}, {"url": url}]}
    return "/a2a/desk/rest/message:send", {"message": message}


def responses_file(url, text="Look"):
    content = [{"type": "input_text", "text": text}, {"type": "input_file", "file_url": url}]
    return "/v1/responses", {"model": "desk", "input": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    "host",
    [
        *("127.0.0.1", "10.1.2.3", "[::1]", "[::ffff:10.0.0.1]", "2130706433", "0x7f.1", "127.1", "%31%30.0.0.1"),
        *("localhost", "LocalHost.", "a.localhost", "printer.local", "db.internal", "intranet", "10.0.0.1\\@a.example"),
    ],
)
def test_a_link_to_a_private_address_or_a_local_name_is_refused(host):
    with pytest.raises(InvalidRequest):
        UrlScreen(allow_private=False).check_link(f"http://{host}/cat.png")


def test_a_link_is_not_looked_up_and_private_ones_can_be_allowed():
    assert UrlScreen(allow_private=False).check_link("https://unheard-of.example/cat.png") is None
    assert UrlScreen(allow_private=True).check_link("http://localhost/cat.png") is None


@pytest.mark.parametrize("http", ["false"], indirect=True)
async def test_no_protocol_takes_a_private_url(http, site):
    url = f"{site.url}/note.txt"
    chat = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    later = [{"role": "assistant", "content": "Nice."}, {"role": "user", "content": "And?"}]
    items = [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]
    for path, body in (
        ("/v1/chat/completions", {"model": "desk", "messages": chat}),
        ("/v1/chat/completions", {"model": "desk", "messages": chat + later, "stream": True}),
        ("/v1/responses", {"model": "desk", "input": items}),
        ("/v1/conversations", {"items": items}),
        responses_file(url),
        ("/agui/desk", agui("image", url)),
        agui_file(url),
        a2a_file(url),
    ):
        response = await http.post(path, json=body)
        assert (response.status_code, "allow_private_urls" in response.text) == (400, True), (path, response.text)
    assert (site.visits, (await http.get("/api/v1/sessions")).json()["items"]) == ([], [])


@pytest.mark.parametrize("http", ["true"], indirect=True)
async def test_a_linked_document_is_fetched_once_and_a_missing_one_is_refused(http, site, upstream):
    body = agui("document", f"{site.url}/note.txt", prompt := script(Call("refund", order_id=1)))
    for _ in range(2):  # the second request is recognised as a retry, so it does not reject the approval
        assert '"type":"interrupt"' in (await http.post("/agui/desk", json=body)).text
    assert "the linked words" in str(upstream.requests_for(prompt)[0].messages)
    assert site.visits == ["/note.txt"]
    missing = await http.post("/agui/desk", json=agui("document", f"{site.url}/none.txt"))
    assert (missing.status_code, "answered 404" in missing.text) == (400, True)


@pytest.mark.parametrize("http", ["false", "true"], indirect=True)
@pytest.mark.parametrize("store", [False, True])
async def test_a_resent_message_that_was_refused_for_its_link_fails_no_later_turn(http, site, upstream, store):
    path, body = responses_file(f"{site.url}/none.txt")
    assert (await http.post(path, json=body)).status_code == 400
    for _ in range(2):
        body["input"].append({"role": "user", "content": (prompt := script(Say("Seen.")))})
        body["input"] += (await http.post(path, json={**body, "store": store})).json()["output"]
        shown = str(upstream.requests_for(prompt)[0].messages)
        assert ("You cannot see" in shown, site.url in shown) == (True, False)


@pytest.mark.parametrize("http", ["true"], indirect=True)
async def test_every_protocol_reads_a_url_in_the_same_way(http, site, upstream):
    async def seen(sending, url):
        path, body = sending(url, prompt := script(Say("Seen.")))
        response = await http.post(path, json=body)
        return str(upstream.requests_for(prompt)[0].messages) if response.is_success else response.text

    for sending in agui_file, a2a_file, responses_file:
        assert "the linked words" in await seen(sending, f"{site.url}/note")
        assert "the inline words" in await seen(sending, "data:text/plain,the%20inline%20words")
        assert f"{site.url}/cat.png" in await seen(sending, f"{site.url}/cat.png")
        assert "must start with data:" in await seen(sending, "note.txt")
    assert site.visits == ["/note"] * 3
