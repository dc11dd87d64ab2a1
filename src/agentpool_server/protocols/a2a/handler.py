"""A2A's methods, over the pool's runner."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from datetime import UTC
from typing import Any

from a2a import types as wire
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import RequestHandler
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.errors import TaskNotCancelableError, UnsupportedOperationError
from a2a.utils.proto_utils import validate_proto_required_fields
from a2a.utils.task import apply_history_length, validate_history_length, validate_page_size

from agentpool.errors import Conflict, IdempotencyConflict, InvalidRequest, NotFound, Unavailable
from agentpool.records import Cursor, Run
from agentpool.service import PoolService
from agentpool_server.protocols.a2a.converter import STATES, Update, task_of
from agentpool_server.protocols.a2a.messages import (
    ANSWERS,
    ORIGIN,
    check_media_types,
    history_of,
    is_answer,
    is_text,
    keep_input,
    read_answers,
    read_request,
    reused_id,
    stored_parts,
)
from agentpool_server.protocols.a2a.push import PushNotifications, PushSubscription
from agentpool_server.protocols.a2a.routes import A2aCall, translated
from agentpool_server.protocols.a2a.streams import TaskStream
from agentpool_server.shared.consumers import RunFollower

_HistoryRequest = wire.SendMessageConfiguration | wire.GetTaskRequest | wire.ListTasksRequest


class A2aHandler(RequestHandler):
    def __init__(self, service: PoolService, webhooks: PushNotifications) -> None:
        self._service = service
        self._runner = service.runs
        self._webhooks = webhooks

    async def on_message_send(self, params: wire.SendMessageRequest, context: ServerCallContext) -> wire.Task:
        with translated():
            call = A2aCall.of(context)
            run, _ = await self._receive(params, call)
            if not params.configuration.return_immediately:
                call.accepted = True
                with suppress(Unavailable):  # the client gets the task as it stands, and can ask for it later
                    await RunFollower(self._runner, run, owns=False).follow()
                run = await self._runner.get(call.caller, run.id)
            return await self._with_history(call, run, task_of(run), params.configuration)

    async def on_message_send_stream(
        self, params: wire.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[wire.Task | Update]:
        with translated():
            call = A2aCall.of(context)
            run, after = await self._receive(params, call)
            stream = self._stream(call, run, after)
            async with aclosing(stream.events(call.frames, catch_up=run.position > 0 and not after)) as news:
                async for item in news:
                    is_task = isinstance(item, wire.Task)
                    yield await self._with_history(call, run, item, params.configuration) if is_task else item

    async def on_subscribe_to_task(
        self, params: wire.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[wire.Task | Update]:
        with translated():
            call = A2aCall.of(context)
            run = await self._run(call, params.id)
            if run.ended_at:
                raise Conflict(f"The task is {run.status}, so nothing more will happen. Get it instead.")
            # In 1.0 a subscription ends only with its task. In 0.3 it also ends when the task needs input.
            stream = self._stream(call, run, through_waits=not call.legacy)
            async with aclosing(stream.events(call.frames, catch_up=True)) as news:
                async for item in news:
                    yield await self._with_history(call, run, item) if isinstance(item, wire.Task) else item

    async def on_get_task(self, params: wire.GetTaskRequest, context: ServerCallContext) -> wire.Task:
        with translated():
            validate_history_length(params)
            call = A2aCall.of(context)
            run = await self._run(call, params.id)
            return await self._with_history(call, run, task_of(run), params)

    async def on_list_tasks(self, params: wire.ListTasksRequest, context: ServerCallContext) -> wire.ListTasksResponse:
        with translated():
            call = A2aCall.of(context)
            size = params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
            validate_page_size(size)
            validate_history_length(params)
            if (filters := await self._filters(params, call)) is None:
                return wire.ListTasksResponse(page_size=size)
            try:
                page = await self._runner.recent(call.caller, after=params.page_token or None, limit=size, **filters)
            except InvalidRequest:
                raise InvalidRequest("`pageToken` must be the `nextPageToken` of the previous page.") from None
            return wire.ListTasksResponse(
                tasks=[await self._with_history(call, run, task_of(run), params) for run in page.items],
                next_page_token=page.next,
                page_size=size,
                total_size=await self._runner.count(call.caller, **filters),
            )

    async def on_cancel_task(self, params: wire.CancelTaskRequest, context: ServerCallContext) -> wire.Task:
        with translated():
            call = A2aCall.of(context)
            run = await self._runner.cancel(call.caller, (await self._run(call, params.id)).id)
            await RunFollower(self._runner, run, after=run.cursor, through_waits=True, owns=False).follow()
            run = await self._runner.get(call.caller, run.id)
            if run.status != "cancelled":
                raise TaskNotCancelableError(f"The task has already {run.status}.")
            return await self._with_history(call, run, task_of(run))

    async def on_create_task_push_notification_config(
        self, params: wire.TaskPushNotificationConfig, context: ServerCallContext
    ) -> wire.TaskPushNotificationConfig:
        with translated():
            call = A2aCall.of(context)
            run = await self._run(call, params.task_id)
            await self._webhooks.check(params)
            return (await self._webhooks.put(call, run, params, run.position)).shown()

    async def on_get_task_push_notification_config(
        self, params: wire.GetTaskPushNotificationConfigRequest, context: ServerCallContext
    ) -> wire.TaskPushNotificationConfig:
        with translated():
            call = A2aCall.of(context)
            if webhook := await self._webhook(call, await self._run(call, params.task_id), params.id):
                return webhook.shown()
            raise NotFound(f"The task has no push notification config {params.id!r}.")

    async def on_list_task_push_notification_configs(
        self, params: wire.ListTaskPushNotificationConfigsRequest, context: ServerCallContext
    ) -> wire.ListTaskPushNotificationConfigsResponse:
        with translated():
            call = A2aCall.of(context)
            webhooks = await self._webhooks.of(call.caller, await self._run(call, params.task_id))
            return wire.ListTaskPushNotificationConfigsResponse(configs=[webhook.shown() for webhook in webhooks])

    async def on_delete_task_push_notification_config(
        self, params: wire.DeleteTaskPushNotificationConfigRequest, context: ServerCallContext
    ) -> None:
        with translated():
            call = A2aCall.of(context)
            run = await self._run(call, params.task_id)
            if webhook := await self._webhook(call, run, params.id):
                await self._webhooks.delete(run, webhook)

    async def on_get_extended_agent_card(
        self, params: wire.GetExtendedAgentCardRequest, context: ServerCallContext
    ) -> wire.AgentCard:
        raise UnsupportedOperationError("There is no extended card. The public one says everything.")

    async def _receive(self, params: wire.SendMessageRequest, call: A2aCall) -> tuple[Run, Cursor | None]:
        """Start or answer a run. For an answer, also give the place from which its consequences follow."""
        validate_proto_required_fields(params)
        validate_history_length(params.configuration)
        message, config = params.message, params.configuration.task_push_notification_config
        if message.role != wire.Role.ROLE_USER:
            raise InvalidRequest("The message's role must be the user's.")
        check_media_types(message, call)
        if notified := params.configuration.HasField("task_push_notification_config"):
            await self._webhooks.check(config)
        if run := await self._addressed(message, call):
            run, after = await self._answer(run, message, call)
        else:
            try:
                run, after = await self._runner.submit(read_request(message, call)), None
            except IdempotencyConflict:
                raise reused_id(message) from None
            await keep_input(self._service, run, message)
        if notified:
            await self._webhooks.put(call, run, config, (after or run.cursor).position)
        return run, after

    async def _addressed(self, message: wire.Message, call: A2aCall) -> Run | None:
        """The task that a message is for. An answer in plain text finds it by the context alone."""
        session_id = await self._session_id(call, message.context_id)
        if message.task_id:
            run = await self._run(call, message.task_id)
            if message.context_id and session_id != run.session_id:
                raise InvalidRequest(f"The task does not belong to the context {message.context_id!r}.")
            return run
        if session_id is None or not is_text(message):
            return None
        if earlier := await self._service.notes.find(
            call.caller, ANSWERS, session_id=session_id, key=message.message_id
        ):
            return await self._run(call, earlier[0].value["task"])
        line = await self._runner.unfinished(call.caller, session_id)
        own = (run for run in line if (run.node, run.origin) == (call.node.name, ORIGIN))
        return next((run for run in own if is_answer(message, run.interrupts)), None)

    async def _answer(self, run: Run, message: wire.Message, call: A2aCall) -> tuple[Run, Cursor | None]:
        notes, still_open = self._service.notes, {interrupt.id for interrupt in run.interrupts}
        parts = stored_parts(message)
        for earlier in await notes.find(call.caller, ANSWERS, session_id=run.session_id, key=message.message_id):
            if earlier.value["task"] == run.id and not still_open.issuperset(earlier.value["interrupts"]):
                if earlier.value.get("parts", parts) != parts:
                    raise reused_id(message)
                return run, None
        if not still_open:
            raise Conflict(f"The task is {run.status}, and needs no input. Leave out `taskId` to start another.")
        answers = read_answers(message, run.interrupts)
        note = {"task": run.id, "interrupts": list(answers), "asked": list(still_open), "parts": parts}
        await notes.put(run.session_id, ANSWERS, message.message_id, note)
        try:
            return await self._runner.answer(call.caller, answers)
        except Exception:  # so that a repeat is refused too, and does not pass for the answer that someone else gave
            await notes.put(run.session_id, ANSWERS, message.message_id, None)
            raise

    async def _filters(self, params: wire.ListTasksRequest, call: A2aCall) -> dict[str, Any] | None:
        """The runner's filters, or None if no task can match."""
        if params.status not in wire.TaskState.values():
            raise InvalidRequest(f"{params.status} is not the number of a task's state.")
        session_id = await self._session_id(call, params.context_id)
        status = next((ours for ours, theirs in STATES.items() if theirs == params.status), None)
        if (params.context_id and session_id is None) or (params.status and status is None):
            return None
        since = params.status_timestamp_after.ToDatetime(UTC) if params.HasField("status_timestamp_after") else None
        return {"node": call.node.name, "session_id": session_id, "status": status, "changed_since": since}

    async def _session_id(self, call: A2aCall, context_id: str) -> str | None:
        with suppress(NotFound):
            return (await self._service.sessions.get(call.caller, context_id)).id if context_id else None

    async def _run(self, call: A2aCall, task_id: str) -> Run:
        if not task_id:
            raise InvalidRequest("The task's id is missing.")
        with suppress(NotFound):
            if (run := await self._runner.get(call.caller, task_id)).node == call.node.name:
                return run
        raise NotFound(f"{call.node.name} has no task {task_id!r}.")

    async def _webhook(self, call: A2aCall, run: Run, config_id: str) -> PushSubscription | None:
        return next((hook for hook in await self._webhooks.of(call.caller, run) if hook.id == config_id), None)

    async def _with_history(
        self, call: A2aCall, run: Run, task: wire.Task, request: _HistoryRequest | None = None
    ) -> wire.Task:
        del task.history[:]
        if request is None or request.history_length or not request.HasField("history_length"):
            task.history.extend(await history_of(self._service, call.caller, run))
        return apply_history_length(task, request)

    def _stream(
        self, call: A2aCall, run: Run, after: Cursor | None = None, *, through_waits: bool = False
    ) -> TaskStream:
        structured = call.node.output_schema is not None
        return TaskStream(self._runner, run, structured=structured, after=after, through_waits=through_waits)
