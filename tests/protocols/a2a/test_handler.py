import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from a2a.client import ClientConfig, create_client
from a2a.types import CancelTaskRequest, GetTaskRequest, ListTasksRequest, Part, SubscribeToTaskRequest, TaskState
from a2a.utils.errors import (
    InternalError,
    InvalidParamsError,
    TaskNotCancelableError,
    TaskNotFoundError,
    UnsupportedOperationError,
)

from tests.protocols.a2a.client import (
    MANIFEST,
    answer_of,
    assemble,
    connect,
    content_of,
    data,
    request,
    send,
    state_of,
    unique,
)
from tests.support.daemon import async_wait_until
from tests.support.upstream import Call, Calls, Hold, Output, Say, script


async def until_text(responses):
    seen = [await anext(responses)]
    while not seen[-1].HasField("artifact_update"):
        seen.append(await anext(responses))
    return seen


async def test_a_stream_adds_up_to_the_stored_task(streamer):
    prompt = script(Calls(Call("find_order", order_id=7), text="Let me look."), Say("one\u2028two\x85three {result}"))
    responses = [response async for response in streamer.send_message(request(prompt, id="m-" + prompt[:20]))]
    stored = await streamer.get_task(GetTaskRequest(id=responses[0].task.id))
    assert answer_of(assemble(responses)) == answer_of(stored) == "one\u2028two\x85three order 7 has shipped"
    assert responses[-2].artifact_update.last_chunk
    assert [(m.message_id, *content_of(m.parts)) for m in stored.history] == [("m-" + prompt[:20], prompt)]
    assert not (await streamer.get_task(GetTaskRequest(id=stored.id, history_length=0))).history


async def test_a_run_outlives_its_client_and_a_subscriber_misses_and_repeats_nothing(streamer, upstream):
    responses = streamer.send_message(request(script(hold := Hold("so far", then=" and the rest"))))
    task = (await until_text(responses))[0].task
    await responses.aclose()
    subscription = streamer.subscribe(SubscribeToTaskRequest(id=task.id))
    snapshot = await anext(subscription)
    assert (state_of(snapshot.task), answer_of(snapshot.task)[:2]) == ("working", "so")
    upstream.release(hold)
    task = assemble([snapshot, *[response async for response in subscription]])
    assert (state_of(task), answer_of(task)) == ("completed", "so far and the rest")


async def test_a_finished_task_takes_no_message_subscriber_or_cancellation(streamer, client):
    task = await send(client, "hello")
    with pytest.raises(UnsupportedOperationError, match="completed"):
        await send(client, "more", task=task.id)
    with pytest.raises(UnsupportedOperationError, match="completed"):
        await anext(streamer.subscribe(SubscribeToTaskRequest(id=task.id)))
    with pytest.raises(TaskNotCancelableError):
        await client.cancel_task(CancelTaskRequest(id=task.id))


async def test_a_message_that_is_sent_again_starts_no_second_run(client, streamer, upstream):
    prompt, message_id = script(hold := Hold()), unique()
    first = await send(client, prompt, id=message_id, return_immediately=True)
    assert state_of(first) == "working"
    upstream.release(hold)
    waited = await send(client, prompt, id=message_id)
    streamed = assemble([response async for response in streamer.send_message(request(prompt, id=message_id))])
    assert {(task.id, answer_of(task)) for task in (waited, streamed)} == {(first.id, "so far and the rest")}
    assert len(upstream.requests_for(prompt)) == 1
    with pytest.raises(InvalidParamsError, match=r"`messageId` .* a different message"):
        await send(client, "something else", id=message_id)


async def test_tasks_are_listed_by_page_and_filtered(client):
    context = unique()
    done = [(await send(client, f"turn {number}", context=context)).id for number in range(3)]
    waiting = await send(client, script(Call("refund", order_id=1)), context=context)

    async def listed(**filters):
        return await client.list_tasks(ListTasksRequest(context_id=context, **filters))

    first = await listed(page_size=3)
    last = await listed(page_size=3, page_token=first.next_page_token, include_artifacts=True)
    assert [task.id for task in (*first.tasks, *last.tasks)] == [waiting.id, *reversed(done)]
    assert (first.total_size, last.total_size, last.next_page_token) == (4, 4, "")
    assert (list(first.tasks[1].artifacts), answer_of(last.tasks[0])) == ([], "desk says: turn 0")
    assert (await listed(status=TaskState.TASK_STATE_COMPLETED)).total_size == 3
    assert (await listed(status=TaskState.TASK_STATE_REJECTED)).total_size == 0
    assert list((await listed(status_timestamp_after=waiting.status.timestamp)).tasks) == [waiting]
    assert not (await listed(status_timestamp_after=datetime.now(UTC) + timedelta(hours=1))).tasks
    assert not (await client.list_tasks(ListTasksRequest(context_id=unique()))).tasks
    with pytest.raises(InvalidParamsError, match="pageToken"):
        await listed(page_token="nonsense")


