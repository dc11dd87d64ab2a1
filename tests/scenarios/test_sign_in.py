"""A call that needs a sign-in shows its link on every protocol, and runs once after the sign-in."""

import json
import re

import httpx2
import mcp
import openai
import pytest

from tests.protocols.opencode import client as opencode
from tests.scenarios.drivers.mcp import Mcp
from tests.scenarios.drivers.rest import Rest
from tests.scenarios.drivers.slack import stand_in, with_slack
from tests.scenarios.stage import ONE_FOR_EACH_PROTOCOL, Stage, all_in_soak, unique
from tests.support.daemon import DEADLINE, async_wait_until
from tests.support.oauth_server import OAuthMcpServer, code_on, sign_in
from tests.support.upstream import Call, Say, script

LINK = re.compile(r"http://[\d.:]+/sign-in/int_\w+")
ELSEWHERE = {"X-Forwarded-For": "192.0.2.7"}  # a browser that is not known to be the local user's


@pytest.fixture(scope="module")
def crm():
    with OAuthMcpServer(lists_openly=True) as server:
        yield server


@pytest.fixture(scope="module")
def daemon(start_module_daemon, crm):
    server = {"name": "crm", "url": crm.url, "auth": {"type": "oauth"}}
    model = {"identifier": "openai:desk", "base_url": "${UPSTREAM_URL}"}
    return start_module_daemon(json.dumps(with_slack({"agents": {"desk": {"model": model, "mcp_servers": [server]}}})))


@pytest.fixture(scope="module")
async def rest(daemon):
    async with httpx2.AsyncClient(base_url=f"{daemon.url}/api/v1", timeout=DEADLINE) as client:
        yield client


@pytest.fixture
async def stage(daemon, upstream, rest):
    stage = Stage(daemon, upstream, rest)
    yield stage
    await stage.disconnect()
    for account in (await rest.get("/connected-accounts")).json()["items"]:
        await rest.delete(f"/connected-accounts/{account['id']}")


def whoami():
    return script(Call("whoami"), Say("{result}"))


async def shown_by(name, stage, rest):
    """What a client is shown of a turn. Where a driver reports only approvals, its client is used directly."""
    if name == "opencode":
        async with opencode.connect(stage.daemon) as client:
            session, body = await client.new_session(), {"parts": [{"type": "text", "text": whoami()}]}
            await client.http.post(f"/session/{session}/prompt_async", json=body)
            return await async_wait_until(lambda: client.heard("question.asked", session))
    driver = await stage.driver(name)
    if isinstance(driver, Rest):
        return (await rest.post("/agents/desk/invoke", json={"input": whoami()})).json()["interrupts"]
    if isinstance(driver, Mcp):
        async with mcp.Client(f"{stage.daemon.url}/mcp", mode="auto" if name == "mcp-2026" else "legacy") as client:
            return (await client.call_tool("desk", {"prompt": whoami()})).content
    outcome = await driver.send("desk", whoami())
    if name == "slack":
        [asked] = (await rest.get("/interrupts", params={"session_id": outcome.session})).json()["items"]
        return stand_in().about(asked["id"])
    return outcome


@pytest.mark.parametrize("name", all_in_soak(ONE_FOR_EACH_PROTOCOL))
async def test_the_link_is_shown_and_the_run_goes_on_after_the_sign_in(name, stage, rest, crm):
    link = LINK.search(repr(await shown_by(name, stage, rest)))[0]
    asked = (await rest.get(f"/interrupts/{link.rpartition('/')[2]}")).json()
    assert (asked["kind"], asked["status"]) == ("sign_in", "open")
    await sign_in(link, person := unique())
    await rest.get(f"/runs/{asked['run_id']}/events")
    assert (await rest.get(f"/runs/{asked['run_id']}")).json()["output"] == f"you are {person}"
    assert crm.calls.count(person) == 1


@pytest.mark.parametrize("name", ["chat-streamed", "anthropic-whole", "vercel", "a2a-rest", "acp-socket", "slack"])
async def test_the_code_is_sent_as_a_reply(name, stage, rest):
    driver = await stage.driver(name)
    asked = await driver.send("desk", whoami())
    [link] = (await rest.get("/interrupts", params={"session_id": asked.session})).json()["items"]
    page = await sign_in(link["arguments"]["url"], person := unique(), **ELSEWHERE)
    assert (await driver.send("desk", code_on(page), asked.session)).text.endswith(f"you are {person}")


@pytest.mark.parametrize("session", [None, "named"])
@pytest.mark.parametrize("said", ["done", "Thanks. Anything else?"])
async def test_a_chat_gets_the_outcome_with_its_next_turn(session, said, stage, rest, crm):
    headers = {"X-Session-Id": unique()} if session else {}
    async with openai.AsyncOpenAI(base_url=f"{stage.daemon.url}/v1", api_key="-", default_headers=headers) as client:
        messages = [{"role": "user", "content": whoami()}]
        asked = (await client.chat.completions.create(model="desk", messages=messages)).choices[0].message.content
        await sign_in(link := LINK.search(asked)[0], person := unique())
        run_id = (await rest.get(f"/interrupts/{link.rpartition('/')[2]}")).json()["run_id"]
        await rest.get(f"/runs/{run_id}/events")
        messages += [{"role": "assistant", "content": asked}, {"role": "user", "content": said}]
        reply = (await client.chat.completions.create(model="desk", messages=messages)).choices[0].message.content
    assert reply.count(f"you are {person}") == crm.calls.count(person) == 1
