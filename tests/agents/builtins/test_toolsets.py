"""Which tools the entries in a manifest give."""

import sys
from pathlib import Path

import pytest

from agentpool import AgentPool
from agentpool.errors import ManifestError
from agentpool.interrupts import Answer
from tests.support.daemon import write_manifest
from tests.support.runs import LOCAL
from tests.support.tool_calls import answer, waiting
from tests.support.upstream import Call

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: very-secret-key}
agents:
  desk:
    model: house
    tools: [{type: code}, {type: search, max_results: 2}, {type: skills}]
  overlapping:
    model: house
    tools: [{type: read}, {type: bash}, {type: code, read_only: true}]
    toolsets: [{type: file_access}, {type: process_management}]
"""


@pytest.fixture
def bundled(tmp_path):
    return write_manifest(tmp_path, MANIFEST)


@pytest.mark.parametrize(("module", "extra"), [("ddgs.engines.duckduckgo", "search"), ("ruff", "code")])
def test_a_missing_extra_is_named_at_the_toolsets_line(bundled, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ManifestError, match=rf":7:\d+: error: this toolset needs the '{extra}' extra; run: .*install"):
        AgentPool(bundled)


def test_toolsets_may_overlap_unless_their_options_differ(bundled):
    names = [tool.name for tool in AgentPool(bundled)["overlapping"].tools]
    assert names == ["bash", "check_code", "find_definition", "read", "list", "glob", "grep", "write", "edit"]
    bundled.write_text(bundled.read_text().replace("{type: bash}", "{type: bash, requires_confirmation: false}"))
    with pytest.raises(ManifestError, match="already has a tool named 'bash'"):
        AgentPool(bundled)


def test_a_toolset_may_be_listed_twice_as_when_a_manifest_inherits_it(bundled):
    heir = bundled.with_name("heir.yml")
    again = "{type: code}, {type: search, max_results: 2}, {type: skills}"
    heir.write_text(f"INHERIT: {bundled.name}\nagents: {{desk: {{tools: [{again}]}}}}")
    first, second = ([tool.name for tool in AgentPool(path)["desk"].tools] for path in (bundled, heir))
    assert first == second


async def test_single_tools_give_only_themselves(pool):
    assert [tool.name for tool in pool["single"].tools] == ["read", "grep", "list", "bash"]


def test_a_folder_that_does_not_exist_is_a_mistake_in_the_manifest(config):
    text = config.read_text().replace("drain_timeout: 0", "roots: [nowhere]")
    config.write_text(text.replace("- type: skills", "- {type: skills, paths: [lost]}"))
    with pytest.raises(ManifestError) as raised:
        AgentPool(config)
    assert ["there is no folder" in problem.message for problem in raised.value.problems] == [True, True]


async def test_the_coder_manifest_edits_a_project_once_that_is_approved(tmp_path, upstream, monkeypatch):
    monkeypatch.setenv("AGENTPOOL_MODEL", "openai-chat:desk")
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    async with AgentPool(Path(__file__).parents[3] / "configs/coder.yml", db="memory") as pool:
        session = await pool.service.sessions.create(LOCAL, cwd=str(tmp_path))
        steps = Call("write", filePath="a.txt", content="made"), Call("read", filePath="a.txt")
        (approval,) = await waiting(pool, *steps, node="coder", session=session.id)
        _, read = await answer(pool, {approval.id: Answer(approved=True)})
        assert [tool.name for tool in pool["explorer"].tools] == ["read", "list", "glob", "grep"]
    assert (read.content, (tmp_path / "a.txt").read_text()) == ("1\tmade", "made")
