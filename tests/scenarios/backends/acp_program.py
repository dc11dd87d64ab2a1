"""A program on the official ACP SDK."""

import sys
from contextlib import nullcontext
from pathlib import Path

from tests.scenarios.backend import Backend

DESK = Path(__file__).parents[2] / "adapters" / "acp_programs" / "desk.py"
ENTRY = {"type": "acp", "command": sys.executable, "args": [str(DESK), "--load"], "max_processes": 2}

LACKS = {
    "test_an_approval_is_answered_after_a_restart_and_the_tool_runs_once": (
        "the permission request lives in the program, which ends with the daemon; ACP cannot take a prompt up again"
    )
}

BACKENDS = {"program": Backend(lambda _: nullcontext(ENTRY), lacks=LACKS)}
