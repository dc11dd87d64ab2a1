import threading

import httpx2
import pytest
from a2a import types as wire
from a2a.utils.errors import InvalidParamsError, TaskNotFoundError

from agentpool.errors import InvalidRequest
from agentpool.urls import UrlScreen, is_public
from tests.protocols.a2a.client import MANIFEST, connect, send, state_of, unique
from tests.support.daemon import async_wait_until
from tests.support.upstream import Call, Hold, Say, script

SECRETS = {"token": "secret-token", "authentication": {"scheme": "Bearer", "credentials": "secret-credentials"}}


def states(webhooks, url):
    return [
        received.body["task"]["status"]["state"].removeprefix("TASK_STATE_").lower()
        for received in webhooks.requests[url]
    ]


async def test_each_change_of_state_is_posted_and_a_slow_webhook_holds_up_nothing(client, webhooks):
    url = webhooks.new_url(gate=(gate := threading.Event()))
    prompt = script(Call("refund", order_id=3), Say("many words in many chunks"))
    task = await send(client, prompt, task_push_notification_config={"url": url, **SECRETS})
    assert state_of(await send(client, "approve", task=task.id)) == "completed"
    gate.set()
    await async_wait_until(lambda: "completed" in states(webhooks, url))
    assert states(webhooks, url) == ["working", "input_required", "working", "completed"]
    headers, body = webhooks.requests[url][-1]
    assert (headers["x-a2a-notification-token"], headers["authorization"]) == (
        "secret-token",
        "Bearer secret-credentials",
    )
    assert body["task"]["artifacts"][0]["parts"] == [{"text": "many words in many chunks"}]


async def test_configs_are_set_read_and_deleted_by_their_owner_alone(daemon, binding, client, webhooks):
    async with connect(daemon, binding=binding, headers={"x-forwarded-for": "someone"}) as owner:
        task = await send(owner, script(Call("refund", order_id=4)))
        kept, dropped = webhooks.new_url(), webhooks.new_url()
        for name, url in (("kept", kept), ("dropped", dropped)):
            config = wire.TaskPushNotificationConfig(task_id=task.id, id=name, url=url, **SECRETS)
            await owner.create_task_push_notification_config(config)
        deletion = wire.DeleteTaskPushNotificationConfigRequest(task_id=task.id, id="dropped")
        await owner.delete_task_push_notification_config(deletion)
        one = wire.GetTaskPushNotificationConfigRequest(task_id=task.id, id="kept")
        every = wire.ListTaskPushNotificationConfigsRequest(task_id=task.id)
        config = await owner.get_task_push_notification_config(one)
        assert (config.url, config.token, config.authentication.credentials) == (kept, "secret-token", "")
        assert list((await owner.list_task_push_notification_configs(every)).configs) == [config]
    assert not (await client.list_task_push_notification_configs(every)).configs  # an admin, who sees the task
    with pytest.raises(TaskNotFoundError):
        await client.get_task_push_notification_config(one)
    await client.cancel_task(wire.CancelTaskRequest(id=task.id))
    await async_wait_until(lambda: states(webhooks, kept) == ["canceled"])
    assert not webhooks.requests[dropped]


async def test_a_webhook_is_stored_encrypted(daemon, webhooks):
    async with connect(daemon) as client:
        await send(client, "hello", task_push_notification_config={"url": (url := webhooks.new_url()), **SECRETS})
    await async_wait_until(lambda: "completed" in states(webhooks, url))
    stored = b"".join(path.read_bytes() for path in daemon.folder.glob(".agentpool/*.db*"))
    assert [text in stored for text in (b"a2a.push", b"secret-token", b"secret-cred", url.encode())] == [
        True,
        *[False] * 3,
    ]


async def test_a_failure_is_retried_and_a_redirect_is_not_followed(daemon, webhooks):
    flaky, moved = webhooks.new_url(503), webhooks.new_url(307)
    async with connect(daemon) as client:
        task = await send(client, "hello")
        for url in (flaky, moved):
            config = wire.TaskPushNotificationConfig(task_id=task.id, id=unique(), url=url, **SECRETS)
            await client.create_task_push_notification_config(config)
    await async_wait_until(lambda: len(webhooks.requests[flaky]) == 2 and f"{task.id}. It answered 307." in daemon.log)
    assert (states(webhooks, moved), webhooks.requests[f"{moved}/moved"]) == (["completed"], [])
    assert "secret" not in daemon.log


