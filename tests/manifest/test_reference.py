import re
import runpy
from pathlib import Path

import pytest

from agentpool.manifest import load_manifest
from agentpool.tools.openapi_document import read_document

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"


@pytest.fixture(scope="module")
def pages():
    return runpy.run_path(str(ROOT / "scripts" / "reference.py"))["pages"]()


def test_the_reference_is_what_the_code_gives(pages):
    stale = [path.name for path, text in pages.items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "run scripts/reference"


def test_each_link_within_a_reference_page_has_one_heading(pages):
    for text in pages.values():
        headings = [heading.lower().replace(" ", "-") for heading in re.findall(r"^## (.*)", text, re.MULTILINE)]
        assert len(headings) == len(set(headings))
        assert set(re.findall(r"\]\(#(.*?)\)", text)) <= set(headings)


@pytest.mark.parametrize("path", sorted(CONFIGS.rglob("*.y*ml")), ids=lambda path: str(path.relative_to(CONFIGS)))
def test_every_shipped_file_is_a_manifest_or_is_named_by_one(path):
    named = path.name != "agents.yml" and path.parent != CONFIGS
    manifest = load_manifest(path.with_name("agents.yml") if named else path, allow_unset=True)
    assert [warning for warning in manifest.warnings if "is not set" not in warning.message] == []
    if named:
        tools = [tool for owner in (manifest.catalogue, *manifest.agents.values()) for tool in owner.tools]
        config = next(tool for tool in tools if Path(getattr(tool, "spec", "")).name == path.name)
        assert read_document(config, manifest.folder)["paths"]
