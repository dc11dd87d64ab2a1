from dataclasses import replace
from datetime import timedelta

import pytest

from agentpool import AgentPool
from agentpool.automation.notices import format_request
from agentpool.errors import Forbidden
from agentpool.manifest.stored_agents import AgentDefinition
from agentpool.manifest.triggers import ChannelConfig
from agentpool.messages import now
from agentpool.requests import Caller
from agentpool.store import outbox
from agentpool.urls import UrlScreen
from tests.automation.pools import ALWAYS_BOTH, ERRORS, FREQUENT, alert, checked, ended, manifest, me, served
from tests.automation.receiver import ALWAYS_DOWN
from tests.support.daemon import async_wait_until
from tests.support.upstream import Hold, HttpError, Output, script


def monitor(upstream, *alerts, **more):
    return manifest(upstream, monitor={"output_type": ERRORS, "alerts": list(alerts), **more})


def answer(error_rate, note=None):
    return script(Output({"error_rate": error_rate, "note": note}))


async def run(pool, prompt):
    return await checked(pool, (await pool.service.triggers.fire(me(pool), "monitor", input=prompt)).id)


@pytest.mark.sample("db")
@ALWAYS_BOTH
async def test_an_alert_fires_on_its_condition_and_then_cools_down(upstream, receiver, db):
    async with served(monitor(upstream, alert(f"{receiver.url}/hook")), db) as pool:
        await pool["monitor"].run(answer(99))  # not triggered, and so not checked
        runs = [await run(pool, answer(rate)) for rate in (5, None, 7.5, 8)]
    assert [(r.alert_fired, r.alerts[0].state, r.alerts[0].value, r.alerts[0].delivery) for r in runs] == [
        (False, "ok", 5, None),
        (False, "failed", None, "sent"),
        (True, "fired", 7.5, "sent"),
        (True, "fired", 8, "cooldown"),
    ]
    failed, fired = receiver.posts["hook"]
    assert (failed.body["event"], failed.body["reason"]) == ("check_failed", "The answer has no number at error_rate.")
    assert (fired.body["value"], fired.body["run_id"]) == (7.5, runs[2].run_id)
    assert fired.body["text"].startswith("monitor: error_rate is 7.5, which is above 5.")
    assert fired.headers["webhook-id"] == fired.body["id"]


@pytest.mark.parametrize("status", ["failed", "timed_out"])
async def test_a_run_without_an_answer_is_a_failed_check(upstream, receiver, status):
    limits = {"limits": {"run_timeout": 0.2}} if status == "timed_out" else {}
    async with served(monitor(upstream, alert(f"{receiver.url}/hook")) | limits) as pool:
        execution = await run(pool, script(Hold() if limits else HttpError(400)))
    assert (execution.status, execution.alerts[0].state) == (status, "failed")
    assert "could not be checked. The run failed." in receiver.posts["hook"][0].body["text"]


async def test_a_tick_that_can_start_no_run_is_a_failed_check(upstream, receiver):
    trigger = {"schedule": FREQUENT, "prompt": "x", "template": "{{ nothing }}"}
    async with served(monitor(upstream, alert(f"{receiver.url}/hook"), triggers=[trigger])):
        await async_wait_until(lambda: receiver.posts["hook"])
    assert "'nothing' is undefined" in receiver.posts["hook"][0].body["reason"]


async def test_a_transient_error_is_retried_and_a_permanent_one_is_recorded(upstream, receiver, db):
    receiver.answers.update(flaky=[(503, {})], gone=[(404, {})])
    alerts = [alert(f"{receiver.url}/{name}", name=name) for name in ("flaky", "gone")]
    async with served(monitor(upstream, *alerts), db) as pool:
        flaky, gone = (await run(pool, answer(9))).alerts
    assert (flaky.delivery, gone.delivery, gone.problem) == ("sent", "failed", "It answered 404.")
    assert (len(receiver.posts["flaky"]), len(receiver.posts["gone"])) == (2, 1)


@pytest.mark.sample()
@pytest.mark.parametrize(
    "refusal",
    [(429, {"retry-after": "600"}), (200, {"x-ratelimit-remaining": "0", "x-ratelimit-reset-after": "600.5"})],
)
async def test_a_rate_limit_holds_back_every_message_to_its_url(upstream, receiver, refusal):
    receiver.answers["hook"].append(refusal)
    alerts = [alert(f"{receiver.url}/hook", name=name, format="slack") for name in "ab"]
    async with served(monitor(upstream, *alerts)) as pool:
        started = await pool.service.triggers.fire(me(pool), "monitor", input=answer(9))

        async def held():
            found = await pool.get_context().storage.read(outbox.of_runs, [started.id])
            return found and all(each.status == "sent" or each.due_at > now() + timedelta(minutes=5) for each in found)

        await async_wait_until(held)
    assert len(receiver.posts["hook"]) == 1


