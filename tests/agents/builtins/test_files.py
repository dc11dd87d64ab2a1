import os

import pytest

from agentpool import AgentPool
from agentpool.environment.reverts import restore_files
from agentpool.errors import Conflict, Forbidden, InvalidRequest
from agentpool.events import ToolCallStarted, replay
from agentpool.interrupts import Answer
from agentpool.messages import FileChange
from agentpool.requests import Caller
from tests.support.runs import LOCAL, events_of
from tests.support.tool_calls import answer, result_of, results_of, start, waiting
from tests.support.upstream import Call, Calls

YES, GUEST = Answer(approved=True), Caller("guest")


def edit(old, new, path="notes.txt", **more):
    return Call("edit", filePath=path, oldString=old, newString=new, **more)


async def test_a_long_file_is_read_in_pages(pool):
    first, rest, past = await results_of(
        pool, *(Call("read", filePath="notes.txt", offset=offset, limit=2) for offset in (1, 3, 9))
    )
    assert first.content == "1\tone\n2\ttwo\n(The file has 3 lines. Read on with offset=3.)"
    assert (rest.content, past.outcome, past.content) == ("3\ttwo", "failed", "The file has only 3 lines.")


async def test_files_are_found_by_name_and_by_content(pool):
    calls = Call("list", path="src"), Call("glob", pattern="src/**/*.{py,js}"), Call("grep", pattern="(?i)^ONE$")
    found = await results_of(pool, *calls, Call("grep", pattern="two", include="*.rs"))
    assert [result.content for result in found] == ["app.py", "src/app.py", "notes.txt:1: one", "No line matches."]
    folder = await pool.get_context().folder(LOCAL, None)
    assert (folder.find("srcapp"), folder.find("src", folders=True, limit=1)) == (["src/app.py"], ["src/"])


async def test_no_path_leads_out_of_the_folder(pool, folder):
    outside = folder.parent / "outside.txt"
    (folder / "link").symlink_to(outside)
    (folder / "up").symlink_to(folder.parent)
    (folder / "loop").symlink_to(folder / "loop")
    calls = [
        Call("list", path="up"),
        Call("glob", pattern="*", path=".."),
        Call("write", filePath="up/new", content=""),
    ]
    for path in ("../outside.txt", str(outside), "link", "up/outside.txt", "loop/../link"):
        calls += [Call("read", filePath=path), Call("write", filePath=path, content="gone")]
        calls += [edit("treasure", "gone", path), Call("grep", pattern=".", path=path)]
    for result in await results_of(pool, Calls(*calls)):
        assert (result.outcome, "outside the session's folder" in result.content) == ("failed", True)
    searched, listed = await results_of(pool, Call("grep", pattern="treasure"), Call("list"))
    assert searched.content.startswith("No line matches.")
    assert not {"link", "up", "up/"} & set(listed.content.split())
    assert (outside.read_text(), (folder.parent / "new").exists()) == ("treasure", False)


async def test_the_servers_own_files_are_private(pool, folder):
    (folder / ".env").write_text("PHRASE=very-secret-key")
    (folder / ".env.example").write_text("PHRASE=")
    (folder / "alias").symlink_to(folder / ".env")
    reads = [Call("read", filePath=path) for path in (".env", "alias", "agents.yml", ".agentpool/agents.db")]
    assert all("is private" in result.content for result in await results_of(pool, Calls(*reads)))
    assert (await result_of(pool, Call("grep", pattern="PHRASE|very-secret"))).content == ".env.example:1: PHRASE="


async def test_what_is_not_a_text_file_gets_a_clear_result_and_stays_whole(pool, folder):
    (folder / "image").write_bytes(b"\x89PNG\0")
    (folder / "huge").write_text("x" * 3_000_000)
    os.mkfifo(folder / "pipe")
    reasons = {"image": "binary", "huge": "too large", "pipe": "not a regular", "src": "a folder", "a\0": "cannot be"}
    for path, reason in {**reasons, "n" * 300: "too long"}.items():
        for result in await results_of(
            pool, Calls(Call("read", filePath=path), Call("write", filePath=path, content=""))
        ):
            assert (result.outcome, reason in result.content) == ("failed", True), result
    assert (folder / "image").read_bytes() == b"\x89PNG\0"
    assert "Not searched: 3" in (await result_of(pool, Call("grep", pattern="xxx"))).content


async def test_a_regex_cannot_hang_and_a_wrong_one_is_explained(pool, folder):
    (folder / "trap").write_text("a" * 5000 + "!")
    patterns = ("^(a+)+$", "(", "((a{999}){999}){999}")
    trap, wrong, vast = await results_of(pool, *(Call("grep", pattern=p, path="trap") for p in patterns))
    assert (trap.content, "unclosed group" in wrong.content, "size limit" in vast.content) == ("No line matches.", 1, 1)


@pytest.mark.parametrize("node", ["desk", "careful"])
async def test_an_edit_that_matches_twice_or_never_changes_nothing_and_asks_no_one(pool, folder, node):
    twice, never = await results_of(pool, edit("two", "2"), edit("three", "3"), node=node)
    assert ("more than once" in twice.content, "is not in" in never.content) == (True, True)
    assert (twice.outcome, (folder / "notes.txt").read_text()) == ("failed", "one\ntwo\ntwo\n")


