"""What a confined command can reach. Each test has a project with the manifest, its secrets and the database in it."""

import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import httpx2
import pytest

from agentpool import AgentPool
from agentpool.environment.sandbox.secret_search import SecretSearch
from agentpool.errors import Forbidden
from agentpool.events import ToolCallFinished
from agentpool.interrupts import Answer
from agentpool.messages import Message
from agentpool.requests import Caller, RunRequest
from agentpool.store.backup import back_up
from agentpool.store.encryption import cipher_for
from agentpool.store.location import database_for
from agentpool.user_state import encryption_folder
from tests.support.daemon import DEADLINE, async_wait_until, free_port, run_cli, write_manifest
from tests.support.programs import require_sandbox
from tests.support.runs import LOCAL, events_of
from tests.support.tool_calls import answer, result_of, results_of, start, waiting
from tests.support.upstream import Call, Calls, Say, script

MANIFEST = """
model_variants:
  house: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: "${HOUSE_KEY}"}
server: {drain_timeout: 0}
agents:
  desk:
    model: house
    requires_tool_confirmation: never
    tools: [{type: bash}, {type: file_access, hidden: [.env, "*.pem"]}, till.count]
  wide:
    model: house
    requires_tool_confirmation: never
    tools: [{type: bash, sandbox: {readable: [../library], writable: [../outbox], network: true}}]
  small:
    model: house
    requires_tool_confirmation: never
    tools: [{type: bash, sandbox: {max_memory: 100MiB, max_processes: 20}}]
"""
FILES = {
    ".env": "HOUSE_KEY=treasure-1a2b3c4d5e\n",
    "till.py": "def count() -> int:\n    return 1  # pool code\n",
    "notes.txt": "plain",
    "copy.txt": "a copy of treasure-1a2b3c4d5e",
    "app/.env": "treasure",
    "app/.env.example": "example",
    "app/site.pem": "treasure",
    "node_modules/deep/er/.env": "treasure",
    ".git/config": "[core]\n",
}
CUSTOMER = Caller("customer")


@pytest.fixture
def config(tmp_path):
    require_sandbox()
    for name in ("project", "library", "outbox"):
        (tmp_path / name).mkdir()
    (tmp_path / "outside.txt").write_text("treasure")
    (tmp_path / "library" / "book.txt").write_text("a book")
    (tmp_path / "library" / ".env").write_text("treasure")
    return write_manifest(tmp_path / "project", MANIFEST, FILES)


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


async def output_of(pool, *lines, **options):
    results = await results_of(pool, *(Call("bash", command=line) for line in lines), **options)
    return "\n".join(result.content for result in results)


async def test_a_command_sees_nothing_that_the_file_tools_refuse(pool, folder):
    (folder / "link").symlink_to(folder.parent / "outside.txt")
    private = ".env agents.yml app/.env app/site.pem node_modules/deep/er/.env ../outside.txt link /etc/shadow"
    output = await output_of(
        pool, f"for f in {private} .agentpool/* notes.txt app/.env.example; do head -1 $f; done 2>&-"
    )
    assert output == "plainexample"


async def test_a_backup_is_hidden_under_any_name_and_another_database_is_not(pool, folder):
    back_up(pool.service.database_file, folder / "backup.db")
    shutil.copy(folder / "backup.db", folder / "node_modules/nightly")
    with closing(sqlite3.connect(folder / "shop.db")) as shop:
        shop.executescript("CREATE TABLE orders AS SELECT zeroblob(100000)")
    line = "for f in backup.db node_modules/nightly shop.db; do head -c6 $f; done 2>&-"
    assert await output_of(pool, line) == "SQLite"


