"""`GET /files/{id}`, and the links to it."""

import inspect
import json
import re

import httpx2
import pytest

from tests.support import reports
from tests.support.daemon import DEADLINE
from tests.support.upstream import Call, Output, Say, script

KEYS = {name: f"{name}-key-0123456789abcdef0123456789" for name in ("ann", "bob")}
MANIFEST = {
    "model_variants": {"house": {"identifier": "openai:desk", "base_url": "${UPSTREAM_URL}"}},
    "server": {"auth": {"api_keys": [{"key": key, "user": user} for user, key in KEYS.items()]}},
    "responses": {"Verdict": {"response_schema": {"type": "inline", "fields": {"ok": {"type": "bool"}}}}},
    "agents": {
        "desk": {"model": "house", "tools": ["reports.custom"]},
        "judge": {"model": "house", "tools": ["reports.sales"], "output_type": "Verdict"},
    },
}


@pytest.fixture(scope="module")
def daemon(start_module_daemon):
    files = {"reports.py": inspect.getsource(reports)}
    return start_module_daemon(json.dumps(MANIFEST), "--protocol", "openai", files=files)


def chat(daemon, agent, *steps):
    body = {"model": agent, "messages": [{"role": "user", "content": script(*steps)}]}
    response = httpx2.post(f"{daemon.url}/v1/chat/completions", json=body, auth=("", KEYS["ann"]), timeout=DEADLINE)
    return response.json()["choices"][0]["message"]


def link_to(daemon, media_type, name):
    text = chat(daemon, "desk", Call("custom", media_type=media_type, name=name), Say("Done."))["content"]
    return re.fullmatch(r"Done\.\n\n\[(.+)\]\((\S+)\)", text).groups()


def test_a_link_opens_for_its_owner_alone_and_a_browser_is_asked_for_the_key(daemon):
    _, url = link_to(daemon, "text/csv", "sales.csv")
    assert url.startswith(f"{daemon.url}/files/file_")
    own = httpx2.get(url, auth=("", KEYS["ann"]))
    assert (own.content, own.headers["content-type"]) == (b"x" * 8, "text/csv")
    assert httpx2.get(url, auth=("", KEYS["bob"])).status_code == 404
    anonymous = httpx2.get(url)
    assert anonymous.status_code == 401
    assert any(challenge.startswith("Basic ") for challenge in anonymous.headers.get_list("www-authenticate"))
    assert httpx2.get(f"{daemon.url}/files/%00", auth=("", KEYS["ann"])).status_code == 404


@pytest.mark.parametrize("media_type", ["text/html", "image/svg+xml", "text/javascript"])
def test_a_page_cannot_run_and_its_name_stays_text(daemon, media_type):
    label, url = link_to(daemon, media_type, 'Mä"r;z](x)<b>\r\nx: y.html')
    assert label == r'Mä"r;z\](x)\<b\>x: y.html'
    headers = httpx2.get(url, auth=("", KEYS["ann"])).headers
    assert headers["content-disposition"] == (
        'attachment; filename="M__r_z__x__b_x_ y.html"; '
        "filename*=UTF-8''M%C3%A4%22r%3Bz%5D%28x%29%3Cb%3Ex%3A%20y.html"
    )
    assert (headers["content-type"], headers["x-content-type-options"]) == ("application/octet-stream", "nosniff")
    assert headers["content-security-policy"].startswith("sandbox")


def test_a_structured_answer_stays_json(daemon):
    message = chat(daemon, "judge", Call("sales"), Output({"ok": True}))
    assert json.loads(message["content"]) == {"ok": True}
    assert "[sales.csv](" in message["reasoning_content"]
