"""A sample of Studio in a second browser."""

import pytest

from tests.protocols.studio.firefox import ENTER, HOME, start_firefox
from tests.protocols.studio.manifests import ACCOUNTS, ACCOUNTS_FILES
from tests.support.shop import ledger
from tests.support.upstream import Call, Say, script

pytestmark = pytest.mark.soak


def test_an_admin_signs_in_chats_approves_and_runs_the_pool_in_firefox(start_daemon, tmp_path_factory):
    daemon = start_daemon(ACCOUNTS, "--protocol", "studio", files=ACCOUNTS_FILES)
    with start_firefox(tmp_path_factory.mktemp("firefox")) as tab:
        tab.open(f"{daemon.url}/studio/#/chat?agent=desk")
        tab.type(".sign-in input", f"key-of-ops{ENTER}")
        tab.type(".composer textarea", script(Call("refund", order_id=7), Say("**done**: {result}")) + ENTER)
        tab.click("main button", "Approve")
        tab.find(".prose strong", "done")
        assert ledger(daemon.folder) == ["refund 7"]

        tab.click(".places a", "Runs")
        tab.click("tbody a")
        tab.find(".facts", "$0.40")

        tab.click(".places a", "Usage")
        tab.find("figcaption", "Whole period$0.40")
        tab.type(".plot", HOME)
        tab.find("figcaption", "$0.00")

        tab.click(".places a", "Keys")
        tab.click("button", "New key")
        tab.type("dialog input", f"cat{ENTER}")
        tab.find(".issued", "The key for cat")
        tab.click(".places a", "Audit log")
        tab.find("tbody", "key.created")

        tab.click(".places a", "Knowledge")
        tab.click("tbody a", "handbook")
        tab.find("h1", "Ready")
        tab.type("input[type=search]", f"teapot{ENTER}")
        tab.find("article", "You may return a teapot")
        assert tab.errors == []
