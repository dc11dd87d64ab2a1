"""`approvals.notify`: who is told of an approval, what they are told, and by which process."""

import json

import pytest

from agentpool import AgentPool
from tests.adapters.acp_programs.pools import asked, doing
from tests.automation.receiver import ALWAYS_DOWN, receiving
from tests.support.daemon import async_wait_until, write_manifest
from tests.support.runs import LOCAL, outcome_of, submit
from tests.support.upstream import Call

SECRET = "model-key-0123456789"


@pytest.fixture(scope="module")
def hooks():
    with receiving() as receiver:
        yield receiver


@pytest.fixture
def pool_telling(tmp_path, upstream, hooks):
    """Builds a pool whose webhooks are the receiver's paths of these names."""
    hooks.posts.clear()

    def build(expire_after="7d", **channels):
        rules = [{"when": "args.key == 'big'", "then": "ask", "role": "finance", "reason": "It is big."}]
        model = {"identifier": "openai:m", "base_url": upstream.url, "api_key": SECRET}
        notify = [{"webhook": f"{hooks.url}/{name}", **keys} for name, keys in channels.items()]
        manifest = {
            "server": {"public_url": "https://agents.example.com/"},
            "agents": {"desk": {"model": model, "tools": [{"import_path": "shop.slow", "approval": rules}]}},
            "approvals": {"notify": notify, "expire_after": expire_after},
        }
        return AgentPool(write_manifest(tmp_path, json.dumps(manifest)))

    return build


async def ask(pool, key):
    return await asked(pool["desk"].run(doing(Call("slow", key=key))))


def told(hooks, name):
    return [(post.body["event"], post.body["interrupt_id"]) for post in hooks.posts[name]]


async def test_a_pool_tells_each_webhook_once_before_it_stops(pool_telling, hooks):
    for _ in range(2):
        async with pool_telling(all={}, finance={"roles": ["finance"]}) as pool:
            if not hooks.posts["all"]:
                small, big = await ask(pool, SECRET), await ask(pool, "big")
    assert told(hooks, "all") == [("waiting", small.id), ("waiting", big.id)]
    [notice] = (post.body for post in hooks.posts["finance"])
    assert notice["url"] == f"https://agents.example.com/studio/inbox/{big.id}"
    shown = [notice[key] for key in ("interrupt_id", "tool", "arguments", "requested_by", "reason", "approver_role")]
    assert shown == [big.id, "slow", {"key": "big"}, "local", "It is big.", "finance"]
    assert SECRET not in json.dumps(hooks.posts["all"][0].body)


async def test_a_chat_gets_plain_text_and_the_whole_link(pool_telling, hooks):
    async with pool_telling(slack={"format": "slack"}, discord={"format": "discord"}) as pool:
        approval = await ask(pool, "<!channel> @everyone " * 500)
    [slack], [discord] = hooks.posts["slack"], hooks.posts["discord"]
    for text, limit in ((slack.body["text"], 4000), (discord.body["content"], 2000)):
        assert text.startswith("Approval needed: desk wants to run slow.\nRequested by: local\n")
        assert text.endswith(f"…\nhttps://agents.example.com/studio/inbox/{approval.id}")
        assert (len(text) <= limit, " <!channel>" in text) == (True, False)


async def test_a_webhook_that_asks_for_it_is_told_how_an_approval_closed(pool_telling, hooks):
    async with pool_telling(full={"closed": True}, brief={}) as pool:
        rejected, cancelled, _ = [await ask(pool, key) for key in "abc"]
        await pool.reject(rejected.id, "Not today.")
        await pool.service.runs.cancel(LOCAL, cancelled.run_id)
    closings = [post.body for post in hooks.posts["full"] if post.body["event"] == "closed"]
    assert [(notice["interrupt_id"], notice["status"]) for notice in closings] == [
        (rejected.id, "rejected"),
        (cancelled.id, "cancelled"),
    ]
    assert closings[0]["text"] == "Rejected by local: desk wants to run slow.\nNote: Not today."
    assert [event for event, _ in told(hooks, "brief")] == ["waiting"] * 3


async def test_an_evaluation_tells_no_one(pool_telling, hooks):
    async with pool_telling(all={}) as pool:
        run = await submit(pool, doing(Call("slow")), origin="eval")
        assert (await outcome_of(pool, run)).type == "run_waiting"
    assert hooks.posts["all"] == []


async def test_a_notice_that_was_refused_reaches_the_corrected_webhook(pool_telling, hooks):
    hooks.answers["wrong"] += ALWAYS_DOWN
    async with pool_telling(wrong={}) as pool:
        approval = await ask(pool, "a")
    async with pool_telling(right={}), pool_telling(right={}):
        await async_wait_until(lambda: hooks.posts["right"])
    assert told(hooks, "right") == [("waiting", approval.id)]
