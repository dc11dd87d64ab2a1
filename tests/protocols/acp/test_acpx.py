"""acpx, a headless editor, starts `agentpool attach` as its agent."""

import json
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.acp_client import check_messages
from tests.support.daemon import AGENTPOOL, DEADLINE, child_env, wait_until
from tests.support.programs import NODE, NODE_FOLDER
from tests.support.upstream import Call, Hold, Say, script

pytestmark = pytest.mark.slow


@pytest.fixture
def acpx(daemon, tmp_path):
    """Runs acpx in a temporary folder and home, and returns its exit status and output."""
    agent = shlex.join([AGENTPOOL, "attach", daemon.url])
    command = [NODE, NODE_FOLDER / "node_modules/.bin/acpx", "--agent", agent, "--format", "json", "--json-strict"]

    def run(*args):
        options = {"cwd": tmp_path, "env": child_env({"HOME": str(tmp_path)}), "timeout": DEADLINE}
        done = subprocess.run([*command, "--ttl", "1", *args], input="", capture_output=True, text=True, **options)
        return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]

    yield run
    wait_until(lambda: not keepers(tmp_path))


def keepers(home):
    """The locks of the processes that acpx leaves behind to keep a session open for `--ttl` seconds."""
    return list(home.glob(".acpx/queues/*.lock"))


def checked(messages):
    """acpx prints both directions, whose ids overlap: a response is to the latest open request with its id."""
    asked = []
    for message in messages:
        if "method" in message:
            check_messages([message], [])
            asked += [message] if "id" in message else []
        else:
            request = next(request for request in reversed(asked) if request["id"] == message["id"])
            asked.remove(request)
            check_messages([message], [request])
    return messages


def said(messages):
    updates = [message["params"]["update"] for message in messages if message.get("method") == "session/update"]
    return "".join(u["content"]["text"] for u in updates if u["sessionUpdate"] == "agent_message_chunk")


@pytest.mark.soak
def test_acpx_allows_a_write_and_a_command_and_carries_them_out(acpx, tmp_path):
    steps = Call("write", filePath="a.txt", content="hello"), Call("bash", command="cat a.txt"), Say("{result}")
    status, messages = acpx("--approve-all", "exec", script(*steps))
    assert (status, said(checked(messages)), (tmp_path / "a.txt").read_text()) == (0, "hello", "hello")
    assert {"session/request_permission", "fs/write_text_file", "terminal/create"} <= {
        m.get("method") for m in messages
    }


@pytest.mark.soak
def test_acpx_denies_a_command(acpx, tmp_path):
    status, messages = acpx("--deny-all", "exec", script(Call("bash", command="touch a.txt"), Say("not run")))
    assert (status, said(checked(messages)), (tmp_path / "a.txt").exists()) == (5, "not run", False)


@pytest.mark.soak
def test_acpx_cancels_a_turn_and_reloads_the_session(acpx, upstream, tmp_path):
    assert acpx("sessions", "new")[0] == 0
    with ThreadPoolExecutor() as background:
        turn = background.submit(acpx, "prompt", first := script(hold := Hold()))
        wait_until(lambda: upstream.is_holding(hold) or turn.done())
        assert acpx("cancel")[0] == 0
        status, messages = turn.result()
    assert (status, checked(messages)[-1]["result"]["stopReason"]) == (0, "cancelled")
    wait_until(lambda: not keepers(tmp_path))
    status, messages = acpx("prompt", second := script(Say("back")))
    assert (status, said(checked(messages))) == (0, "back")
    methods = {message.get("method") for message in messages}
    assert methods & {"session/load", "session/resume"} and "session/new" not in methods
    assert first in [message["content"] for message in upstream.requests_for(second)[0].messages]
