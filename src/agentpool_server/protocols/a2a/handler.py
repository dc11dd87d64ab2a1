"""A2A's methods, implemented over the pool's service."""

from __future__ import annotations

import logging
from collections.abc import AsyncGenerator, Generator, Sequence
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace
from datetime import UTC
from typing import Any

from a2a import types as wire
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import RequestHandler
from a2a.utils import errors as a2a_errors
from a2a.utils.constants import DEFAULT_LIST_TASKS_PAGE_SIZE
from a2a.utils.proto_utils import validate_proto_required_fields
from a2a.utils.task import apply_history_length, validate_history_length, validate_page_size

from agentpool.errors import (
    AgentPoolError,
    Conflict,
    Forbidden,
    IdempotencyConflict,
    InvalidRequest,
    NotFound,
    TooManyRequests,
    Unavailable,
)
from agentpool.interrupts import Answer, Interrupt
from agentpool.records import Cursor, Run
from agentpool.service import PoolService
from agentpool_server.protocols.a2a import messages
from agentpool_server.protocols.a2a.converter import TASK_STATES, TaskStream, TaskUpdate, context_id_of, to_task
from agentpool_server.protocols.a2a.messages import ANSWER_NOTE, STEERING_NOTE, A2aCall
from agentpool_server.protocols.a2a.push import PushNotifications, PushSubscription
from agentpool_server.shared.sessions import find_session, wait_until_stopped
from agentpool_server.shared.text_approvals import are_for_others, split_by_answerer
from agentpool_server.shared.web import UNEXPECTED_ERROR

logger = logging.getLogger(__name__)

_HistoryRequest = wire.SendMessageConfiguration | wire.GetTaskRequest | wire.ListTasksRequest

_A2A_ERRORS: dict[type[AgentPoolError], type[a2a_errors.A2AError]] = {
    InvalidRequest: a2a_errors.InvalidParamsError,
    NotFound: a2a_errors.TaskNotFoundError,
    Conflict: a2a_errors.UnsupportedOperationError,
    Forbidden: a2a_errors.UnsupportedOperationError,
}