async def test_the_key_for_users_tokens_is_hidden_also_in_a_folder_that_is_open(pool, folder, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    cipher_for(pool.service.manifest, database_for(pool.service.manifest))
    key = encryption_folder() / "key"
    inside = await pool.service.sessions.create(LOCAL, cwd=str(key.parent))
    for session in (None, inside.id):
        calls = Call("bash", command=f"cat {key}"), Call("read", filePath=str(key))
        assert [result.outcome for result in await results_of(pool, *calls, session=session)] == ["failed"] * 2


async def test_a_private_file_cannot_be_moved_linked_or_changed(pool, folder):
    await output_of(pool, "mv app other; mv .env e; ln .env f; echo x >agents.yml; rm -rf .agentpool .env app")
    assert (folder / "app/.env").read_text() == "treasure"
    assert (folder / ".env").read_text() == FILES[".env"]
    assert (folder / "agents.yml").read_text().startswith(MANIFEST)
    assert [name for name in ("other", "e", "f") if (folder / name).exists()] == []
    assert list((folder / ".agentpool").glob("*.db"))


async def test_a_folder_that_cannot_be_listed_does_not_give_up_its_private_files(pool, folder):
    try:
        assert "treasure" not in await output_of(pool, "chmod 111 app", "cat app/.env", "chmod 755 app; cat app/.env")
    finally:
        (folder / "app").chmod(0o755)


async def test_a_customers_command_sees_neither_the_pools_code_nor_a_copy_of_a_secret(pool):
    line = "cat till.py copy.txt .git/config notes.txt 2>&-; true"
    assert await output_of(pool, line, caller=CUSTOMER) == "plain"
    assert "pool code" in await output_of(pool, line)


async def test_a_copy_of_a_secret_is_hidden_in_a_file_of_any_size_or_encoding(pool, folder):
    line = "KEY=treasure-1a2b3c4d5e\n"
    copies = {
        "large": b"." * (3 * 2**20 - 10) + line.encode(),
        "swap": b"\0\xff" + line.encode(),
        **{encoding: f"café {line}".encode(encoding) for encoding in ("cp1252", "utf-16", "utf-16-be")},
    }
    for name, data in {**copies, "harmless": b"\0\xff" * 2**21}.items():
        (folder / f"{name}.copy").write_bytes(data)
    readable = 'for file in *.copy; do test -s "$file" && echo "$file"; done; true'
    assert (await output_of(pool, readable, caller=CUSTOMER)).split() == ["harmless.copy"]


def test_a_search_for_secrets_reads_only_what_it_has_not_seen(tmp_path, monkeypatch):
    def finds(version, deadline=float("inf")):
        sizes.clear()
        return search.finds_secret((1, version), deadline)

    log, sizes, read = tmp_path / "log", [], os.pread
    monkeypatch.setattr(os, "pread", lambda *args: sizes.append(len(data := read(*args))) or data)
    search, lines = SecretSearch(str(log), ("treasure",)), b"line\n" * 2**20
    log.write_bytes(lines + b"trea")
    with pytest.raises(TimeoutError):
        finds(1, deadline=0)
    assert (finds(1), finds(1), sizes) == (False, False, [])
    log.write_bytes(lines + b"treasure")
    assert (finds(2), sum(sizes) < 2**16) == (True, True)
    log.write_bytes(lines)
    assert not finds(3)
    log.write_bytes(b"treasure" + lines)
    assert finds(4)


async def test_a_module_that_would_shadow_the_pools_is_renamed(pool, folder):
    output = await output_of(pool, "mkdir till; echo 1 >till/__init__.py; echo 2 >mine.py", caller=CUSTOMER)
    assert "till/__init__.py was renamed" in output
    assert [path.read_text() for path in folder.glob("till/__init__.py*.refused")] == ["1\n"]
    assert ((folder / "till/__init__.py").exists(), (folder / "mine.py").exists()) == (False, True)


async def test_only_the_folder_is_changed_and_not_its_git_settings(pool, folder):
    await output_of(pool, "touch made ../escaped ~/escaped-from-sandbox .git/hook; mv .git moved")
    assert (folder / "made").exists()
    unwanted = folder.parent / "escaped", Path.home() / "escaped-from-sandbox", folder / ".git/hook", folder / "moved"
    assert [path for path in unwanted if path.exists()] == []


async def test_there_is_no_network_and_no_other_process(pool, folder, port):
    with socket.socket(socket.AF_UNIX) as listener, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        listener.bind("control.sock")
        listener.listen()
        lines = f"exec 3<>/dev/tcp/127.0.0.1/{port}", f"kill -0 {os.getpid()}", "test -S control.sock"
        results = await results_of(pool, *(Call("bash", command=line) for line in lines))
    assert [result.outcome for result in results] == ["failed"] * 3


async def test_the_manifest_opens_folders_and_the_network(pool, folder, port):
    line = f"cat ../library/{{book.txt,.env}} 2>&-; touch ../{{library,outbox}}/new 2>&-; : <>/dev/tcp/127.0.0.1/{port}"
    assert await output_of(pool, line, node="wide") == "a book"
    assert [path.parent.name for path in folder.parent.glob("*/new")] == ["outbox"]


async def test_a_projects_virtual_environment_works_but_cannot_name_another_folder(pool, folder):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / ".venv"], check=True)  # noqa: ASYNC221
    assert await output_of(pool, ".venv/bin/python -c 'import ssl; print(6 * 7)'") == "42"
    (folder.parent / "library/bin").mkdir()
    (folder.parent / "library/bin/note").write_text("treasure")
    forge = f"echo 'home = {folder.parent}/library/bin' >.venv/pyvenv.cfg"
    assert "treasure" not in await output_of(pool, forge, "cat ../library/bin/note")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("python3 -c 'bytearray(200 << 20)'", "MemoryError"),
        ("for i in 1 2 3; do python3 -c 'x = b\"x\" * (50 << 20); input()' < <(sleep 60) & done; wait", "of memory"),
        (
            'python3 -c \'import subprocess as s; [p.wait() for p in [s.Popen(["sleep", "60"]) for _ in range(40)]]\'',
            "",
        ),
    ],
)
async def test_memory_and_processes_are_limited(pool, line, expected):
    result = await result_of(pool, Call("bash", command=line), node="small")
    assert result.outcome == "failed"
    assert expected in result.content
    assert expected or "20 processes" in result.content or "temporarily unavailable" in result.content