async def test_changes_keep_mode_line_endings_and_bom(pool, folder):
    script = folder / "run.bat"
    script.write_bytes(b"\xef\xbb\xbfa\r\nb\r\nb\r\n")
    script.chmod(0o750)
    await results_of(pool, edit("a\nb", "x\ny\nb", "run.bat"), edit("b", "c", "run.bat", replaceAll=True))
    assert script.read_bytes() == b"\xef\xbb\xbfx\r\ny\r\nc\r\nc\r\n"
    await result_of(pool, Call("write", filePath="run.bat", content="new\n"))
    assert (script.read_bytes(), script.stat().st_mode & 0o777) == (b"\xef\xbb\xbfnew\r\n", 0o750)


async def test_clients_see_kind_path_and_diff_live_and_replayed_but_the_model_does_not(pool, folder):
    run = await start(pool, Call("write", filePath="new/file.txt", content="hello"))
    live, stored = await events_of(pool, run), await pool.service.sessions.messages(LOCAL, run.session_id)
    path = str(folder / "new/file.txt")
    for events in (live, replay(run.session_id, stored)):
        assert [(e.kind, e.paths) for e in events if isinstance(e, ToolCallStarted)] == [("edit", (path,))]
    assert stored[2].results[0].changes == (FileChange(path, None, "hello"),)
    assert live[-1].reply.text == "Created new/file.txt."


async def test_a_change_waits_with_its_diff_across_a_restart(config, folder):
    change = FileChange(str(folder / "notes.txt"), "one\ntwo\ntwo\n", "1\ntwo\ntwo\n")
    async with AgentPool(config) as pool:
        first, second = await waiting(pool, Calls(edit("one", "1"), edit("two\ntwo", "2")), node="careful")
    async with AgentPool(config) as pool:
        assert (await pool.service.runs.interrupt(LOCAL, first.id)).preview == (change,)
        assert (folder / "notes.txt").read_text() == change.old
        await answer(pool, {first.id: YES, second.id: YES})
    assert (folder / "notes.txt").read_text() == "1\n2\n"


async def test_an_approved_write_does_not_destroy_what_was_written_meanwhile(pool, folder):
    (approval,) = await waiting(pool, Call("write", filePath="notes.txt", content="theirs"), node="careful")
    (folder / "notes.txt").write_text("mine")
    (result,) = await answer(pool, {approval.id: YES})
    assert (result.outcome, (folder / "notes.txt").read_text()) == ("failed", "mine")


async def test_changes_are_undone_and_redone_unless_a_file_changed_since(pool, folder):
    run = await start(pool, Call("write", filePath="new.txt", content="new"), edit("one", "1"), edit("1", "I"))
    await events_of(pool, run)
    messages, place = (
        await pool.service.sessions.messages(LOCAL, run.session_id),
        await pool.get_context().folder(LOCAL, None),
    )
    restore_files(place, messages, undo=True)
    assert ((folder / "notes.txt").read_text(), (folder / "new.txt").exists()) == ("one\ntwo\ntwo\n", False)
    restore_files(place, messages, undo=False)
    assert (folder / "notes.txt").read_text() == "I\ntwo\ntwo\n"
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(Conflict, match=r"notes\.txt"):
        restore_files(place, messages, undo=True)
    assert (folder / "new.txt").read_text() == "new"


async def test_only_an_admin_works_outside_the_roots(pool, folder):
    (folder / "up").symlink_to(folder.parent)
    session = await pool.service.sessions.create(GUEST, cwd=str(folder / "src"))
    assert (await result_of(pool, Call("list"), caller=GUEST, session=session.id)).content == "app.py"
    for cwd in (folder.parent, folder / "..", folder / "up"):
        with pytest.raises(Forbidden):
            await pool.service.sessions.create(GUEST, cwd=str(cwd))
        with pytest.raises(Forbidden):
            await pool.service.sessions.update(GUEST, session.id, cwd=str(cwd))
    for cwd in ("src", str(folder / "missing")):
        with pytest.raises(InvalidRequest):
            await pool.service.sessions.create(LOCAL, cwd=cwd)
    await pool.service.sessions.update(LOCAL, session.id, cwd=str(folder.parent))
    read = Call("read", filePath="outside.txt")
    assert (await result_of(pool, read, session=session.id)).content == "1\ttreasure"
    assert "Only an admin" in (await result_of(pool, read, caller=GUEST, session=session.id)).content


async def test_a_guest_starts_in_the_first_root_if_the_manifests_folder_is_none(config):
    config.write_text(config.read_text().replace("drain_timeout: 0", "roots: [src]"))
    async with AgentPool(config) as pool:
        assert (await result_of(pool, Call("list"), caller=GUEST)).content == "app.py"


async def test_the_files_that_a_manifest_inherits_or_includes_are_private_too(config, folder):
    (folder / "base.yml").write_text("name: !include name.yml")
    (folder / "name.yml").write_text("shop")
    config.write_text(f"{config.read_text()}INHERIT: base.yml\n")
    async with AgentPool(config) as pool:
        results = await results_of(pool, Call("read", filePath="base.yml"), Call("read", filePath="name.yml"))
    assert ["is private" in result.content for result in results] == [True, True]
