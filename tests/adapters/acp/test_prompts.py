"""An ACP program's updates and requests during a prompt."""

import shlex

import anyio
import psutil
import pytest

from agentpool.events import PlanEntry, PlanUpdated, ReasoningDelta, ToolCallFinished, ToolCallStarted
from agentpool.interrupts import Answer
from agentpool.messages import File
from tests.adapters.acp_programs.pools import asked, closed, desk, doing, failure_of, is_alive, received, serving
from tests.scenarios.backend import model
from tests.scenarios.stage import unique
from tests.support import shop
from tests.support.daemon import async_wait_until
from tests.support.runs import LOCAL, submit, text_in
from tests.support.upstream import Call, Hold, Say, script

SERVERS = [
    {"type": "stdio", "name": "here", "command": "cat", "args": ["shop.py"], "env": {"SHELF": "3"}},
    {"type": "streamable-http", "name": "there", "url": "${UPSTREAM_URL}/mcp", "headers": {"X-Shelf": "3"}},
    {"type": "stdio", "name": "gated", "command": "true", "requires_confirmation": True, "optional": True},
]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("turns").resolve()


@pytest.fixture(scope="module")
def work(home):
    (home / "work").mkdir()
    return home / "work"


@pytest.fixture(scope="module")
async def pool(home, work):
    agents = {
        "desk": desk(cwd="work", allow_terminal=True, max_processes=1),
        "trusted": desk(auto_approve=True, allow_file_operations=False, mcp_servers=SERVERS),
        "runner": desk(cwd="work", allow_terminal=True, auto_approve=True),
        "lead": {"model": model("lead"), "workers": ["desk"]},
    }
    async with serving(home, agents) as pool:
        yield pool


async def test_text_thoughts_plans_calls_and_usage_become_events(pool):
    steps = Call("plan", step="look"), Call("find_order", order_id=7), Call("spend", total=0.25)
    events = [e async for e in pool["desk"].run_stream(script(*steps, Say("It has shipped.", reasoning="Easy.")))]
    [plan], [call], [end] = (
        [event for event in events if isinstance(event, kind)]
        for kind in (PlanUpdated, ToolCallStarted, ToolCallFinished)
    )
    assert plan.entries == (PlanEntry("look", "in_progress"),)
    assert (call.name, call.arguments) == ("find_order", {"order_id": 7})
    assert (end.result.call_id, end.result.content) == (call.call_id, "order 7 has shipped")
    assert "".join(event.text for event in events if isinstance(event, ReasoningDelta)) == "Easy."
    usage = events[-1].reply.usage
    assert (text_in(events), usage.input_tokens, usage.output_tokens, usage.cost) == ("It has shipped.", 10, 5, 0.25)


async def test_the_program_is_sent_other_agents_messages(pool, upstream):
    session, first, second, third = unique(), unique(), unique(), unique()
    await pool["desk"].run(first, session_id=session)
    await pool["echo"].run(second, session_id=session)
    await pool["desk"].run(third, session_id=session)
    [request] = upstream.requests_for(third)
    assert request.messages[0]["content"] == first
    assert f"[user] {second}" in request.prompt
    assert first not in request.prompt


async def test_files_are_passed_on_in_a_form_that_the_program_takes(pool, home):
    files = [File(media_type="image/png", data=b"png"), File(media_type="text/plain", data=b"hello", name="a.txt")]
    await pool["desk"].run("Look.", files=files)
    _, image, text = received(home, "prompt")[-1]["blocks"]
    assert (image["type"], image["data"], text["text"]) == ("image", "cG5n", "a.txt:\nhello")


async def test_a_file_that_the_program_cannot_take_fails_the_run(pool):
    failure = await failure_of(pool["desk"].run("Listen.", files=[File(media_type="audio/wav", data=b"wav")]))
    assert (failure.code, "audio/wav" in failure.message) == ("invalid_input", True)


async def test_a_program_is_a_subagent_whose_approval_reaches_the_caller(pool, upstream):
    await pool["lead"].run(hello := unique())
    [tool] = upstream.requests_for(hello)[0].tools
    approval = await asked(pool["lead"].run(doing(Call(tool, prompt=doing(Call("refund", order_id=9))))))
    assert (approval.node, (await pool.approve(approval.id)).content) == ("desk", "refunded order 9")


async def test_mcp_servers_are_passed_on_unless_they_have_rules(pool, home, upstream):
    await pool["trusted"].run("hi")
    servers = {server["name"]: server for server in received(home, "new")[-1]["servers"]}
    assert servers.keys() == {"here", "there"}
    here, there = servers["here"], servers["there"]
    assert (there["url"], there["headers"]) == (f"{upstream.url}/mcp", [{"name": "X-Shelf", "value": "3"}])
    assert here["env"] == [{"name": "SHELF", "value": "3"}]
    printed = (await anyio.run_process([here["command"], *here["args"]], cwd=home.parent)).stdout
    assert printed == (home / "shop.py").read_bytes()


async def test_an_approval_for_the_session_is_stored_by_the_pool_and_sent_as_allow_once(pool, home):
    approval = await asked(pool["desk"].run(doing(Call("refund", order_id=1), Call("refund", order_id=2))))
    assert (await pool.approve(approval.id, for_session=True)).content == "refunded order 2"
    assert [note["outcome"] for note in received(home, "answer")[-2:]] == ["allow_once", "allow_once"]
    await pool.reject((await asked(pool["desk"].run(doing(Call("refund", order_id=3))))).id)
    assert "refund 3" not in shop.ledger(home)


