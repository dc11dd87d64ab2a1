"""The toolsets `code`, `search` and `agent_cli`, and a node's event handlers."""

import logging
import sys
from urllib.parse import parse_qs

import pytest
from ddgs.engines.duckduckgo import Duckduckgo

from agentpool import AgentPool
from agentpool.build.registry import catalogue_of
from agentpool.errors import ManifestError
from agentpool.interrupts import Answer
from agentpool.requests import Caller
from tests.support.daemon import write_manifest
from tests.support.runs import LOCAL
from tests.support.site import Site
from tests.support.tool_calls import answer, result_of, results_of, waiting
from tests.support.upstream import Call

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: very-secret-key}
skills: [library]
agents:
  desk:
    model: house
    event_handlers: [detailed]
    tools: [{type: code}, {type: search, max_results: 2}, {type: skills}, {type: subagent, agents: [echo]},
            {type: agent_cli, agents: [lead]}, {type: subagent, enabled: false}]
  lead:
    model: house
    description: Knows everyone.
    event_handlers: [simple]
    tools: [{type: agent_management}]
  echo: {model: scripted}
  overlapping:
    model: house
    tools: [{type: read}, {type: bash}, {type: code, read_only: true}]
    toolsets: [{type: file_access}, {type: process_management}]
"""
UNTIDY = "import os\ndef main( ):\n  return 'x'\n"
FILES = {
    "app.py": UNTIDY,
    "broken.py": "def (\n",
    "ruff.toml": "fix-only = true\nforce-exclude = true\nexclude = ['app.py']\n[format]\nquote-style = 'single'\n",
    "server.go": "func (s *Server) main() {}\n// the func main is above\nmain()\n",
    "library/tea/SKILL.md": "---\ndescription: How to brew tea.\n---\nSteep it.\n",
}
PAGE = '<div class="result__body"><h2>Tea {0}</h2><a href="https://example.com/{0}">About <b>tea</b></a></div>'


@pytest.fixture
def config(tmp_path):
    return write_manifest(tmp_path, MANIFEST, FILES)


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


async def test_a_search_gives_pages_and_tells_a_refusal_from_finding_nothing(pool):
    found, nothing, refused = await results_of(pool, *(Call("websearch", query=q) for q in ("tea & blå", "x", "again")))
    assert found.content == "Tea 0\nhttps://example.com/0\nAbout tea\n\nTea 1\nhttps://example.com/1\nAbout tea"
    assert (nothing.outcome, nothing.content) == ("success", "Nothing was found.")
    assert (refused.outcome, "refused" in refused.content) == ("failed", True)


async def test_no_query_leaves_before_its_approval_or_for_a_basic_caller(config, engine):
    config.write_text(config.read_text().replace("max_results: 2", "requires_confirmation: true"))
    async with AgentPool(config) as pool:
        (approval,) = await waiting(pool, Call("websearch", query="x"))
        denied = await result_of(pool, Call("websearch", query="x"), caller=Caller("guest", roles=("basic",)))
        assert ("permission level" in denied.content, engine.requests) == (True, [])
        await answer(pool, {approval.id: Answer(approved=True)})
    assert len(engine.requests) == 1


@pytest.mark.parametrize(("module", "extra"), [("ddgs.engines.duckduckgo", "search"), ("ruff", "code")])
def test_a_missing_extra_is_named_at_the_toolsets_line(config, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ManifestError, match=rf":9:\d+: error: this toolset needs the '{extra}' extra; run: .*install"):
        AgentPool(config)


async def test_code_is_checked_and_searched_without_a_change(pool, folder):
    files = ("app.py", "broken.py", "server.go", "gone.py", "../outside.py")
    calls = [Call("check_code", filePath=name) for name in files]
    untidy, broken, *refused, defined = await results_of(pool, *calls, Call("find_definition", name="main"))
    assert "1:8: F401 `os` imported but unused" in untidy.content
    assert "syntax" in broken.content
    assert [result.outcome for result in refused] == ["failed"] * 3
    assert defined.content == "app.py:2: def main( ):\nserver.go:1: func (s *Server) main() {}"
    assert (folder / "app.py").read_text() == UNTIDY


async def test_formatting_shows_its_diff_and_waits_for_approval(pool, folder):
    tidy = "import os\n\n\ndef main():\n    return 'x'\n"
    (approval,) = await waiting(pool, Call("format_code", filePath="app.py"))
    assert (approval.preview[0].new, (folder / "app.py").read_text()) == (tidy, UNTIDY)
    (result,) = await answer(pool, {approval.id: Answer(approved=True)})
    assert (result.changes, (folder / "app.py").read_text()) == (approval.preview, tidy)
    again, broken = await results_of(pool, *(Call("format_code", filePath=name) for name in ("app.py", "broken.py")))
    assert ("formatted already" in again.content, "syntax error" in broken.content) == (True, True)


async def test_formatting_leaves_a_file_that_changed_while_its_approval_was_open(pool, folder):
    (approval,) = await waiting(pool, Call("format_code", filePath="app.py"))
    (folder / "app.py").write_text("x=1\n")
    (result,) = await answer(pool, {approval.id: Answer(approved=True)})
    assert (result.outcome, (folder / "app.py").read_text()) == ("failed", "x=1\n")


async def test_ruffs_settings_cannot_quote_a_hidden_file(pool, folder):
    (folder / ".env").write_text("SHOP_PIN=four five")
    (folder / "ruff.toml").write_text("extend = '.env'")
    result = await result_of(pool, Call("check_code", filePath="app.py"))
    assert (result.outcome, "four" in result.content) == ("failed", False)


async def test_an_agent_lists_and_runs_only_the_nodes_that_it_may_use(pool):
    listed, ran = await results_of(pool, Call("list_agents"), Call("delegate", agent="overlapping", prompt="hi"))
    assert (listed.content, ran.outcome) == ("echo\nlead: Knows everyone.", "failed")
    limited = Caller("guest", agents=("lead", "echo"))
    calls = Call("list_agents"), Call("delegate", agent="echo", prompt="hi")
    listed, ran = await results_of(pool, *calls, node="lead", caller=limited)
    assert (listed.content, ran.outcome, "hi" in ran.content) == ("echo", "success", True)
    assert "list_agents" not in [entry.name for entry in await catalogue_of(pool.get_context()).entries(LOCAL)]


def test_toolsets_may_overlap_unless_their_options_differ(config):
    names = [tool.name for tool in AgentPool(config)["overlapping"].tools]
    assert names == ["bash", "check_code", "find_definition", "read", "list", "glob", "grep", "write", "edit"]
    config.write_text(config.read_text().replace("{type: bash}", "{type: bash, requires_confirmation: false}"))
    with pytest.raises(ManifestError, match="already has a tool named 'bash'"):
        AgentPool(config)


async def test_event_handlers_log_the_work_of_their_own_node(config, caplog):
    caplog.set_level(logging.INFO, "agentpool.build.extensions")
    async with AgentPool(config) as pool:
        await results_of(pool, Call("skill", name="tea"), Call("skill", name="very-secret-key"))
        await results_of(pool, Call("list_agents"), node="lead")
        await pool["echo"].run("hi")
    lines = [record.getMessage() for record in caplog.records if record.name == "agentpool.build.extensions"]
    assert [line.partition(" in run_")[0] for line in lines] == [
        "desk called skill (success)",
        "desk called skill (failed)",
        "desk answered",
        "lead called list_agents (success)",
        "lead answered",
    ]
    assert ("-> 'Steep it.'" in lines[0], "[redacted]" in lines[1], "very-secret" in str(lines)) == (True, True, False)
    assert ":" not in lines[3]


@pytest.mark.parametrize("call", [Call("skill", name='pass"word\\å'), Call("x\x1b[2J\nforged")], ids=["secret", "name"])
async def test_a_model_can_put_neither_a_secret_nor_a_control_character_in_the_log(config, caplog, monkeypatch, call):
    monkeypatch.setenv("SHOP_PASSWORD", 'pass"word\\å')
    caplog.set_level(logging.INFO, "agentpool.build.extensions")
    async with AgentPool(config) as pool:
        await results_of(pool, call)
    line = next(record.getMessage() for record in caplog.records if record.name == "agentpool.build.extensions")
    arguments = line.partition(" -> ")[0]
    assert ("desk called" in arguments, "word" in arguments, line.isprintable()) == (True, False, True)


async def test_a_skill_beside_the_manifest_does_not_give_the_manifest_away(config):
    config.write_text(config.read_text().replace("skills: [library]", "skills: [.]"))
    (config.parent / "SKILL.md").write_text("---\nname: shop\ndescription: How to sell.\n---\nSmile.\n")
    async with AgentPool(config) as pool:
        main, manifest = await results_of(pool, *(Call("skill", name="shop", file=f) for f in (None, config.name)))
        assert [resource.name for resource in await pool["desk"].resources.list_resources()] == ["shop/SKILL.md"]
    assert (main.content, manifest.outcome, "very-secret" in manifest.content) == ("Smile.", "failed", False)


def test_a_toolset_may_be_listed_twice_as_when_a_manifest_inherits_it(config):
    heir = config.with_name("heir.yml")
    again = "{type: code}, {type: search, max_results: 2}, {type: skills}"
    heir.write_text(f"INHERIT: {config.name}\nagents: {{desk: {{tools: [{again}]}}}}")
    first, second = ([tool.name for tool in AgentPool(path)["desk"].tools] for path in (config, heir))
    assert first == second
