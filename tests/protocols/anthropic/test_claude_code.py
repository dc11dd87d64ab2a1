"""Claude Code itself, with the manual's command. It has a home of its own, and no telemetry or updates."""

import json
import subprocess
import uuid

import httpx2
import pytest

from tests.manual.examples import examples
from tests.protocols.anthropic.conftest import KEY
from tests.support import shop
from tests.support.daemon import DEADLINE
from tests.support.programs import NODE, NODE_FOLDER, require
from tests.support.upstream import Call, ErrorChunk, Say, script

pytestmark = [pytest.mark.slow, pytest.mark.soak]

QUIET = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "DISABLE_TELEMETRY",
    "DISABLE_ERROR_REPORTING",
    "DISABLE_AUTOUPDATER",
)


class ClaudeCode:
    """One conversation, with a process for each turn."""

    def __init__(self, daemon, home):
        self.session = str(uuid.uuid4())
        self._daemon = daemon
        self._home = home
        self._option = "--session-id"

    def say(self, prompt):
        launcher = NODE_FOLDER / "node_modules/@anthropic-ai/claude-code/cli-wrapper.cjs"
        require(NODE_FOLDER / "node_modules/.bin/conformance", "scripts/test installs the npm clients")
        [command] = examples("anthropic", "sh")
        command = command.strip().replace("http://127.0.0.1:8000", self._daemon.url).replace("unused", KEY)
        command = command.replace("claude --model", '"$@" --model')
        arguments = NODE, launcher, "-p", prompt, "--output-format", "json", self._option, self.session
        self._option = "--resume"
        env = {"HOME": str(self._home), "PATH": "/usr/bin:/bin", **dict.fromkeys(QUIET, "1")}
        done = subprocess.run(
            ["sh", "-c", command, "sh", *arguments],
            cwd=self._home,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=3 * DEADLINE,
        )
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    def statuses(self):
        url, query = f"{self._daemon.url}/api/v1/runs", {"session_id": self.session}
        return [run["status"] for run in httpx2.get(url, params=query, headers={"x-api-key": KEY}).json()["items"]][
            ::-1
        ]


def test_it_runs_its_own_tool_and_answers_an_approval_in_one_session(daemon, upstream, tmp_path):
    claude, order = ClaudeCode(daemon, tmp_path), uuid.uuid4().int % 10**9
    (note := tmp_path / "note.txt").write_text("The kettle is on.")
    assert (
        "The kettle is on." in claude.say(first := script(Call("Read", file_path=str(note)), Say("{result}")))["result"]
    )
    assert "Approval needed" in claude.say(script(Call("refund", order_id=order), Say("{result}")))["result"]
    assert claude.say("approve")["result"] == f"refunded order {order}"
    claude.say(last := script(Say("Bye.")))
    seen = json.dumps(upstream.requests_for(last)[-1].messages)
    assert (seen.count(first), "Approval needed" in seen, "billing-header" in seen) == (1, False, False)
    assert (claude.statuses(), shop.ledger(daemon.folder).count(f"refund {order}")) == (["completed"] * 4, 1)


def test_it_reports_a_failed_run_and_does_not_repeat_it(daemon, tmp_path):
    claude = ClaudeCode(daemon, tmp_path)
    assert claude.say(script(Call("find_order", order_id=1), ErrorChunk("half an")))["is_error"]
    assert claude.statuses() == ["failed"]


def test_its_subagents_and_its_own_requests_stay_out_of_the_session(daemon, upstream, tmp_path):
    claude, task = ClaudeCode(daemon, tmp_path), script(Say("Nothing found."))
    search = Call("Agent", description="Search", prompt=task, subagent_type="general-purpose", run_in_background=False)
    assert "Nothing found." in claude.say(script(search, Say("{result}")))["result"]
    assert [message["role"] for message in upstream.requests_for(task)[0].messages] == ["system", "user"]
    asked = len(upstream.requests)
    claude.say("/compact")
    assert [request.tools for request in upstream.requests[asked:]] == [[]]
    assert claude.statuses() == ["completed"] * 2