async def test_an_approval_with_edited_arguments_runs_nothing(pool, home):
    approval = await asked(pool["desk"].run(doing(Call("refund", order_id=4))))
    assert (await pool.approve(approval.id, arguments={"order_id": 5})).content == "rejected"
    assert not {"refund 4", "refund 5"} & set(shop.ledger(home))


async def test_auto_approve_asks_no_one(pool):
    assert (await pool["trusted"].run(doing(Call("refund", order_id=6)))).content == "refunded order 6"


async def test_a_new_message_withdraws_the_open_request(pool, home):
    approval = await asked(pool["desk"].run(doing(Call("refund", order_id=8)), session_id=(session := unique())))
    assert (await pool["desk"].run("never mind", session_id=session)).content == "desk says: never mind"
    assert ((await closed(pool, approval)).status, received(home, "answer")[-1]["outcome"]) == ("rejected", "cancelled")
    assert "refund 8" not in shop.ledger(home)


async def test_cancelling_reaches_the_program(pool, home, upstream):
    before = len(received(home, "cancel"))
    run = await submit(pool, script(hold := Hold()))
    await async_wait_until(lambda: upstream.is_holding(hold))
    await pool.service.runs.cancel(LOCAL, run.id)
    await async_wait_until(lambda: upstream.hung_up(hold))
    assert len(received(home, "cancel")) == before + 1


async def test_a_file_is_read_whole_or_by_lines(pool, work):
    (path := work / "lines.txt").write_text("one\ntwo\nthree\n")
    assert (await pool["desk"].run(doing(Call("read", path=str(path))))).content == "one\ntwo\nthree\n"
    assert (await pool["desk"].run(doing(Call("read", path=str(path), line=2, limit=1)))).content == "two\n"
    assert "not found" in (await pool["desk"].run(doing(Call("read", path=f"{work}/none")))).content


@pytest.mark.parametrize(("name", "why"), [("../shop.py", "outside"), ("link", "outside"), (".env", "private")])
async def test_files_outside_the_folder_and_private_ones_are_refused(pool, home, work, name, why):
    (work / "link").unlink(missing_ok=True)
    (work / "link").symlink_to(home / "shop.py")
    (work / ".env").write_text("A=1")
    before = (work / name).read_text()
    for call in (Call("read", path=f"{work}/{name}"), Call("write", path=f"{work}/{name}", content="")):
        assert f"is {why}" in (await pool["desk"].run(doing(call))).content
    assert (work / name).read_text() == before


@pytest.mark.parametrize("approved", [True, False])
async def test_a_write_waits_for_approval(pool, work, approved):
    path = work / unique()
    approval = await asked(pool["desk"].run(doing(Call("write", path=str(path), content="new"))))
    assert ([(change.path, change.new) for change in approval.preview], path.exists()) == ([(str(path), "new")], False)
    reply = await (pool.approve if approved else pool.reject)(approval.id)
    assert (reply.content == "written", path.exists()) == (approved, approved)


async def test_an_approved_edit_covers_its_own_file_and_no_other(pool, work):
    shown, other = str(work / "shown"), str(work / "other")
    approval = await asked(pool["desk"].run(doing(Call("edit", path=shown, content="new", then_write=shown))))
    await pool.approve(approval.id)
    assert (work / "shown").read_text() == "new"
    approval = await asked(pool["desk"].run(doing(Call("edit", path=shown, content="newer", then_write=other))))
    again = await asked(pool.approve(approval.id))
    await pool.reject(again.id)
    assert (again.arguments["filePath"], (work / "other").exists()) == (other, False)


async def test_a_command_waits_for_approval_and_runs_in_the_folder(pool, work):
    approval = await asked(pool["desk"].run(doing(Call("run", command="pwd; exit 3"))))
    assert approval.arguments == {"command": shlex.join(["sh", "-c", "pwd; exit 3"])}
    assert (await pool.approve(approval.id)).content == f"{work} (3)"


async def test_an_approved_command_covers_itself_and_no_other(pool, work):
    approval = await asked(pool["desk"].run(doing(Call("run", command="echo hi", announced="echo hi"))))
    assert (await pool.approve(approval.id)).content == "hi (0)"
    approval = await asked(pool["desk"].run(doing(Call("run", command="touch ran", announced="echo hi"))))
    await pool.reject((await asked(pool.approve(approval.id))).id)
    assert not (work / "ran").exists()


async def test_cancelling_ends_a_command(pool, work):
    approval = await asked(pool["desk"].run(doing(Call("run", command="exec sleep 300"))))
    await pool.service.runs.answer(LOCAL, {approval.id: Answer(approved=True)})
    (pid,) = await async_wait_until(
        lambda: [p.pid for p in psutil.process_iter(["name", "cwd"]) if p.info == {"name": "sleep", "cwd": str(work)}]
    )
    await pool.service.runs.cancel(LOCAL, approval.run_id)
    await async_wait_until(lambda: not is_alive(pid))


async def test_a_command_is_confined_or_else_needs_an_admin_despite_auto_approve(pool, home, monkeypatch):
    (home / "outside.txt").write_text("treasure")
    prompt = doing(Call("run", command="cat ../outside.txt"))
    assert "No such file" in (await pool["runner"].run(prompt)).content
    monkeypatch.setattr("agentpool.agents.builtins.shell.sandbox_problem", lambda: "there is none")
    approval = await asked(pool["runner"].run(prompt))
    assert (approval.approver_role, "not confined" in approval.message) == ("admin", True)
    assert "treasure" in (await pool.approve(approval.id)).content


@pytest.mark.parametrize("call", [Call("run", command="true"), Call("read", path="shop.py")], ids=["run", "read"])
async def test_a_disabled_capability_is_an_unknown_method(pool, call):
    assert (await pool["trusted"].run(doing(call))).content == "error: Method not found"
