import pytest

from agentpool import AgentPool, RunError
from tests.support.daemon import write_manifest
from tests.test_docs import ROOT, blocks


async def test_the_manuals_middleware_works(tmp_path, capsys):
    page = ROOT / "docs/guides/middleware.md"
    config = write_manifest(tmp_path, blocks(page, "yaml")[0], {"guards.py": blocks(page, "python")[0]})
    async with AgentPool(config) as pool:
        assert (await pool["desk"].run("hi")).content.endswith("hi\n\nThe desk")
        with pytest.raises(RunError, match="leave passwords out"):
            await pool["desk"].run("my password")
    assert "local used" in capsys.readouterr().out
