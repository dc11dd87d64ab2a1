"""An alert's message through failures, edits and proxies."""

import pytest

from agentpool.errors import InvalidRequest
from agentpool.urls import UrlScreen
from tests.automation.pools import alert, checked, me, served
from tests.automation.receiver import ALWAYS_DOWN, receiving
from tests.automation.test_alerts import answer, monitor, run
from tests.support.daemon import async_wait_until


async def test_only_a_delivered_message_starts_the_cooldown(upstream, receiver, db):
    receiver.answers["wrong"].append((404, {}))
    async with served(monitor(upstream, alert(f"{receiver.url}/wrong")), db) as pool:
        runs = [await run(pool, answer(9))]
        await pool.reload(monitor(upstream, alert(f"{receiver.url}/right")))
        runs += [await run(pool, answer(9)) for _ in range(2)]
    assert [each.alerts[0].delivery for each in runs] == ["failed", "sent", "cooldown"]
    (post,) = receiver.posts["right"]
    assert "routing" not in post.body


@pytest.mark.parametrize(("status", "deliveries"), [(200, ["sent", "cooldown"]), (404, ["failed", "sent"])])
async def test_a_message_behind_one_that_is_retried_is_sent_only_if_that_fails(upstream, receiver, status, deliveries):
    receiver.answers.update(down=[*ALWAYS_DOWN], up=[(status, {})])
    async with served(monitor(upstream, alert(f"{receiver.url}/down"))) as pool:
        started = [await pool.service.triggers.fire(me(pool), "monitor", input=answer(9)) for _ in range(2)]

        async def both_are_queued():
            return all(each.alerts for each in (await pool.service.triggers.executions(me(pool), "monitor")).items)

        await async_wait_until(both_are_queued)
        await pool.reload(monitor(upstream, alert(f"{receiver.url}/up")))
        found = [(await checked(pool, each.id)).alerts[0].delivery for each in started]
    assert sorted(found) == sorted(deliveries)


@pytest.mark.parametrize(
    ("hook", "edit"), [("hook", {"threshold": 7}), ("moved", {"threshold": 7}), ("hook", {"name": "renamed"})]
)
async def test_a_message_follows_its_alert_through_an_edit(upstream, receiver, hook, edit):
    receiver.answers["hook"] += ALWAYS_DOWN
    pager = alert(f"{receiver.url}/pager", threshold=50)
    async with served(monitor(upstream, pager, alert(f"{receiver.url}/hook"))) as pool:
        started = await pool.service.triggers.fire(me(pool), "monitor", input=answer(9))
        await async_wait_until(lambda: receiver.posts["hook"])
        await pool.reload(monitor(upstream, pager, alert(f"{receiver.url}/{hook}", **edit)))
        receiver.answers[hook].clear()  # an old address keeps failing, in case a retry is on its way there
        assert (await checked(pool, started.id)).alerts[1].delivery == "sent"
    assert receiver.posts[hook][-1].body["threshold"] == 5 and not receiver.posts["pager"]


@pytest.mark.parametrize("exempt", [False, True])
async def test_an_alert_goes_through_the_proxy_unless_its_host_is_exempt(upstream, receiver, monkeypatch, exempt):
    with receiving() as proxy:
        async with served(monitor(upstream, alert(f"{receiver.url}/hook"))) as pool:
            await run(pool, answer(1))  # the model's client has now read the environment
            monkeypatch.setenv("http_proxy", proxy.url)
            monkeypatch.setenv("no_proxy", "127.0.0.0/8" if exempt else "other.invalid")
            assert (await run(pool, answer(9))).alerts[0].delivery == "sent"
    assert (len(proxy.posts), len(receiver.posts)) == ((0, 1) if exempt else (1, 0))


async def test_a_proxy_does_not_lift_the_screen_on_a_callers_url(receiver, monkeypatch):
    monkeypatch.setenv("http_proxy", receiver.url)
    monkeypatch.setenv("no_proxy", "other.invalid")
    with pytest.raises(InvalidRequest, match="not a public address"):
        async with UrlScreen(allow_private=False).client() as client:
            await client.post(f"{receiver.url}/hook", json={})
    assert not receiver.posts
