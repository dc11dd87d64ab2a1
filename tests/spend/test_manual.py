"""The manual's budget and its reports, as they are written."""

import httpx2
import pytest

from tests.manual.examples import examples, sh


@pytest.mark.soak
def test_the_manuals_budget_is_reported(start_daemon, upstream):
    manifest = next(block for block in examples("limits", "yaml") if "budgets" in block)
    daemon = start_daemon(manifest, "--protocol", "rest", env={"MODEL_URL": upstream.url})
    run = httpx2.post(f"{daemon.url}/api/v1/agents/desk/invoke", json={"input": "Hello"}, timeout=60).json()
    [commands] = examples("limits", "sh")
    printed = " ".join(sh(commands.replace("2026-12-01", "2020-01-01"), daemon.folder, daemon).split())
    for expected in (
        "local 1 10 5 0.000006",
        "user local 5.0 day 0.000006",
        run["run_id"],
        ",qwen3,1,10,5,0,0.000006,",
    ):
        assert expected in printed
