"""The tutorial's own files and commands, in its order, from an empty folder."""

import re
import shlex

import httpx2
import pytest
from playwright.sync_api import expect

from tests.manual.examples import assert_shows, examples, sh
from tests.protocols.studio.elsewhere import browser, visit, window  # noqa: F401
from tests.support.daemon import DEADLINE, wait_until
from tests.support.programs import require


@pytest.mark.slow
def test_the_tutorial_can_be_followed(tmp_path, start_daemon, visit):  # noqa: F811
    require("curl", "the tutorial uses it")
    [tools], (manifest, team) = examples("tutorial", "python"), examples("tutorial", "yaml")
    ask, serve, refund, list_approvals, approve, ask_team = examples("tutorial", "sh")
    answer, question, waiting, refunded, letter = examples("tutorial", "text")
    folder = tmp_path / "empty"
    folder.mkdir()
    for text in (tools, manifest):
        (folder / re.match(r"# (\S+)", text)[1]).write_text(text, encoding="utf-8")
    assert sh(ask, folder) == answer

    _, _, config, *options = shlex.split(serve)
    daemon = start_daemon(folder / config, *options, env={"AGENTPOOL_LOCAL_ADMIN": "0"})
    assert_shows(question, sh(refund, folder, daemon))
    daemon.restart()
    listed = sh(list_approvals, folder)
    assert_shows(waiting, listed)
    assert sh(approve.replace("int_…", re.search(r"int_\w+", listed)[0]), folder) == refunded

    daemon.config.write_text(manifest + team, encoding="utf-8")
    wait_until(lambda: httpx2.get(f"{daemon.url}/api/v1/agents/support", timeout=DEADLINE).is_success)
    assert_shows(letter, sh(ask_team, folder, daemon))

    page = visit(daemon)
    page.get_by_role("link", name="Chat").click()
    page.get_by_role("link", name="Refund order 7").click()
    expect(page.get_by_text("Dear customer: Order 8 has shipped.").last).to_be_visible()
    page.get_by_label("Message").fill("Refund order 9")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Approve", exact=True)).to_be_visible()
    page.get_by_role("link", name="Inbox").click()
    expect(page.get_by_role("heading", name="Inbox")).to_be_visible()
    expect(page.get_by_role("button", name="Approve", exact=True)).to_be_visible()