class A2aHandler(RequestHandler):
    """The SDK's request handler for all nodes. Each method finds its node and its caller in the `A2aCall`."""

    def __init__(self, service: PoolService, push: PushNotifications) -> None:
        self._service = service
        self._runner = service.runs
        self._push = push

    async def on_message_send(self, params: wire.SendMessageRequest, context: ServerCallContext) -> wire.Task:
        with _handling(context) as call:
            run, _ = await self._receive(call, params)
            if not params.configuration.return_immediately:
                call.accepted = True
                try:
                    run = await wait_until_stopped(self._runner, call.caller, run)
                except Unavailable:  # at shutdown the client gets the unfinished task, and can poll it later
                    run = await self._runner.get(call.caller, run.id)
            return await self._with_history(call, run, await self._task_with_files(call, run), params.configuration)

    async def on_message_send_stream(
        self, params: wire.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[wire.Task | TaskUpdate]:
        with _handling(context) as call:
            run, after = await self._receive(call, params)
            stream = TaskStream(self._runner, run, call.caller, structured=call.is_structured, after=after)
            async with aclosing(stream.events(call.frames, catch_up=run.position > 0 and not after)) as items:
                async for item in items:
                    is_task = isinstance(item, wire.Task)
                    yield await self._with_history(call, run, item, params.configuration) if is_task else item

    async def on_subscribe_to_task(
        self, params: wire.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[wire.Task | TaskUpdate]:
        with _handling(context) as call:
            run = await self._get_run(call, params.id)
            if run.ended_at:
                raise Conflict(f"The task is {run.status}, so nothing more will happen. Get it instead.")
            # In 1.0 a subscription ends only with its task. In 0.3 it also ends when the task needs input.
            stream = TaskStream(
                self._runner, run, call.caller, structured=call.is_structured, through_waits=not call.legacy
            )
            async with aclosing(stream.events(call.frames, catch_up=True)) as items:
                async for item in items:
                    yield await self._with_history(call, run, item) if isinstance(item, wire.Task) else item

    async def on_get_task(self, params: wire.GetTaskRequest, context: ServerCallContext) -> wire.Task:
        with _handling(context) as call:
            validate_history_length(params)
            run = await self._get_run(call, params.id)
            return await self._with_history(call, run, await self._task_with_files(call, run), params)

    async def on_list_tasks(self, params: wire.ListTasksRequest, context: ServerCallContext) -> wire.ListTasksResponse:
        with _handling(context) as call:
            size = params.page_size if params.HasField("page_size") else DEFAULT_LIST_TASKS_PAGE_SIZE
            validate_page_size(size)
            validate_history_length(params)
            if (filters := await self._read_filters(call, params)) is None:
                return wire.ListTasksResponse(page_size=size)
            try:
                page = await self._runner.recent(call.caller, after=params.page_token or None, limit=size, **filters)
            except InvalidRequest:
                raise InvalidRequest("`pageToken` must be the `nextPageToken` of the previous page.") from None
            return wire.ListTasksResponse(
                tasks=[await self._with_history(call, run, to_task(run, call.caller), params) for run in page.items],
                next_page_token=page.next,
                page_size=size,
                total_size=await self._runner.count(call.caller, **filters),
            )

    async def on_cancel_task(self, params: wire.CancelTaskRequest, context: ServerCallContext) -> wire.Task:
        with _handling(context) as call:
            run = await self._runner.cancel(call.caller, (await self._get_run(call, params.id)).id)
            run = await wait_until_stopped(self._runner, call.caller, run, through_waits=True)
            if run.status != "cancelled":
                raise a2a_errors.TaskNotCancelableError(f"The task has already {run.status}.")
            return await self._with_history(call, run, to_task(run, call.caller))

    async def on_create_task_push_notification_config(
        self, params: wire.TaskPushNotificationConfig, context: ServerCallContext
    ) -> wire.TaskPushNotificationConfig:
        with _handling(context) as call:
            run = await self._get_run(call, params.task_id)
            await self._push.validate(params)
            return (await self._push.subscribe(call, run, params, run.position)).to_config()

    async def on_get_task_push_notification_config(
        self, params: wire.GetTaskPushNotificationConfigRequest, context: ServerCallContext
    ) -> wire.TaskPushNotificationConfig:
        with _handling(context) as call:
            run = await self._get_run(call, params.task_id)
            if subscription := await self._find_subscription(call, run, params.id):
                return subscription.to_config()
            raise NotFound(f"The task has no push notification config {params.id!r}.")

    async def on_list_task_push_notification_configs(
        self, params: wire.ListTaskPushNotificationConfigsRequest, context: ServerCallContext
    ) -> wire.ListTaskPushNotificationConfigsResponse:
        with _handling(context) as call:
            subscriptions = await self._push.subscriptions(call.caller, await self._get_run(call, params.task_id))
            return wire.ListTaskPushNotificationConfigsResponse(configs=[s.to_config() for s in subscriptions])

    async def on_delete_task_push_notification_config(
        self, params: wire.DeleteTaskPushNotificationConfigRequest, context: ServerCallContext
    ) -> None:
        with _handling(context) as call:
            run = await self._get_run(call, params.task_id)
            if subscription := await self._find_subscription(call, run, params.id):
                await self._push.unsubscribe(run, subscription)

    async def on_get_extended_agent_card(
        self, params: wire.GetExtendedAgentCardRequest, context: ServerCallContext
    ) -> wire.AgentCard:
        raise a2a_errors.UnsupportedOperationError("There is no extended card. The public one says everything.")

    async def _receive(self, call: A2aCall, params: wire.SendMessageRequest) -> tuple[Run, Cursor | None]:
        """Start, answer or steer a run. Return the run and, for an answer, the cursor to follow it from."""
        validate_proto_required_fields(params)
        validate_history_length(params.configuration)
        message, push_config = params.message, params.configuration.task_push_notification_config
        if message.role != wire.Role.ROLE_USER:
            raise InvalidRequest("The message's role must be the user's.")
        messages.check_media_types(message, call.node)
        if wants_push := params.configuration.HasField("task_push_notification_config"):
            await self._push.validate(push_config)
        run = await self._find_addressed_run(call, message)
        if run and are_for_others(run.interrupts, call.caller) and not messages.is_decision(message):
            message.context_id, run = context_id_of(run), None  # the task goes on waiting, and another one answers
        if run:
            run, after = await self._continue(call, run, message)
        else:
            try:
                run, after = await self._runner.submit(messages.read_request(message, call)), None
            except IdempotencyConflict:
                raise _reused_id_error(message) from None
            call.first_message = message
        if wants_push:
            await self._push.subscribe(call, run, push_config, (after or run.cursor).position)
        return run, after

    async def _find_addressed_run(self, call: A2aCall, message: wire.Message) -> Run | None:
        """The existing run that a message is for, if any. A plain-text answer may name only the context."""
        session_id = await self._find_session_id(call, message.context_id)
        if message.task_id:
            run = await self._get_run(call, message.task_id)
            if message.context_id and session_id != run.session_id:
                raise InvalidRequest(f"The task does not belong to the context {message.context_id!r}.")
            return run
        if session_id is None or not messages.is_text(message):
            return None
        notes = self._service.notes
        if repeated := await notes.find(call.caller, ANSWER_NOTE, session_id=session_id, key=message.message_id):
            return await self._get_run(call, repeated[0].value["task"])
        unfinished = await self._runner.unfinished(call.caller, session_id)
        tasks = (run for run in unfinished if (run.node, run.origin) == (call.node.name, messages.ORIGIN))
        return next((run for run in tasks if messages.is_answer(message, _answerable(call, run, message))), None)

    async def _continue(self, call: A2aCall, run: Run, message: wire.Message) -> tuple[Run, Cursor | None]:
        """Answer a run's interrupts with a message, or steer a run that has none. A repeated message does nothing."""
        notes, open_ids = self._service.notes, {interrupt.id for interrupt in run.interrupts}
        parts = messages.dump_parts(message)
        for earlier in await notes.find(call.caller, ANSWER_NOTE, session_id=run.session_id, key=message.message_id):
            if earlier.value["task"] == run.id and not open_ids.issuperset(earlier.value["interrupts"]):
                if earlier.value.get("parts", parts) != parts:
                    raise _reused_id_error(message)
                return run, None
        steering_key = f"{run.id} {message.message_id}"
        if await notes.find(call.caller, STEERING_NOTE, session_id=run.session_id, key=steering_key):
            return run, None
        if not open_ids:
            if run.ended_at or (run.position and messages.is_decision(message)):  # someone else has answered
                raise Conflict(f"The task is {run.status}, and needs no input. Leave out `taskId` to start another.")
            run = await self._runner.steer(call.caller, run.id, messages.read_message(message), key=steering_key)
            await notes.put(run.session_id, STEERING_NOTE, steering_key, True)
            return run, None
        answers = messages.read_answers(message, _answerable(call, run, message))
        note = {"task": run.id, "interrupts": list(answers), "asked": list(open_ids), "parts": parts}
        await notes.put(run.session_id, ANSWER_NOTE, message.message_id, note)
        try:
            segment = await self._runner.answer(call.caller, answers)
        except Exception as error:
            if isinstance(error, Conflict) and await self._were_given(call, run, answers):  # by a concurrent repeat
                return await self._runner.get(call.caller, run.id), None
            # Without the note, a repeat is refused too, and is not mistaken for someone else's answer.
            await notes.put(run.session_id, ANSWER_NOTE, message.message_id, None)
            raise
        return segment.run, segment.after

    async def _were_given(self, call: A2aCall, run: Run, answers: dict[str, Answer]) -> bool:
        given = {interrupt.id: interrupt.answer for interrupt in await self._runner.interrupts_of(call.caller, run.id)}
        return all(given[key] == answer for key, answer in answers.items())

    async def _read_filters(self, call: A2aCall, params: wire.ListTasksRequest) -> dict[str, Any] | None:
        """The filters for `Runner.recent`, or None if no task can match."""
        if params.status not in wire.TaskState.values():
            raise InvalidRequest(f"{params.status} is not the number of a task's state.")
        session_id = await self._find_session_id(call, params.context_id)
        status = next((status for status, state in TASK_STATES.items() if state == params.status), None)
        if (params.context_id and session_id is None) or (params.status and status is None):
            return None
        since = params.status_timestamp_after.ToDatetime(UTC) if params.HasField("status_timestamp_after") else None
        return {"node": call.node.name, "session_id": session_id, "status": status, "changed_since": since}

    async def _find_session_id(self, call: A2aCall, context_id: str) -> str | None:
        session = await find_session(self._service, call.caller, context_id)
        return session and session.id

    async def _get_run(self, call: A2aCall, task_id: str) -> Run:
        if not task_id:
            raise InvalidRequest("The task's id is missing.")
        with suppress(NotFound):
            if (run := await self._runner.get(call.caller, task_id)).node == call.node.name:
                return run
        raise NotFound(f"{call.node.name} has no task {task_id!r}.")

    async def _find_subscription(self, call: A2aCall, run: Run, config_id: str) -> PushSubscription | None:
        return next((s for s in await self._push.subscriptions(call.caller, run) if s.id == config_id), None)

    async def _task_with_files(self, call: A2aCall, run: Run) -> wire.Task:
        return to_task(replace(run, reply=run.reply and await self._service.files.with_data(run.reply)), call.caller)

    async def _with_history(
        self, call: A2aCall, run: Run, task: wire.Task, request: _HistoryRequest | None = None
    ) -> wire.Task:
        if request is None or request.history_length or not request.HasField("history_length"):
            task.history.extend(await messages.load_history(self._service, call, run))
        return apply_history_length(task, request)


@contextmanager
def _handling(context: ServerCallContext) -> Generator[A2aCall]:
    """Give a method its call, and let only A2A errors out. The SDK would send any other error's text to the client."""
    call: A2aCall = context.state["call"]
    try:
        yield call
    except a2a_errors.A2AError:
        raise
    except AgentPoolError as error:
        if isinstance(error, TooManyRequests):
            call.rate_limit_error = error
        matches = (a2a_type for pool_type, a2a_type in _A2A_ERRORS.items() if isinstance(error, pool_type))
        raise next(matches, a2a_errors.InternalError)(str(error)) from None
    except Exception:
        logger.exception("An A2A request failed.")
        raise a2a_errors.InternalError(UNEXPECTED_ERROR) from None


def _answerable(call: A2aCall, run: Run, message: wire.Message) -> Sequence[Interrupt]:
    """The interrupts that a message may be about: the caller's own. A plain decision about others' is refused later."""
    own, others = split_by_answerer(run.interrupts, call.caller)
    return own or (others if messages.is_decision(message) else ())


def _reused_id_error(message: wire.Message) -> InvalidRequest:
    return InvalidRequest(
        f"The `messageId` {message.message_id!r} was already used for a different message. Give each a new one."
    )
