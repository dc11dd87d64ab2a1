"""The manual's links lead somewhere. `tests/manual/test_claims.py` says which tests run its examples."""

import ast
import inspect
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.daemon import write_manifest

ROOT = Path(__file__).parents[1]
GENERATED = [ROOT / "docs/reference/cli.md", ROOT / "docs/reference/manifest.md"]
PAGES = [ROOT / "README.md", *sorted(set((ROOT / "docs").rglob("*.md")).difference(GENERATED))]


def page_named(stem):
    (page,) = [page for page in PAGES if page.stem == stem]
    return page


def all_blocks(page):
    """The language and the text of each code block."""
    found = re.findall(r"^(`{3,})(\w*)\n(.*?)^\1$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [(language, text) for _, language, text in found]


def blocks(page, language):
    return [text for kind, text in all_blocks(page) if kind == language]


async def test_the_python_examples_run(tmp_path, monkeypatch, capsys):
    page = ROOT / "docs/reference/python.md"
    write_manifest(tmp_path, blocks(page, "yaml")[0])
    monkeypatch.chdir(tmp_path)
    for example in blocks(page, "python"):
        result = eval(compile(example, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})
        if inspect.isawaitable(result):
            await result
    printed = capsys.readouterr().out
    assert all(said in printed for said in ("You asked: And order 8?", "refunded order 7", "HELLO"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_target(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], path


@pytest.mark.slow
def test_the_site_builds_with_every_page_and_no_broken_link(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    assert "sandbox" in (tmp_path / "search/search_index.json").read_text(encoding="utf-8")


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in (ROOT / "docs").rglob("*.md") if f"({page.relative_to(ROOT)}" not in readme] == []


def test_the_first_page_names_every_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    table = page_named("index").read_text(encoding="utf-8").partition("| Extra |")[2]
    named = re.findall(r"`([\w-]+)`", " ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE)))
    assert sorted(named) == sorted(project["optional-dependencies"])


def test_the_architecture_names_every_package_of_the_library():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    names = [path.stem for path in (ROOT / "src/agentpool").glob("[a-z]*") if path.suffix in ("", ".py")]
    assert [name for name in names if not re.search(rf"`(agentpool\.)?{name}`", page)] == []


@pytest.mark.parametrize("name", ["architecture.md", "internals.md"])
def test_the_files_that_a_contributor_is_sent_to_exist(name):
    paths = re.findall(r"`(\w+/[\w/.]+|\w+\.py)`", (ROOT / "docs" / name).read_text(encoding="utf-8"))
    bases = ROOT, ROOT / "src/agentpool", ROOT / "src/agentpool_server"
    assert paths
    assert [path for path in paths if not any((base / path).exists() for base in bases)] == []
