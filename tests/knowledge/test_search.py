"""Searching by words, on both databases, and the tool."""

import pytest

from agentpool import AgentPool, ManifestError
from agentpool.errors import InvalidRequest, NotFound
from agentpool.knowledge import ranking
from agentpool.requests import Caller
from tests.knowledge.conftest import search, sources
from tests.support.tool_calls import results_of
from tests.support.upstream import Call


async def test_any_question_in_any_script_is_plain_text(open_pool, store, handbook):
    texts = {
        "zh.md": "退货必须在三十天内完成。",
        "ja.md": "緑茶の送料は無料です。",
        "fr.md": "Le Café ouvre à midi.",
        "hi.md": "वापसी नीति",
    }
    for name, text in texts.items():
        (handbook / name).write_text(text, encoding="utf-8")
    pool = await open_pool(db=store.url)
    expected = {
        "What's the cost of shipping to NORWAY?": "shipping/costs.txt",
        "e-mail": "shipping/costs.txt",
        "returned\" OR NEAR(a.b* ^x:y) & !z | \\ '; --\0\ud800": "returns.md",
        "怎么退货": "zh.md",
        "送料はいくら": "ja.md",
        "茶": "ja.md",
        "cafe": "fr.md",
        "नीति": "hi.md",
    }
    assert {question: (await sources(pool, question))[0] for question in expected} == expected
    assert [await sources(pool, question) for question in ("", "?!", "salary", "x" * 2000)] == [[]] * 4
    with pytest.raises(InvalidRequest, match="2,000 characters"):
        await search(pool, "x" * 2001)


async def test_a_rare_word_counts_most_even_among_more_matches_than_are_ranked(open_pool, store, handbook, monkeypatch):
    monkeypatch.setattr(ranking, "MAX_RANKED", 20)
    monkeypatch.setattr(ranking, "CANDIDATES", 3)
    sections = [f"# {number}\n\n{('green green', 'black black')[number % 2]} kettle" for number in range(60)]
    (handbook / "many.md").write_text("\n".join([*sections, "# A\n\nmatcha kettle", "# B\n\ngreen black kettle"]))
    pool = await open_pool(db=store.url)
    assert [passage.section for passage in await search(pool, "green black matcha kettle", limit=2)] == ["A", "B"]
    assert (await search(pool, "green black"))[0].section == "B"


async def test_the_tool_cites_its_sources_and_searches_only_its_own_bases(open_pool, upstream):
    pool = await open_pool()
    calls = Call("search_knowledge", query="teapot"), Call("search_knowledge", query="salary in Norway")
    teapot, salary = await results_of(pool, *calls)
    assert "Returns and shipping rules" in str(upstream.requests[-1].body["tools"])
    assert teapot.content.startswith("From handbook/returns.md, Returns > Teapots:")
    assert [(p.base, p.source, p.page) for p in teapot.sources] == [("handbook", "handbook/returns.md", None)]
    assert teapot.sources[0].text.endswith("Return it within 30 days.")
    assert "sommelier" not in salary.content
    _, both = await results_of(pool, *calls, node="clerk")
    assert [passage.base for passage in both.sources] == ["payroll", "handbook"]


async def test_a_base_is_shown_only_through_an_agent_that_the_caller_may_use(open_pool, config):
    config.write_text(config.read_text().replace("payroll]}]", "payroll], permission_level: standard}]"))
    bases = (await open_pool()).service.knowledge
    visible = {agent: bases.names(Caller("ann", agents=(agent,))) for agent in ("desk", "office", "plain")}
    assert visible == {"desk": ["handbook"], "office": ["handbook", "payroll"], "plain": []}
    with pytest.raises(NotFound, match=r"Available: handbook\.$"):
        await bases.search(Caller("ann", roles=("basic",)), "payroll", "salary", 1)


async def test_a_language_has_its_own_word_endings(open_pool, config, handbook):
    (handbook / "de.md").write_text("Lieferungen an Häuser", encoding="utf-8")
    assert await sources(await open_pool(), "Haus") == []
    config.write_text(config.read_text().replace("scan_interval", "language: german, scan_interval"))
    assert await sources(await open_pool(), "Haus") == ["de.md"]


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("bases: [handbook]", "bases: [handbok]", "did you mean 'handbook'"),
        ("paths: [payroll]", "paths: [gone]", "there is no folder or file"),
        ("paths: [payroll]", "paths: payroll, language: germen", "did you mean 'german'"),
        ("paths: [payroll]", "paths: payroll, embedder: small", "neither local nor provider:model"),
        ("paths: [payroll]", "paths: payroll, embedder: 'openai:small'", "set OPENAI_API_KEY"),
        ("plain: {", "plain: {knowledge: [handbook], ", "type: knowledge"),
    ],
)
def test_a_mistake_in_the_manifest_names_its_fix(config, monkeypatch, old, new, advice):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(ManifestError, match=rf"agents.yml:\d+:\d+: error: .*{advice}"):
        AgentPool(config)