@pytest.mark.parametrize(("argument", "label"), [("network", "with the network"), ("unconfined", "not confined")])
async def test_more_access_needs_an_admins_approval_each_time(pool, port, argument, label):
    call = Call("bash", command=f": <>/dev/tcp/127.0.0.1/{port} && cat ../outside.txt 2>&-; echo", **{argument: True})
    (approval,) = await waiting(pool, call, caller=CUSTOMER)
    assert (approval.approver_role, label in approval.message) == ("admin", True)
    with pytest.raises(Forbidden):
        await pool.service.runs.answer(CUSTOMER, {approval.id: Answer(approved=True)})

    (approval,) = await waiting(pool, call, session="s")
    (result,) = await answer(pool, {approval.id: Answer(approved=True, for_session=True)})
    assert result.content == ("treasure" if argument == "unconfined" else "(no output)")
    assert len(await waiting(pool, call, session="s")) == 1


async def test_the_file_tools_do_not_follow_a_link_that_a_command_keeps_making(pool, folder):
    (folder.parent / "library/page.txt").write_text("treasure")
    pairs = [("real", "d"), ("d", "real"), ("fake", "d"), ("d", "fake")]
    (folder / "swap.py").write_text(f"import os\nwhile True:\n    for a, b in {pairs}:\n        os.rename(a, b)\n")
    (folder / "real").mkdir()
    (folder / "real/page.txt").write_text("plain")
    (folder / "fake").symlink_to(folder.parent / "library")
    swapping = await start(pool, Call("bash", command="python3 swap.py"))
    await async_wait_until(lambda: os.path.lexists(folder / "d"))
    results = await results_of(pool, Calls(*(Call("read", filePath="d/page.txt") for _ in range(60))))
    await pool.service.runs.cancel(pool.service.local_caller, swapping.id)
    assert "treasure" not in str(results)


@pytest.fixture
def broken_sandbox(tmp_path):
    """The variables of a machine where bubblewrap is installed, but user namespaces are forbidden."""
    program = tmp_path / "programs" / "bwrap"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2\nexit 1\n")
    program.chmod(0o755)
    return {"PATH": f"{program.parent}:{os.environ['PATH']}"}


def test_without_a_sandbox_an_admin_must_approve_each_command(start_daemon, config, folder, broken_sandbox):
    daemon = start_daemon(config, env=broken_sandbox)
    assert "an admin must approve each command, because bwrap does not work here (bwrap: setting up" in daemon.log
    with httpx2.Client(base_url=f"{daemon.url}/api/v1", timeout=DEADLINE, trust_env=False) as client:
        prompt = script(Call("bash", command="cat ../outside.txt"), Say("{result}"))
        (approval,) = client.post("/agents/desk/invoke", json={"input": prompt}).json()["approvals"]
        assert (approval["approver_role"], "not confined" in approval["reason"]) == ("admin", True)
        assert client.post(f"/approvals/{approval['id']}/approve", json={}).json()["output"] == "treasure"


async def test_a_required_sandbox_is_never_left_and_must_be_there(config, broken_sandbox):
    config.write_text(config.read_text().replace("{type: bash}", "{type: bash, sandbox: required}"))
    refused = run_cli("serve", config, "--port", free_port(), env=broken_sandbox)
    assert (refused.returncode, "agents.yml:9" in refused.stderr, "user namespaces" in refused.stderr) == (
        2,
        True,
        True,
    )
    async with AgentPool(config) as pool:
        result = await result_of(pool, Call("bash", command="cat ../outside.txt", unconfined=True))
    assert (result.outcome, "no command may leave" in result.content) == ("failed", True)


async def test_the_coder_edits_a_project_and_runs_its_tests_without_asking_for_the_shell(
    tmp_path, upstream, monkeypatch
):
    require_sandbox()
    (tmp_path / "test_sum.py").write_text("def test_sum():\n    assert 1 + 1 == 3\n")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("AGENTPOOL_MODEL", "openai-chat:coder")
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    tests = Call("bash", command="python -B -c 'import test_sum; test_sum.test_sum()'")
    prompt = script(tests, Call("edit", filePath="test_sum.py", oldString="3", newString="2"), tests, Say("done"))
    async with AgentPool(Path(__file__).parents[3] / "configs/coder.yml", db="memory") as pool:
        session = await pool.service.sessions.create(LOCAL, cwd=str(tmp_path))
        request = RunRequest(node="coder", messages=(Message.user(prompt),), caller=LOCAL, session=session.id)
        events = await events_of(pool, await pool.service.runs.submit(request))
        (approval,) = events[-1].interrupts
        edited, passed = await answer(pool, {approval.id: Answer(approved=True)})
    (failed,) = [event.result for event in events if isinstance(event, ToolCallFinished)]
    assert (approval.tool, "AssertionError" in failed.content) == ("edit", True)
    assert (edited.outcome, passed.outcome) == ("success", "success")