@pytest.mark.parametrize("wrong", [{"url": "file:///x"}, {"url": "http://"}, {"url": ""}, {"token": "a\r\nb: c"}])
async def test_a_webhook_that_cannot_work_is_refused_before_the_run_starts(client, webhooks, wrong):
    with pytest.raises(InvalidParamsError):
        await send(
            client,
            "hi",
            context=(context := unique()),
            task_push_notification_config={"url": webhooks.new_url(), **wrong},
        )
    assert not (await client.list_tasks(wire.ListTasksRequest(context_id=context))).tasks


@pytest.mark.soak
async def test_a_task_that_finishes_after_a_crash_is_still_posted_if_its_url_is_still_allowed(
    start_daemon, webhooks, upstream
):
    daemon, url, later = start_daemon(MANIFEST, "--protocol", "a2a"), webhooks.new_url(), webhooks.new_url()
    async with connect(daemon) as client:
        await send(client, script(hold := Hold()), return_immediately=True, task_push_notification_config={"url": url})
        waiting = await send(client, script(Call("refund", order_id=5)))
        await client.create_task_push_notification_config(
            wire.TaskPushNotificationConfig(task_id=waiting.id, url=later)
        )
    await async_wait_until(lambda: upstream.is_holding(hold))
    daemon.kill()
    upstream.release(hold)
    daemon.restart()
    await async_wait_until(lambda: "completed" in states(webhooks, url))
    assert webhooks.requests[url][-1].body["task"]["artifacts"][0]["parts"] == [{"text": "so far and the rest"}]

    daemon.config.write_text(MANIFEST.replace("allow_private_urls: true", f"public_url: '{daemon.url}/front/'"))
    daemon.restart()
    async with httpx2.AsyncClient(base_url=f"{daemon.url}/a2a/desk") as http:
        assert (await http.get("/.well-known/agent-card.json")).json()["url"] == f"{daemon.url}/front/a2a/desk"
        refused = [
            await http.post(f"/rest/tasks/{waiting.id}/pushNotificationConfigs", json={"url": later}),
            await http.post(
                "/rest/message:send",
                json={"message": {"messageId": "m", "role": "ROLE_USER", "parts": [{"url": later}]}},
            ),
        ]
        assert [(r.status_code, "allow_private_urls" in r.text) for r in refused] == [(400, True)] * 2
        await http.post(f"/rest/tasks/{waiting.id}:cancel")
    await async_wait_until(lambda: f"{waiting.id}. 127.0.0.1 is not a public address" in daemon.log)
    assert not webhooks.requests[later]


def test_only_the_internets_addresses_are_public():
    private = "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 255.255.255.255"
    private += " :: ::1 fd00::1 fe80::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1::"
    assert [address for address in private.split() if is_public(address)] == []
    assert all(map(is_public, ["93.184.216.34", "2600::1", "::ffff:93.184.216.34", "64:ff9b::93.184.216.34"]))


async def test_a_download_is_screened_and_bounded(webhooks):
    url = webhooks.new_url()
    with pytest.raises(InvalidRequest, match="not a public address"):
        await UrlScreen(allow_private=False).download(url, 100)
    assert not webhooks.requests[url]
    assert await UrlScreen(allow_private=True).download(url, 100) == (b"pixels", "image/png")
    with pytest.raises(InvalidRequest, match="over the limit"):
        await UrlScreen(allow_private=True).download(url, 3)


@pytest.mark.soak
async def test_one_of_several_daemons_posts_and_another_takes_over_when_it_dies(start_daemon, webhooks):
    first, url = start_daemon(MANIFEST, "--protocol", "a2a"), webhooks.new_url()
    prompt = script(Call("refund", order_id=6), Call("refund", order_id=8))
    async with connect(first) as client:
        task = await send(client, prompt, task_push_notification_config={"url": url})
    second = start_daemon(first.config, "--protocol", "a2a")
    async with connect(second) as client:
        await send(client, "approve", task=task.id)
        await async_wait_until(lambda: states(webhooks, url).count("input_required") >= 2)
        assert states(webhooks, url) == ["working", "input_required"] * 2
        first.kill()
        await client.cancel_task(wire.CancelTaskRequest(id=task.id))
    await async_wait_until(lambda: states(webhooks, url)[-1] == "canceled")
