"""The manual's examples work, and its links lead somewhere."""

import ast
import inspect
import re
from pathlib import Path

import pytest

from tests.support.daemon import write_manifest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


async def test_the_python_examples_run(tmp_path, monkeypatch, capsys):
    page = ROOT / "docs/python.md"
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
