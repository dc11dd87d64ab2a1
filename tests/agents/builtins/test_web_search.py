"""The toolset `search`."""

from urllib.parse import parse_qs

import pytest
from ddgs.engines.duckduckgo import Duckduckgo

from agentpool import AgentPool, Caller
from agentpool.interrupts import Answer
from tests.support.daemon import write_manifest
from tests.support.site import Site
from tests.support.tool_calls import answer, result_of, results_of, waiting
from tests.support.upstream import Call

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: very-secret-key}
agents:
  desk: {model: house, tools: [{type: search, max_results: 2}]}
"""
PAGE = '<div class="result__body"><h2>Tea {0}</h2><a href="https://example.com/{0}">About <b>tea</b></a></div>'


@pytest.fixture
def config(tmp_path):
    return write_manifest(tmp_path, MANIFEST)


@pytest.fixture(autouse=True)
def engine(monkeypatch):
    """A stand-in for DuckDuckGo."""

    def results(request):
        [query] = parse_qs(request.content.decode())["q"]
        pages = "".join(map(PAGE.format, range(3))) if query == "tea & blå" else "<p>No results.</p>"
        return 202 if query == "again" else 200, pages.encode(), {"Content-Type": "text/html"}

    with Site(results) as site:
        monkeypatch.setattr(Duckduckgo, "search_url", site.url)
        yield site


async def test_a_search_returns_pages_and_reports_a_refusal_as_a_failure(pool):
    found, nothing, refused = await results_of(pool, *(Call("websearch", query=q) for q in ("tea & blå", "x", "again")))
    assert found.content == "Tea 0\nhttps://example.com/0\nAbout tea\n\nTea 1\nhttps://example.com/1\nAbout tea"
    assert (nothing.outcome, nothing.content) == ("success", "Nothing was found.")
    assert (refused.outcome, "refused" in refused.content) == ("failed", True)


async def test_no_query_is_sent_before_its_approval_or_for_a_basic_caller(config, engine):
    config.write_text(config.read_text().replace("max_results: 2", "requires_confirmation: true"))
    async with AgentPool(config) as pool:
        (approval,) = await waiting(pool, Call("websearch", query="x"))
        denied = await result_of(pool, Call("websearch", query="x"), caller=Caller("guest", roles=("basic",)))
        assert ("permission level" in denied.content, engine.requests) == (True, [])
        await answer(pool, {approval.id: Answer(approved=True)})
    assert len(engine.requests) == 1
