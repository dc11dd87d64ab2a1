"""One session through three fronts and a crash."""

import asyncio
import json

import anthropic
import pytest

from tests.protocols.vercel.client import Chat, node_client
from tests.scenarios.backend import model
from tests.support import shop
from tests.support.daemon import DEADLINE, async_wait_until
from tests.support.slack import Slack, buttons, shown
from tests.support.upstream import Call, Say, script, text_of

KEY = "the-key-of-a-customer"


@pytest.mark.soak
async def test_a_session_goes_from_use_chat_through_a_slack_approval_and_a_kill_to_the_anthropic_sdk(
    start_daemon, upstream
):
    with Slack() as slack:
        users = {"U2": {"user": "ops", "roles": ["finance"]}}
        tools = [{"import_path": "shop.refund", "approver_role": "finance"}]
        manifest = {
            "server": {"auth": {"api_keys": [{"key": KEY, "user": "ann"}]}},
            "agents": {"desk": {"model": model("desk"), "tools": tools}},
            "channels": {"slack": slack.settings(agent="desk", approvals_channel="C1", users=users)},
        }
        daemon = start_daemon(json.dumps(manifest))
        async with node_client() as client:
            chat = Chat(client, f"{daemon.url}/vercel/desk", headers={"authorization": f"Bearer {KEY}"})
            asked = await chat.send(prompt := script(Call("refund", order_id=7), Say("Done: {result}")))
        assert (asked.approvals, "finance" in asked.text) == ([], True)
        [posted] = await async_wait_until(lambda: slack.messages["C1"])
        assert "Requested by ann" in shown(posted)

        daemon.kill()
        await asyncio.to_thread(daemon.restart)
        await asyncio.to_thread(slack.deliver, daemon.url, slack.click(posted, "approve", "U2"))
        await async_wait_until(lambda: "Approved by ops" in shown(posted) and not buttons(posted))

        async with anthropic.AsyncAnthropic(base_url=daemon.url, api_key=KEY, timeout=DEADLINE) as sdk:
            reply = await sdk.messages.create(
                model="desk",
                max_tokens=100,
                messages=[{"role": "user", "content": (thanks := f"Thanks, from {chat.id}")}],
                extra_headers={"X-Session-Id": chat.id},
            )
        text = "".join(block.text for block in reply.content if block.type == "text")
        assert text == f"Done: refunded order 7\n\ndesk says: {thanks}"
        seen = [text_of(message) for message in upstream.requests_for(thanks)[0].messages]
        assert seen == [prompt, "", "refunded order 7", "Done: refunded order 7", thanks]
        assert (shop.ledger(daemon.folder), slack.messages["C1"]) == (["refund 7"], [posted])