async def test_a_run_that_ended_unchecked_is_checked_once_by_the_processes_that_come_later(upstream, receiver, db):
    source = monitor(upstream, alert(f"{receiver.url}/hook", cooldown=0))
    async with AgentPool(source, db=db) as pool:  # leaves what a daemon leaves that is killed as the run ends
        await pool.service.triggers.fire(me(pool), "monitor", input=answer(9))
        (execution,) = await ended(pool, 1)
        assert execution.alerts == []
    async with served(source, db) as one, served(source, db) as other:
        await checked(one, execution.run_id)
        for _ in range(3):
            await run(other, answer(9))
    assert len({post.body["run_id"] for post in receiver.posts["hook"]}) == len(receiver.posts["hook"]) == 4


async def test_a_reload_that_corrects_the_url_saves_the_message(upstream, receiver):
    receiver.answers["wrong"] += ALWAYS_DOWN
    async with served(monitor(upstream, alert(f"{receiver.url}/wrong"))) as pool:
        started = await pool.service.triggers.fire(me(pool), "monitor", input=answer(9))
        await async_wait_until(lambda: receiver.posts["wrong"])
        await pool.reload(monitor(upstream, alert(f"{receiver.url}/right")))
        await checked(pool, started.id)
    assert len(receiver.posts["right"]) == 1


async def test_a_users_triggers_are_private_and_their_urls_are_screened(upstream, receiver):
    ann = Caller("ann")
    async with served(monitor(upstream, alert(f"{receiver.url}/hook"))) as pool:
        pool["monitor"].agentpool_automation = replace(pool["monitor"].agentpool_automation, caller=ann)
        for stranger in (Caller("bob"), Caller("ann", "elsewhere", ("admin",))):
            with pytest.raises(Forbidden):
                await pool.service.triggers.fire(stranger, "monitor", input="x")
        (result,) = (await checked(pool, (await pool.service.triggers.fire(ann, "monitor", input=answer(9))).id)).alerts
        assert (await pool.service.triggers.statistics(Caller("bob"), "monitor")).runs == 0
    assert "not a public address" in result.problem and not receiver.posts


@pytest.mark.sample("db")
@ALWAYS_BOTH
async def test_an_agent_that_takes_a_deleted_ones_name_gets_neither_its_cooldown_nor_its_messages(
    upstream, receiver, db
):
    ann, neighbour = Caller("ann", "shop"), Caller("ann", "monitor shop")
    source = manifest(upstream, desk={}) | {"server": {"drain_timeout": 0, "allow_private_urls": True}}

    async def create_and_fire(owner, name, hook):
        await pool.service.stored_agents.create(
            owner, AgentDefinition(name=name, alert=alert(f"{receiver.url}/{hook}"))
        )
        prompt = script(Output({"summary": hook, "error_rate": 9}))
        await pool.service.triggers.fire(owner, name, input=prompt)
        await async_wait_until(lambda: receiver.posts[hook])

    async def deliveries(owner, name):
        return [each.alerts[0].delivery for each in (await pool.service.triggers.executions(owner, name)).items]

    receiver.answers.update({hook: [(503, {"retry-after": "600"})] for hook in ("old", "other")})
    async with served(source, db) as pool:
        await create_and_fire(ann, "monitor", "old")
        await create_and_fire(neighbour, "watch", "other")
        await pool.service.stored_agents.delete(ann, "monitor")
        await create_and_fire(ann, "monitor", "new")
        assert len(await deliveries(ann, "monitor")) == 1
        assert await deliveries(neighbour, "watch") == ["pending"]
    assert ['"new"' in post.body["text"] for post in receiver.posts["new"]] == [True]


@pytest.mark.parametrize(("service", "field", "length"), [("discord", "content", 2000), ("slack", "text", 4000)])
def test_a_message_fits_its_service_and_mentions_no_one(service, field, length):
    channel = ChannelConfig(webhook="http://127.0.0.1:9/hook?thread_id=1", format=service)
    request = format_request(channel, {"text": "<!channel> @everyone [a](b) " + "😀<" * 9000}, UrlScreen(True))
    text = request.body[field]
    assert length - 10 < len(text.encode("utf-16-le")) // 2 <= length and text.endswith("…")
    if service == "discord":
        assert text.startswith(r"\<!channel\> \@everyone \[a\](b)")
        assert (request.body["allowed_mentions"], request.min_interval) == ({"parse": []}, 2)
        assert request.url.endswith("?thread_id=1&wait=true")
    else:
        assert text.startswith("&lt;!channel&gt; @everyone")
        assert (request.body["link_names"], request.body["mrkdwn"], request.min_interval) == (False, False, 1)
