"""Files on each provider's API, and the turn that follows."""

import json

import pytest

from agentpool import File
from tests.agents.memory.tools import FILES
from tests.support.strict_provider import APIS, PDF, PNG, files_in, words_in

pytestmark = pytest.mark.sample("name", size=2)

UNREADABLE = ("zip", "mp4", "wav", "blob", "heic", "docx", "corrupt", "mislabelled")
on_each_api = pytest.mark.parametrize("name", APIS)


def sampled_on(usual):
    """For a test with many runs: one API by default, and the others under `--soak`."""
    marked = [pytest.param(name, marks=pytest.mark.slow if name == usual else pytest.mark.soak) for name in APIS]
    return pytest.mark.parametrize("name", marked)


def file(kind):
    return File(*FILES[kind], name=f"upload.{kind}")


def unreadable_on(name):
    return [kind for kind in UNREADABLE if not (name == "google" and kind in ("mp4", "wav"))]


async def assert_next_turn_works_at_once(desk, api, session):
    refused = len(api.refused)
    assert (await desk.run("and now?", session_id=session)).content == "ok"
    assert len(api.refused) == refused


@sampled_on("anthropic")
async def test_a_file_that_the_model_cannot_take_is_noted_and_the_next_turn_works(desk_on, name):
    desk, api = await desk_on(name)
    for kind in unreadable_on(name):
        await desk.run("read this", session_id=kind, files=[file(kind)])
        assert f"You cannot see the file upload.{kind}" in words_in(api.accepted[-1])
        await assert_next_turn_works_at_once(desk, api, kind)
        assert "read this" in words_in(api.accepted[-1])


@sampled_on("chat")
async def test_an_unreadable_file_that_a_tool_returns_is_noted(desk_on, name):
    desk, api = await desk_on(name)
    for kind in unreadable_on(name):
        api.answers = [[("call", [json.dumps({"what": kind})])]]
        assert (await desk.run("fetch it", session_id=kind)).content == "ok"
        by_library = (name, kind) == ("chat", "wav")  # pydantic-ai notes a tool's recording itself
        assert ("cannot read audio files" if by_library else "You cannot see") in words_in(api.accepted[-1]), kind
        await assert_next_turn_works_at_once(desk, api, kind)


@on_each_api
async def test_a_screenshot_for_a_text_only_model_is_noted(desk_on, name):
    desk, api = await desk_on(name, text_only=True)
    await desk.run("what are these?", session_id="s", files=[file("png")] * 6)
    assert words_in(api.accepted[-1]).count("You cannot see the file upload.png") == 6
    await assert_next_turn_works_at_once(desk, api, "s")


@on_each_api
async def test_files_that_the_model_takes_reach_it_beside_one_that_it_refuses(desk_on, name):
    desk, api = await desk_on(name)
    await desk.run("one", session_id="s", files=[file("png")])
    await desk.run("two", session_id="s", files=[file("corrupt"), file("pdf")])
    await assert_next_turn_works_at_once(desk, api, "s")
    assert files_in(api.accepted[-1]) == [("image/png", PNG), ("application/pdf", PDF)]


@sampled_on("responses")
async def test_a_text_file_is_read_whatever_its_encoding_and_stated_type(desk_on, name):
    desk, api = await desk_on(name)
    text = "José;São Paulo;Crème brûlée;5 €"
    for encoding, media_type in [
        ("cp1252", "text/csv"),
        ("cp1252", "application/vnd.ms-excel"),
        ("utf-16", "text/plain"),
        ("utf-8-sig", "text/csv; charset=utf-8"),
        ("utf-8", "application/octet-stream"),
        ("utf-8", "application/json"),
    ]:
        session = f"{encoding}-{len(media_type)}"
        await desk.run("sum it", session_id=session, files=[File(media_type, text.encode(encoding), name="a.csv")])
        await assert_next_turn_works_at_once(desk, api, session)
        assert f"\\n{text}\\n" in words_in(api.accepted[-1])
        assert ("guessed to be Windows-1252" in words_in(api.accepted[-1])) == (encoding == "cp1252")
    for encoding, text in [("cp1251", "Иван Петров,Москва"), ("cp932", "山田太郎,東京都新宿区")]:
        await desk.run("read it", files=[File("text/csv", text.encode(encoding))])
        assert text in words_in(api.accepted[-1])
    api.answers = [[("call", ['{"what": "csv"}'])]]
    await desk.run("fetch it")
    assert "Crème brûlée;5 €" in words_in(api.accepted[-1])
    assert not api.refused
