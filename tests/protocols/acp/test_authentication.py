import json

import httpx2
import pytest
from acp import RequestError

from tests.support.acp_client import Session, attach_editor, check_messages, connect_editor
from tests.support.daemon import DEADLINE, async_wait_until, run_cli
from tests.support.upstream import Call, Say, script

BOSS, INTERN = "boss-0123456789abcdef0123456789", "intern-0123456789abcdef0123456789"

MANIFEST = """
server:
  auth:
    api_keys:
      - {key: "${BOSS}", user: ada}
      - {key: "${INTERN}", user: ada, agents: [clerk], can_approve: false}
commands:
  memo: {content: Write a memo., agent: desk}
agents:
  desk:
    model: {identifier: "openai:desk", base_url: "${UPSTREAM_URL}", api_key: key}
  clerk:
    model: {identifier: "openai:clerk", base_url: "${UPSTREAM_URL}", api_key: key}
    tools: [{import_path: shop.refund, requires_confirmation: true}]
"""


@pytest.fixture(scope="module")
def guarded(start_module_daemon):
    return start_module_daemon(MANIFEST, "--protocol", "acp", env={"BOSS": BOSS, "INTERN": INTERN})


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


async def test_attach_passes_its_key(guarded):
    for connection in (attach_editor(guarded, "--key", BOSS), attach_editor(guarded, env={"AGENTPOOL_KEY": BOSS})):
        async with connection as editor:
            assert await (await editor.new_session()).prompt("hi") == "end_turn"


def test_a_missing_or_wrong_key_is_rejected(guarded):
    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": 1}}
    done = run_cli("attach", guarded.url, "--key", "sesame", input=json.dumps(hello))
    assert done.returncode == 1
    assert "Check the key" in json.loads(done.stdout)["error"]["message"]
    check_messages([json.loads(done.stdout)], [hello])
    assert "sesame" not in done.stdout + done.stderr
    assert httpx2.post(f"{guarded.url}/acp", json=hello, trust_env=False, timeout=DEADLINE).status_code == 401


async def test_a_key_is_offered_only_its_own_agents_and_their_commands(guarded):
    async with connect_editor(guarded, "http", headers=bearer(INTERN)) as editor:
        created = await editor.agent.new_session(cwd=str(editor.folder), mcp_servers=[])
        assert [mode.id for mode in created.modes.available_modes] == [created.modes.current_mode_id] == ["clerk"]
        session = Session(editor, created.session_id)
        (offer,) = await async_wait_until(lambda: session.updates("available_commands_update"))
        assert [command["name"] for command in offer["availableCommands"]] == ["compact"]
        with pytest.raises(RequestError, match=r"Available: clerk\."):
            await session.choose("agent", "desk")


async def test_a_key_that_may_not_approve_is_not_asked_and_sees_the_turn_go_on(guarded):
    async with (
        connect_editor(guarded, headers=bearer(INTERN)) as intern,
        connect_editor(guarded, headers=bearer(BOSS)) as boss,
    ):
        session = await intern.new_session()
        assert await session.prompt(script(Call("refund", order_id=1), Say("{result}"))) == "end_turn"
        assert "waits for someone who may approve" in session.said()
        (await (await boss.load_session(session.id)).question()).answer("allow_once")
        await async_wait_until(lambda: session.said().endswith("refunded order 1"))
        assert session.questions() == []
