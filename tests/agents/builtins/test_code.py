"""The toolset `code`."""

import pytest

from agentpool.interrupts import Answer
from tests.support.daemon import write_manifest
from tests.support.tool_calls import answer, result_of, results_of, waiting
from tests.support.upstream import Call

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: very-secret-key}
agents:
  desk: {model: house, tools: [{type: code}]}
"""
UNTIDY = "import os\ndef main( ):\n  return 'x'\n"
FILES = {
    "app.py": UNTIDY,
    "broken.py": "def (\n",
    "ruff.toml": "fix-only = true\nforce-exclude = true\nexclude = ['app.py']\n[format]\nquote-style = 'single'\n",
    "server.go": "func (s *Server) main() {}\n// the func main is above\nmain()\n",
}


@pytest.fixture
def config(tmp_path):
    return write_manifest(tmp_path, MANIFEST, FILES)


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
