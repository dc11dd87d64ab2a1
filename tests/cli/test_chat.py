import re
import sqlite3
import textwrap
from contextlib import closing

import pytest

from tests.support import shop
from tests.support.daemon import run_cli, wait_until, write_manifest
from tests.support.upstream import Call, Hold, Say, script

QUESTION = "[e]dit the arguments: "


def refund(order_id):
    return script(Call("refund", order_id=order_id), Say("outcome: {result}"))


@pytest.mark.slow
def test_a_chat_on_a_terminal_asks_about_each_approval_and_survives_ctrl_c(config, on_terminal, upstream):
    screen = on_terminal("chat", config)
    screen.answer("> ", refund(1))
    screen.answer(QUESTION, "maybe")
    screen.answer(QUESTION, "n")
    screen.answer("Reason", "too dear")
    screen.expect("outcome: The call was rejected and did not run. Reason: too dear")

    screen.answer("> ", refund(2))
    screen.answer(QUESTION, "e")
    screen.answer("JSON: ", '{"order_id": "three"}')
    screen.expect("is still open")
    screen.answer(QUESTION, "e")
    screen.answer("JSON: ", '{"order_id": 3}')
    screen.expect("outcome: refunded order 3")

    screen.answer("> ", refund(4))
    screen.expect(QUESTION)
    screen.ctrl_c()
    screen.expect("The run was cancelled.")

    hold = Hold("clear\x1b[2J")
    screen.answer("> ", script(hold))
    screen.expect(r"clear\x1b[2J")
    screen.ctrl_c()
    screen.expect("The run was cancelled.")
    wait_until(lambda: upstream.hung_up(hold))

    screen.answer("> ", refund(5))
    screen.answer(QUESTION, "a")
    screen.answer("> ", refund(6))
    screen.expect("outcome: refunded order 6")
    screen.answer("> ", "/quit")
    assert (screen.wait(), "\x1b" in screen.text) == (0, False)
    assert shop.ledger(config.parent) == ["refund 3", "refund 5", "refund 6"]


@pytest.mark.soak
def test_a_waiting_session_asks_on_opening_and_goes_on_when_another_client_answers(config, on_terminal, upstream):
    left = run_cli("chat", config, input=f"/agent echo\nforget me\n/new\n/agent desk\n{refund(7)}\n")
    assert (left.returncode, "You said: forget me" in left.stdout) == (1, True)
    _, session = re.findall(r"--session (\S+)", left.stderr)
    approval = re.search(r"approval (\w+)\)", left.stderr)[1]

    screen = on_terminal("chat", config, "--session", session)
    screen.expect(QUESTION)
    assert "not today" in run_cli("approvals", "reject", config, approval, "--reason", "not today").stdout
    screen.expect("outcome: The call was rejected and did not run. Reason: not today")
    screen.answer("> ", "still there?")
    screen.expect("desk says: still there?")
    screen.answer("> ", "/quit")
    assert (screen.wait(), shop.ledger(config.parent)) == (0, [])
    (request,) = upstream.requests_for("still there?")
    assert "not today" in str(request.messages) and "forget me" not in str(request.messages)


@pytest.mark.slow
def test_a_chat_steers_its_turn_and_goes_on_while_someone_else_is_asked(tmp_path, on_terminal, upstream):
    desk = """
        agents:
          desk:
            model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: unused}
            tools: [{import_path: shop.refund, approver_role: finance}]
    """
    manager = "server: {local_user: {roles: [admin, finance]}}\n" + textwrap.dedent(desk)
    config, db = write_manifest(tmp_path, desk, {"manager.yml": manager}), f"--db=sqlite:///{tmp_path}/shop.db"
    screen, hold = on_terminal("chat", config, db), Hold()
    screen.answer("> ", script(hold))
    screen.answer("so far", "/steer in French")
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        wait_until(lambda: database.execute("SELECT * FROM steering").fetchall())
    upstream.release(hold)
    screen.expect("desk says: in French")

    screen.answer("> ", refund(7))
    screen.expect("This waits for someone with the role 'finance'.")
    screen.answer("> ", "any news?")
    screen.expect("desk says: any news?")
    run_cli("approvals", "approve", tmp_path / "manager.yml", re.search(r"approval (\w+)\)", screen.text)[1], db)
    screen.expect("outcome: refunded order 7")
    screen.answer("> ", "/quit")
    assert (screen.wait(), QUESTION in screen.text, shop.ledger(tmp_path)) == (0, False, ["refund 7"])
