"""OpenCode's own clients."""

import asyncio
import json

import pytest

from tests.protocols.opencode.conftest import MANIFEST
from tests.protocols.opencode.terminal import attach
from tests.support import shop
from tests.support.acp_client import start_editor
from tests.support.daemon import wait_until
from tests.support.opencode import run_opencode
from tests.support.upstream import Call, Hold, Say, script

pytestmark = pytest.mark.slow


def test_the_sdk_prompts_streams_and_approves(daemon, node, tmp_path):
    prompt = script(Call("refund", order_id=70), Say("{result}"))
    assert json.loads(node("opencode.mjs", f"{daemon.url}/opencode", tmp_path, prompt).stdout) == {
        "directory": str(tmp_path),
        "answer": "desk says: hi",
        "streamed": "refunded order 70",
        "history": ["hi", "desk says: hi", prompt, "", "refunded order 70"],
        "error": "NotFoundError",
    }


def test_opencode_run_prints_the_answer(daemon, tmp_path):
    prompt = script(Call("find_order", order_id=7), Say("Good news: {result}"))
    done = run_opencode(tmp_path, "run", "--attach", f"{daemon.url}/opencode", prompt)
    assert (done.returncode, done.stdout.strip()) == (0, "Good news: order 7 has shipped"), done.stderr


async def begin_over_acp(daemon, prompt):
    async with start_editor(daemon.config) as editor:
        await (await editor.new_session()).prompt(prompt)


@pytest.mark.soak
async def test_the_terminal_ui_streams_edits_aborts_and_reopens_an_editors_session(daemon, upstream, tmp_path):
    await begin_over_acp(daemon, "Begun in the editor")
    await asyncio.to_thread(work_in_the_terminal, daemon, upstream, tmp_path)


def work_in_the_terminal(daemon, upstream, home):
    (file := daemon.folder / "greeting.txt").write_text("good morning\n")
    title = "Started in the terminal"
    with attach(home, f"{daemon.url}/opencode") as terminal:
        terminal.see("Ask anything", "own model")
        terminal.enter(f"{title} " + script(hold := Hold("The tide is", " coming in.")))
        assert "coming in" not in terminal.see("The tide is")
        upstream.release(hold)
        terminal.see("The tide is coming in.")

        terminal.enter(script(Call("edit", filePath=file.name, oldString="morning", newString="night"), Say("Edited.")))
        terminal.see("Permission required", "Edit greeting.txt", "good night", "Allow once")
        assert file.read_text() == "good morning\n"
        terminal.press("Enter")
        terminal.see("Edited.")
        assert file.read_text() == "good night\n"

        terminal.enter(script(hold := Hold("Still thinking")))
        terminal.see("Still thinking", "esc interrupt")
        terminal.press("Escape")
        terminal.see("again to interrupt")
        terminal.press("Escape")
        terminal.see("interrupted")
        wait_until(lambda: upstream.hung_up(hold))

        terminal.press("C-x", "n")
        terminal.see("Ask anything")
        terminal.press("C-x", "l")
        terminal.see("Sessions", title, "Begun in the editor")
        terminal.press("-l", "in the editor")
        terminal.lose_sight_of(title)
        terminal.press("Enter")
        terminal.see("desk says: Begun in the editor")


@pytest.mark.soak
def test_the_terminal_ui_runs_commands_attaches_asks_delegates_undoes_and_forks(daemon, upstream, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "tides.txt").write_text("high water at noon\n")
    with attach(tmp_path, f"{daemon.url}/opencode", "--dir", str(folder)) as terminal:
        terminal.see("Ask anything", "own model")
        terminal.enter("/review the plan")
        terminal.see("desk says: Review the plan closely.")

        terminal.press("-l", "!")
        terminal.see("Shell")
        terminal.enter("echo $((6 * 7))nd")
        terminal.see("42nd")
        terminal.enter("/compact")
        wait_until(lambda: terminal.screen.count("desk says:") > 1)

        terminal.press("-l", "@tid")
        terminal.see("tides.txt")
        terminal.press("Enter")
        terminal.enter(prompt := script(Say("Attached.")))
        terminal.see("Attached.")
        sent = str(upstream.requests_for(prompt)[-1].messages)
        assert "high water at noon" in sent
        assert "A summary of the conversation" in sent

        options = [{"label": "Red", "description": "Warm"}, {"label": "Blue", "description": "Cold"}]
        terminal.enter(script(Call("question", question="Which colour?", options=options), Say("So: {result}")))
        terminal.see("Which colour?", "2. Blue")
        terminal.press("2")
        terminal.see("So: The user answered: Blue")

        task = script(Call("write", filePath="note.txt", content="low water\n"), Say("Written."))
        plan = Call("todowrite", todos=[{"content": "Check the moon", "status": "pending"}])
        terminal.enter(script(plan, Call("ask_clerk", prompt=task), Say("Delegated.")))
        terminal.see("Check the moon", "Clerk", "Delegated.")
        terminal.press("C-x", "Down")
        terminal.see("low water", "Written.")
        terminal.press("Up")
        terminal.see("Delegated.")

        terminal.press("C-x", "u")
        terminal.see("reverted")
        assert not (folder / "note.txt").exists()
        terminal.press("C-x", "r")
        terminal.see("Delegated.")
        assert (folder / "note.txt").read_text() == "low water\n"

        terminal.enter("/fork")
        terminal.see("Full session")
        terminal.press("Enter")
        terminal.lose_sight_of("Full session")
        terminal.press("C-x", "l")
        terminal.see("(fork)")


@pytest.mark.soak
def test_opencode_run_takes_an_agent_a_file_a_command_and_an_earlier_session(daemon, upstream, tmp_path):
    def run(*args):
        done = run_opencode(tmp_path, "run", "--attach", f"{daemon.url}/opencode", "--dir", tmp_path, *args)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    (file := tmp_path / "tides.txt").write_text("high water at noon\n")
    assert run(first := script(Say("Seen.")), "--agent", "clerk", "--title", "Tides", "--file", file) == "Seen."
    assert "high water at noon" in str(upstream.requests_for(first)[-1].messages)
    assert run("--continue", "--fork", "--auto", second := script(Call("refund", order_id=71), Say("{result}"))) == (
        "refunded order 71"
    )
    assert "Seen." in str(upstream.requests_for(second)[-1].messages)
    run(script(Call("refund", order_id=72), Say("{result}")))
    assert "refund 72" not in shop.ledger(daemon.folder)
    printed = map(json.loads, run("--format", "json", "--command", "review", "it").splitlines())
    assert [line["part"]["text"] for line in printed if line["type"] == "text"] == ["desk says: Review it closely."]


@pytest.mark.soak
def test_opencodes_password_is_an_api_key(start_daemon, tmp_path):
    key = "a-long-key-for-this-test-only"
    auth = f"server: {{auth: {{api_keys: [{{key: {key}, user: ada}}]}}, "
    daemon = start_daemon(MANIFEST.replace("server: {", auth), "--protocol", "opencode")
    attached = "run", "--attach", f"{daemon.url}/opencode", "hi", "--password"
    assert run_opencode(tmp_path, *attached, key).stdout.strip() == "desk says: hi"
    assert run_opencode(tmp_path, *attached, "wrong").returncode == 1
