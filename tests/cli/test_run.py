import json
import shlex
import sqlite3
from contextlib import closing

import pytest

from tests.support import shop
from tests.support.daemon import free_port, run_cli, wait_until
from tests.support.upstream import Call, Calls, Say, script


def test_stdout_holds_the_answer_and_nothing_else(config, upstream):
    prompt = script(Calls(Call("noisy"), text="One moment."), Say("[bold]{result}[/bold]"))
    done = run_cli("run", config, "desk", "-", input=f"\N{BYTE ORDER MARK}{prompt}")  # as Notepad may save it
    assert (done.returncode, done.stdout) == (0, "[bold]made some noise[/bold]\n")
    assert "[noisy] success" in done.stderr and "noise from a tool" in done.stderr
    assert upstream.requests_for(prompt)[0].messages[-1]["content"] == prompt


def test_an_answer_that_was_cut_off_is_a_failure(config):
    done = run_cli("run", config, "desk", script(Say("half", finish_reason="length")))
    assert (done.returncode, done.stdout, "cut off" in done.stderr) == (1, "half\n", True)


def test_an_upstream_that_is_down_fails_the_run(config):
    done = run_cli("run", config, "desk", "hi", "--json", env={"UPSTREAM_URL": f"http://127.0.0.1:{free_port()}/v1"})
    outcome = json.loads(done.stdout)
    assert (done.returncode, outcome["status"], outcome["error"]["code"]) == (1, "failed", "model_unavailable")
    assert done.stderr == f"Error: {outcome['error']['message']}\n"


@pytest.mark.soak
def test_a_question_is_not_listed_as_an_approval(config):
    config.write_text(config.read_text().replace("shop.noisy", "type: question"))
    done = run_cli("run", config, "desk", script(Call("question", question="Which order?")), "--json")
    outcome = json.loads(done.stdout)
    assert (outcome["status"], outcome["approvals"], "agentpool chat" in done.stderr) == ("waiting", [], True)


def test_an_unknown_agent_is_bad_usage(config):
    done = run_cli("run", config, "dsek", "hi")
    assert (done.returncode, done.stderr) == (2, "Error: There is no agent or team 'dsek'. Available: desk, echo.\n")


@pytest.mark.parametrize("tool", ["slow", "in_executor"])
@pytest.mark.soak
def test_ctrl_c_ends_the_command_though_a_tool_goes_on_in_its_thread(config, on_terminal, tool):
    source = "import asyncio, shop\nasync def in_executor() -> str: return await asyncio.to_thread(shop.slow)"
    (config.parent / "threaded.py").write_text(source)
    config.write_text(config.read_text().replace("shop.noisy", "threaded.in_executor"))
    screen = on_terminal("run", config, "desk", script(Call(tool)))
    wait_until(lambda: shop.ledger(config.parent))
    screen.ctrl_c()
    assert (screen.wait(), "The run was cancelled." in screen.text) == (1, True)
    assert shop.ledger(config.parent) == ["started slow"]


@pytest.mark.slow
def test_without_a_terminal_an_approval_waits_for_the_printed_command(config):
    db = f"sqlite:///{config.parent}/my shop.db"
    prompt = script(Call("refund", order_id=7), Call("refund", order_id=9), Say("{result}"))
    waiting = run_cli("run", config, "desk", prompt, "--db", db, input="y\n")
    assert (waiting.returncode, waiting.stdout, shop.ledger(config.parent)) == (1, "", [])
    (listed,) = json.loads(run_cli("approvals", config, "--json", "--db", db).stdout)
    assert (listed["tool"], listed["arguments"]) == ("refund", {"order_id": 7})

    _, *approve = shlex.split(next(line for line in waiting.stderr.splitlines() if "approvals approve" in line))
    assert listed["id"] in approve
    assert run_cli(*approve, "--arguments", "[8]").returncode == 2
    done = run_cli(*approve, "--arguments", '{"order_id": 8}', "--for-session")
    assert (done.returncode, done.stdout) == (0, "refunded order 9\n")
    assert shop.ledger(config.parent) == ["refund 8", "refund 9"]


@pytest.mark.soak
def test_sessions_can_be_listed_forked_deleted_and_shown(config):
    run_cli("run", config, "echo", "remember me", "--session", "mine")
    fork = run_cli("sessions", "fork", config, "mine").stdout.strip()
    assert run_cli("sessions", "delete", config, "mine").returncode == 0
    _, row = run_cli("sessions", config).stdout.splitlines()
    assert row.startswith(fork) and row.endswith("remember me")
    assert "You said: remember me" in run_cli("sessions", "show", config, fork).stdout


def test_listing_nothing_needs_no_key_and_creates_no_database(config):
    config.write_text('agents: {desk: {model: {identifier: "openai:gpt-6-luna", api_key: "${SHOP_KEY}"}}}')
    done = run_cli("approvals", "list", config, "--json")
    assert (done.returncode, done.stdout, (config.parent / ".agentpool").exists()) == (0, "[]\n", False)


def test_a_database_that_cannot_be_used_is_named_and_left_alone(config):
    garbage, newer = config.parent / "garbage.db", config.parent / "newer.db"
    garbage.write_text("not a database " * 100)
    with closing(sqlite3.connect(newer)) as connection:
        connection.executescript("CREATE TABLE agentpool_version AS SELECT '9999' AS version_num")
    for path, reason in ((garbage, "not a database"), (newer, "newer"), (garbage / "below.db", "")):
        done = run_cli("approvals", config, "--db", f"sqlite:///{path}")
        (line,) = done.stderr.splitlines()
        assert (done.returncode, f"Cannot open the database {path}" in line, reason in line) == (1, True, True)
    assert garbage.read_text() == "not a database " * 100