@pytest.mark.parametrize("who", [{"node": "clerk"}, {"headers": {"x-forwarded-for": "someone"}}], ids=["agent", "user"])
async def test_a_task_is_hidden_from_other_agents_and_users(daemon, client, who):
    task = await send(client, script(Call("refund", order_id=2)))
    async with connect(daemon, **who) as other:
        assert not (await other.list_tasks(ListTasksRequest(context_id=task.context_id))).tasks
        with pytest.raises(TaskNotFoundError):
            await other.get_task(GetTaskRequest(id=task.id))
        with pytest.raises(TaskNotFoundError):
            await other.cancel_task(CancelTaskRequest(id=task.id))
        with pytest.raises(TaskNotFoundError):
            await send(other, "approve", task=task.id)


async def test_text_data_and_files_reach_the_model(client, upstream, webhooks):
    prompt, picture = unique(), Part(raw=b"dots", filename="a.jpg")
    await send(client, prompt, data({"order": 7}), picture, Part(url=webhooks.new_url()))
    [seen] = upstream.requests_for(prompt)
    said = [part.get("text") or part["image_url"]["url"] for part in seen.messages[-1]["content"]]
    assert said == [prompt, '{"order": 7}', "data:image/jpeg;base64,ZG90cw==", "data:image/png;base64,cGl4ZWxz"]


async def test_a_file_is_not_fetched_through_a_redirect(client, webhooks):
    with pytest.raises(InvalidParamsError, match="302"):
        await send(client, Part(url=(url := webhooks.new_url(302))))
    assert not webhooks.requests[f"{url}/moved"]


async def test_structured_output_is_one_data_part(daemon):
    async with connect(daemon, "judge", streaming=True) as judge:
        responses = [r async for r in judge.send_message(request(script(Output({"ok": True, "score": 3}))))]
        stored = await judge.get_task(GetTaskRequest(id=responses[0].task.id))
    assert sum(response.HasField("artifact_update") for response in responses) == 1
    assert answer_of(assemble(responses)) == answer_of(stored) == {"ok": True, "score": 3}


async def test_members_report_in_working_statuses(daemon):
    prompt = script(desk=[Call("find_order", order_id=7), Say("a draft")])
    async with connect(daemon, "office", streaming=True) as office:
        statuses = [response.status_update async for response in office.send_message(request(prompt))]
    progress = [text for s in statuses if state_of(s) == "working" for text in content_of(s.status.message.parts)]
    assert progress[:4] == ["[desk] starts", "[desk] calls find_order", "[desk] a draft", "[clerk] starts"]


@pytest.mark.soak
async def test_keep_alives_stop_default_clients_from_timing_out_on_a_quiet_run(daemon, upstream):
    async def ask(binding, streaming):
        config = ClientConfig(streaming=streaming, supported_protocol_bindings=[binding])
        async with await create_client(f"{daemon.url}/a2a/desk", config) as client:
            return assemble([response async for response in client.send_message(request(script(holds.pop())))])

    holds = list(held := [Hold() for _ in range(4)])
    asking = asyncio.gather(*(ask(binding, s) for binding in ("JSONRPC", "HTTP+JSON") for s in (True, False)))
    await async_wait_until(lambda: asking.done() or all(map(upstream.is_holding, held)))
    await asyncio.wait([asking], timeout=6)  # the silence is what is tested: these clients give up after 5 seconds
    for hold in held:
        upstream.release(hold)
    assert [answer_of(task) for task in await asking] == ["so far and the rest"] * 4


@pytest.mark.slow
async def test_a_shutdown_ends_a_stream_with_an_error_and_a_blocking_send_with_the_unfinished_task(
    start_daemon, upstream
):
    daemon, holds = start_daemon(MANIFEST, "--protocol", "a2a"), [Hold(), Hold()]
    async with connect(daemon, binding="HTTP+JSON", streaming=True) as streamer, connect(daemon) as client:
        await until_text(responses := streamer.send_message(request(script(holds[0]))))
        sending = asyncio.create_task(send(client, script(holds[1])))
        await async_wait_until(lambda: upstream.is_holding(holds[1]))
        await asyncio.to_thread(daemon.terminate)
        assert state_of(await sending) == "working"
        with pytest.raises(InternalError, match="shutting down"):
            _ = [response async for response in responses]
