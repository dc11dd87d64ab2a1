import httpx2
import pytest
from acp import schema

from tests.support.acp_client import EVERYTHING, connect_editor, start_editor
from tests.support.daemon import DEADLINE, async_wait_until
from tests.support.upstream import Call, Say, script

COLOURS = [{"label": "red", "description": "warm"}, {"label": "blue"}]


def calling(tool, **arguments):
    return script(Call(tool, **arguments), Say("{result}"))


async def allowed(editor, prompt):
    session = await editor.new_session()
    turn = session.start(prompt)
    (await session.question()).answer("allow_once")
    assert await turn == "end_turn"
    return session


async def test_an_unsaved_buffer_is_read(ide):
    (path := ide.folder / "read.txt").write_text("saved")
    ide.buffers[path] = "unsaved"
    session = await ide.new_session()
    await session.prompt(calling("read", filePath="read.txt"))
    assert "unsaved" in session.said()
    call = session.calls()["read read.txt"]
    assert (call["kind"], call["locations"]) == ("read", [{"path": str(path)}])


async def test_an_edit_shows_its_diff_first_and_goes_to_the_buffer(ide):
    (path := ide.folder / "edit.txt").write_text("saved")
    ide.buffers[path] = "one two"
    session = await allowed(ide, calling("edit", filePath="edit.txt", oldString="two", newString="three"))
    (proposed,) = session.questions()[0].call.content
    assert (proposed.old_text, proposed.new_text) == ("one two", "one three")
    assert (ide.buffers[path], path.read_text()) == ("one three", "saved")
    call = session.calls()["edit edit.txt"]
    assert call["kind"] == "edit"
    assert call["content"] == [{"type": "diff", "path": str(path), "oldText": "one two", "newText": "one three"}]


async def test_a_write_that_the_editor_refuses_does_not_fall_back_to_the_disk(ide):
    session = await allowed(ide, calling("write", filePath="a.locked", content="new"))
    assert "read-only" in session.said()
    assert not (ide.folder / "a.locked").exists()


async def test_the_editor_is_not_asked_for_a_file_outside_the_folder(ide):
    session = await ide.new_session()
    await session.prompt(calling("read", filePath="../other.txt"))
    assert [call["status"] for call in session.calls().values()] == ["failed"]
    assert "fs/read_text_file" not in [message.get("method") for message in ide.received]


async def test_an_editor_without_capabilities_gets_the_servers_disk_and_shell(plain):
    await allowed(plain, calling("write", filePath="disk.txt", content="on disk"))
    session = await allowed(plain, calling("bash", command="cat disk.txt"))
    assert (session.said(), plain.buffers, plain.terminals) == ("on disk", {}, {})


async def test_a_command_runs_in_the_editors_terminal(ide):
    session = await allowed(ide, calling("bash", command="echo $PLACE; exit 3"))
    assert "the editor" in session.said() and "exit code 3" in session.said()
    ((name, terminal),) = ide.terminals.items()
    call = session.calls()["echo $PLACE; exit 3"]
    assert (call["kind"], call["content"]) == ("execute", [{"type": "terminal", "terminalId": name}])
    assert terminal.released


async def test_a_command_that_never_ends_is_killed(ide):
    session = await allowed(ide, calling("bash", command="exec sleep 600", timeout=100))
    (terminal,) = ide.terminals.values()
    assert "was killed" in session.said()
    assert (terminal.process.returncode, terminal.released) == (-9, True)


async def test_cancelling_kills_and_releases_the_terminal(ide):
    session = await ide.new_session()
    turn = session.start(calling("bash", command="exec sleep 600"))
    (await session.question()).answer("allow_once")
    (terminal,) = await async_wait_until(lambda: list(ide.terminals.values()))
    await session.cancel()
    assert await turn == "cancelled"
    await async_wait_until(lambda: terminal.released)
    assert terminal.process.returncode == -9


async def approve_elsewhere(daemon, session):
    async with httpx2.AsyncClient(base_url=f"{daemon.url}/api/v1", trust_env=False, timeout=DEADLINE) as rest:
        (approval,) = (await rest.get("/approvals", params={"session_id": session.id})).json()["items"]
        (await rest.post(f"/approvals/{approval['id']}/approve")).raise_for_status()


@pytest.mark.slow
async def test_a_write_that_another_process_approves_goes_to_the_editor_until_that_has_left(daemon):
    async with start_editor(daemon.config, offers=EVERYTHING) as editor:
        session = await editor.new_session()
        turn = session.start(calling("write", filePath="held.txt", content="new"))
        await session.question()
        await approve_elsewhere(daemon, session)
        assert await turn == "end_turn"
        assert editor.buffers == {daemon.folder / "held.txt": "new"}
        assert not (daemon.folder / "held.txt").exists()

        session = await editor.new_session()
        turn = session.start(calling("write", filePath="left.txt", content="new"))
        await session.question()
    with pytest.raises(ConnectionError):
        await turn
    await approve_elsewhere(daemon, session)
    await async_wait_until((daemon.folder / "left.txt").exists)


@pytest.mark.parametrize(
    ("multiple", "filled", "told"),
    [
        (False, {"choice": "blue"}, "answered: blue"),
        (True, {"choice": ["red"], "answer": "green"}, "green"),
        (False, None, "dismissed"),
    ],
)
async def test_a_question_is_a_form(ide, multiple, filled, told):
    session = await ide.new_session()
    turn = session.start(calling("question", question="Which?", options=COLOURS, multiple=multiple))
    (form,) = await async_wait_until(lambda: ide.forms)
    form.set_result(schema.AcceptElicitationResponse(content=filled) if filled else schema.DeclineElicitationResponse())
    assert await turn == "end_turn"
    assert told in session.said()


async def test_without_forms_a_question_is_asked_as_text_and_the_next_prompt_answers(plain):
    session = await plain.new_session()
    assert await session.prompt(calling("question", question="Which?", options=COLOURS)) == "end_turn"
    assert "Which?\n\n1. red: warm\n2. blue" in session.said()
    assert await session.prompt("2") == "end_turn"
    assert session.said().endswith("The user answered: blue")


async def test_an_open_question_is_asked_again_on_loading(daemon, plain):
    async with connect_editor(daemon) as earlier:
        session = await earlier.new_session()
        await session.prompt(calling("question", question="Your name?"))
    session = await plain.load_session(session.id)
    await async_wait_until(lambda: "Your name?" in session.said())
    await session.prompt("Ada")
    assert session.said().endswith("The user answered: Ada")
