import ast
import re
from pathlib import Path

import pytest

from agentpool import AgentPool

PAGE = (Path(__file__).parents[2] / "docs/guides/teams.md").read_text(encoding="utf-8")


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("manifest", examples("yaml"), ids=["teams", "graph", "connections", "delegation", "handoffs"])
def test_each_manifest_in_the_manual_builds(tmp_path, manifest):
    (tmp_path / "agents.yml").write_text(manifest)
    assert AgentPool(tmp_path / "agents.yml").manifest.warnings == ()


async def test_the_python_example_in_the_manual_runs(tmp_path, monkeypatch):
    (tmp_path / "agents.yml").write_text(examples("yaml")[0])
    monkeypatch.chdir(tmp_path)
    names = {}
    await eval(compile(examples("python")[0], "teams.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    assert (len(names["facts"].content), len(names["both"].messages)) == (2, 2)
