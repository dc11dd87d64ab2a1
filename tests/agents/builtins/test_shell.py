import httpx2
import psutil
import pytest

from agentpool import AgentPool
from agentpool.errors import Forbidden
from agentpool.interrupts import Answer
from agentpool.messages import Message
from agentpool.requests import Caller, RunRequest
from agentpool.service import CommandResult, EnvironmentUnavailable
from tests.support.daemon import async_wait_until, wait_until
from tests.support.runs import LOCAL, events_of
from tests.support.tool_calls import answer, result_of, results_of, start, waiting
from tests.support.upstream import Call, Say, script

LINGER = "sleep 600 & echo begun"


def sleepers_in(folder):
    """By their folder, since a process has another id inside the sandbox."""
    return [p for p in psutil.process_iter(["name", "cwd"]) if p.info == {"name": "sleep", "cwd": str(folder)}]


async def test_a_command_runs_in_the_folder_without_input_and_its_failure_shows(pool, folder):
    good, bad = await results_of(pool, Call("bash", command="cat; pwd"), Call("bash", command="echo oh >&2; exit 3"))
    assert (good.content, good.outcome, good.exit_code) == (str(folder), "success", 0)
    assert (bad.content, bad.outcome, bad.exit_code) == ("oh\nThe command ended with exit code 3.", "failed", 3)


async def test_a_command_needs_approval(pool, folder):
    (approval,) = await waiting(pool, Call("bash", command="touch made"), node="careful")
    assert not (folder / "made").exists()
    await answer(pool, {approval.id: Answer(approved=True)})
    assert (folder / "made").exists()


@pytest.mark.slow
async def test_a_command_that_never_ends_is_killed_with_its_children(pool, folder):
    result = await result_of(pool, Call("bash", command=f"{LINGER}; yes", timeout=1500))
    assert (result.outcome, result.content[:5], len(result.content) < 1200) == ("failed", "begun", True)
    assert ("bytes are left out" in result.content, "within 1.5 s" in result.content) == (True, True)
    await async_wait_until(lambda: not sleepers_in(folder))


@pytest.mark.sample("node")
@pytest.mark.parametrize("node", ["desk", "open"])
@pytest.mark.parametrize("end", ["exit", "cancel", "shutdown"])
async def test_no_child_outlives_its_command(config, folder, end, node):
    async with AgentPool(config) as pool:
        run = await start(pool, Call("bash", command=f"{LINGER}; until [ -e end ]; do /bin/true; done"), node=node)
        await async_wait_until(lambda: sleepers_in(folder))
        if end == "exit":
            (folder / "end").touch()
        if end == "cancel":
            await pool.service.runs.cancel(LOCAL, run.id)
        if end != "shutdown":
            await events_of(pool, run)
            await async_wait_until(lambda: not sleepers_in(folder))
    await async_wait_until(lambda: not sleepers_in(folder))


def test_a_command_and_its_detached_children_die_with_a_killed_daemon(start_daemon, config, folder):
    daemon = start_daemon(config)
    prompt = script(Call("bash", command="setsid sleep 600 & sleep 600"))
    httpx2.post(f"{daemon.url}/api/v1/agents/desk/invoke", json={"input": prompt, "wait": False}, trust_env=False)
    wait_until(lambda: len(sleepers_in(folder)) == 2)
    daemon.kill()
    wait_until(lambda: not sleepers_in(folder))


async def test_secrets_are_neither_in_the_environment_nor_in_the_output(pool, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    monkeypatch.setenv("INNOCENT", "very-secret-key")
    result = await result_of(
        pool, Call("bash", command='echo "$OPENAI_API_KEY$INNOCENT$GREETING"; grep key agents.yml'), node="open"
    )
    assert (result.content.split()[0], "api_key: [redacted]" in result.content) == ("hello", True)


async def test_only_an_admin_runs_a_command_directly_and_the_session_records_it(pool):
    def request(caller):
        return RunRequest(node="careful", messages=(Message.user("echo hi"),), caller=caller, session="s")

    with pytest.raises(Forbidden):
        await pool.service.submit_shell_command(request(Caller("guest")))
    await events_of(pool, await pool.service.submit_shell_command(request(LOCAL)))
    _, called, answered = await pool.service.sessions.messages(LOCAL, "s")
    assert (called.calls[0].arguments, answered.results[0].content) == ({"command": "echo hi"}, "hi")
    assert (await pool["careful"].run("and now?", session_id="s")).content == "desk says: and now?"


class Editor:
    has_terminal = True

    def __init__(self, buffers):
        self.buffers = buffers
        self.is_gone = False

    async def read_text(self, path):
        if self.is_gone:
            raise EnvironmentUnavailable
        return self.buffers[path]

    async def write_text(self, path, text):
        if self.is_gone:
            raise EnvironmentUnavailable
        self.buffers[path] = text

    async def run(self, command):
        return CommandResult(f"editor ran {command.line}" + "." * 5000, 0)


async def test_an_editor_does_the_io_within_the_servers_limits(pool, folder):
    editor = Editor({folder / "notes.txt": "unsaved", folder.parent / "outside.txt": "treasure"})
    calls = Call("read", filePath="notes.txt"), Call("read", filePath="../outside.txt"), Call("bash", command="ls")
    read, outside, ran = await results_of(pool, *calls, environment=editor, node="open")
    assert (read.content, outside.outcome) == ("1\tunsaved", "failed")
    assert (ran.content.startswith("editor ran ls"), len(ran.content) < 1100) == (True, True)


async def test_only_a_command_that_a_person_approved_leaves_the_sandbox_for_the_editors_terminal(pool):
    editor, call = Editor({}), Call("bash", command="echo confined")
    assert (await result_of(pool, call, environment=editor)).content == "confined"
    options = {"node": "careful", "session": "s", "environment": editor}
    (approval,) = await waiting(pool, call, **options)
    assert "editor's terminal, not confined" in approval.message
    (approved,) = await answer(pool, {approval.id: Answer(approved=True, for_session=True)})
    assert approved.content.startswith("editor ran")
    assert (await result_of(pool, call, **options)).content == "confined"


@pytest.mark.parametrize("gone", [False, True])
async def test_a_subagent_uses_the_editor_or_the_disk_once_the_editor_has_gone(pool, folder, gone):
    notes = folder / "notes.txt"
    editor = Editor({notes: "one, unsaved"})
    task = script(Call("edit", filePath="notes.txt", oldString="one", newString="1"), Say("{result}"))
    (approval,) = await waiting(pool, Call("delegate", agent="careful", prompt=task), environment=editor)
    assert approval.preview[0].new == "1, unsaved"
    editor.is_gone = gone
    await answer(pool, {approval.id: Answer(approved=True)})
    expected = ("one, unsaved", "1\ntwo\ntwo\n") if gone else ("1, unsaved", "one\ntwo\ntwo\n")
    assert (editor.buffers[notes], notes.read_text()) == expected
