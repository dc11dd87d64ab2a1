import httpx2
import pytest

from tests.protocols.opencode.client import connect, text_of, tools_in
from tests.protocols.opencode.conftest import MANIFEST
from tests.support import shop
from tests.support.daemon import async_wait_until
from tests.support.upstream import Call, Hold, Say, script

OPTIONS = [{"label": "Red", "description": "Warm"}, {"label": "Blue", "description": "Cold"}]
QUESTION = Call("question", question="Which colour?", options=OPTIONS)


async def last_words(client, session):
    await client.hear("session.idle", session)
    return text_of(client.shown(session)[-1])


async def test_an_edit_shows_its_diff_before_and_after_it_is_allowed(client, session, tmp_path):
    (file := tmp_path / "a.txt").write_text("old\n")
    await client.start(session, script(Call("edit", filePath="a.txt", oldString="old", newString="new"), Say("Done.")))
    asked = await client.hear("permission.asked", session)
    assert asked in await client.get("/permission")
    assert (asked["permission"], asked["metadata"]["filepath"], file.read_text()) == ("edit", str(file), "old\n")
    assert asked["metadata"]["diff"].endswith("-old\n+new\n")
    await client.post(f"/permission/{asked['id']}/reply", {"reply": "once"})
    assert (await last_words(client, session), file.read_text()) == ("Done.", "new\n")
    [tool] = tools_in(client.shown(session))
    assert (tool["callID"], tool["state"]["metadata"]["diff"]) == (asked["tool"]["callID"], asked["metadata"]["diff"])
    [diff] = await client.get(f"/session/{session}/diff")
    assert (diff["file"], diff["additions"], diff["deletions"]) == ("a.txt", 1, 1)
    assert client.heard("session.diff", session)[-1]["diff"] == [diff]


async def test_always_allows_the_tool_for_the_rest_of_the_session(client, session):
    await client.start(session, script(Call("refund", order_id=1), Call("refund", order_id=2), Say("{result}")))
    asked = await client.hear("permission.asked", session)
    await client.post(f"/session/{session}/permissions/{asked['id']}", {"response": "always"})
    assert await last_words(client, session) == "refunded order 2"
    assert [closed["reply"] for closed in client.heard("permission.replied", session)] == ["always"]


async def test_a_rejection_tells_the_model_why_and_cannot_be_overturned(client, session, daemon):
    await client.start(session, script(Call("refund", order_id=3), Say("{result}")))
    reply = f"/permission/{(await client.hear('permission.asked', session))['id']}/reply"
    await client.post(reply, {"reply": "reject", "message": "Too late."})
    assert "Too late." in await last_words(client, session)
    await client.post(reply, {"reply": "once"}, status=404)
    assert tools_in(client.shown(session))[0]["state"]["status"] == "error"
    assert "refund 3" not in shop.ledger(daemon.folder)


async def test_an_answer_from_another_protocol_closes_the_dialog(client, stranger, session, daemon):
    await client.start(session, script(Call("refund", order_id=4), Say("{result}")))
    asked = await client.hear("permission.asked", session)
    await stranger.post(f"/permission/{asked['id']}/reply", {"reply": "once"}, status=404)
    await client.http.post(f"{daemon.url}/api/v1/approvals/{asked['id'].replace('per_', 'int_')}/approve")
    assert (await client.hear("permission.replied", session))["requestID"] == asked["id"]
    assert await last_words(client, session) == "refunded order 4"


@pytest.mark.soak
async def test_after_a_crash_a_client_gets_the_open_request_and_the_turn_it_missed(start_daemon, contract, upstream):
    daemon = start_daemon(MANIFEST, "--protocol", "opencode")
    async with connect(daemon, contract) as client:
        await client.start(session := await client.new_session(), script(Call("refund", order_id=5), Say("{result}")))
        asked = await client.hear("permission.asked", session)
        await client.start(cut := await client.new_session(), script(hold := Hold()))
        await client.hear("message.part.delta", cut)
    daemon.kill()
    upstream.release(hold)
    daemon.restart()
    await async_wait_until(lambda: cut not in httpx2.get(f"{daemon.url}/opencode/session/status").json())
    async with connect(daemon, contract) as client:
        assert await last_words(client, cut) == "so far and the rest"
        assert await client.get("/permission") == [asked] == [await client.hear("permission.asked", session)]
        await client.post("/permission/per_madeup/reply", {"reply": "once"}, status=404)
        await client.post(f"/permission/{asked['id']}/reply", {"reply": "once"})
        assert (await last_words(client, session), shop.ledger(daemon.folder)) == ("refunded order 5", ["refund 5"])
        assert daemon.terminate() == 0  # with a stream open


async def test_a_members_request_names_its_arguments(client, session):
    await client.start(session, script(Call("refund", order_id=6)), agent="office")
    assert (await client.hear("permission.asked", session))["permission"] == 'refund {"order_id": 6}'
    await client.post(f"/session/{session}/abort")
    assert (await client.hear("permission.replied", session))["reply"] == "reject"


async def test_a_question_is_asked_with_its_options_and_the_model_gets_the_answer(client, session):
    await client.start(session, script(QUESTION, Say("{result}")))
    asked = await client.hear("question.asked", session)
    assert (asked["questions"][0]["options"], await client.get("/question")) == (OPTIONS, [asked])
    await client.post(f"/permission/{asked['id']}/reply", {"reply": "once"}, status=404)
    await client.post(f"/question/{asked['id']}/reply", {"answers": [["Blue"]]})
    assert "Blue" in await last_words(client, session)
    assert client.heard("question.replied", session)[0]["answers"] == [["Blue"]]


async def test_a_dismissed_question_lets_the_turn_go_on(client, session):
    await client.start(session, script(QUESTION, Say("Never mind.")))
    await client.post(f"/question/{(await client.hear('question.asked', session))['id']}/reject")
    assert (await last_words(client, session), len(client.heard("question.rejected", session))) == ("Never mind.", 1)


async def test_a_session_that_denies_questions_does_not_wait_for_one(client):
    session = await client.new_session(permission=[{"permission": "question", "pattern": "*", "action": "deny"}])
    assert text_of(await client.prompt(session, script(QUESTION, Say("Never mind.")))) == "Never mind."


async def test_a_session_cannot_allow_itself_a_tool(client):
    rules = [{"permission": "bash", "pattern": "*", "action": "allow"}]
    assert "manifest" in (await client.post("/session", {"permission": rules}, status=400))["data"]["message"]
