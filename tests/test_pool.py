"""The pool as a Python program uses it."""

import pytest

import agentpool
import agentpool_server
from agentpool import AgentPool, AgentPoolError, ManifestError, MessageNode
from tests.support import pool_fixtures
from tests.support.daemon import write_manifest
from tests.support.runs import text_in

config, open_pool, pool = pool_fixtures.config, pool_fixtures.open_pool, pool_fixtures.pool


async def test_a_custom_node_is_run_and_stored_like_any_other(open_pool):
    class Shout(MessageNode[str, str]):
        async def process(self, turn):
            return f"{turn.input.text.upper()} ({len(turn.transcript.messages)})"

    pool = await open_pool(Shout("shout"), manifest=None)
    assert text_in([event async for event in pool["shout"].run_stream("hi", session_id="s")]) == "HI (1)"
    assert (await pool["shout"].run("again", session_id="s")).content == "AGAIN (3)"


async def test_misuse_is_explained(config):
    pool = AgentPool(config)
    with pytest.raises(AgentPoolError, match=r"no agent or team 'dsek'\. Available: desk"):
        pool["dsek"]
    with pytest.raises(AgentPoolError, match="async with"):
        await pool["desk"].run("hi")
    async with pool:
        with pytest.raises(AgentPoolError, match="nothing to answer"):
            await pool["desk"].run(" ")


def test_everything_that_cannot_be_built_is_reported_at_its_line(tmp_path, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    manifest = """\
    agents:
      a:
        model: anthropic:claude-sonnet-4-5
        tools:
          - shop.missing
          - shop.refund
          - shop.refund
    """
    with pytest.raises(ManifestError) as raised:
        AgentPool(write_manifest(tmp_path, manifest))
    found = {problem.line: problem.message for problem in raised.value.problems}
    assert sorted(found) == [3, 5, 7]
    assert "ANTHROPIC_API_KEY" in found[3]


@pytest.mark.parametrize("package", [agentpool, agentpool_server])
def test_every_public_name_can_be_imported(package):
    assert all(getattr(package, name) for name in package.__all__)
